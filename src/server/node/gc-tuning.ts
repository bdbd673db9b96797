import { setFlagsFromString } from "node:v8";

const SETTINGS: Readonly<Record<string, string>> = {
  // V8 counts buffers against the heap's limit, and keeps that limit close to a heap as small as a broker's. Frames
  // that are garbage within milliseconds then start one full collection after another.
  "heap-growing-percent": "--heap-growing-percent=200",
  // Once V8 puts a part of each call straight into the old generation, that part keeps the whole call alive, and minor
  // collections take three times as long.
  "allocation-site-pretenuring": "--no-allocation-site-pretenuring",
};

/** For a process that is all Gantry's. What Node was started with stands. */
export function tuneGarbageCollector(): void {
  const given = process.execArgv.join(" ").replaceAll("_", "-");
  for (const [name, flag] of Object.entries(SETTINGS)) if (!given.includes(name)) setFlagsFromString(flag);
}
