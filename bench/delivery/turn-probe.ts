// Loaded into a broker with --import. On SIGUSR2 it prints the longest turn of the event loop since the last such signal:
// how late a timer ran, and the same without the time that the process spent waiting for a core or for the disk.
const INTERVAL_MS = 5;

function now(): { wallMs: number; cpuMs: number } {
  const { user, system } = process.cpuUsage();
  return { wallMs: performance.now(), cpuMs: (user + system) / 1000 };
}

let last = now();
let longest = { wallMs: 0, cpuMs: 0 };
let reports = 0;

function tick(): void {
  const before = last;
  last = now();
  const wallMs = Math.max(0, last.wallMs - before.wallMs - INTERVAL_MS);
  longest.wallMs = Math.max(longest.wallMs, wallMs);
  longest.cpuMs = Math.max(longest.cpuMs, Math.min(wallMs, last.cpuMs - before.cpuMs));
}

setInterval(tick, INTERVAL_MS).unref();
process.on("SIGUSR2", () => {
  tick();
  console.log(`Longest turn ${++reports}: ${longest.wallMs} ms, ${longest.cpuMs} ms of CPU`);
  longest = { wallMs: 0, cpuMs: 0 };
});
