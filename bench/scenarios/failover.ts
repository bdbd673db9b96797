import { setTimeout as sleep } from "node:timers/promises";
import { NameServer, type WatchClusterResponse } from "../../gen/gantry/v1/name_server_pb.js";
import { measureConsume, measureSend } from "../../src/cli/commands/bench/measure.js";
import { RandomPayloads } from "../../src/cli/commands/bench/payloads.js";
import type { Client } from "../../src/client/index.js";
import { openChannel } from "../../src/common/rpc/client/channel.js";
import type { Broker } from "../broker.js";
import { Cluster } from "../cluster.js";
import { CONCURRENCY, type Context, ensure, IN_FLIGHT, type Scenario } from "../scenario.js";

const BODY_BYTES = 1024;
const TOPIC = "failover";
/** One on each shard. */
const QUEUES = 3;
const LANES_PER_QUEUE = 16;
const FAULTS_PER_ROUND = 3;
const STEADY_MS = 1000;

export const failover: Scenario = {
  method:
    "A name server and three brokers, with 16 sends of 1 KiB in flight to each shard. Three times a round, the broker " +
    "that leads the most shards gets `kill -9`, and three times SIGSTOP; it comes back before the next. The time runs " +
    "from the signal until every shard has acknowledged a send made after it. No send may fail or be stored twice. " +
    "Then a fresh cluster takes 400,000 sends of 1 KiB to 9 queues, 4,096 in flight, and one member consumes them, " +
    "while the name server's changes are counted. `gantry serve` does the same beside it.",
  run: (context: Context): Promise<void> =>
    context.eachRound(async () => {
      await Cluster.with((cluster: Cluster) => measureFaults(context, cluster));
      await compareFullLoad(context);
    }),
};

/** Keeps sends in flight to every queue. */
class SteadyLoad {
  /** Rejects when a send fails. */
  readonly done: Promise<unknown>;
  acknowledged: number = 0;
  private stopped: boolean = false;
  private onReceipt: (queue: number, sentMs: number) => void = () => undefined;

  constructor(client: Client) {
    const producer = client.producer();
    const payloads = new RandomPayloads(BODY_BYTES);
    const lane = async (_: unknown, index: number): Promise<void> => {
      for (let number = 0; !this.stopped; number++) {
        const sentMs = performance.now();
        const { queue } = await producer.send(TOPIC, { body: payloads.bodyOf(number), queue: index % QUEUES });
        this.acknowledged++;
        this.onReceipt(queue, sentMs);
      }
    };
    this.done = Promise.all(Array.from({ length: QUEUES * LANES_PER_QUEUE }, lane));
    this.done.catch(() => this.stop());
  }

  /** The milliseconds from now until every queue has acknowledged a send made after now. */
  async timeToResume(): Promise<number> {
    const startedMs = performance.now();
    const resumed = new Set<number>();
    const all = new Promise<void>((resolve) => {
      this.onReceipt = (queue: number, sentMs: number): void => {
        if (sentMs >= startedMs && resumed.add(queue).size === QUEUES) resolve();
      };
    });
    await Promise.race([all, this.done]);
    return performance.now() - startedMs;
  }

  stop(): void {
    this.stopped = true;
  }
}

async function measureFaults(context: Context, cluster: Cluster): Promise<void> {
  const { client } = cluster;
  await client.admin.createTopic({ name: TOPIC, queues: QUEUES });
  const load = new SteadyLoad(client);
  try {
    for (let fault = 0; fault < (context.quick ? 1 : FAULTS_PER_ROUND); fault++) {
      for (const signal of ["kill -9", "SIGSTOP"]) {
        await cluster.inSync();
        // The random part spreads the faults over the heartbeats' cycle.
        await sleep(STEADY_MS * (1 + Math.random()));
        const leaders = (await cluster.inSync()).map(({ leader }) => leader!);
        const led = (name: string): number => leaders.filter((leader) => leader === name).length;
        const name = leaders.toSorted((a, b) => led(b) - led(a))[0]!;
        const victim = cluster.process(name);
        const exited = signal === "SIGSTOP" ? victim.freeze() : victim.end("SIGKILL");
        context.record(`sends resume after a leader's ${signal}`, await load.timeToResume(), "ms");
        await exited;
        if (signal === "SIGSTOP") victim.thaw();
        else await cluster.start(name);
      }
    }
  } finally {
    load.stop();
  }
  await load.done;
  const ends = Object.values(await client.admin.findOffsets({ topic: TOPIC, at: "latest" }));
  const stored = ends.reduce((sum, end) => sum + end, 0);
  ensure(stored === load.acknowledged, `${load.acknowledged} sends were acknowledged, and ${stored} stored`);
}

async function fullLoad(client: Client, count: number): Promise<{ send: number; consume: number }> {
  const payloads = new RandomPayloads(BODY_BYTES);
  const run = { topic: TOPIC, count };
  await client.admin.createTopic({ name: TOPIC, queues: 3 * QUEUES });
  const messageOf = (number: number): { body: Uint8Array } => ({ body: payloads.bodyOf(number) });
  const send = await measureSend(client, { ...run, inFlight: IN_FLIGHT, messageOf });
  const consume = await measureConsume(client, { ...run, group: "all", payloads, concurrency: CONCURRENCY });
  return { send: send.perSecond, consume: consume.perSecond };
}

/** Runs `work`, and counts the changes to in-sync sets that the name server announces meanwhile. */
async function countingInSyncChanges<T>(cluster: Cluster, work: () => Promise<T>): Promise<[T, number]> {
  const channel = openChannel(cluster.address);
  const sets = new Map((await cluster.inSync()).map(({ id, inSync }) => [id, inSync.toSorted().join()]));
  let changes = 0;
  let ended = false;
  const message = ({ shards }: WatchClusterResponse): void => {
    for (const { id, inSync } of shards) {
      const set = inSync.toSorted().join();
      if (sets.get(id) !== set) changes++;
      sets.set(id, set);
    }
  };
  channel.serverStream(NameServer.method.watchCluster, {}, { message, end: () => void (ended = true) });
  try {
    const result = await work();
    ensure(!ended, "the stream of changes ended early");
    return [result, changes];
  } finally {
    channel.close();
  }
}

async function compareFullLoad(context: Context): Promise<void> {
  const count = context.quick ? 20_000 : 400_000;
  const three = await Cluster.with(async (cluster: Cluster) => {
    const epochs = async (): Promise<number> => (await cluster.inSync()).reduce((sum, { epoch }) => sum + epoch, 0);
    const before = await epochs();
    const [rates, changes] = await countingInSyncChanges(cluster, () => fullLoad(cluster.client, count));
    context.record("full load: epoch changes", (await epochs()) - before, "changes");
    context.record("full load: in-sync changes", changes, "changes");
    return rates;
  });
  const one = await context.withBroker((broker: Broker) => fullLoad(broker.client, count));
  for (const phase of ["send", "consume"] as const) {
    context.record(`full load: ${phase}, three brokers`, three[phase], "messages/s");
    context.record(`full load: ${phase}, one broker`, one[phase], "messages/s");
    context.record(`full load: ${phase}, share`, three[phase] / one[phase], "of one broker");
  }
}
