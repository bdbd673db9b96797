import { type Cell, table } from "../../output/output.js";
import type { Latency } from "./latency.js";
import type { BenchResult } from "./run-bench.js";
import { counted } from "../../../common/util/count-text.js";

function formatMs(milliseconds: number): string {
  return `${milliseconds.toFixed(2)} ms`;
}

function row(name: string, perSecond?: number, latency?: Latency): Cell[] {
  const percentiles = [latency?.p50Ms, latency?.p99Ms, latency?.p999Ms, latency?.maxMs];
  return [
    name,
    perSecond === undefined ? undefined : Math.round(perSecond),
    ...percentiles.map((value?: number): Cell => (value === undefined ? undefined : formatMs(value))),
  ];
}

export function formatResult({ settings, send, consume, oneAtATime, endToEnd }: BenchResult): string[] {
  const again = consume.redelivered > 0 ? ` ${counted(consume.redelivered, "message")} came a second time.` : "";
  return [
    ...table(
      ["", "MESSAGES/S", "P50", "P99", "P99.9", "MAX"],
      [
        row(`Send, ${settings.inFlight} in flight`, send.perSecond, send.latency),
        row("Consume and acknowledge", consume.perSecond),
        row("Send, one at a time", oneAtATime.perSecond, oneAtATime.latency),
        row("Send to handler, one at a time", undefined, endToEnd),
      ],
    ),
    "",
    `What was consumed is what was sent, byte for byte.${again}`,
  ];
}
