import { expect, it } from "vitest";
import { Backoff, retry } from "../../../src/client/connection/retry.js";
import { GantryError } from "../../../src/common/model/errors.js";

const shouldRetry = (error: GantryError) => error.retryable;
const busy = (reason = "Busy.") => new GantryError("BROKER_BUSY", reason, { retryable: true });

/** Fails with each of `errors` in turn, and then gives the number of tries. */
function failing(...errors: GantryError[]) {
  let tries = 0;
  return () => (tries++ < errors.length ? Promise.reject(errors[tries - 1]) : Promise.resolve(tries));
}

it("tries until the call succeeds, or fails with an error that the policy does not retry", async () => {
  expect(await retry(failing(busy(), busy()), { shouldRetry })).toBe(3);
  const refusal = new GantryError("INVALID_ARGUMENT", "No.");
  await expect(retry(failing(busy(), refusal), { shouldRetry })).rejects.toBe(refusal);
});

it("starts no try once the time is up, or after a signal aborts during the wait", async () => {
  const error = busy();
  await expect(retry(failing(error), { shouldRetry, timeoutMs: 0 })).rejects.toBe(error);
  const controller = new AbortController();
  setImmediate(() => controller.abort());
  await expect(retry(failing(error), { shouldRetry, signals: [controller.signal] })).rejects.toBe(error);
});

it("doubles its delay up to a bound, and reports an outage once", () => {
  const backoff = new Backoff();
  for (const maxMs of [20, 40, 80, 160, 320, 400, 400]) {
    expect(backoff.nextDelayMs()).toSatisfy((ms: number) => ms >= maxMs / 2 && ms <= maxMs);
  }
  expect([busy(), busy(), busy("Other.")].map((error) => backoff.isNew(error))).toEqual([true, false, true]);
  backoff.reset();
  expect([backoff.failures, backoff.isNew(busy("Other."))]).toEqual([0, true]);
});
