// Stands in for the forwarding between nodes, which the simulation leaves out.
import { otherShardsVia } from "../../../src/cluster/routing/relay-send.js";
import type { ShardLookup } from "../../../src/cluster/routing/shard-lookup.js";
import { GantryError } from "../../../src/common/model/errors.js";
import type { ShardApi } from "../../../src/common/model/shard-api.js";
import type { Client } from "./client.js";
import type { Cluster } from "./cluster.js";
import type { Process } from "./world.js";

/** One try, at any broker that claims the shard. */
function callAny<T>(
  { world }: Cluster,
  client: Client,
  shard: number,
  work: (api: ShardApi) => Promise<T>,
): Promise<T> {
  const servers = client.servers(shard);
  if (servers.length > 0) return client.call(world.pick(servers), shard, work);
  return Promise.reject(new GantryError("UNAVAILABLE", "The shard has no leader.", { retryable: true }));
}

/** With a `process`, the answers arrive in it. */
export function newRouter(cluster: Cluster, client: Client, process?: Process): ShardLookup {
  const call = <T>(id: number, work: (api: ShardApi) => Promise<T>): Promise<T> => {
    const answer = callAny(cluster, client, id, work);
    if (!process) return answer;
    return new Promise((resolve, reject) => {
      answer.then(
        (result) => process.schedule(0, () => resolve(result)),
        (error: Error) => process.schedule(0, () => reject(error)),
      );
    });
  };
  const shard = (id: number): Pick<ShardApi, "send" | "administer"> => ({
    send: (batch) => call(id, (api) => api.send(batch)),
    administer: (...given) => call(id, (api) => api.administer(...given)),
  });
  return { shardIds: () => [], shard: (id) => shard(id) as ShardApi };
}

/** Lets each broker that has started reach the others. */
export async function connectBrokers(cluster: Cluster, client: Client): Promise<never> {
  for (; ; await cluster.world.sleep(100)) {
    for (const { roles, process } of cluster.brokers)
      if (roles?.broker && process) roles.broker.otherShards ??= otherShardsVia(newRouter(cluster, client, process));
  }
}
