import { expect, it } from "vitest";
import { asText, files, fill, KiB, open, range, record, settle, simulatedPlace, verify } from "../harness.js";

it("refuses messages while small records still fit, and stops refusing by itself", async () => {
  const place = simulatedPlace();
  place.disk.capacityBytes = 2048 * KiB;
  const opened = await open(place);
  const { store } = opened;
  let id = 0;
  while (!store.spaceShortage) await opened.put(record(id++, 20_000));
  expect(store.spaceShortage).toMatchObject({ code: "DISK_FULL", retryable: true, outcomeUnknown: false });
  expect(place.disk.usedBytes).toBeGreaterThan(1600 * KiB);
  await fill(opened, range(200, id), 50);
  await opened.snapshot();
  await opened.snapshot();
  for (const { base } of store.segments().slice(0, 8)) await store.removeSegment(base);
  expect(store.spaceShortage).toBeUndefined();

  place.disk.setFile("/data/other", Buffer.alloc(600 * KiB));
  opened.clock.fire();
  await settle();
  expect(store.spaceShortage).toBeDefined();
  await place.disk.remove("/data/other");
  opened.clock.fire();
  await settle();
  expect(store.spaceShortage).toBeUndefined();
});

it.each([
  { what: "a write", size: 5000, roomBytes: 1000 },
  { what: "a new segment", size: 30_000, roomBytes: 1000 },
])("holds back $what that finds the disk full, and resumes", async ({ size, roomBytes }) => {
  const place = simulatedPlace();
  const opened = await open(place);
  const { store } = opened;
  const refs = await fill(opened, [0], 40_000);
  place.disk.capacityBytes = place.disk.usedBytes + roomBytes;
  refs.push(...store.append([record(1, size)], 1));
  await settle();
  refs.push(...store.append([record(2)], 1));
  opened.clock.fire();
  await settle();
  expect(store.syncedPosition).toBeLessThanOrEqual(refs[1]!.position);
  expect([store.spaceShortage?.code, opened.failures]).toEqual(["DISK_FULL", []]);
  expect(asText(await store.read(refs))).toEqual(asText([record(0, 40_000), record(1, size), record(2)]));

  place.disk.capacityBytes = 2 ** 30;
  opened.clock.fire();
  await opened.synced();
  await settle();
  expect(store.spaceShortage).toBeUndefined();
  expect((await open({ ...place, disk: place.disk.powerCut() })).replayedIds).toEqual([0, 1, 2]);
});

it("opens on a full disk, and can free it", async () => {
  const place = simulatedPlace();
  const first = await open(place);
  await fill(first, range(20), 60_000);
  await first.snapshot();
  await first.snapshot();
  place.disk.capacityBytes = place.disk.usedBytes + 100;
  first.store.append([record(20, 5000)], 1);
  await expect(first.store.close()).rejects.toMatchObject({ code: "DISK_FULL" });
  for (const path of await files(place, ".index")) await place.disk.remove(path);
  place.disk.capacityBytes = place.disk.usedBytes - 100;

  const { store, indexedIds } = await open(place);
  expect([await indexedIds(), store.spaceShortage?.code]).toEqual([range(20), "DISK_FULL"]);
  for (const { base } of store.segments().slice(0, 10)) await store.removeSegment(base);
  expect(store.spaceShortage).toBeUndefined();
});

it("writes an index and a snapshot later if they find the disk full", async () => {
  const place = simulatedPlace();
  const opened = await open(place);
  place.disk.failNextWrite(/index/, "ENOSPC");
  place.disk.failNextWrite(/snapshot/, "ENOSPC");
  await fill(opened, range(3), 40_000);
  await expect(opened.snapshot()).rejects.toMatchObject({ code: "DISK_FULL" });
  expect([await files(place, ".index"), await files(place, ".tmp"), await opened.indexedIds()]).toEqual([
    [],
    [],
    range(3),
  ]);
  opened.clock.fire();
  await settle();
  expect(await files(place, ".index")).toHaveLength(2);
  expect(opened.store.snapshotPosition).toBe(opened.store.endPosition);
  expect((await verify(place)).findings).toEqual([]);
});

it.each(range(20))("stops at a failed sync, and reopens to what will really last, seed %i", async (seed) => {
  const place = simulatedPlace(seed);
  const first = await open(place);
  await fill(first, [0], 3000);
  place.disk.failNextSync(/\.log$/);
  await expect(first.put(record(1, 3000))).rejects.toMatchObject({ code: "STORAGE_FAILED", outcomeUnknown: true });
  expect(() => first.store.append([record(2)], 1)).toThrow("failed");
  await first.store.close();
  const second = await open(place);
  await second.put(record(3));
  const third = await open({ ...place, disk: place.disk.powerCut() });
  expect([third.replayedIds, third.skipped]).toEqual([[...second.replayedIds, 3], []]);
});

it("does not take a failed read for damage or for the end of the log", async () => {
  const place = simulatedPlace();
  const first = await open(place);
  const refs = await fill(first, range(3), 100);
  await first.store.close();
  place.disk.failNext("read", /\.log$/);
  await expect(open(place)).rejects.toMatchObject({ code: "STORAGE_FAILED" });
  const { store } = await open(place);
  place.disk.failNext("read", /\.log$/);
  await expect(store.read(refs)).rejects.toMatchObject({ code: "STORAGE_FAILED", retryable: true });
  expect([asText(await store.read(refs)), store.damage]).toEqual([asText(range(3).map((id) => record(id))), []]);
});
