import { randomBytes } from "node:crypto";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import fc from "fast-check";
import { expect, onTestFinished, test, vi } from "vitest";
import { DirectPolicy } from "../../../../src/engine/log/disk/direct-policy.js";
import { BLOCK_BYTES, readRange } from "../../../../src/engine/log/disk/disk.js";
import { nodeDisk } from "../../../../src/engine/log/disk/node-disk.js";

const MIB = 2 ** 20;

test("a real file holds what was written, through any mix of large and small writes, cuts and reads", async () => {
  // Takes every disk for a fast one, so that both ways are tried wherever the file system allows.
  const fast = vi.spyOn(DirectPolicy.prototype, "transferred").mockImplementation(function (this: DirectPolicy) {
    this.readsDirectly = true;
  });
  const directory = mkdtempSync(join(tmpdir(), "gantry-direct-"));
  onTestFinished(() => {
    fast.mockRestore();
    rmSync(directory, { recursive: true });
  });
  const noise = randomBytes(6 * MIB);
  const step = fc.record({
    size: fc.oneof(
      fc.integer({ min: 1, max: 5000 }),
      fc.integer({ min: MIB / 4, max: MIB }),
      fc.constant(4.5 * MIB + 1),
    ),
    padded: fc.boolean(),
    cut: fc.option(fc.nat(6000), { freq: 2 }),
    from: fc.nat(MIB),
  });
  let files = 0;
  const property = fc.asyncProperty(fc.array(step, { minLength: 4, maxLength: 8 }), async (steps) => {
    const path = join(directory, `${files++}`);
    const [writer, reader] = [await nodeDisk.open(path, "durable"), await nodeDisk.open(path, "read")];
    let expected = Buffer.alloc(0);
    let end = 0;
    for (const { size, padded, cut, from } of steps) {
      const zeros = Buffer.alloc(padded ? -(end + size) & (BLOCK_BYTES - 1) : 0);
      const chunks = [noise.subarray(from, from + (size >> 1)), noise.subarray(from + (size >> 1), from + size), zeros];
      await writer.write(chunks, end);
      expected = Buffer.concat([expected.subarray(0, end), ...chunks, expected.subarray(end + size + zeros.length)]);
      end += size;
      if (cut !== null) {
        await writer.truncate((end = Math.max(0, end - cut)));
        expected = expected.subarray(0, end);
      }
      for (const length of [3000, MIB / 2]) {
        const start = Math.max(0, end - (from % (2 * length)));
        expect((await readRange(reader, start, length)).equals(expected.subarray(start, start + length))).toBe(true);
      }
    }
    await Promise.all([writer.close(), reader.close()]);
    expect(readFileSync(path).equals(expected)).toBe(true);
    rmSync(path);
  });
  await fc.assert(property, { seed: 1207, numRuns: 25 });
});

test("the page cache is passed by only while the disk proves fast", () => {
  const policy = new DirectPolicy();
  const slow = (times: number) => Array.from({ length: times }, () => policy.transferred(MIB, 0, 10));
  expect([policy.writesDirectly(0), policy.readsDirectly]).toEqual([true, false]);
  slow(511);
  policy.transferred(MIB, 9, 10);
  slow(511);
  expect([policy.writesDirectly(10), policy.readsDirectly]).toEqual([true, true]);
  slow(1);
  expect([policy.writesDirectly(600_009), policy.readsDirectly]).toEqual([false, false]);
  expect(policy.writesDirectly(600_010)).toBe(true);
});
