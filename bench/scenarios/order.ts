import { measureConsume, measureSend } from "../../src/cli/commands/bench/measure.js";
import { RandomPayloads } from "../../src/cli/commands/bench/payloads.js";
import type { GroupOrder } from "../../src/client/index.js";
import type { Broker } from "../broker.js";
import { CONCURRENCY, type Context, formatBodySize, IN_FLIGHT, type Scenario } from "../scenario.js";

const KEYS = 10_000;
const CASES = [
  { label: "one queue", order: "queue", queues: 1, sequences: 1 },
  { label: "10,000 keys", order: "key", queues: 8, sequences: KEYS },
] as const;

export const order: Scenario = {
  method:
    "One member drains a backlog whose messages take 10,000 order keys in turn, once in order and once unordered, " +
    "after one unmeasured pass of each. The handler checks each body, and the order.",
  run: (context: Context): Promise<void> =>
    context.eachRound(async () => {
      for (const bodyBytes of [1024, 100]) {
        await context.withBroker(async (broker: Broker) => {
          for (const which of CASES) await compare(context, broker, bodyBytes, which);
        });
      }
    }),
};

async function compare(
  context: Context,
  { client }: Broker,
  bodyBytes: number,
  { label, order, queues, sequences }: (typeof CASES)[number],
): Promise<void> {
  const count = context.quick ? 2 * KEYS : 300_000;
  const topic = `in-${order}-order`;
  const payloads = new RandomPayloads(bodyBytes);
  await client.admin.createTopic({ name: topic, queues });
  await measureSend(client, {
    topic,
    count,
    inFlight: IN_FLIGHT,
    messageOf: (number: number) => ({ body: payloads.bodyOf(number), orderKey: `key-${number % KEYS}` }),
  });

  let groups = 0;
  const drain = async (order: GroupOrder): Promise<number> => {
    const group = `group-${groups++}`;
    await client.admin.createGroup({ name: group, topic, order });
    const run = {
      topic,
      group,
      count,
      payloads,
      concurrency: CONCURRENCY,
      sequences: order === "none" ? 0 : sequences,
    };
    return (await measureConsume(client, run)).perSecond;
  };
  if (!context.quick) for (const warmUp of ["none", order] as const) await drain(warmUp);
  const unordered = await drain("none");
  const ordered = await drain(order);

  const name = `${formatBodySize(bodyBytes)}, ${label}`;
  context.record(`${name}: in ${order} order`, ordered, "messages/s");
  context.record(`${name}: unordered`, unordered, "messages/s");
  context.record(`${name}: share`, ordered / unordered, "of unordered");
}
