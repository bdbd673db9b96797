import { join } from "node:path";
import { describe, expect, test } from "vitest";
import {
  decodeSnapshotChunk,
  encodeSnapshotChunk,
  REMOVED,
  type SnapshotChunk,
  SEGMENT,
} from "../../../../src/engine/log/transfer/snapshot-chunk.js";
import { finishInstalling } from "../../../../src/engine/log/transfer/installing.js";
import { readMark } from "../../../../src/engine/log/segments/mark-file.js";
import { ShardDirectory } from "../../../../src/engine/log/shard-directory.js";
import { chunksOf, copyAll, cut, expectSameFiles, raw, snapshotTarget, segmentFiles } from "./replication-harness.js";
import {
  contents,
  copyOf,
  files,
  fill,
  getFile,
  idOf,
  KiB,
  open,
  range,
  record,
  settle,
  simulatedPlace,
} from "../harness.js";

type SimulatedPlace = ReturnType<typeof simulatedPlace>;

const rebooted = (place: SimulatedPlace) => ({ ...place, disk: place.disk.powerCut() });

/** Runs `work` on copies of `origin`, with the power cut at each of its disk calls in turn, then just after it. */
async function atEachCall(
  origin: SimulatedPlace,
  work: (place: SimulatedPlace) => Promise<void>,
  check: (place: SimulatedPlace, done: boolean) => Promise<void>,
) {
  for (let call = 1, doneCount = 0; doneCount < 6; call++) {
    const place = simulatedPlace(call);
    await copyOf(origin, place);
    place.disk.cutAtOperation(call);
    await work(place).catch((caught: unknown) => {
      if (!place.disk.isOff) throw caught;
    });
    const done = !place.disk.isOff;
    doneCount += Number(done);
    await check(rebooted(place), done);
  }
}

describe("copying", () => {
  test("gives the leader's records and files, from memory and from disk, whatever the follower's segment size", async () => {
    const place = simulatedPlace();
    const hot = await open(place);
    const sizes = [4, 8112, 100, 30_000, 200 * KiB, 4, 8176, 50_000, 50_000];
    for (const [id, size] of sizes.entries()) await hot.put(record(id, size), Buffer.alloc(0));
    await hot.store.idle();
    // Opening it cuts off the zeros that the leader has laid ahead.
    const coldPlace = await copyOf(place);
    const cold = await open(coldPlace);
    for (const [leader, bytesMax] of [
      [hot, 1],
      [hot, 1024 * KiB],
      [cold, 1],
      [cold, 40 * KiB],
    ] as const) {
      const to = simulatedPlace();
      const follower = await open(to, { segmentBytes: 8 * KiB });
      const copied = await copyAll(leader.store, follower.store, bytesMax);
      const describe = (item: (typeof copied)[0]) => [item.record.toString("latin1"), item.ref, item.segment];
      expect(copied.map(describe)).toEqual(cold.replayed.map(describe));
      expect(await follower.indexedIds()).toEqual(range(sizes.length));
      await follower.store.close();
      expectSameFiles(await segmentFiles(to), await segmentFiles(coldPlace));
    }
  });

  test("reads unsynced bytes, and passes its limit only for the first append", async () => {
    const { store } = await open(simulatedPlace());
    const ends = range(3).map((id) => (store.append([record(id), record(id)], 1), store.endPosition));
    const reads = [1, ends[1]! - 1, ends[1]!, KiB].map((bytesMax) => raw(store, 0, bytesMax));
    expect(store.syncedPosition).toBe(0);
    expect((await Promise.all(reads)).map((bytes) => bytes.length)).toEqual([ends[0], ...ends]);
    for (const start of [7, ends[0]! + 1, ends[2]!])
      await expect(store.readRaw(start, KiB)).rejects.toThrow("no append");
  });

  test("refuses bytes that are changed, cut short, misplaced or of an older epoch, and is unchanged", async () => {
    const leader = await open(simulatedPlace(), { segmentBytes: 16 * KiB });
    await leader.put(record(0, 8130), record(1, 50));
    const firstEnd = leader.store.endPosition;
    await leader.put(record(2, 9000));
    const bytes = await raw(leader.store, 0);
    const { store, indexedIds } = await open(simulatedPlace());
    const flipped = (at: number) => Buffer.from(bytes).fill(bytes[at]! ^ 4, at, at + 1);
    const bad = [
      ...[...range(60), ...range(30, 8180), firstEnd + 6, 16_000, 16_390, bytes.length - 1].map(flipped),
      ...[1, 40, 8186, 8192, firstEnd + 1, 16_424, bytes.length - 1].map((length) => bytes.subarray(0, length)),
      bytes.subarray(firstEnd),
      Buffer.concat([bytes, Buffer.alloc(1)]),
    ];
    for (const wrong of bad)
      expect(() => store.appendRaw(wrong)).toThrow(expect.objectContaining({ code: "DATA_DAMAGED" }));
    expect([store.endPosition, store.lastEpoch, await indexedIds()]).toEqual([0, 0, []]);
    expect(store.appendRaw(bytes).map((copied) => idOf(copied.record))).toEqual([0, 1, 2]);

    const newer = await open(simulatedPlace());
    newer.store.append([record(0, 8130), record(1, 50)], 2);
    expect(() => newer.store.appendRaw(bytes.subarray(firstEnd))).toThrow("do not continue its log");
  });

  test.each(["is new", "has led", "leads at once"])(
    "the leader's marks do not make damage of a torn replica that %s",
    async (role) => {
      let tornCount = 0;
      for (const seed of range(25)) {
        const place = simulatedPlace(seed);
        const [leader, follower] = [await open(simulatedPlace()), await open(place)];
        if (role === "has led") {
          await leader.put(record(0));
          await copyAll(leader.store, follower.store);
          await follower.put(record(1));
          await settle();
          follower.clock.fire();
          await settle();
          expect((await readMark(new ShardDirectory(place.disk, place.directory, 7))).mark!.copying).toBe(0);
          await copyAll(follower.store, leader.store);
        }
        await fill(leader, range(20, 2), 700);
        place.disk.holdSyncs(/\.log$/);
        await copyAll(leader.store, follower.store);
        if (role === "leads at once") follower.store.append([record(99)], 2);
        await settle();
        follower.clock.fire();
        await settle();
        const after = rebooted(place);
        // Either slot of the mark must do alone.
        after.disk.flipBit(join(place.directory, "synced"), (seed % 2) * 4096 * 8);
        expect((await open(after)).store.damage).toEqual([]);
        tornCount += (await files(after, ".torn")).length;
      }
      expect(tornCount).toBeGreaterThan(3);
    },
  );

  test("writes no copied byte until the mark says so, and waits for room to say it", async () => {
    const place = simulatedPlace();
    const [leader, follower] = [await open(simulatedPlace()), await open(place)];
    await leader.put(record(0));
    place.disk.failNextWrite(/synced$/, "ENOSPC");
    await copyAll(leader.store, follower.store);
    await settle();
    expect(await files(place, ".log")).toEqual([]);
    follower.clock.fire();
    await follower.synced();
    expect(follower.failures).toEqual([]);
  });
});

test("an epoch starts at its padding, seal or header, in a replica, a snapshot and a replay alike", async () => {
  const place = simulatedPlace();
  const leader = await open(place, { segmentBytes: 16 * KiB });
  const starts: { epoch: number; position: number }[] = [];
  for (const [epoch, size] of [
    [1, 8130],
    [3, 100],
    [4, 9000],
  ] as const) {
    starts.push({ epoch, position: leader.store.endPosition });
    leader.store.append([record(epoch, size)], epoch);
  }
  await leader.synced();
  expect(starts.map(({ position }) => position)).toEqual([0, 8186, 8308]);
  expect(leader.store.epochStarts()).toEqual(starts);
  expect((await open(await copyOf(place))).store.epochStarts()).toEqual(starts);

  const partial = simulatedPlace();
  const follower = await open(partial);
  follower.store.appendRaw(await raw(leader.store, 0, 16 * KiB));
  await follower.synced();
  expect([follower.store.endPosition, await follower.indexedIds()]).toEqual([16 * KiB, [1, 3]]);
  const unmarked = await copyOf(partial);
  await unmarked.disk.remove(join(unmarked.directory, "synced"));
  await follower.snapshot();
  for (const { store } of [follower, await open(unmarked), await open(await copyOf(partial))]) {
    expect(store.epochStarts()).toEqual(starts);
    store.append([record(5)], 5);
    expect(store.epochStarts()).toEqual([...starts, { epoch: 5, position: 16 * KiB }]);
  }
});

describe("cutting", () => {
  async function longLog() {
    const place = simulatedPlace();
    const opened = await open(place, { segmentBytes: 16 * KiB });
    const ends = [0];
    for (const id of range(8)) {
      opened.store.append([record(id, 6000)], id + 1);
      ends.push(opened.store.endPosition);
    }
    await opened.synced();
    opened.store.markCommitted(opened.store.endPosition);
    await opened.store.idle();
    await opened.store.close();
    return { place, ends };
  }

  test.each([
    { at: "0", position: () => 0, keptCount: 0, lastEpoch: 0 },
    { at: "an append before a seal", position: (ends: number[]) => ends[2]!, keptCount: 2, lastEpoch: 2 },
    { at: "a seal", position: () => 16 * KiB, keptCount: 2, lastEpoch: 3 },
    { at: "an append in the last segment", position: (ends: number[]) => ends[7]!, keptCount: 7, lastEpoch: 7 },
  ])(
    "at $at leaves a sound prefix after any crash, and no more once done",
    async ({ position, keptCount, lastEpoch }) => {
      const { place: origin, ends } = await longLog();
      await atEachCall(
        origin,
        (place) => cut(place, position(ends)),
        async (place, done) => {
          const { store, replayedIds, indexedIds } = await open(place);
          expect(store.damage).toEqual([]);
          expect(store.endPosition).toBeGreaterThanOrEqual(position(ends));
          expect(replayedIds).toEqual(range(done ? keptCount : replayedIds.length));
          expect(await indexedIds()).toEqual(replayedIds);
          if (!done) return;
          expect([store.endPosition, store.lastEpoch]).toEqual([position(ends), lastEpoch]);
          expect(
            (await getFile(place, (await files(place, ".torn"))[0]!)).includes(record(7, 6000).subarray(-99)),
          ).toBe(true);
        },
      );
    },
  );

  test("takes damage in the tail with it, needs no room, and keeps few files aside", async () => {
    const { place, ends } = await longLog();
    await place.disk.remove((await files(place, ".log"))[2]!);
    for (const start of range(9, 10 ** 9))
      place.disk.setFile(join(place.directory, `000000${start}.torn`), Buffer.alloc(1));
    await cut(place, ends[3]!);
    expect(await files(place, ".torn")).toHaveLength(8);
    expect(await files(place, `0${ends[3]}.torn`)).toHaveLength(1);
    place.disk.capacityBytes = place.disk.usedBytes;
    await cut(place, ends[1]!);
    const { store, replayedIds } = await open(place);
    expect([store.damage, replayedIds]).toEqual([[], [0]]);
  });

  test("refuses a place inside an append or below a snapshot", async () => {
    const { place, ends } = await longLog();
    await expect(cut(place, ends[3]! - 1)).rejects.toThrow("inside an append");
    const opened = await open(place);
    await opened.snapshot();
    await opened.store.close();
    const before = await contents(place);
    await expect(cut(place, ends[3]!)).rejects.toThrow("below a snapshot");
    expect(await contents(place)).toEqual(before);
  });
});

describe("a snapshot transfer", () => {
  /** Records 0 to 9, two to a segment, with 2 and 3 removed, and a snapshot after 6. */
  async function source(state = "state") {
    const place = simulatedPlace();
    const opened = await open(place, { segmentBytes: 16 * KiB });
    await fill(opened, range(7), 6000);
    await opened.snapshot();
    await opened.snapshot(state);
    await opened.store.removeSegment(16 * KiB);
    await fill(opened, range(3, 7), 6000);
    return { place, ...opened };
  }

  async function oldLog() {
    const place = simulatedPlace();
    const opened = await open(place);
    await fill(opened, range(3, 100), 30_000);
    await opened.snapshot();
    await opened.store.close();
    place.disk.setFile(join(place.directory, "copy"), Buffer.from("kept"));
    return place;
  }

  async function install(place: SimulatedPlace, chunks: Buffer[], sharedEnd = 0) {
    const target = await snapshotTarget(place);
    for (const chunk of chunks) await target.write(chunk);
    await target.salvage(sharedEnd);
    await target.install();
  }

  test("a crash leaves the old log or the new one, and no leftovers", async () => {
    const chunks = await chunksOf((await source()).store);
    const outcomes = new Set<string>();
    await atEachCall(
      await oldLog(),
      (place) => install(place, chunks),
      async (place, done) => {
        const { store, indexedIds } = await open(place);
        const ids = (await indexedIds()).join();
        outcomes.add(ids);
        expect(store.damage).toEqual([]);
        if (done) expect(ids).toBe("0,1,4,5,6");
        await store.idle();
        const otherFiles = (await files(place)).filter(
          (path) => !/(\.(log|index|snapshot|removed)|synced)$/.test(path),
        );
        expect(otherFiles).toEqual([join(place.directory, "copy")]);
      },
    );
    expect([...outcomes].sort()).toEqual(["0,1,4,5,6", "100,101,102"]);
  });

  /** Two records to a segment. The follower has 0 to 6. The leader has 0 to 12, but for 2, 3, 8 and 9. */
  async function parted() {
    const [leader, follower] = [simulatedPlace(), simulatedPlace()];
    const [ahead, behind] = [await open(leader, { segmentBytes: 16 * KiB }), await open(follower)];
    await fill(ahead, range(7), 6000);
    await copyAll(ahead.store, behind.store);
    const sharedEnd = behind.store.endPosition;
    await fill(ahead, range(6, 7), 6000);
    for (const one of [ahead, ahead, behind, behind]) await one.snapshot();
    for (const base of [16 * KiB, 64 * KiB]) await ahead.store.removeSegment(base);
    return { leader, follower, ahead, behind, sharedEnd };
  }

  const basesIn = (chunks: Buffer[]) =>
    chunks.flatMap((bytes) => {
      const { part, start } = decodeSnapshotChunk(bytes, "")!;
      return part === SEGMENT ? [start / KiB] : [];
    });

  test("sends only what the receiver lacks, and no crash loses a byte that only the receiver has", async () => {
    const { leader, follower, ahead, behind, sharedEnd } = await parted();
    await behind.store.idle();
    await behind.store.close();
    const [firstIndex] = await files(follower, ".index");
    // The first segment is left out, and the fourth is sent and then filled in.
    for (const base of [0, 48 * KiB]) {
      const path = new ShardDirectory(leader.disk, leader.directory, 7).pathOf("log", base);
      leader.disk.setFile(path, Buffer.from(await getFile(leader, path)).fill(1, 100, 200));
    }
    const chunks = await chunksOf(ahead.store, [0, sharedEnd]);
    expect(basesIn(chunks)).toEqual([48, 80, 96]);
    const outcomes = new Set<string>();
    await atEachCall(
      follower,
      (place) => install(place, chunks, sharedEnd),
      async (place) => {
        const { store, indexedIds } = await open(place);
        outcomes.add((await indexedIds()).join());
        for await (const _ of store.check());
        expect(store.damage).toEqual([]);
        expect(await files(place, ".index")).toContain(firstIndex);
      },
    );
    expect([...outcomes].sort()).toEqual(["0,1,2,3,4,5,6", "0,1,4,5,6,7,10,11,12"]);
  });

  test("a start finishes an install that has failed at any step, even through a power cut", async () => {
    const { follower, ahead, behind, sharedEnd } = await parted();
    await behind.store.close();
    const chunks = await chunksOf(ahead.store, [0, sharedEnd]);
    const steps = [
      ["remove", /16384\.log$/],
      ["rename", /81920\.log/],
      ["rename", /1\.snapshot/],
      ["write", /synced$/],
      ["remove", /installing$/],
    ] as const;
    for (const [operation, path] of steps) {
      for (let call = 1, isDone = false; !isDone; call++) {
        const place = simulatedPlace(call);
        await copyOf(follower, place);
        const target = await snapshotTarget(place);
        for (const chunk of chunks) await target.write(chunk);
        await target.salvage(sharedEnd);
        // As after a kill, the steps so far are visible but not synced.
        place.disk.failNext(operation, path);
        await expect(target.install()).rejects.toMatchObject({ code: "STORAGE_FAILED" });
        place.disk.cutAtOperation(call);
        isDone = await finishInstalling(new ShardDirectory(place.disk, place.directory, 7)).then(
          () => true,
          () => false,
        );
        expect(place.disk.isOff).toBe(!isDone);
        const { store, indexedIds } = await open(rebooted(place));
        for await (const _ of store.check());
        expect([await indexedIds(), store.damage]).toEqual([[0, 1, 4, 5, 6, 7, 10, 11, 12], []]);
      }
    }
  });

  test("sends a segment that is damaged at the receiver, and leaves removed what the receiver has removed", async () => {
    const { follower, ahead, behind, sharedEnd } = await parted();
    const chunks = await chunksOf(ahead.store, [0, 100, 200, sharedEnd]);
    expect(basesIn(chunks)).toEqual([0, 48, 80, 96]);
    await behind.store.removeSegment(32 * KiB);
    await behind.store.close();
    await install(follower, chunks, sharedEnd);
    const { store, indexedIds } = await open(follower);
    expect(await indexedIds()).toEqual([0, 1, 6, 7, 10, 11, 12]);
    expect(store.damage).toEqual([]);
  });

  test("refuses to keep bytes that the logs do not share, or that the receiver has lost", async () => {
    const { follower, ahead, behind, sharedEnd } = await parted();
    await behind.store.close();
    const chunks = await chunksOf(ahead.store, [0, sharedEnd]);
    await expect(install(follower, chunks, 40 * KiB)).rejects.toMatchObject({ code: "DATA_DAMAGED" });
    await follower.disk.remove((await files(follower, ".log"))[0]!);
    await expect(install(follower, chunks, sharedEnd)).rejects.toMatchObject({ code: "DATA_DAMAGED" });
    expect((await open(follower)).store.endPosition).toBe(sharedEnd);
  });

  test("carries a large snapshot in small chunks and damage as it is, and copying goes on from there", async () => {
    const state = "x".repeat(2500 * KiB);
    const leader = await source(state);
    await leader.place.disk.remove((await files(leader.place, ".log"))[0]!);
    const chunks = await chunksOf(leader.store);
    expect(Math.max(...chunks.map((chunk) => chunk.length))).toBeLessThanOrEqual(1024 * KiB);
    expect(await leader.store.readRaw(16 * KiB, KiB)).toBe("removed");
    expect(await leader.store.readForRepair(16 * KiB, 17 * KiB)).toBe("removed");
    const place = await oldLog();
    await install(place, chunks);
    const { store, restored, indexedIds } = await open(place);
    expect(String(restored[0]!.get("s")) === state).toBe(true);
    expect(store.damage).toMatchObject([{ start: 0, end: 16 * KiB }]);
    await copyAll(leader.store, store);
    expect(await indexedIds()).toEqual(range(6, 4));
  });

  test("without a snapshot the new replica is empty", async () => {
    const leader = await open(simulatedPlace());
    await leader.put(record(1));
    const place = await oldLog();
    await install(place, await chunksOf(leader.store));
    const { store } = await open(place);
    expect([store.endPosition, store.lastEpoch]).toEqual([0, 0]);
  });

  test("refuses chunks that are damaged, missing, repeated or out of bounds, and keeps the old log", async () => {
    const chunks = await chunksOf((await source()).store);
    const decoded = chunks.map((chunk) => decodeSnapshotChunk(chunk, "")!);
    const changed = (at: number, change: Partial<SnapshotChunk>) =>
      chunks.map((chunk, index) => (index === at ? encodeSnapshotChunk({ ...decoded[at]!, ...change }) : chunk));
    const segment = decoded.findLastIndex(({ part }) => part === SEGMENT);
    const removed = decoded.findIndex(({ part }) => part === REMOVED);
    const { start, end, data } = decoded[segment]!;
    const place = await oldLog();
    const before = await contents(place);
    for (const wrong of [
      [Buffer.alloc(0)],
      [chunks[0]!, Buffer.from(chunks[1]!).fill(7, 90, 91)],
      chunks.slice(1),
      chunks.slice(0, -1),
      chunks.filter((_, index) => index !== removed),
      [...chunks, chunks.at(-1)!],
      changed(0, { shard: 8 }),
      changed(0, { end: end + 1 }),
      changed(0, { end: 2 ** 60 }),
      changed(1, { data: Buffer.alloc(20) }),
      changed(1, { data: Buffer.alloc(1024 * KiB), end: 1024 * KiB }),
      changed(removed, { end: 2 ** 40 }),
      changed(removed, { start: 0 }),
      changed(removed, { part: 9 }),
      changed(segment, { start: start + 1, end: end + 1 }),
      changed(segment, { start: 0, end: data.length }),
      changed(segment, { data: Buffer.concat([data, data]), end: end + data.length }),
    ]) {
      await expect(install(place, wrong)).rejects.toMatchObject({ code: "DATA_DAMAGED" });
      expect(await contents(place)).toEqual(before);
      expect(place.disk.openFileCount).toBe(0);
    }
  });

  test("leaves the old log alone if it is abandoned, or its files vanish before the install", async () => {
    const chunks = await chunksOf((await source()).store);
    const place = await oldLog();
    const before = await segmentFiles(place);
    for (const ending of ["abandon", "reopen"]) {
      const target = await snapshotTarget(place);
      for (const chunk of chunks) await target.write(chunk);
      await (ending === "abandon" ? target.abandon() : (await open(place)).store.close());
      await expect(target.install()).rejects.toMatchObject({
        code: ending === "abandon" ? "CLOSED" : "STORAGE_FAILED",
      });
      expect(await files(place, ".tmp")).toEqual([]);
      expectSameFiles(await segmentFiles(place), before);
    }
  });
});
