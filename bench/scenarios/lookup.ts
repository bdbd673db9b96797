import { randomInt } from "node:crypto";
import { summarizeLatency } from "../../src/cli/commands/bench/latency.js";
import { measureSend } from "../../src/cli/commands/bench/measure.js";
import { RandomPayloads } from "../../src/cli/commands/bench/payloads.js";
import type { FindQuery, Receipt } from "../../src/client/index.js";
import type { Broker } from "../broker.js";
import { type Context, ensure, IN_FLIGHT, type Scenario } from "../scenario.js";
import { formatCount } from "../../src/common/util/count-text.js";

const TOPIC = "orders";
/** Takes the sends before and after each kill, so that the topic above keeps its size. */
const OTHER_TOPIC = "other";
const MESSAGES_PER_ORDER = 4;
const RECEIPTS_KEPT = 50_000;
const WARM_UP_LOOKUPS = 100;

const payloads = new RandomPayloads(100);
const orderOf = (number: number): number => Math.floor(number / MESSAGES_PER_ORDER);

interface Target {
  number: number;
  receipt: Receipt;
}

/** Each gives a query, and the numbers of the messages that it must find. */
const LOOKUPS: Record<string, (target: Target) => [Omit<FindQuery, "topic">, number[]]> = {
  offset: ({ number, receipt: { queue, offset } }: Target) => [{ queue, offset }, [number]],
  id: ({ number, receipt: { id } }: Target) => [{ id }, [number]],
  "lookup key": ({ number }: Target) => [{ lookupKey: `invoice-${number}` }, [number]],
  "order key": ({ number }: Target) => [
    { orderKey: `order-${orderOf(number)}` },
    Array.from({ length: MESSAGES_PER_ORDER }, (_, index) => orderOf(number) * MESSAGES_PER_ORDER + index),
  ],
  "absent key": ({ number }: Target) => [{ lookupKey: `absent-${number}` }, []],
};

export const lookup: Scenario = {
  method:
    "Messages of 100 B, each with a lookup key of its own and an order key that four share. Each round sends some " +
    "more, kills the broker with SIGKILL, times its start until a send is acknowledged, and looks random messages up " +
    "one at a time through the SDK: 2,000 of each kind while the code is still being compiled, then as many again. " +
    "The page cache is not emptied, but most of the log was written past it.",
  async run(context: Context): Promise<void> {
    for (const count of context.quick ? [10_000, 40_000] : [1_000_000, 10_000_000]) {
      await context.withBroker(async (broker: Broker) => {
        const record = (name: string, value: number, unit: string): void =>
          context.record(`${formatCount(count)} stored: ${name}`, value, unit);
        const targets = await fill(broker, count, record);
        await context.eachRound(() => measureRound(context, broker, targets, record));
      });
    }
  },
};

async function fill(broker: Broker, count: number, record: Context["record"]): Promise<Target[]> {
  const stride = Math.ceil(count / RECEIPTS_KEPT) | 1;
  const targets: Target[] = [];
  for (const name of [TOPIC, OTHER_TOPIC]) await broker.client.admin.createTopic({ name });
  const { perSecond } = await measureSend(broker.client, {
    topic: TOPIC,
    count,
    inFlight: IN_FLIGHT,
    messageOf: (number: number) => ({
      body: payloads.bodyOf(number),
      orderKey: `order-${orderOf(number)}`,
      lookupKeys: [`invoice-${number}`],
    }),
    onReceipt(number: number, receipt: Receipt): void {
      if (number % stride === 0) targets.push({ number, receipt });
    },
  });
  record("filling (once)", perSecond, "messages/s");
  record("broker RSS, peak while filling (once)", broker.process.peakResidentMiB(), "MiB");
  record("disk (once)", broker.diskMiB(), "MiB");
  return targets;
}

async function measureRound(
  context: Context,
  broker: Broker,
  targets: Target[],
  record: Context["record"],
): Promise<void> {
  // So that the kill finds a tail to replay, of another length each time.
  await measureSend(broker.client, {
    topic: OTHER_TOPIC,
    count: context.quick ? 1000 : randomInt(20_000, 100_000),
    inFlight: IN_FLIGHT,
    messageOf: (number: number) => ({ body: payloads.bodyOf(number), lookupKeys: [`other-${number}`] }),
  });
  record("ready after kill -9", await broker.crashAndTimeStart(OTHER_TOPIC), "ms");
  record("broker RSS after that start", broker.process.residentMiB(), "MiB");

  for (const pass of ["just started", "warm"]) {
    await measureLookups(context, broker, targets, (name, value, unit) => record(`${pass}, ${name}`, value, unit));
  }
  record("broker RSS after the lookups", broker.process.residentMiB(), "MiB");
}

async function measureLookups(
  context: Context,
  broker: Broker,
  targets: Target[],
  record: Context["record"],
): Promise<void> {
  for (const [by, lookupOf] of Object.entries(LOOKUPS)) {
    const samplesMs: number[] = [];
    while (samplesMs.length < WARM_UP_LOOKUPS + (context.quick ? 20 : 2000)) {
      const [query, expected] = lookupOf(targets[randomInt(targets.length)] as Target);
      const found: number[] = [];
      const startedMs = performance.now();
      for await (const { message } of broker.client.admin.findMessages({ topic: TOPIC, ...query })) {
        found.push(payloads.numberOf(message.body));
      }
      samplesMs.push(performance.now() - startedMs);
      ensure(found.join() === expected.join(), `${JSON.stringify(query)} found [${found}], not [${expected}]`);
    }
    const { p50Ms, p99Ms } = summarizeLatency(samplesMs.slice(WARM_UP_LOOKUPS));
    record(`by ${by}, p50`, p50Ms, "ms");
    record(`by ${by}, p99`, p99Ms, "ms");
  }
}
