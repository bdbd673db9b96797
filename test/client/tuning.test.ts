import fc from "fast-check";
import { expect, test } from "vitest";
import { AckPace } from "../../src/client/consumer/settling/ack-pace.js";
import { Arena, SpareBuffers } from "../../src/client/producer/arena.js";
import { IdReader } from "../../src/client/messages/id-reader.js";
import { WireReader } from "../../src/common/model/encoding/wire.js";

const SEEDED = { seed: 4711, numRuns: 200 };

test("acknowledgements gather only at a high rate, and never fill the prefetch", () => {
  const sizeAfter = (prefetch: number, count: number, ms: number) => {
    const pace = new AckPace(prefetch);
    expect(pace.batchSize(1000)).toBe(1);
    pace.sent(count);
    return pace.batchSize(1000 + ms);
  };
  expect(sizeAfter(8192, 5, 50)).toBe(1);
  expect(sizeAfter(8192, 800, 50)).toBe(100);
  expect(sizeAfter(8192, 800, 60_000)).toBe(1);
  expect(sizeAfter(40, 800, 50)).toBe(10);
  expect(sizeAfter(1, 800, 50)).toBe(1);
});

test("ids that share a head read as they were written", () => {
  const head = fc.constantFrom("", "0001000a", "0001000b", "é001000a", "x".repeat(70));
  const id = fc.tuple(head, fc.string({ unit: fc.constantFrom("0", "f", "é"), maxLength: 3 })).map((p) => p.join(""));
  const property = fc.property(fc.array(id, { maxLength: 40, size: "max" }), (list) => {
    const ids = new IdReader();
    const fields = list.map((text) => Buffer.from([Buffer.byteLength(text), ...Buffer.from(text)]));
    const reader = new WireReader(Buffer.concat(fields));
    expect(list.map(() => ids.read(reader))).toEqual(list);
  });
  fc.assert(property, SEEDED);
});

test("memory is used again only after every message in it is stored", () => {
  const step = fc.tuple(fc.constantFrom(10, 3000, 100_000, 600_000), fc.option(fc.nat()));
  let reused = 0;
  const property = fc.property(fc.array(step, { minLength: 60, maxLength: 120 }), (steps) => {
    const arena = new Arena(new SpareBuffers());
    const pending: { slab: Arena["slab"]; start: number; end: number }[] = [];
    const slabOf = new Map<Buffer, Arena["slab"]>();
    for (const [size, stored] of steps) {
      const start = arena.reserve(size);
      const { slab } = arena;
      if ((slabOf.get(slab.bytes) ?? slab) !== slab) reused++;
      slabOf.set(slab.bytes, slab);
      expect(start + size).toBeLessThanOrEqual(slab.bytes.length);
      expect(pending.some((one) => one.slab.bytes === slab.bytes && one.end > start)).toBe(false);
      pending.push({ slab, start, end: start + size });
      if (stored !== null) arena.release(pending.splice(stored % pending.length, 1)[0]!.slab);
    }
  });
  fc.assert(property, { ...SEEDED, numRuns: 40 });
  expect(reused).toBeGreaterThan(0);
});
