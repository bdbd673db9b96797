import { expect, test } from "vitest";
import { PackedSet } from "../../src/common/util/packed-set.js";
import { RangeSet } from "../../src/common/util/range-set.js";
import { seededRandom } from "../support/simulated-disk.js";

test.each([1, 2, 3, 4, 5, 6])("answers as a RangeSet does, also after it is saved, seed %i", (seed) => {
  const random = seededRandom(seed);
  const base = seed % 2 === 0 ? 0 : 2 ** 40;
  // Many land on or beside the edge of a block.
  const somewhere = () => base + Math.floor(random() * 12) * 4096 + Math.floor(random() ** 4 * 4200);
  const [packed, ranges] = [new PackedSet(), new RangeSet()];
  for (let step = 0; step < 150; step++) {
    const start = step === 100 ? 0 : somewhere();
    const end = (step === 100 ? base : start) + Math.floor(random() ** 8 * 14_000) + 1;
    for (const set of [packed, ranges]) set.add(start, end);
    const values = [somewhere(), start, end - 1, end];
    const answers = (set: PackedSet | RangeSet) =>
      values.map((value) => [set.has(value), set.nextAbsent(value), set.nextPresent(value), set.countBelow(value)]);
    expect([packed.end, answers(packed)]).toEqual([ranges.end, answers(ranges)]);
  }
  const { pairs, blocks } = packed.save();
  const restored = new PackedSet();
  for (const block of blocks) restored.addBlock(block);
  restored.addPairs(pairs);
  expect(restored.toPairs()).toEqual(ranges.toPairs());
  expect(restored.save()).toEqual(packed.save());
});

test("takes a bit for each scattered number, and gives that back as the gaps fill", () => {
  const set = new PackedSet();
  const count = 64 * 4096;
  for (let value = 0; value < count; value += 2) set.add(value, value + 1);
  expect(set.bytes).toBe(count / 8);
  set.add(0, count);
  expect([set.bytes, set.countBelow(Infinity)]).toEqual([0, count]);
});
