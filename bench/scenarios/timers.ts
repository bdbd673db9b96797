import { summarizeLatency } from "../../src/cli/commands/bench/latency.js";
import { measureSend } from "../../src/cli/commands/bench/measure.js";
import { RandomPayloads } from "../../src/cli/commands/bench/payloads.js";
import type { Broker } from "../broker.js";
import { type Context, ensure, IN_FLIGHT, type Scenario } from "../scenario.js";
import { formatCount } from "../../src/common/util/count-text.js";

const HOUR_MS = 3_600_000;
/** Time enough to send them all before the first is due. */
const LEAD_MS = 1000;
const SPACING_MS = 23;

export const timers: Scenario = {
  method:
    "Delayed messages of 100 B wait, due in random order over a day. The broker is then killed with SIGKILL and its " +
    "start timed until a send is acknowledged. Lateness runs from the due time to the handler, for messages 23 ms apart.",
  run: (context: Context): Promise<void> =>
    context.eachRound(async () => {
      for (const pending of [0, context.quick ? 20_000 : 1_000_000]) {
        await context.withBroker((broker: Broker) => measure(context, broker, pending));
      }
    }),
};

async function measure(context: Context, broker: Broker, pending: number): Promise<void> {
  const record = (name: string, value: number, unit: string): void =>
    context.record(`${formatCount(pending)} pending: ${name}`, value, unit);
  const payloads = new RandomPayloads(100);
  for (const name of ["later", "soon"]) await broker.client.admin.createTopic({ name });
  if (pending > 0) {
    const { perSecond } = await measureSend(broker.client, {
      topic: "later",
      count: pending,
      inFlight: IN_FLIGHT,
      messageOf: (number: number) => ({
        body: payloads.bodyOf(number),
        delayMs: HOUR_MS + Math.floor(Math.random() * 24 * HOUR_MS),
      }),
    });
    record("scheduling", perSecond, "messages/s");
  }
  record("broker RSS before the kill", broker.process.residentMiB(), "MiB");
  record("ready after kill -9", await broker.crashAndTimeStart("later"), "ms");
  record("broker RSS after that start", broker.process.residentMiB(), "MiB");

  const { p50Ms, p99Ms, maxMs } = summarizeLatency(await measureLateness(broker, context.quick ? 20 : 400));
  record("lateness, p50", p50Ms, "ms");
  record("lateness, p99", p99Ms, "ms");
  record("lateness, most", maxMs, "ms");
  record("broker RSS at the end", broker.process.residentMiB(), "MiB");

  const { delayed } = (await broker.client.admin.describeTopic("later")).status;
  ensure(delayed === pending, `${delayed} of ${pending} delayed messages are left`);
}

async function measureLateness({ client }: Broker, count: number): Promise<number[]> {
  const latenessMs = new Map<string, number>();
  const consumer = client.consume({ topic: "soon", group: "waiting", concurrency: 16, limit: count }, (message) => {
    latenessMs.set(message.id, Date.now() - (message.deliverAt?.getTime() ?? NaN));
  });
  await consumer.ready;
  const producer = client.producer();
  const firstDueMs = Date.now() + LEAD_MS;
  await Promise.all(
    Array.from({ length: count }, (_, index) =>
      producer.send("soon", { body: "due", deliverAt: new Date(firstDueMs + index * SPACING_MS) }),
    ),
  );
  await consumer.closed;
  const samplesMs = [...latenessMs.values()];
  ensure(samplesMs.length === count, "a delayed message came twice");
  ensure(Math.min(...samplesMs) >= 0, "a delayed message came early");
  return samplesMs;
}
