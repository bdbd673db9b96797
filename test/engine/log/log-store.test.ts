import fs from "node:fs";
import { describe, expect, it } from "vitest";
import { recordEnd } from "../../../src/engine/log/segments/fragments.js";
import {
  ALL,
  asText,
  files,
  fill,
  getFile,
  KiB,
  open,
  PLACES,
  range,
  realPlace,
  record,
  settle,
  simulatedPlace,
  START,
} from "./harness.js";

describe.each(PLACES)("a log on $on", ({ newPlace }) => {
  it("returns records of every size, from memory, from disk and by replay", async () => {
    const place = newPlace();
    const first = await open(place);
    const sizes = [4, 100, ...range(40, 8100), ...range(40, 8150), 16_352, 70_000, 4_000_000, 4];
    const records = sizes.map((size, id) => record(id, size));
    const refs = records.flatMap((bytes) => first.store.append([bytes], 3));
    expect(asText(await first.store.read(refs))).toEqual(asText(records));
    await first.store.close();

    const { store, replayed, skipped } = await open(place);
    expect(replayed.map((item) => item.ref)).toEqual(refs);
    expect(asText(replayed.map((item) => item.record))).toEqual(asText(records));
    expect(asText(await store.read([...refs, ...refs].reverse()))).toEqual(asText([...records, ...records].reverse()));
    expect([skipped, store.damage, store.lastEpoch]).toEqual([[], [], 3]);
    expect(store.endPosition).toBe(first.store.endPosition);
    await store.close();
  });

  it("frames a record that ends at each distance from a unit's edge, and an empty one", async () => {
    const place = newPlace();
    const first = await open(place);
    const records: Buffer[] = [];
    const refs = range(36).flatMap((distance) => {
      const filler = record(distance, 2 * 8192 - (first.store.endPosition % 8192) - 32 - distance);
      records.push(filler, Buffer.alloc(0), record(99, 50));
      return first.store.append(records.slice(-3), 1);
    });
    await first.store.close();
    const { store, replayed } = await open(place);
    expect(replayed.map((item) => item.ref)).toEqual(refs);
    expect(asText(await store.read(refs))).toEqual(asText(records));
    await store.close();
  });

  it("copies the caller's buffers, and keeps each append in one segment", async () => {
    const { store, synced } = await open(newPlace());
    const reused = Buffer.alloc(5000);
    for (const id of range(40)) {
      record(id, 5000).copy(reused);
      const refs = store.append([reused, reused, reused], 1);
      expect(refs[0]!.position).toBeGreaterThan(store.openSegment);
      expect(recordEnd(refs[2]!.position, 5000)).toBe(store.endPosition);
    }
    reused.fill(0);
    await synced();
    const entries = await store.scan(ALL, START, 1000);
    expect(asText(await store.read(entries))).toEqual(asText(entries.map((entry) => record(entry.major, 5000))));
    expect(store.segments().map(({ base, end }) => end - base <= 64 * KiB)).toEqual(range(10).map(() => true));
    await store.close();
  });

  it("restores the newest snapshot and replays only what follows it", async () => {
    const place = newPlace();
    const first = await open(place);
    await fill(first, range(20), 9000);
    for (const text of ["one", "two", "three"]) await first.snapshot(text);
    const position = first.store.endPosition;
    await fill(first, range(10, 20), 9000);
    await first.store.close();
    const { store, restored, replayedIds, indexedIds } = await open(place);
    expect(Buffer.from(restored[0]!.get("s")!).toString()).toBe("three");
    expect([store.snapshotPosition, replayedIds, await indexedIds()]).toEqual([position, range(10, 20), range(30)]);
    expect(await files(place, ".snapshot")).toHaveLength(2);
    await store.close();
  });

  it("removes segments in any order, and only below the older snapshot", async () => {
    const place = newPlace();
    const first = await open(place);
    const refs = await fill(first, range(12), 30_000);
    await first.snapshot();
    expect(first.store.segments().filter((segment) => segment.removable)).toEqual([]);
    await expect(first.store.removeSegment(0)).rejects.toThrow("not removable");
    await first.snapshot();
    const bases = first.store.segments().map((segment) => segment.base);
    for (const at of [3, 0, 4, 2, 3]) await first.store.removeSegment(bases[at]!);
    expect(await files(place, ".removed")).toHaveLength(2);
    await first.store.close();

    const { store, indexedIds } = await open(place);
    expect([store.damage, await indexedIds()]).toEqual([[], [2, 3, 10, 11]]);
    const outcomes = await store.read(refs.slice(1, 5));
    expect(asText(outcomes)).toEqual(asText(["removed", record(2, 30_000), record(3, 30_000), "removed"]));
    const kept = [];
    for await (const batch of store.readSegment(bases[1]!)) kept.push(...batch);
    expect(kept).toMatchObject([{ ref: refs[2] }, { ref: refs[3] }]);
    await store.close();
  });

  it("leaves no zeros past the end of a sealed or closed segment", async () => {
    const place = newPlace();
    const opened = await open(place);
    await fill(opened, range(30), 100);
    expect(await place.disk.size((await files(place, ".log"))[0]!)).toBe(64 * KiB);
    await fill(opened, [30], 62 * KiB);
    await fill(opened, range(60, 31), 100);
    await opened.store.close();
    const sizes = await Promise.all((await files(place, ".log")).map((path) => place.disk.size(path)));
    expect(sizes).toEqual(opened.store.segments().map(({ base, end }) => end - base));
  });
});

it("starts a lone write at once, and covers all that arrive during it with one more", async () => {
  const place = simulatedPlace();
  const { store, synced } = await open(place);
  const positions: number[] = [];
  store.listen({ synced: (position) => positions.push(position), failed: () => undefined });
  const release = place.disk.holdSyncs(/\.log$/);
  store.append([record(0)], 1);
  const firstEnd = store.endPosition;
  await settle();
  expect((await getFile(place, (await files(place, ".log"))[0]!)).length).toBe(firstEnd);
  for (const id of range(50, 1)) {
    store.append([record(id)], 1);
    await settle();
  }
  expect(store.syncedPosition).toBe(0);
  release();
  await synced();
  expect(positions).toEqual([firstEnd, store.endPosition]);
});

it("serves the recent tail without the disk, and joins neighbouring cold reads", async () => {
  const place = simulatedPlace();
  const opened = await open(place, { segmentBytes: 16 * KiB * KiB });
  const refs = await fill(opened, range(120), 100_000);
  await settle();
  const before = place.disk.operationCount;
  await opened.store.read(refs.slice(-50));
  expect(place.disk.operationCount).toBe(before);
  expect(asText(await opened.store.read(refs.slice(0, 10)))).toEqual(
    asText(range(10).map((id) => record(id, 100_000))),
  );
  expect(place.disk.operationCount - before).toBe(2); // An open and a read.
});

it("keeps no file open after closing", async () => {
  const place = simulatedPlace();
  const first = await open(place, { segmentBytes: 8 * KiB });
  const refs = await fill(first, range(200), 5000);
  await first.store.close();
  const { store, clock } = await open(place, { segmentBytes: 8 * KiB });
  expect(await store.read(refs)).not.toContain("damaged");
  await store.idle();
  await settle();
  await store.close();
  expect([place.disk.openFileCount, clock.timers.size]).toEqual([0, 0]);
  expect(() => store.append([record(1)], 1)).toThrow("closed");
});

it("keeps a record that cannot be indexed off the disk", async () => {
  const place = simulatedPlace();
  const first = await open(place, { indexer: (bytes, terms) => terms.add(0, 0, bytes.length === 5 ? -1 : 0, 0) });
  await first.put(record(0));
  expect(() => first.store.append([record(1, 5)], 1)).toThrow("rank out of range");
  expect(first.failures).toHaveLength(1);
  await first.store.close();
  expect((await open(place)).replayedIds).toEqual([0]);
});

it("makes files and folders private to their owner", async () => {
  const place = realPlace();
  place.directory += "/a/b";
  const opened = await open(place);
  await fill(opened, range(3), 40_000);
  await opened.snapshot();
  await opened.store.close();
  expect(fs.statSync(place.directory).mode & 0o777).toBe(0o700);
  expect(new Set((await files(place)).map((path) => fs.statSync(path).mode & 0o777))).toEqual(new Set([0o600]));
});
