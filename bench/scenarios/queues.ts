import { measureConsume, measureSend, type Rate } from "../../src/cli/commands/bench/measure.js";
import { RandomPayloads } from "../../src/cli/commands/bench/payloads.js";
import type { OutgoingMessage } from "../../src/client/index.js";
import type { Broker } from "../broker.js";
import { type Cost, withCost } from "../cpu.js";
import { CONCURRENCY, type Context, IN_FLIGHT, type Scenario } from "../scenario.js";
import { formatCount } from "../../src/common/util/count-text.js";

const FEW = 8;
const MANY = 10_000;
const KEYS = 100_000;
const PHASES = ["send", "consume"] as const;

type Result = Record<(typeof PHASES)[number], Rate & Cost>;

export const queues: Scenario = {
  method:
    "Messages of 1 KiB go to a topic of 8 queues or of 10,000, and one member drains it. Each case has a fresh broker " +
    "and a warm-up of a fifth as many messages. Keyed messages take 100,000 order keys in turn, so with 10,000 queues " +
    "nearly every message of a frame has a queue to itself.",
  run: (context: Context): Promise<void> =>
    context.eachRound(async () => {
      for (const keys of [0, KEYS]) await compare(context, keys);
    }),
};

async function compare(context: Context, keys: number): Promise<void> {
  const count = context.quick ? 10_000 : 500_000;
  const kind = keys > 0 ? "keyed" : "unkeyed";
  const measureWith = async (queueCount: number): Promise<Result> => {
    const result = await context.withBroker(async (broker: Broker) => {
      if (!context.quick) await sendAndConsume(broker, "warm-up", queueCount, keys, count / 5);
      return sendAndConsume(broker, "measured", queueCount, keys, count);
    });
    for (const phase of PHASES) {
      const name = `${kind} ${phase}, ${formatCount(queueCount)} queues`;
      context.record(name, result[phase].perSecond, "messages/s");
      context.record(`${name}, broker CPU`, result[phase].brokerMicroseconds, "µs/message");
      context.record(`${name}, client CPU`, result[phase].clientMicroseconds, "µs/message");
    }
    return result;
  };
  const [few, many] = [await measureWith(FEW), await measureWith(MANY)];
  for (const phase of PHASES) {
    context.record(`${kind} ${phase}, share`, many[phase].perSecond / few[phase].perSecond, `of ${FEW} queues`);
  }
}

async function sendAndConsume(
  broker: Broker,
  topic: string,
  queueCount: number,
  keys: number,
  count: number,
): Promise<Result> {
  const { client } = broker;
  const payloads = new RandomPayloads(1024);
  const messageOf = (number: number): OutgoingMessage =>
    keys > 0 ? { body: payloads.bodyOf(number), orderKey: `key-${number % keys}` } : { body: payloads.bodyOf(number) };
  await client.admin.createTopic({ name: topic, queues: queueCount });
  await client.admin.createGroup({ name: "bench", topic });
  const drain = { topic, group: "bench", count, payloads, concurrency: CONCURRENCY, sequences: keys };
  return {
    send: await withCost(broker, count, () => measureSend(client, { topic, count, inFlight: IN_FLIGHT, messageOf })),
    consume: await withCost(broker, count, () => measureConsume(client, drain)),
  };
}
