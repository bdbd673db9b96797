#!/usr/bin/env node
// Node starts its pool of threads at the first use, and loading an ES module is one. So the command starts as CommonJS.

// Name look-ups may hold half of the pool for seconds, and reads take a quarter. Of the default four threads, that could
// leave the logs none.
process.env.UV_THREADPOOL_SIZE ??= "64";

/** As Node does for an ES module, so that a command that never finished does not exit with success. */
function reportUnfinished(): void {
  process.exitCode ||= 13;
}

process.once("beforeExit", reportUnfinished);
void import("./main.js").then(() => process.off("beforeExit", reportUnfinished));
