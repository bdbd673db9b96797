import { describe, expect, test } from "vitest";
import type { Damage } from "../../../../src/engine/log/log-store.js";
import { seededRandom } from "../../../support/simulated-disk.js";
import { copyAll, expectSameFiles, fetchFrom, raw, scrub, segmentFiles } from "./replication-harness.js";
import {
  contents,
  copyOf,
  files,
  fill,
  getFile,
  KiB,
  open,
  type Place,
  PLACES,
  range,
  record,
  setFile,
  settle,
  simulatedPlace,
} from "../harness.js";

const SEED_COUNT = Number(process.env.GANTRY_SEEDS ?? 60);

async function flip(place: Place, path: string, offset: number, mask = 1) {
  const bytes = await getFile(place, path);
  bytes[offset]! ^= mask;
  await setFile(place, path, bytes);
}

/** A closed log of twenty records of 10,000 bytes, six to a segment. */
async function written(place: Place) {
  const opened = await open(place);
  const refs = await fill(opened, range(20), 10_000);
  await opened.store.close();
  return { refs, paths: await files(place, ".log"), intact: await segmentFiles(place) };
}

test.each(range(SEED_COUNT))("repairs any damage, with power cuts on the way, seed %i", async (seed) => {
  const random = seededRandom(seed);
  const below = (limit: number) => Math.floor(random() * limit);
  const source = simulatedPlace(seed);
  const writer = await open(source, { segmentBytes: 32 * KiB });
  const ids = range(40);
  for (let id = 0, epoch = 1; id < ids.length; id += 2, epoch += Number(random() < 0.2)) {
    writer.store.append(
      [id, id + 1].map((one) => record(one, 4 + below([200, 3000, 20_000][below(3)]!))),
      epoch,
    );
    await writer.synced();
    if (random() < 0.3) writer.store.markCommitted(writer.store.endPosition);
    if (random() < 0.05) await writer.snapshot();
  }
  await writer.store.close();
  const intact = await segmentFiles(source);
  let place = simulatedPlace(seed + 1000);
  await copyOf(source, place);
  const peer = await open(source);

  const paths = await files(place, ".log");
  for (let count = 1 + below(4), at = below(paths.length); count > 0; count--, at = (at + below(2)) % paths.length) {
    const path = paths[at]!;
    const bytes = await getFile(place, path);
    const harm = bytes?.length > 40 ? below(6) : 0;
    if (harm === 0) await place.disk.remove(path);
    else if (harm === 1) await setFile(place, path, Buffer.alloc(0));
    else if (harm === 2) await setFile(place, path, bytes.subarray(0, [bytes.length >> 1, bytes.length - 1][below(2)]));
    else if (harm === 3) await setFile(place, path, bytes.fill(0, 40 + below(bytes.length - 40)));
    else await flip(place, path, 40 + below(bytes.length - 40), 1 << below(8));
  }
  await place.disk.syncDirectory(place.directory);

  for (let round = 0; ; round++) {
    const { store } = await open(place);
    await scrub(store);
    if (round < 2) place.disk.cutAtOperation(1 + below(40));
    try {
      for (const damage of store.damage) expect(await store.repair(damage, fetchFrom(peer.store))).toBe(true);
      await store.close();
      if (!place.disk.isOff) break;
    } catch (caught) {
      if (!place.disk.isOff) throw caught;
    }
    await settle();
    place = { ...place, disk: place.disk.powerCut() };
  }
  place = { ...place, disk: place.disk.powerCut() };
  const repaired = await open(place);
  await scrub(repaired.store);
  expect(repaired.store.damage).toEqual([]);
  expect(repaired.store.epochStarts()).toEqual(peer.store.epochStarts());
  expect(repaired.replayedIds).toEqual(peer.replayedIds);
  expect(await repaired.indexedIds()).toEqual(ids);
  expectSameFiles(await segmentFiles(place), intact);
});

describe.each(PLACES)("on $on", ({ newPlace }) => {
  test("two replicas that are damaged in one record, and in one unit, repair each other", async () => {
    const places = [newPlace(), newPlace()] as const;
    const { refs, intact } = await written(places[0]);
    await copyOf(places[0], places[1]);
    const paths = [await files(places[0], ".log"), await files(places[1], ".log")] as const;
    await flip(places[0], paths[0][0]!, refs[1]!.position + 100);
    await flip(places[1], paths[1][0]!, refs[1]!.position - 100);
    await flip(places[1], paths[1][0]!, refs[1]!.position + 9000);
    await flip(places[1], paths[1][1]!, 20);
    await places[0].disk.remove(paths[0][2]!);
    const stores = [(await open(places[0])).store, (await open(places[1])).store];
    for (const [index, store] of stores.entries()) {
      expect(store.damage.length).toBe(2);
      for (const damage of store.damage) expect(await store.repair(damage, fetchFrom(stores[1 - index]!))).toBe(true);
    }
    for (const store of stores) await store.close();
    for (const place of places) expectSameFiles(await segmentFiles(place), intact);
  });
});

test("pieces a large missing file together from replicas that are each damaged", async () => {
  const place = simulatedPlace();
  const options = { segmentBytes: 2560 * KiB };
  const writer = await open(place, options);
  await fill(writer, range(9), 300 * KiB);
  await writer.store.close();
  const intact = await segmentFiles(place);
  const [path] = await files(place, ".log");
  const peers = [];
  for (const offset of [100 * KiB, 130 * KiB]) {
    const peer = await copyOf(place);
    await flip(peer, path!, offset);
    peers.push((await open(peer)).store);
  }
  await place.disk.remove(path!);
  const { store } = await open(place, options);
  expect(await store.repair(store.damage[0]!, fetchFrom(peers[0]!))).toBe(false);
  expect(await store.repair(store.damage[0]!, fetchFrom(...peers))).toBe(true);
  expectSameFiles(await segmentFiles(place), intact);
});

test("repairing a flipped bit does not lengthen a short file whose seal is lost with the next file", async () => {
  const place = simulatedPlace();
  const { paths, intact } = await written(place);
  const peer = await open(await copyOf(place));
  await setFile(place, paths[0]!, (await getFile(place, paths[0]!)).subarray(0, 40_000));
  await flip(place, paths[0]!, 100);
  await place.disk.remove(paths[1]!);
  const { store } = await open(place);
  expect(store.damage.length).toBe(2);
  for (const damage of store.damage) expect(await store.repair(damage, fetchFrom(peer.store))).toBe(true);
  expectSameFiles(await segmentFiles(place), intact);
});

test("changes nothing when the fetched bytes are absent, short, wrong or of a later leader", async () => {
  const place = simulatedPlace();
  const mine = await open(place);
  const later = await open(simulatedPlace());
  await mine.put(record(0));
  await copyAll(mine.store, later.store);
  const [ref] = await mine.put(record(1));
  later.store.append([record(2)], 2);
  await Promise.all([later.synced(), mine.store.close()]);
  await flip(place, (await files(place, ".log"))[0]!, ref!.position + 50);
  const { store } = await open(place);
  const before = await contents(place);
  for (const fetch of [
    () => Promise.resolve(undefined),
    () => Promise.resolve(Buffer.alloc(3)),
    (start: number, end: number) => Promise.resolve(Buffer.alloc(end - start, 1)),
    fetchFrom(later.store),
  ]) {
    expect(await store.repair(store.damage[0]!, fetch)).toBe(false);
  }
  expect(await contents(place)).toEqual(before);
});

test("a read for another replica reports the damage that it meets, and serves what is beside it", async () => {
  const place = simulatedPlace();
  const { refs, paths, intact } = await written(place);
  const { store } = await open(place);
  const heard: Damage[] = [];
  store.onDamage((damage) => heard.push(damage));
  const [start, end] = [refs[2]!.position, refs[3]!.position];
  await flip(place, paths[0]!, start + 100);
  const first = [...intact.values()][0]!;

  await expect(store.readRaw(refs[1]!.position + 7, KiB)).rejects.toThrow("no append starts here");
  expect(heard).toEqual([{ start, end, file: paths[0] }]);
  expect((await raw(store, 0)).equals(first.subarray(0, start))).toBe(true);
  expect(await store.readRaw(start, KiB)).toBe("damaged");
  expect(await store.readForRepair(start - 1, start + 1)).toBe("damaged");
  expect(await store.readForRepair(start - 9, start)).toEqual(first.subarray(start - 9, start));
  expect(await store.readForRepair(end, store.endPosition + 1)).toBe("damaged");
  expect(heard.length).toBe(1);

  const second = store.segments()[1]!.base;
  await flip(place, paths[1]!, 500);
  expect(await store.readForRepair(second, second + 600)).toBe("damaged");
  expect(heard.at(-1)!.file).toBe(paths[1]);
});
