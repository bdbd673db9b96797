import { beforeEach, describe, expect, it } from "vitest";
import { releaseBuffer, retainBuffer, takeBuffer } from "../../src/common/util/buffer-pool.js";

const KIB = 1024;
const MIB = 1024 * KIB;
const SPARE_BYTES_MAX = 12 * MIB;

const takeMany = (count: number, bytes: number) => Array.from({ length: count }, () => takeBuffer(bytes));
const isHandedOutAgain = ({ buffer, length }: Buffer) => takeBuffer(length).buffer === buffer;

describe("the buffer pool", () => {
  // The pool is the process's, so each test first empties it.
  beforeEach(() => {
    for (let size = 64 * KIB; size <= 2 * MIB; size *= 2) takeMany(SPARE_BYTES_MAX / size, size);
  });

  it.each([1, 64 * KIB - 1, 64 * KIB, 64 * KIB + 1, MIB - 1, MIB, MIB + 1, 2 * MIB, 2 * MIB + 1])(
    "gives at least %i bytes, and less than twice that",
    (bytes) => {
      const { length } = takeBuffer(bytes);
      expect(length).toBeGreaterThanOrEqual(bytes);
      expect(length).toBeLessThan(2 * bytes);
    },
  );

  it("hands a buffer out again only when its last user has released it, by whichever view", () => {
    const buffer = takeBuffer(MIB);
    retainBuffer(buffer.subarray(10, 20));
    retainBuffer(new Uint8Array(buffer.buffer, 100, 0));
    for (const view of [buffer, buffer.subarray(5), buffer.subarray(0, 1)]) {
      expect(isHandedOutAgain(buffer)).toBe(false);
      releaseBuffer(view);
    }
    expect(isHandedOutAgain(buffer)).toBe(true);
    expect(isHandedOutAgain(buffer)).toBe(false);
  });

  it("counts afresh for each taker", () => {
    const buffer = takeBuffer(MIB);
    for (let round = 0; round < 30; round++) {
      retainBuffer(buffer);
      releaseBuffer(buffer);
      expect(isHandedOutAgain(buffer)).toBe(false);
      releaseBuffer(buffer);
      expect(isHandedOutAgain(buffer)).toBe(true);
    }
  });

  it("does not give a spare buffer to two takers if it is released once too often", () => {
    const buffer = takeBuffer(MIB);
    releaseBuffer(buffer);
    releaseBuffer(buffer);
    expect([isHandedOutAgain(buffer), isHandedOutAgain(buffer)]).toEqual([true, false]);
  });

  it("keeps no buffer that is small, huge or not its own", () => {
    for (const buffer of [takeBuffer(32 * KIB), takeBuffer(4 * MIB), Buffer.alloc(MIB)]) {
      releaseBuffer(buffer);
      expect(isHandedOutAgain(buffer)).toBe(false);
    }
  });

  it("keeps spare buffers only up to its limit", () => {
    const taken = takeMany(20, MIB);
    const first = new Set(taken.map(({ buffer }) => buffer));
    for (const buffer of taken) releaseBuffer(buffer);
    expect(takeMany(20, MIB).filter(({ buffer }) => first.has(buffer)).length).toBe(SPARE_BYTES_MAX / MIB);
  });
});
