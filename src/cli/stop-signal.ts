// How the process ends: on SIGINT or SIGTERM, and when its work is done.
import { constants } from "node:os";
import { note } from "./output/output.js";

const SIGNALS = ["SIGINT", "SIGTERM"] as const;
type Signal = (typeof SIGNALS)[number];

/** A terminal signals the whole process group, and npm then passes the same signal on. */
const ECHO_MS = 1000;
/** How long a command waits for the server after a signal. */
export const SETTLE_MS = 1500;
/** How long a command may take to end after a signal, whatever it is waiting for. */
const GRACE_MS = 2 * SETTLE_MS;
/** The same for a server that has started: ample time to hand its shards over, finish its calls and sync. */
const SERVER_GRACE_MS = 15_000;

let stop: AbortController | undefined;

/** `process.exit` alone would wait for a read that blocks, such as one from a named pipe. */
function die(signal: Signal): never {
  process.removeAllListeners(signal);
  process.kill(process.pid, signal);
  // The system ignores that signal in a container's first process.
  process.exit(128 + constants.signals[signal]);
}

function dieAfter(graceMs: () => number, signal: AbortSignal): void {
  const start = (): void =>
    void setTimeout(() => {
      note(`error: Stopped by ${signal.reason} before the command could finish. What it had begun may be incomplete.`);
      die(signal.reason as Signal);
    }, graceMs());
  if (signal.aborted) start();
  else signal.addEventListener("abort", start);
}

/** Aborts on SIGINT or SIGTERM, with the signal's name as the reason. A later one ends the process. */
export function stopSignal(): AbortSignal {
  if (stop) return stop.signal;
  const controller = (stop = new AbortController());
  let firstAtMs: number | undefined;
  for (const name of SIGNALS) {
    process.on(name, () => {
      firstAtMs ??= performance.now();
      if (performance.now() - firstAtMs > ECHO_MS) die(name);
      controller.abort(name);
    });
  }
  return controller.signal;
}

/** For a command that tidies up after a signal. If it has not ended within `graceMs`, the process is ended for it. */
export function interruptSignal(graceMs: number = GRACE_MS): AbortSignal {
  const signal = stopSignal();
  dieAfter(() => graceMs, signal);
  return signal;
}

export interface ServerStop {
  readonly signal: AbortSignal;
  /** From now on a signal leaves time for a graceful stop. */
  started(): void;
}

/** For a server. Ending it in the middle of its start or its stop loses nothing: its files are as after a crash. */
export function serverStop(): ServerStop {
  const signal = stopSignal();
  let graceMs = GRACE_MS;
  dieAfter(() => graceMs, signal);
  return { signal, started: (): void => void (graceMs = SERVER_GRACE_MS) };
}

/** A signal ends any other command by default, but a container's first process has no such default. */
export function handleSignalsAsFirstProcess(): void {
  if (process.pid !== 1) return;
  for (const name of SIGNALS) process.on(name, () => void (stop ?? die(name)));
}

/** Exits once the output is written, so that no socket or timer that is left over can hold the process. */
export async function exitWhenFlushed(code: number): Promise<never> {
  if (stop) dieAfter(() => GRACE_MS, stop.signal);
  const pending = [process.stdout, process.stderr].filter((stream) => stream.writableLength > 0);
  await Promise.all(pending.map((stream) => new Promise((resolve) => stream.write("", resolve))));
  process.exit(code);
}
