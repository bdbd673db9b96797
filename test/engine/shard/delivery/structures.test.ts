import fc from "fast-check";
import { expect, test } from "vitest";
import { DueHeap } from "../../../../src/common/util/due-heap.js";
import { Fifo } from "../../../../src/common/util/fifo.js";
import { RangeSet } from "../../../../src/common/util/range-set.js";
import { seededRandom } from "../../../support/simulated-disk.js";
import { times } from "./setting.js";

test("a RangeSet agrees with a list of booleans", () => {
  const changes = fc.array(fc.tuple(fc.boolean(), fc.nat(30), fc.nat(8)), { maxLength: 30, size: "max" });
  const property = fc.property(changes, (steps) => {
    const set = new RangeSet();
    const flags = times(40, () => false);
    for (const [adds, start, count] of steps) {
      set[adds ? "add" : "remove"](start, start + count);
      flags.fill(adds, start, start + count);
    }
    expect(times(40, (at) => [set.has(at), set.nextAbsent(at), set.nextPresent(at), set.countBelow(at)])).toEqual(
      flags.map((flag, at) => [
        flag,
        flags.indexOf(false, at),
        flags.includes(true, at) ? flags.indexOf(true, at) : Infinity,
        flags.slice(0, at).filter(Boolean).length,
      ]),
    );
    expect(set.toPairs()).toEqual(flags.flatMap((flag, at) => (flag === (flags[at - 1] ?? false) ? [] : [at])));
    expect([set.end, set.isEmpty]).toEqual([flags.lastIndexOf(true) + 1, !flags.includes(true)]);
    expect(set.toRanges().flatMap(({ start, end }) => [start, end])).toEqual(set.toPairs());
    expect(
      times(35, (start) => [set.countOutside({ start, end: start + 5 }), set.joined({ start, end: start + 5 })]),
    ).toEqual(
      times(35, (start) => [
        flags.slice(start, start + 5).filter((flag) => !flag).length,
        { start: flags.slice(0, start).lastIndexOf(false) + 1, end: flags.indexOf(false, start + 5) },
      ]),
    );
  });
  fc.assert(property, { seed: 1, numRuns: 300 });
});

test.each([1, 2, 3])("a DueHeap gives what still counts in order of time, through its sweeps (seed %i)", (seed) => {
  const random = seededRandom(seed);
  const live = new Map<number, number>();
  const heap = new DueHeap<number>((item, dueMs) => live.get(item) === dueMs);
  for (let step = 0; step < 6000; step++) {
    const item = Math.floor(random() * 200);
    const choice = random();
    if (choice < 0.7) heap.push(live.set(item, random()).get(item)!, item);
    else if (choice < 0.9) live.delete(item);
    else {
      const nowMs = random() / 20;
      const [first, dueMs] = [...live].sort((a, b) => a[1] - b[1])[0] ?? [-1, Infinity];
      expect([heap.nextDueMs, heap.takeDue(nowMs)]).toEqual([dueMs, dueMs <= nowMs ? first : undefined]);
      if (dueMs <= nowMs) live.delete(first);
    }
  }
});

test("a Fifo agrees with an array", () => {
  const random = seededRandom(1);
  const fifo = new Fifo<number>();
  const list: number[] = [];
  for (let step = 0; step < 2000; step++) {
    if (random() < (step % 500 < 250 ? 0.8 : 0.2)) fifo.push(list[list.push(step) - 1]!);
    else expect(fifo.shift()).toBe(list.shift());
    expect([fifo.size, fifo.at(0), fifo.at(list.length - 1)]).toEqual([list.length, list[0], list.at(-1)]);
  }
});
