import { runBench } from "../../src/cli/commands/bench/run-bench.js";
import type { Broker } from "../broker.js";
import { measureCeiling } from "../ceiling/measure.js";
import { CONCURRENCY, type Context, formatBodySize, IN_FLIGHT, type Scenario } from "../scenario.js";

const SIZES = [
  { bodyBytes: 1024, messages: 500_000 },
  { bodyBytes: 100, messages: 1_000_000 },
];

export const ceiling: Scenario = {
  method:
    "`gantry bench` (incompressible bodies, 8 queues, one `send` call and one handler call for each message) beside " +
    "bare grpc-js moving 128 KiB frames to a file and back. Both sync before they answer. A share compares one round.",
  run: (context: Context): Promise<void> =>
    context.eachRound(async () => {
      for (const { bodyBytes, messages } of SIZES) await compare(context, bodyBytes, context.quick ? 10_000 : messages);
    }),
};

async function compare(context: Context, bodyBytes: number, messages: number): Promise<void> {
  const record = (name: string, value: number, unit: string): void =>
    context.record(`${formatBodySize(bodyBytes)}: ${name}`, value, unit);
  const singles = context.quick ? 100 : 3000;
  const limit = await measureCeiling(bodyBytes, messages, singles);

  await context.withBroker(async (broker: Broker) => {
    const idleMiB = broker.process.residentMiB();
    const cpuAtStartOf = new Map<string, { broker: number; client: number }>();
    const onPhase = (phase: string): void => {
      const { user, system } = process.cpuUsage();
      cpuAtStartOf.set(phase, { broker: broker.process.cpuMs() * 1000, client: user + system });
    };
    const settings = {
      messages,
      bodyBytes,
      singles,
      realistic: false,
      topics: 1,
      queues: 8,
      keys: 0,
      inFlight: IN_FLIGHT,
      concurrency: CONCURRENCY,
    };
    const { send, consume, oneAtATime, endToEnd } = await runBench(broker.client, settings, { onPhase });

    for (const [name, { perSecond }, ceilingPerSecond] of [
      ["send", send, limit.send],
      ["consume", consume, limit.read],
      ["one at a time", oneAtATime, limit.oneAtATime],
    ] as const) {
      record(`${name}, Gantry`, perSecond, "messages/s");
      record(`${name}, ceiling`, ceilingPerSecond, "messages/s");
      record(`${name}, share`, perSecond / ceilingPerSecond, "of the ceiling");
    }
    for (const [name, latency] of [
      ["send under load", send.latency],
      ["one at a time", oneAtATime.latency],
      ["end to end", endToEnd],
    ] as const) {
      record(`${name}, p50`, latency.p50Ms, "ms");
      record(`${name}, p99`, latency.p99Ms, "ms");
    }
    for (const [phase, next] of [
      ["send", "consume"],
      ["consume", "one at a time"],
    ] as const) {
      for (const side of ["broker", "client"] as const) {
        const microseconds = (cpuAtStartOf.get(next)?.[side] ?? NaN) - (cpuAtStartOf.get(phase)?.[side] ?? NaN);
        record(`${phase}, ${side} CPU`, microseconds / messages, "µs/message");
      }
    }
    record("broker RSS, idle", idleMiB, "MiB");
    record("broker RSS, peak", broker.process.peakResidentMiB(), "MiB");
  });
}
