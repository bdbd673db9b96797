import { setTimeout } from "node:timers/promises";
import { summarizeLatency } from "../../src/cli/commands/bench/latency.js";
import { measureSend } from "../../src/cli/commands/bench/measure.js";
import { RandomPayloads } from "../../src/cli/commands/bench/payloads.js";
import { type Broker, GANTRY_COMMAND } from "../broker.js";
import { Child } from "../processes.js";
import { CONCURRENCY, type Context, ensure, IN_FLIGHT, type Scenario } from "../scenario.js";
import { formatCount } from "../../src/common/util/count-text.js";

const TOPIC = "orders";
const GROUP = "billing";
const STAGES = 4;
const FAILING_KEY = "failing";
/** One message in this many belongs to a healthy key. */
const HEALTHY_EVERY = 11;
const HEALTHY_KEYS = 1000;
const GREEDY_CONNECTIONS = 100;
const POLITE_PAUSE_MS = 10;
const SDK_URL = new URL("../../src/client/index.js", import.meta.url).href;
/** A process of its own, so that the polite client's latency is the broker's doing. It ends by itself. */
const GREEDY_PROGRAM = `
  const [url, address, connections, lifeMs] = process.argv.slice(1);
  setTimeout(() => process.exit(), Number(lifeMs));
  const { connect } = await import(url);
  const body = Buffer.alloc(64 * 1024, 1);
  const flood = async (producer) => { for (;;) await producer.send("flood", { body }); };
  const producers = Array.from({ length: Number(connections) }, () => connect(address).producer());
  await Promise.all(producers.map((producer) => producer.send("flood", { body })));
  for (const producer of producers) for (let count = 0; count < 64; count++) flood(producer);
  console.log("flooding");`;

export const memory: Scenario = {
  method:
    "First, 1 KiB messages are sent while a group's member and a reader are frozen with SIGSTOP, beside the same with " +
    "no consumer. Then one queue holds 100 B messages of a key whose handler fails, mixed ten to one with 1,000 " +
    "healthy keys; once those are done, the key recovers and must arrive in order. Last, 100 connections each " +
    "keep 4 MiB of sends unanswered, while a polite one sends one small message at a time.",
  run: (context: Context): Promise<void> =>
    context.eachRound(async () => {
      for (const frozen of [false, true]) await context.withBroker((broker) => sendPast(context, broker, frozen));
      await context.withBroker((broker) => failOneKey(context, broker));
      await context.withBroker((broker) => overload(context, broker));
    }),
};

async function sendPast(context: Context, broker: Broker, frozen: boolean): Promise<void> {
  const label = frozen ? "frozen consumers" : "no consumer";
  const stageMiB = context.quick ? 8 : 256;
  const payloads = new RandomPayloads(1024);
  await broker.client.producer().send(TOPIC, { body: "first" });
  const consume = [GANTRY_COMMAND, "consume", TOPIC, "--follow", "--server", broker.address];
  const consumers = frozen ? [new Child(consume), new Child([...consume, "--group", GROUP])] : [];
  try {
    for (const consumer of consumers) await consumer.printed(/first/);
    for (const consumer of consumers) consumer.freeze();
    for (let stage = 1; stage <= STAGES; stage++) {
      await measureSend(broker.client, {
        topic: TOPIC,
        count: stageMiB * 1024,
        inFlight: IN_FLIGHT,
        messageOf: (number: number) => ({ body: payloads.bodyOf(number) }),
      });
      context.record(
        `${label}: broker RSS after ${formatCount(stage * stageMiB)} MiB`,
        broker.process.residentMiB(),
        "MiB",
      );
    }
    context.record(`${label}: broker RSS, peak`, broker.process.peakResidentMiB(), "MiB");
  } finally {
    for (const consumer of consumers) await consumer.end("SIGKILL");
  }
}

async function overload(context: Context, broker: Broker): Promise<void> {
  const [connections, stageMs] = context.quick ? [4, 100] : [GREEDY_CONNECTIONS, 5000];
  const { admin } = broker.client;
  const producer = broker.client.producer();
  const sendPolitely = async (label: string, forMs: number): Promise<void> => {
    const samplesMs: number[] = [];
    for (const endMs = performance.now() + forMs; performance.now() < endMs; await setTimeout(POLITE_PAUSE_MS)) {
      const startedMs = performance.now();
      await producer.send(TOPIC, { body: "polite" });
      samplesMs.push(performance.now() - startedMs);
    }
    const { p50Ms, p99Ms } = summarizeLatency(samplesMs);
    context.record(`${label}: polite send, p50`, p50Ms, "ms");
    context.record(`${label}: polite send, p99`, p99Ms, "ms");
  };
  await admin.createTopic({ name: TOPIC });
  await admin.createTopic({ name: "flood", retentionMs: 1000 });
  await sendPolitely("no overload", stageMs);

  const label = `${connections} greedy connections`;
  const settings = [SDK_URL, broker.address, String(connections), String(STAGES * stageMs + 120_000)];
  const greedy = new Child(["--input-type=module", "--eval", GREEDY_PROGRAM, ...settings]);
  try {
    await greedy.printed(/flooding/);
    const sampleMemory = async (): Promise<void> => {
      for (let stage = 1; stage <= STAGES; stage++) {
        await setTimeout(stageMs);
        context.record(`${label}: broker RSS after ${(stage * stageMs) / 1000} s`, broker.process.residentMiB(), "MiB");
      }
    };
    await Promise.all([sendPolitely(label, STAGES * stageMs), sampleMemory()]);
    context.record(`${label}: broker RSS, peak`, broker.process.peakResidentMiB(), "MiB");
  } finally {
    await greedy.end("SIGKILL");
  }
}

async function failOneKey(context: Context, broker: Broker): Promise<void> {
  const waiting = context.quick ? 20_000 : 1_000_000;
  const healthy = waiting / (HEALTHY_EVERY - 1);
  const record = (name: string, value: number, unit: string): void =>
    context.record(`${formatCount(waiting)} behind a failing key: ${name}`, value, unit);
  const { client } = broker;
  const payloads = new RandomPayloads(100);
  const keyOf = (number: number): string =>
    number % HEALTHY_EVERY === HEALTHY_EVERY - 1 ? `key-${number % HEALTHY_KEYS}` : FAILING_KEY;
  await client.admin.createTopic({ name: TOPIC, queues: 1 });
  await client.admin.createGroup({ name: GROUP, topic: TOPIC, maxAttempts: 10_000, backoffMs: [500] });
  await measureSend(client, {
    topic: TOPIC,
    count: waiting + healthy,
    inFlight: IN_FLIGHT,
    messageOf: (number: number) => ({ body: payloads.bodyOf(number), orderKey: keyOf(number) }),
  });
  // A fresh process, so that the peak below is not that of the sends.
  await broker.crashAndTimeStart("other");
  record("broker RSS before consuming", broker.process.residentMiB(), "MiB");

  const latest = new Map<string, number>();
  let failing = true;
  let left = 0;
  let finish: (problem?: string) => void = () => undefined;
  const options = { topic: TOPIC, group: GROUP, concurrency: CONCURRENCY, onError: () => undefined };
  const consumer = broker.client.consume(options, ({ body, id }) => {
    const number = payloads.numberOf(body);
    const key = keyOf(number);
    if (number <= (latest.get(key) ?? -1)) return finish(`the message ${id} is damaged, repeated or out of order`);
    if (failing && key === FAILING_KEY) {
      if (number > 0) finish(`the message ${id} overtook the failing one`);
      throw new Error("This key fails.");
    }
    latest.set(key, number);
    if (--left === 0) finish();
  });
  const rateOfNext = async (count: number): Promise<number> => {
    const startedMs = performance.now();
    left = count;
    const problem = await Promise.race([
      new Promise<string | undefined>((resolve) => (finish = resolve)),
      consumer.closed,
    ]);
    ensure(!problem, String(problem));
    return (count * 1000) / (performance.now() - startedMs);
  };

  record("the healthy keys flow", await rateOfNext(healthy), "messages/s");
  record("broker RSS once they are done", broker.process.residentMiB(), "MiB");
  failing = false;
  record("the key recovers", await rateOfNext(waiting), "messages/s");
  record("broker RSS, peak", broker.process.peakResidentMiB(), "MiB");
}
