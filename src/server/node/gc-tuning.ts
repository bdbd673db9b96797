import { constants, type NodeGCPerformanceDetail, type PerformanceEntry, PerformanceObserver } from "node:perf_hooks";
import { getHeapSpaceStatistics, setFlagsFromString } from "node:v8";

/** About how much garbage the old generation may gather between full collections. */
const HEADROOM_BYTES = 48 * 1024 * 1024;
const GROWTH_PERCENT = { min: 50, max: 200 };

const SETTINGS: Readonly<Record<string, string>> = {
  // V8 counts buffers against the heap's limit, and keeps that limit close to a heap as small as a broker's. Frames
  // that are garbage within milliseconds then start one full collection after another.
  "heap-growing-percent": `--heap-growing-percent=${GROWTH_PERCENT.max}`,
  // Once V8 puts a part of each call straight into the old generation, that part keeps the whole call alive, and minor
  // collections take three times as long.
  "allocation-site-pretenuring": "--no-allocation-site-pretenuring",
};

/** Affects the whole process, so not for an embedded server. Flags that Node was started with are left as they are. */
export function tuneGarbageCollector(): void {
  const given = process.execArgv.join(" ").replaceAll("_", "-");
  for (const [name, flag] of Object.entries(SETTINGS)) if (!given.includes(name)) setFlagsFromString(flag);
  if (!given.includes("heap-growing-percent")) limitGrowthOfLargeHeaps();
}

/** A broker with thousands of consumers has a large heap, which must not triple. */
function limitGrowthOfLargeHeaps(): void {
  new PerformanceObserver((entries): void => {
    const kinds = entries
      .getEntries()
      .map((entry) => (entry as PerformanceEntry & { detail: NodeGCPerformanceDetail }).detail.kind);
    if (!kinds.includes(constants.NODE_PERFORMANCE_GC_MAJOR)) return;
    const liveBytes = getHeapSpaceStatistics().find((space) => space.space_name === "old_space")!.space_used_size;
    const percent = Math.max(GROWTH_PERCENT.min, Math.min((100 * HEADROOM_BYTES) / liveBytes, GROWTH_PERCENT.max));
    setFlagsFromString(`--heap-growing-percent=${Math.round(percent)}`);
  }).observe({ entryTypes: ["gc"] });
}
