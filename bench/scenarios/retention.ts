import { setTimeout as sleep } from "node:timers/promises";
import { RandomPayloads } from "../../src/cli/commands/bench/payloads.js";
import type { Broker } from "../broker.js";
import { type Context, ensure, type Scenario } from "../scenario.js";

const BODY_BYTES = 1024;
const TICK_MS = 100;
const PERIODS = 6;
const FULL = { seconds: 120, retentionMs: 5000, busyPerTick: 2048, serveFlags: [] };
const QUICK = { seconds: 6, retentionMs: 500, busyPerTick: 256, serveFlags: ["--segment-size", "1MiB"] };

export const retention: Scenario = {
  method:
    "A topic with 5 s of retention takes 20 MiB a second, while a topic that is kept for ever takes ten messages a " +
    "second, so that every segment holds some of both. Disk use is the most that the data directory took in each period.",
  run(context: Context): Promise<void> {
    const scale = context.quick ? QUICK : FULL;
    return context.eachRound(() => context.withBroker((broker) => measure(context, broker, scale), scale.serveFlags));
  },
};

async function measure(context: Context, broker: Broker, scale: typeof QUICK): Promise<void> {
  const { client } = broker;
  const payloads = new RandomPayloads(BODY_BYTES);
  const producer = client.producer();
  await client.admin.createTopic({ name: "kept", queues: 1, retentionMs: 0 });
  await client.admin.createTopic({ name: "busy", retentionMs: scale.retentionMs });

  const periodSeconds = scale.seconds / PERIODS;
  const startedMs = performance.now();
  let ticks = 0;
  for (let period = 1; period <= PERIODS; period++) {
    let peakMiB = 0;
    while (performance.now() - startedMs < period * periodSeconds * 1000) {
      const busy = Array.from({ length: scale.busyPerTick }, (_, index) =>
        producer.send("busy", { body: payloads.bodyOf(index) }),
      );
      await Promise.all([...busy, producer.send("kept", { body: payloads.bodyOf(ticks++) })]);
      peakMiB = Math.max(peakMiB, broker.diskMiB());
      await sleep(Math.max(0, startedMs + ticks * TICK_MS - performance.now()));
    }
    context.record(`disk, ${(period - 1) * periodSeconds} to ${period * periodSeconds} s`, peakMiB, "MiB");
  }
  context.record("sent in all", (ticks * (scale.busyPerTick + 1) * BODY_BYTES) / 2 ** 20, "MiB");
  context.record("broker RSS, peak", broker.process.peakResidentMiB(), "MiB");

  let kept = 0;
  for await (const { offset, body } of client.read({ topic: "kept" })) {
    ensure(offset === kept && payloads.numberOf(body) === kept, `the kept message ${kept} has changed`);
    kept++;
  }
  ensure(kept === ticks, `${kept} of ${ticks} kept messages are left`);
}
