import { setTimeout as sleep } from "node:timers/promises";
import { RandomPayloads } from "../../src/cli/commands/bench/payloads.js";
import type { Delivery } from "../../src/client/index.js";
import type { Broker } from "../broker.js";
import { CONCURRENCY, type Context, ensure, IN_FLIGHT, type Scenario } from "../scenario.js";

const TOPIC = "soak";
const KEYS = 10_000;
/** Senders pause while the member is this far behind, since retention keeps what a group has not read. */
const BACKLOG_MAX = 200_000;
const LOOK_MS = 250;
const FULL = { periodMs: 60_000, idleMs: 5000, retentionMs: 3000 };
const QUICK = { periodMs: 1000, idleMs: 0, retentionMs: 500 };

export const soak: Scenario = {
  method:
    "Messages of 1 KiB over 10,000 order keys are sent and consumed at once, as fast as they go, in a topic with 3 s " +
    "of retention. Memory and disk use are the most seen in each minute, looking four times a second. It has one round.",
  run: (context: Context): Promise<void> => context.withBroker((broker: Broker) => measure(context, broker)),
};

async function measure(context: Context, broker: Broker): Promise<void> {
  const { client } = broker;
  const { periodMs, idleMs, retentionMs } = context.quick ? QUICK : FULL;
  await sleep(idleMs);
  context.record("broker RSS, idle", broker.process.residentMiB(), "MiB");
  await client.admin.createTopic({ name: TOPIC, retentionMs });
  await client.admin.createGroup({ name: "bench", topic: TOPIC });

  const payloads = new RandomPayloads(1024);
  /** Each key's messages must come in order with none left out. A redelivery may step back. */
  const expected = Uint32Array.from({ length: KEYS }, (_: unknown, key: number): number => key);
  let [sent, consumed, sending, intact] = [0, 0, true, true];
  const consumer = client.consume({ topic: TOPIC, group: "bench", concurrency: CONCURRENCY }, ({ body }: Delivery) => {
    const number = payloads.numberOf(body);
    if (number < 0 || number > expected[number % KEYS]!) intact = false;
    if (number !== expected[number % KEYS]) return;
    expected[number % KEYS] = number + KEYS;
    consumed++;
  });
  const producer = client.producer();
  const send = async (): Promise<void> => {
    while (sending) {
      if (sent - consumed >= BACKLOG_MAX) await sleep(LOOK_MS);
      else await producer.send(TOPIC, { body: payloads.bodyOf(sent), orderKey: `key-${sent++ % KEYS}` });
    }
  };
  const senders = Promise.all(Array.from({ length: IN_FLIGHT }, send));
  const failed = Promise.race([senders, consumer.closed]);
  const watch = async (): Promise<void> => {
    for (let minute = 1; minute <= context.minutes; minute++) {
      const [startedMs, consumedBefore] = [performance.now(), consumed];
      let [residentMiB, diskMiB] = [0, 0];
      while (sending && performance.now() - startedMs < periodMs) {
        await sleep(LOOK_MS);
        ensure(intact, "a message came changed or out of order");
        residentMiB = Math.max(residentMiB, broker.process.residentMiB());
        diskMiB = Math.max(diskMiB, broker.diskMiB());
      }
      const perSecond = ((consumed - consumedBefore) * 1000) / (performance.now() - startedMs);
      context.record(`minute ${minute}: broker RSS`, residentMiB, "MiB");
      context.record(`minute ${minute}: disk`, diskMiB, "MiB");
      context.record(`minute ${minute}: sent and consumed`, perSecond, "messages/s");
    }
  };
  try {
    await Promise.race([watch(), failed]);
  } finally {
    sending = false;
  }
  await senders;
  while (intact && consumed < sent) await sleep(LOOK_MS);
  ensure(intact, "a message came changed or out of order");
  await consumer.close();
  context.record("broker RSS, peak", broker.process.peakResidentMiB(), "MiB");
}
