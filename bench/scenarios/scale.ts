import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { create } from "@bufbuild/protobuf";
import { NameServer } from "../../gen/gantry/v1/name_server_pb.js";
import { TopicSchema } from "../../gen/gantry/v1/topic_pb.js";
import { newTopic } from "../../src/server/api/admin/topic-settings.js";
import { ETCD_LIMITS } from "../../src/cluster/nameserver/etcd/etcd.js";
import { GrpcNetwork } from "../../src/cluster/peers/grpc-network.js";
import { openChannel } from "../../src/common/rpc/client/channel.js";
import { decode } from "../../src/common/rpc/codec.js";
import { EtcdCluster } from "../../test/support/etcd-cluster.js";
import { Child } from "../processes.js";
import { SimulatedBroker } from "../scale/simulated-broker.js";
import { type Context, ensure, type Scenario } from "../scenario.js";
import { formatCount } from "../../src/common/util/count-text.js";

const NAME_SERVER = fileURLToPath(new URL("../scale/name-server.js", import.meta.url));
const CREATED_AT_ONCE = 200;
const PATIENCE_MS = 120_000;

export const scale: Scenario = {
  method:
    "Three members of etcd and two name servers are real processes. The brokers are simulated in one more: each has a " +
    "real session and receives every change, but has no logs. Topics have 8 queues, and 200 are created at once. A " +
    "failover runs from the loss of the connection until every broker and a watching client know the new epochs.",
  run: (context: Context): Promise<void> =>
    context.eachRound(async () => {
      for (const brokers of context.quick ? [10] : [10, 100]) {
        const etcd = await EtcdCluster.start();
        await measure(context, etcd, brokers, 100 * brokers).finally(() => etcd.dispose());
      }
    }),
};

/** The milliseconds that `act` and then `holds` take. */
async function timeUntil(what: string, act: () => unknown, holds: () => boolean): Promise<number> {
  const startMs = performance.now();
  await act();
  while (!holds()) {
    ensure(performance.now() - startMs < PATIENCE_MS, `it did not come to pass: ${what}`);
    await sleep(2);
  }
  return performance.now() - startMs;
}

async function measure(context: Context, etcd: EtcdCluster, count: number, topics: number): Promise<void> {
  const record = (name: string, value: number, unit: string): void =>
    context.record(`${count} brokers, ${formatCount(topics)} topics: ${name}`, value, unit);
  const time = async (what: string, act: () => unknown, holds: () => boolean): Promise<void> =>
    record(what, await timeUntil(what, act, holds), "ms");
  const start = (): Child => new Child([NAME_SERVER, "nameserver", "--etcd", etcd.flag, "--listen", "127.0.0.1:0"]);
  const active = start();
  const addresses = [await active.listening()];
  const standby = start();
  addresses.push(await standby.listening());

  const network = new GrpcNetwork();
  const first = new SimulatedBroker(0, addresses, network, undefined);
  const all = [first];
  let live = all;
  const { nameServer, mirror } = first;
  const isServed = (): boolean => nameServer.shards().every((shard) => live.some((one) => one.serves(shard)));
  const isKnown = (): boolean => live.every((one) => one.mirror.catalog.revision === mirror.catalog.revision);
  const hasReplicas = (): boolean => nameServer.shards().filter(({ inSync }) => inSync.length === 3).length === count;

  // The client watches the standby, which is the longer way.
  const channel = openChannel(addresses[1]!);
  let watched = new Map<number, number>();
  let pushBytes = 0;
  channel.serverStreamRaw(NameServer.method.watchCluster, Buffer.alloc(0), {
    message(bytes: Buffer): void {
      pushBytes = Math.max(pushBytes, bytes.length);
      const { shards } = decode(NameServer.method.watchCluster.output, bytes);
      if (shards.length > 0) watched = new Map(shards.map(({ id, epoch }) => [id, epoch]));
    },
    end: (): void => undefined,
  });
  const isPushed = (): boolean => nameServer.shards().every(({ id, epoch }) => watched.get(id) === epoch);
  const isSettled = (): boolean => isKnown() && isPushed() && isServed();

  try {
    // Simulated brokers hand nothing over, and the last step must tell a failover from a move.
    await mirror.ready;
    await mirror.change(({ cluster }) => ({ result: undefined, put: [{ ...cluster!, rebalanceAfterMs: 0 }] }));
    const join = (): void => {
      while (all.length < count) all.push(new SimulatedBroker(all.length, addresses, network, first));
    };
    await time("all join at once, until each shard has three copies", join, () => hasReplicas() && isSettled());

    let next = 0;
    const createOne = (): Promise<unknown> =>
      nameServer.createTopic(newTopic(create(TopicSchema, { name: `topic-${next++}`, queues: 8 })));
    const lane = async (): Promise<void> => {
      while (next < topics - 1) await createOne();
    };
    await time("all topics are placed", () => Promise.all(Array.from({ length: CREATED_AT_ONCE }, lane)), isKnown);
    await time("the last topic is placed and known to all", createOne, isKnown);
    const queues = nameServer.shards().map(({ id }) => nameServer.assignment(id).topics.length);
    ensure(nameServer.topicNames().length === topics, "topics are missing");
    record("topics on the fullest shard, over the emptiest", Math.max(...queues) / Math.min(...queues), "times");

    const lose = (): void => {
      live.at(-1)!.close();
      live = live.slice(0, -1);
    };
    await time("failover of one broker", lose, isSettled);
    const zone = live.filter((_, number: number): boolean => number % 3 === 1);
    const loseZone = (): void => {
      for (const broker of zone) broker.close();
      live = live.filter((broker: SimulatedBroker): boolean => !zone.includes(broker));
    };
    await time("failover of a third of the brokers", loseZone, isSettled);
    record("largest route push to a client", pushBytes / 1024, "KiB");
    record("RSS of the active name server", active.residentMiB(), "MiB");

    const leaders = (): string => JSON.stringify(nameServer.shards().map(({ leader, epoch }) => [leader, epoch]));
    const before = leaders();
    const hasMoved = (one: SimulatedBroker): boolean =>
      one.mirror.nameServers.some(({ address, active }) => active && address === addresses[1]);
    const stop = (): void => void active.end("SIGTERM");
    await time("the name server stops, until all are with the next", stop, () => live.every(hasMoved));
    await sleep(4000);
    ensure(leaders() === before, "a change of name server moved a shard");

    const late = (): Promise<void> =>
      all[all.push(new SimulatedBroker(count, addresses, network, undefined)) - 1]!.mirror.ready;
    await time("one more broker joins and has all the metadata", late, () => true);
    const [, operations, bytes] = await active.printed(/largest (\d+) (\d+)/);
    ensure(Number(operations) > 0, "the name server's transactions were not seen");
    record(`largest transaction, of ${ETCD_LIMITS.operations}`, Number(operations), "operations");
    record(`largest request, of ${formatCount(ETCD_LIMITS.requestBytes / 1024)}`, Number(bytes) / 1024, "KiB");
  } finally {
    for (const broker of all) broker.close();
    channel.close();
    network.close();
    await Promise.all([active.end("SIGKILL"), standby.end("SIGKILL")]);
  }
}
