import { describe, expect, it } from "vitest";
import { chooseMerge } from "../../../../src/engine/log/index/merge-policy.js";
import { type IndexEntry, type Indexer, RANK_MAX } from "../../../../src/engine/log/log-store.js";
import { seededRandom } from "../../../support/simulated-disk.js";
import {
  ALL,
  files,
  fill,
  getFile,
  KiB,
  open,
  PLACES,
  range,
  realPlace,
  record,
  setFile,
  settle,
  simulatedPlace,
  START,
  verify,
} from "../harness.js";

type Fields = [high: number, low: number, major: number, minor: number];

/** These records are nothing but their entries. */
const encode = (entries: Fields[]) => Buffer.from(Float64Array.from(entries.flat()).buffer);
const indexer: Indexer = (bytes, terms) => {
  const field = (at: number) => bytes.readDoubleLE(at);
  for (let at = 0; at < bytes.length; at += 32) terms.add(field(at), field(at + 8), field(at + 16), field(at + 24));
};

it.each(range(6))("answers as a sorted list does, through merges, removals and restarts, seed %i", async (seed) => {
  const random = seededRandom(seed);
  const pick = (count: number) => Math.floor(random() * count);
  const place = seed === 0 ? realPlace() : simulatedPlace(seed);
  const options = { indexer, segmentBytes: (seed % 3 === 2 ? 640 : 32) * KiB };
  let opened = await open(place, options);
  const model = new Map<string, (IndexEntry & { segment: number })[]>();
  const terms: [number, number][] = [];
  const removed = new Set<number>();
  let counter = 0;
  const newEntry = (): Fields =>
    [
      (): Fields => [1, pick(3), random() < 0.95 ? counter++ : pick(counter), 0],
      (): Fields => [2 ** 32 - 1, 2 ** 31, pick(RANK_MAX), pick(RANK_MAX)],
      (): Fields => [3, 3, [0, 65_536, RANK_MAX][pick(3)]!, [0, 2 ** 32, RANK_MAX, pick(50)][pick(4)]!],
      (): Fields => [pick(2 ** 32), pick(2 ** 32), pick(1000), 0],
    ][pick(4)]!();

  const compare = async () => {
    const [high, low] = random() < 0.7 ? terms[pick(Math.min(terms.length, 30))]! : terms[pick(terms.length)]!;
    const all = model
      .get(`${high}/${low}`)!
      .sort((a, b) => a.major - b.major || a.minor - b.minor || a.position - b.position)
      .filter((entry) => !removed.has(entry.segment));
    const near = random() < 0.5 ? all.at(-1) : all[pick(all.length)];
    const from = near && random() < 0.8 ? { major: near.major, minor: near.minor + pick(2) } : START;
    const limit = 1 + pick(random() < 0.5 ? 3 : 400);
    const through = random() < 0.3 ? all[pick(all.length)]?.major : undefined;
    const matching = all.filter(
      ({ major, minor }) => (major - from.major || minor - from.minor) >= 0 && major <= (through ?? RANK_MAX),
    );
    const last = matching[limit - 1];
    const page = matching.filter(
      (entry, at) => at < limit || (entry.major === last!.major && entry.minor === last!.minor),
    );
    const text = (entries: IndexEntry[]) => entries.map((e) => [e.major, e.minor, e.position, e.byteLength]).join(" ");
    expect(text(await opened.store.scan({ high, low }, from, limit, through))).toBe(text(page));
  };

  for (const step of range(200)) {
    const entries = range(1 + pick(500)).map(newEntry);
    const [ref] = opened.store.append([encode(entries)], 1);
    for (const [high, low, major, minor] of entries) {
      const key = `${high}/${low}`;
      if (!model.has(key)) terms.push([high, low]);
      model
        .set(key, model.get(key) ?? [])
        .get(key)!
        .push({
          position: ref!.position,
          byteLength: ref!.byteLength,
          major,
          minor,
          segment: opened.store.openSegment,
        });
    }
    await compare();
    if (random() < 0.5) await opened.put();
    await compare();
    if (step % 20 === 19) await opened.snapshot();
    const removable = opened.store.segments().filter((segment) => segment.removable);
    if (removable.length > 0 && random() < 0.15) {
      const { base } = removable[pick(removable.length)]!;
      await opened.store.removeSegment(base);
      removed.add(base);
    }
    if (random() < 0.02) {
      await opened.store.close();
      opened = await open(place, options);
    }
  }
  await opened.put();
  await opened.store.idle();
  await opened.store.close();
  expect((await verify(place, { indexer })).findings).toEqual([]);
});

describe.each(PLACES)("on $on", ({ newPlace }) => {
  it.each(["deleted", "flipped"])("rebuilds index files that are %s while it runs", async (harm) => {
    const place = newPlace();
    const first = await open(place);
    await fill(first, range(30), 30_000);
    await first.snapshot();
    await first.store.close();
    const { store, indexedIds } = await open(place);
    await store.idle();
    for (const path of await files(place, ".index")) {
      const bytes = await getFile(place, path);
      bytes[4100]! ^= 1;
      await (harm === "deleted" ? place.disk.remove(path) : setFile(place, path, bytes));
    }
    expect(await Promise.all([indexedIds(), indexedIds()])).toEqual([range(30), range(30)]);
    await store.idle();
    await store.close();
    expect((await verify(place)).findings).toEqual([]);
  });
});

it("rebuilds the files of another indexer, and verify notices one that changed without saying so", async () => {
  const place = simulatedPlace();
  const first = await open(place);
  await fill(first, range(4), 30_000);
  await first.store.close();
  const other: Indexer = (bytes, terms) => terms.add(0, 0, bytes.length, 0);
  expect((await verify(place, { indexer: other })).findings).toMatchObject([{ part: "index" }]);
  expect(await (await open(place, { indexer: other, indexerVersion: 2 })).indexedIds()).toEqual(
    range(4).map(() => 30_000),
  );
});

it("writes index files only for what is committed, until memory asks for it", async () => {
  const place = simulatedPlace();
  const many: Indexer = (bytes, terms) => range(100_000).forEach((at) => terms.add(at, 0, bytes.length, 0));
  const { store, synced } = await open(place, { indexer: many });
  const appendAndCount = async (count: number) => {
    for (const id of range(count)) store.append([record(id, 40_000)], 1);
    await synced();
    await store.idle();
    return (await files(place, ".index")).length;
  };
  expect(await appendAndCount(4)).toBe(0);
  expect(await appendAndCount(4)).toBe(2);
  expect(await store.scan({ high: 5, low: 0 }, START, 100)).toHaveLength(8);
});

it("keeps few files, and gives back the space of removed segments", async () => {
  const place = simulatedPlace();
  const many: Indexer = (bytes, terms) => range(500).forEach((at) => terms.add(at, 0, bytes.readUInt32LE(0), 0));
  const opened = await open(place, { indexer: many, segmentBytes: 8 * KiB });
  const indexBytes = async () =>
    (await files(place, ".index")).reduce((sum, path) => sum + place.disk.getFile(path).length, 0);
  await fill(opened, range(300), 5000);
  expect((await files(place, ".index")).length).toBeLessThan(16);
  const before = await indexBytes();
  await opened.snapshot();
  await opened.snapshot();
  for (const [at, { base, removable }] of opened.store.segments().entries()) {
    if (removable && at % 20 !== 0) await opened.store.removeSegment(base);
  }
  await opened.store.idle();
  expect(await indexBytes()).toBeLessThan(before / 8);
  expect(await opened.indexedIds()).toEqual([...range(15).map((at) => at * 20), 299]);
});

it("does not touch the disk for a reader at the end of a term", async () => {
  const place = simulatedPlace();
  const opened = await open(place);
  await fill(opened, range(40), 30_000);
  await opened.store.scan(ALL, { major: 40, minor: 0 }, 10);
  for (const id of range(40, 40)) {
    opened.store.append([record(id, 30_000)], 1);
    expect(await opened.store.scan(ALL, { major: id, minor: 0 }, 10)).toMatchObject([{ major: id }]);
    await opened.store.scan(ALL, { major: id + 1, minor: 0 }, 10);
    await opened.put();
    await settle();
    const before = place.disk.operationCount;
    expect(await opened.store.scan(ALL, { major: id + 1, minor: 0 }, 10)).toEqual([]);
    expect(place.disk.operationCount).toBe(before);
  }
});

it.each([
  { sizes: "equal", sizeOf: () => 100_000 },
  { sizes: "alternating", sizeOf: (at: number) => (at % 2 ? 300_000 : 10) },
  { sizes: "wildly uneven", sizeOf: (at: number) => 2 ** ((at * 7) % 19) },
])("keeps index files of $sizes sizes few, and rewrites each entry only a few times", ({ sizeOf }) => {
  const runs: { entryCount: number; liveShare: number }[] = [];
  let [added, rewritten, most] = [0, 0, 0];
  for (const at of range(5000)) {
    runs.push({ entryCount: sizeOf(at), liveShare: 1 });
    added += sizeOf(at);
    for (let choice = chooseMerge(runs); choice; choice = chooseMerge(runs)) {
      const entryCount = runs
        .slice(choice.first, choice.first + choice.count)
        .reduce((sum, run) => sum + run.entryCount, 0);
      runs.splice(choice.first, choice.count, { entryCount, liveShare: 1 });
      rewritten += entryCount;
    }
    most = Math.max(most, runs.length);
  }
  expect(most).toBeLessThanOrEqual(32);
  expect(rewritten / added).toBeLessThan(6);
});
