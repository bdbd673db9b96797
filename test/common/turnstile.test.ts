import { setImmediate as nextTurn } from "node:timers/promises";
import { expect, test } from "vitest";
import { Turnstile } from "../../src/common/util/turnstile.js";

test("tasks run at once up to the limit, and the others in order in later turns", async () => {
  const turnstile = new Turnstile(2);
  const done: number[] = [];
  for (const number of [1, 2, 3, 4, 5]) turnstile.run(() => done.push(number));
  expect(done).toEqual([1, 2]);
  await nextTurn();
  turnstile.run(() => done.push(6));
  expect(done).toEqual([1, 2, 3, 4]);
  await nextTurn();
  expect(done).toEqual([1, 2, 3, 4, 5, 6]);
});
