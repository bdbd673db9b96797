import { setFlagsFromString } from "node:v8";

const FLAG = "--heap-growing-percent";

/**
 * V8 counts buffers against the heap's limit, and keeps that limit close to a heap as small as a broker's. Frames that
 * are garbage within milliseconds then start one full collection after another. This lets the heap triple first.
 */
export function allowHeapGrowth(): void {
  if (!process.execArgv.some((argument: string): boolean => argument.replaceAll("_", "-").startsWith(FLAG))) {
    setFlagsFromString(`${FLAG}=200`);
  }
}
