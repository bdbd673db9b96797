import type { CopyReport } from "../../../gen/gantry/peer/v1/registry_pb.js";
import type { ShardRecord } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { type Clock, sleep } from "../../common/util/clock.js";
import type { NameServer } from "../nameserver/name-server.js";

/** Well within the ten seconds that container runtimes allow between SIGTERM and SIGKILL. */
const DEPARTURE_MS = 5000;
const POLL_MS = 50;
/** A name server that misses this many polls in a row is not waited for. */
const UNANSWERED_MAX = 4;

/** The shard relies on the broker, and has enough other replicas to do without it. */
function couldBeSpared(shard: ShardRecord, broker: string, reports: readonly CopyReport[]): boolean {
  const others = reports.filter((one) => one.shard === shard.id && one.broker !== broker && !one.leaving);
  if (shard.leader === broker) return others.length >= 1;
  return shard.inSync.includes(broker) && others.length >= (shard.single ? 1 : 2);
}

/**
 * Waits until a stopping broker has handed its shards over and left their in-sync sets. Returns the shards that could do
 * without the broker but still rely on it when the time is up.
 */
export async function awaitDeparture(
  broker: string,
  nameServer: Pick<NameServer, "shards" | "reports">,
  clock: Clock,
): Promise<number[]> {
  const dueMs = clock.monotonicMs() + DEPARTURE_MS;
  for (let unanswered = 0; ;) {
    const reliant = (): ShardRecord[] =>
      nameServer.shards().filter(({ inSync, replicas }) => replicas.length > 1 && inSync.includes(broker));
    if (reliant().length === 0) return [];
    const reports = await nameServer.reports();
    unanswered = reports.length === 0 ? unanswered + 1 : 0;
    const left = reliant().filter((shard) => unanswered > 0 || couldBeSpared(shard, broker, reports));
    if (left.length === 0 || unanswered >= UNANSWERED_MAX || clock.monotonicMs() >= dueMs)
      return left.map(({ id }: ShardRecord): number => id);
    await sleep(clock, POLL_MS);
  }
}
