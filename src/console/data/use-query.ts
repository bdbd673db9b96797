import { useEffect, useState } from "preact/hooks";
import { GantryError } from "../../common/model/errors.js";

export interface Loaded<Value> {
  /** The last answer. It stays while a later load fails. */
  readonly value?: Value;
  readonly error?: GantryError;
}

export const POLL_MS = 2000;
/** A large or busy cluster is asked less often. */
const SLEEP_PER_LOAD_TIME = 4;
const SLEEP_MS_MAX = 10_000;

const sleepers = new Set<() => void>();
let refreshes = 0;

/** Loads everything on the page again, now. */
export function refresh(): void {
  refreshes++;
  for (const wake of [...sleepers]) wake();
}

document.addEventListener("visibilitychange", refresh);

/** Waits for `ms`, or for a refresh. In a hidden tab it goes on waiting. */
export async function sleep(ms: number, signal: AbortSignal): Promise<void> {
  do {
    await new Promise<void>((resolve) => {
      const timer = setTimeout(wake, ms);
      function wake(): void {
        clearTimeout(timer);
        sleepers.delete(wake);
        resolve();
      }
      sleepers.add(wake);
    });
  } while (document.hidden && !signal.aborted);
}

/** Loads a value, and keeps it fresh for as long as `inputs` stay the same. */
export function useQuery<Value>(load: () => Promise<Value>, inputs: readonly unknown[]): Loaded<Value> {
  const key = JSON.stringify(inputs);
  const [state, setState] = useState<Loaded<Value> & { key?: string }>({});
  useEffect(() => {
    const ended = new AbortController();
    const poll = async (): Promise<void> => {
      let last: Loaded<Value> = {};
      while (!ended.signal.aborted) {
        const [startedMs, seen] = [performance.now(), refreshes];
        last = await load().then(
          (value) => ({ value }),
          (caught: unknown) => ({ value: last.value, error: GantryError.from(caught) }),
        );
        if (ended.signal.aborted) return;
        setState({ ...last, key });
        const busyMs = last.error ? 0 : performance.now() - startedMs;
        if (seen === refreshes)
          await sleep(Math.max(POLL_MS, Math.min(SLEEP_MS_MAX, SLEEP_PER_LOAD_TIME * busyMs)), ended.signal);
      }
    };
    void poll();
    return () => ended.abort();
  }, [key]);
  return state.key === key ? state : {};
}
