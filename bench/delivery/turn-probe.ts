// Loaded into a broker with --import. On SIGUSR2 it prints the longest turn of the event loop since the last such signal.
import { monitorEventLoopDelay } from "node:perf_hooks";

const RESOLUTION_MS = 5;

const delays = monitorEventLoopDelay({ resolution: RESOLUTION_MS });
let reports = 0;
delays.enable();
process.on("SIGUSR2", () => {
  console.log(`Longest turn ${++reports}: ${Math.max(0, delays.max / 1e6 - RESOLUTION_MS)} ms`);
  delays.reset();
});
