import { setTimeout as sleep } from "node:timers/promises";
import { GantryError } from "gantrymq/v1";

export const address: string = process.env.GANTRY_SERVER ?? "127.0.0.1:7440";

/** For calls that are safe to repeat. It does what service-config.json does in the other languages. */
export async function retry<Result>(firstPauseMs: number, call: () => Promise<Result>): Promise<Result> {
  for (let attempt = 1; ; attempt++) {
    try {
      return await call();
    } catch (error) {
      if (attempt === 5 || !(error instanceof GantryError && error.retryable)) throw error;
      await sleep(firstPauseMs * 2 ** (attempt - 1));
    }
  }
}

/** Goes on repeating a failed call in the background, since the broker renews a lease until it is settled. */
export async function settle(call: () => Promise<unknown>): Promise<void> {
  try {
    await retry(50, call);
  } catch (error) {
    console.error("could not settle:", String(error));
    if (error instanceof GantryError && error.retryable) setTimeout(() => void settle(call), 1000).unref();
  }
}
