// Loaded into a broker with --import. On SIGUSR2 it prints the longest turn of the event loop since the last such signal,
// which is how late a timer ran.
const INTERVAL_MS = 5;

let lastMs = performance.now();
let longestMs = 0;
let reports = 0;

function tick(): void {
  const beforeMs = lastMs;
  lastMs = performance.now();
  longestMs = Math.max(longestMs, lastMs - beforeMs - INTERVAL_MS);
}

setInterval(tick, INTERVAL_MS).unref();
process.on("SIGUSR2", () => {
  tick();
  console.log(`Longest turn ${++reports}: ${longestMs} ms`);
  longestMs = 0;
});
