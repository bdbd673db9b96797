import { expect, it } from "vitest";
import { Numbered } from "../../../src/common/util/numbered.js";
import { seededRandom } from "../../support/simulated-disk.js";

it.each([1, 2 ** 32 - 1000])("behaves as a Map does for numbers that rise from %i", (first) => {
  const random = seededRandom(7);
  const numbered = new Numbered<string>();
  const model = new Map<number, string>();
  for (let next = first; next < first + 3000;) {
    const some = next - Math.floor(random() ** 3 * 600);
    if (random() < 0.3) {
      for (const map of [numbered, model]) map.set(next, `item ${next}`);
      next++;
    } else for (const map of [numbered, model]) map.delete(some);
    if (numbered.get(some) !== model.get(some) || numbered.size !== model.size) expect.fail(`differs at ${some}`);
  }
  expect([...numbered.values()]).toEqual([...model.values()]);
  for (const item of numbered.values()) numbered.delete(Number(item.slice(5)));
  expect([numbered.size, [...numbered.values()]]).toEqual([0, []]);
});
