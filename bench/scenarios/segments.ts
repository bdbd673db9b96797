import { randomInt } from "node:crypto";
import { readdirSync, statSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { summarizeLatency } from "../../src/cli/commands/bench/latency.js";
import { formatCount } from "../../src/common/util/count-text.js";
import { Broker, TURN_PROBE, turnReader } from "../broker.js";
import { addSegments, keyOf, MESSAGES_PER_SEGMENT } from "../scale/many-segments.js";
import { type Context, ensure, type Scenario } from "../scenario.js";

const TOPICS = Array.from({ length: 100 }, (_, number) => `topic-${number}`);
const WARM_UP_LOOKUPS = 1000;
const BODY: Buffer = Buffer.alloc(1024 * 1024);
/** In MiB: enough for a snapshot to fall due. */
const SENT_BODIES = 48;

type Recorder = Context["record"];

export const segments: Scenario = {
  method:
    "A shard of 100 topics whose log has very many segments of 8 KiB, each with ten messages that have lookup keys. " +
    "The files are written directly, and served by a real broker. Each round kills it with SIGKILL and times its " +
    "start until a send is acknowledged, lets it idle for 25 s, measures the next 25 s (the scrub runs), and looks up 2,000 random keys one at a time. " +
    "It is then started with a probe of its event loop, and sent enough for a snapshot. The page cache is not emptied.",
  async run(context: Context): Promise<void> {
    for (const count of context.quick ? [200, 2000] : [10_000, 100_000]) {
      const record: Recorder = (name, value, unit) =>
        context.record(`${formatCount(count)} segments: ${name}`, value, unit);
      await Broker.with({ nodeFlags: [] }, async (broker: Broker) => {
        await Promise.all(TOPICS.map((name) => broker.client.admin.createTopic({ name, queues: 1 })));
        const shard = join(broker.data, "shards", "0");
        await broker.restart([], () => addSegments(shard, TOPICS, count));
        await context.eachRound(async () => {
          await measureRest(context, broker, count, record);
          await measureTurns(broker, record);
          const snapshot = readdirSync(shard).findLast((name) => name.endsWith(".snapshot"))!;
          record("snapshot", statSync(join(shard, snapshot)).size / 1024, "KiB");
          await broker.restart([]);
        });
      });
    }
  },
};

async function measureRest({ quick }: Context, broker: Broker, count: number, record: Recorder): Promise<void> {
  record("ready after kill -9", await broker.crashAndTimeStart(TOPICS[0]!), "ms");
  record("broker CPU for that start", broker.process.cpuMs(), "ms");
  const idleMs = quick ? 500 : 25_000;
  // For the first 20 s, V8 compiles and gives back the memory that the start took.
  await sleep(idleMs);
  const cpuMs = broker.process.cpuMs();
  await sleep(idleMs);
  record("idle", (100 * (broker.process.cpuMs() - cpuMs)) / idleMs, "% of a core");
  record("broker RSS when idle", broker.process.residentMiB(), "MiB");

  const samplesMs: number[] = [];
  while (samplesMs.length < (quick ? 50 : WARM_UP_LOOKUPS + 2000)) {
    const number = randomInt(count * MESSAGES_PER_SEGMENT);
    const query = { topic: TOPICS[number % TOPICS.length]!, lookupKey: keyOf(number) };
    const found: string[] = [];
    const startedMs = performance.now();
    for await (const { message } of broker.client.admin.findMessages(query)) found.push(...message.lookupKeys);
    samplesMs.push(performance.now() - startedMs);
    ensure(found.join() === query.lookupKey, `${query.lookupKey} found [${found}]`);
  }
  const { p50Ms, p99Ms } = summarizeLatency(samplesMs.slice(quick ? 0 : WARM_UP_LOOKUPS));
  record("lookup, p50", p50Ms, "ms");
  record("lookup, p99", p99Ms, "ms");
  record("broker RSS, peak", broker.process.peakResidentMiB(), "MiB");
  record("open files after the lookups", broker.process.openFiles(), "files");
}

async function measureTurns(broker: Broker, record: Recorder): Promise<void> {
  await broker.restart(["--import", TURN_PROBE]);
  const longestTurnMs = turnReader(broker.process);
  const producer = broker.client.producer();
  await producer.send(TOPICS[0]!, { body: "ready" });
  await longestTurnMs();
  for (let sent = 0; sent < SENT_BODIES; sent++) await producer.send(TOPICS[0]!, { body: BODY });
  await sleep(2500);
  record("longest turn", await longestTurnMs(), "ms");
}
