import { expect, it } from "vitest";
import { HEAD_BYTES, type LogStore, type Prefetched, type RecordSelector } from "../../../src/engine/log/log-store.js";
import { seededRandom } from "../../support/simulated-disk.js";
import { fill, KiB, open, range, record, simulatedPlace } from "./harness.js";

async function scan(store: LogStore, from: number, stepBytes: () => number, select: RecordSelector) {
  const records: Buffer[] = [];
  let prefetched: Prefetched | undefined;
  for (let position = from, moved = true; moved;) {
    const step = await store.readOnward(position, position + stepBytes(), select, { prefetched, limit: Infinity });
    prefetched = step.prefetched;
    records.push(...step.records);
    moved = step.next > position;
    position = step.next;
  }
  return records;
}

it.each(range(4))("gives the selected records from memory and from disk, in any steps, seed %i", async (seed) => {
  const random = seededRandom(seed + 1);
  const place = simulatedPlace();
  const options = { segmentBytes: 600 * KiB };
  const first = await open(place, options);
  // The odd sizes put heads across the edges of units.
  const sizes = range(600).map((id) => (id % 50 === 0 ? 30 * KiB : 30 + Math.floor(random() * 3000)));
  const start = (await fill(first, [0], sizes[0]!))[0]!.position;
  for (let id = 1; id < sizes.length; id++) await fill(first, [id], sizes[id]!);
  const all = sizes.map((size, id) => record(id, size));
  const wanted = all.filter(() => random() < 0.5);
  const heads = new Set(wanted.map((one) => one.toString("hex", 0, HEAD_BYTES)));
  const check = async (store: LogStore) => {
    const found = await scan(
      store,
      start,
      () => 40 * KiB + Math.floor(random() * 300 * KiB),
      (bytes, at, byteLength) => heads.has(bytes.toString("hex", at, at + Math.min(byteLength, HEAD_BYTES))),
    );
    expect([found.length, Buffer.concat(found).equals(Buffer.concat(wanted))]).toEqual([wanted.length, true]);
    await store.close();
  };
  await check(first.store);
  await check((await open(place, options)).store);
});

it("stops before a damaged record that is selected, and passes one that is not", async () => {
  const place = simulatedPlace();
  const options = { segmentBytes: 4096 * KiB };
  const first = await open(place, options);
  const refs = await fill(first, range(20), 10 * KiB);
  await first.store.close();
  const { store } = await open(place, options);
  const path = place.disk.paths().find((one) => one.endsWith(".log"))!;
  place.disk.flipBit(path, (refs[11]!.position + 200) * 8);
  const step = () => 1024 * KiB;
  expect(await scan(store, refs[0]!.position, step, () => true)).toHaveLength(11);
  let index = 0;
  expect(await scan(store, refs[0]!.position, step, () => index++ !== 11)).toHaveLength(19);
  await store.close();
});
