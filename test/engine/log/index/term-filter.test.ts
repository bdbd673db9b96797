import { expect, it, onTestFinished, vi } from "vitest";
import { IndexFile } from "../../../../src/engine/log/index/index-file.js";
import { fill, KiB, open, range, realPlace, START } from "../harness.js";

const TERMS = 20_000;

it("finds every term of an index file, and reads few leaves for terms that it lacks", async () => {
  const indexer = (bytes, terms) => {
    if (bytes.readUInt32LE(0) === 0) for (const term of range(TERMS)) terms.add(7, 2 * term, term, 0);
  };
  const opened = await open(realPlace(), { indexer, segmentBytes: 32 * KiB });
  onTestFinished(() => opened.store.close());
  await fill(opened, range(6), 10 * KiB);
  const blocks = vi.spyOn(IndexFile.prototype, "block");
  onTestFinished(() => blocks.mockRestore());
  const search = async (lowOf) => {
    blocks.mockClear();
    const found: number[] = [];
    for (const term of range(TERMS)) {
      for (const { major } of await opened.store.scan({ high: 7, low: lowOf(term) }, START, 2)) found.push(major);
    }
    const leavesEach = blocks.mock.calls.length / TERMS - 2; // Each search passes the root and one leaf parent.
    return { found, leavesEach };
  };

  const absent = await search((term) => 2 * term + 1);
  expect(absent.found).toEqual([]);
  expect(absent.leavesEach).toBeLessThan(0.1);
  const present = await search((term) => 2 * term);
  expect(present.found).toEqual(range(TERMS));
  expect(present.leavesEach).toBeGreaterThanOrEqual(1);
});
