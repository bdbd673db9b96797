import { constants } from "node:os";

/** A terminal signals the whole process group, and npm then passes the same signal on. */
const ECHO_MS = 1000;

/** Aborts on SIGINT or SIGTERM, with the signal's name as the reason. A later one ends the process at once. */
export function stopSignal(): AbortSignal {
  const stop = new AbortController();
  let firstAtMs: number | undefined;
  for (const name of ["SIGINT", "SIGTERM"] as const) {
    process.on(name, () => {
      firstAtMs ??= performance.now();
      if (performance.now() - firstAtMs > ECHO_MS) process.exit(128 + constants.signals[name]);
      stop.abort(name);
    });
  }
  return stop.signal;
}
