#!/usr/bin/env node
// This file is CommonJS so that it can size Node's thread pool. Loading an ES module would already start the pool.

// Name look-ups may hold half of the pool for seconds, and reads take a quarter. With the default of four threads, writes
// to the logs could be left waiting.
process.env.UV_THREADPOOL_SIZE ??= "64";

/** A command that never finished must not exit with success. Node gives an unfinished ES module this same code. */
function reportUnfinished(): void {
  process.exitCode ||= 13;
}

process.once("beforeExit", reportUnfinished);
void import("./main.js").then(() => process.off("beforeExit", reportUnfinished));
