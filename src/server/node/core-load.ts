import { performance } from "node:perf_hooks";
import type { Clock } from "../../common/util/clock.js";

const SAMPLE_MS = 5000;
const BUSY_SAMPLES = 2;
/** The event loop had work for this share of the time. */
const BUSY_SHARE = 0.9;
/** A process that got less of a core than this waits for the machine, and more workers would not help it. */
const CPU_SHARE = 0.6;

/** Totals since the start, in milliseconds. */
export interface CoreUse {
  readonly activeMs: number;
  readonly cpuMs: number;
}

function readCoreUse(): CoreUse {
  const { user, system } = process.cpuUsage();
  return { activeMs: performance.eventLoopUtilization().active, cpuMs: (user + system) / 1000 };
}

/** Returns a function that says whether the main thread limits the server. It never stops, so not for an embedded one. */
export function watchCoreLoad(clock: Clock, read: () => CoreUse = readCoreUse): () => boolean {
  let busySamples = 0;
  const sample = (): void => {
    const [startedMs, before] = [clock.monotonicMs(), read()];
    clock.after(SAMPLE_MS, (): void => {
      const [spanMs, { activeMs, cpuMs }] = [clock.monotonicMs() - startedMs, read()];
      const isBusy = activeMs - before.activeMs >= BUSY_SHARE * spanMs && cpuMs - before.cpuMs >= CPU_SHARE * spanMs;
      busySamples = isBusy ? busySamples + 1 : 0;
      sample();
    });
  };
  sample();
  return (): boolean => busySamples >= BUSY_SAMPLES;
}
