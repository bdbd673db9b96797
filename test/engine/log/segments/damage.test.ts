import { basename, join } from "node:path";
import { describe, expect, it } from "vitest";
import { encodeChecked } from "../../../../src/engine/log/disk/checked-file.js";
import { recordEnd } from "../../../../src/engine/log/segments/fragments.js";
import { MarkWriter, readMark } from "../../../../src/engine/log/segments/mark-file.js";
import { ShardDirectory } from "../../../../src/engine/log/shard-directory.js";
import { silentLogger } from "../../../../src/common/util/logger.js";
import { seededRandom } from "../../../support/simulated-disk.js";
import {
  ALL,
  asText,
  contents,
  copyOf,
  files,
  fill,
  getFile,
  idOf,
  KiB,
  open,
  type Place,
  PLACES,
  range,
  record,
  setFile,
  settle,
  simulatedPlace,
  START,
  StillClock,
  verify,
} from "../harness.js";

const HARMS: Record<string, (place: Place, path: string) => Promise<void>> = {
  missing: (place, path) => place.disk.remove(path),
  emptied: (place, path) => setFile(place, path, Buffer.alloc(0)),
  halved: async (place, path) => {
    const bytes = await getFile(place, path);
    await setFile(place, path, bytes.subarray(0, bytes.length >> 1));
  },
  zeroed: async (place, path) => setFile(place, path, (await getFile(place, path)).fill(0)),
};

/** Four segments of six records, stopped cleanly. */
async function smallLog(snapshotsAfter: number[] = []) {
  const place = simulatedPlace();
  const opened = await open(place);
  const refs = [];
  for (const id of range(24)) {
    refs.push(...(await fill(opened, [id], 10_000)));
    if (snapshotsAfter.includes(id)) await opened.snapshot(String(id));
  }
  return { place, opened, refs };
}

describe.each(PLACES)("on $on", ({ on, newPlace }) => {
  it.each(["nothing", "zeros", "noise"])("drops a last append cut at any byte and followed by %s", async (padding) => {
    const source = simulatedPlace();
    const opened = await open(source);
    await fill(opened, [0, 1], 4040);
    const start = opened.store.endPosition;
    source.disk.holdSyncs();
    opened.store.append([record(2, 60), record(3, 30)], 1); // It crosses the edge of a unit.
    await settle();
    const [path] = await files(source, ".log");
    const whole = await getFile(source, path!);
    const random = seededRandom(1);
    for (let cut = start; cut < opened.store.endPosition; cut += on === "real files" ? 23 : 1) {
      const place = await copyOf(source, newPlace());
      const noise = Buffer.from(range(300).map((at) => (at === 0 ? ~whole[cut]! : random() * 256)));
      const rest = { nothing: Buffer.alloc(0), zeros: Buffer.alloc(9000), noise }[padding]!;
      await setFile(place, join(place.directory, basename(path!)), Buffer.concat([whole.subarray(0, cut), rest]));
      const leftSomething = padding === "noise" || cut > start;
      expect((await verify(place)).findings.map((finding) => finding.severity)).toEqual(leftSomething ? ["torn"] : []);
      const second = await open(place);
      expect([second.replayedIds, second.store.damage, second.store.endPosition]).toEqual([[0, 1], [], start]);
      expect(await files(place, ".torn")).toHaveLength(leftSomething ? 1 : 0);
      await second.put(record(4, 11));
      const third = await open(await copyOf(place));
      expect([third.replayedIds, third.store.damage]).toEqual([[0, 1, 4], []]);
      await second.store.close();
    }
  });

  it.each(Object.keys(HARMS))("reports any segment that is %s, and serves the rest", async (harm) => {
    const { place: source, opened, refs } = await smallLog();
    await opened.store.close();
    for (const at of range(4)) {
      const place = await copyOf(source, newPlace());
      const file = (await files(place, ".log"))[at]!;
      await HARMS[harm]!(place, file);
      const keptEnd = opened.store.segments()[at]!.base + (harm === "halved" ? await place.disk.size(file) : 0);
      const lost = range(6, 6 * at).filter((id) => recordEnd(refs[id]!.position, 10_000) > keptEnd);
      const kept = range(24).filter((id) => !lost.includes(id));
      const before = await contents(place);
      const report = await verify(place);
      expect(report.findings).toMatchObject([{ severity: "lost", part: "segment", file }]);
      expect(report.recordCount).toBe(kept.length);
      expect(await contents(place)).toEqual(before);

      const second = await open(place);
      expect([second.replayedIds, second.skipped, second.store.damage]).toMatchObject([kept, [{ file }], [{ file }]]);
      expect(second.store.endPosition).toBe(opened.store.endPosition);
      expect(asText(await second.store.read(refs))).toEqual(
        asText(range(24).map((id) => (lost.includes(id) ? "damaged" : record(id, 10_000)))),
      );
      await second.put(record(24));
      await second.store.close();
      const third = await open(place);
      expect([third.replayedIds, third.store.damage]).toMatchObject([[...kept, 24], [{ file }]]);
      await third.store.close();
    }
  });

  it.each(Object.keys(HARMS))("loses nothing when any one other file is %s", async (harm) => {
    const { place: source, opened } = await smallLog([13, 20]);
    await opened.store.removeSegment(opened.store.segments()[1]!.base);
    await opened.store.close();
    const names = (await source.disk.list(source.directory)).filter((name) => !/\.(log|removed)$/.test(name));
    expect(names).toHaveLength(5);
    for (const name of names) {
      const place = await copyOf(source, newPlace());
      await HARMS[harm]!(place, join(place.directory, name));
      const { findings } = await verify(place);
      expect(new Set(findings.map((finding) => finding.severity)), name).toEqual(new Set(["rebuildable"]));
      const { store, restored, replayedIds, indexedIds } = await open(place);
      const after = Number(Buffer.from(restored[0]!.get("s")!).toString());
      expect([replayedIds, store.damage]).toEqual([range(23 - after, after + 1), []]);
      expect(await indexedIds()).toEqual([...range(6), ...range(12, 12)]);
      await store.close();
    }
  });
});

it.each(range(12))("loses only the record with a flipped bit, and says so, seed %i", async (seed) => {
  const random = seededRandom(seed);
  const source = simulatedPlace();
  const opened = await open(source, { segmentBytes: 16 * KiB });
  const records = range(60).map((id) => record(id, 4 + Math.floor(random() ** 6 * 10_000)));
  const refs = [];
  for (const bytes of records) refs.push(...(await opened.put(bytes)));
  await opened.store.close();
  const segments = opened.store.segments();
  for (const round of range(40)) {
    const place = simulatedPlace();
    await copyOf(source, place);
    const hit = Math.floor(random() * refs.length);
    const ref = refs[hit]!;
    // Every other flip is in a fragment's header.
    const position =
      ref.position + Math.floor(random() * (round % 2 ? 16 : recordEnd(ref.position, ref.byteLength) - ref.position));
    const at = segments.findIndex((segment) => segment.end > position);
    place.disk.flipBit((await files(place, ".log"))[at]!, (position - segments[at]!.base) * 8 + (round % 8));
    const seen: number[] = [];
    const report = await verify(place, { onRecord: (bytes) => seen.push(idOf(bytes)), onDamage: () => seen.push(-1) });
    expect(seen).toEqual(range(60).map((id) => (id === hit ? -1 : id)));
    const { store, replayedIds, skipped } = await open(place);
    expect([replayedIds, skipped]).toEqual([range(60).filter((id) => id !== hit), report.damage]);
    expect(store.endPosition).toBe(opened.store.endPosition);
    expect(asText(await store.read(refs))).toEqual(
      asText(records.map((bytes, id) => (id === hit ? "damaged" : bytes))),
    );
  }
});

it.each(range(6))("gives right answers or reports damage after a flip in any file, seed %i", async (seed) => {
  const { place: source, opened } = await smallLog([8, 15]);
  await opened.store.close();
  for (const [at, path] of source.disk.paths().entries()) {
    const place = simulatedPlace(seed * 100 + at);
    await copyOf(source, place);
    place.disk.flipBit(path);
    const { store } = await open(place);
    const entries = await store.scan(ALL, START, 100);
    const outcomes = await store.read(entries);
    const good = entries.filter((entry, index) => outcomes[index] !== "damaged");
    expect(asText(outcomes.filter((outcome) => outcome !== "damaged"))).toEqual(
      asText(good.map(({ major }) => record(major, 10_000))),
    );
    expect(good.length).toBeGreaterThanOrEqual(24 - store.damage.length);
    if (!path.endsWith(".log")) expect(store.damage).toEqual([]);
  }
});

it("takes a hole in a write of many appends for a torn tail, though later ones are intact", async () => {
  const source = simulatedPlace();
  const opened = await open(source);
  await fill(opened, [0], 100);
  source.disk.holdSyncs();
  for (const id of range(20, 1)) opened.store.append([record(id, 1000)], 1);
  await settle();
  const place = await copyOf(source);
  const [path] = await files(place, ".log");
  await setFile(place, path!, (await getFile(place, path!)).fill(0, 1536, 2048));
  const { replayedIds, store } = await open(place);
  expect([replayedIds, store.damage]).toEqual([[0, 1], []]);
});

describe("after a kill, with the mark file behind", () => {
  async function killedWithFlip() {
    const source = simulatedPlace();
    const refs = await fill(await open(source), range(5), 100);
    await settle();
    const place = simulatedPlace();
    await copyOf(source, place);
    place.disk.flipBit((await files(place, ".log"))[0]!, (refs[2]!.position + 50) * 8);
    return place;
  }

  it("knows damage from the write starts of later writes", async () => {
    const place = await killedWithFlip();
    await place.disk.remove(join(place.directory, "synced"));
    const { replayedIds, skipped } = await open(place);
    expect([replayedIds, skipped.length]).toEqual([[0, 1, 3, 4], 1]);
  });

  it("does not trust write starts that were copied from another replica", async () => {
    const place = await killedWithFlip();
    const directory = new ShardDirectory(place.disk, place.directory, 7);
    const { mark } = await readMark(directory);
    await new MarkWriter(directory, new StillClock(), silentLogger, 99, () => ({
      ...mark!,
      copying: 1,
    })).writeAllSlots();
    const { replayedIds, skipped } = await open(place);
    expect([replayedIds, skipped]).toEqual([[0, 1], []]);
  });
});

it("names a missing segment beside removed ones, and lets it be removed too", async () => {
  const { place, opened } = await smallLog([22, 23]);
  const [first, second, third] = opened.store.segments();
  await opened.store.removeSegment(first!.base);
  await opened.store.removeSegment(third!.base);
  await opened.store.close();
  const file = (await files(place, ".log"))[0]!;
  await place.disk.remove(file);
  const { store } = await open(place);
  expect(store.damage).toEqual([{ start: second!.base, end: second!.end, file }]);
  await store.removeSegment(second!.base);
  await store.close();
  expect((await verify(place)).findings).toEqual([]);
});

it("indexes a segment again once it has been restored", async () => {
  const { place, opened } = await smallLog([23]);
  await opened.store.close();
  const file = (await files(place, ".log"))[1]!;
  const backup = await getFile(place, file);
  for (const path of [file, ...(await files(place, ".index"))]) await place.disk.remove(path);
  await (await open(place)).store.close();
  await setFile(place, file, backup);
  expect(await (await open(place)).indexedIds()).toEqual(range(24));
});

it("replays everything without snapshots, unless a segment was removed", async () => {
  const { place, opened } = await smallLog([13, 20]);
  await settle();
  const complete = await copyOf(place);
  for (const path of await files(complete, ".snapshot")) await HARMS.zeroed!(complete, path);
  expect((await open(complete)).replayedIds).toEqual(range(24));

  await opened.store.removeSegment(0);
  await opened.store.close();
  const [older, newer] = await files(place, ".snapshot");
  await HARMS.missing!(place, older!);
  await HARMS.halved!(place, newer!);
  const before = await contents(place);
  await expect(open(place)).rejects.toMatchObject({
    code: "DATA_DAMAGED",
    message: expect.stringContaining(`"${newer}" is damaged and "${older}" is missing`),
  });
  expect(await verify(place)).toMatchObject({ canOpen: false, findings: [{ severity: "lost" }, { severity: "lost" }] });
  expect(await contents(place)).toEqual(before);
});

it.each([
  { ending: ".log", kind: "log-file" },
  { ending: ".index", kind: "index" },
  { ending: ".snapshot", kind: "snapshot" },
  { ending: "synced", kind: "synced-mark" },
])("refuses a newer format of $ending untouched", async ({ ending, kind }) => {
  const { place, opened } = await smallLog([5]);
  await opened.store.close();
  await setFile(place, (await files(place, ending)).at(-1)!, encodeChecked({ kind, version: 2 }, Buffer.alloc(16)));
  const before = await contents(place);
  await expect(open(place)).rejects.toMatchObject({ code: "FORMAT_UNSUPPORTED" });
  expect(await contents(place)).toEqual(before);
});

it("refuses another shard's directory, where every checksum would fail", async () => {
  const { place, opened } = await smallLog();
  await opened.store.close();
  await expect(open(place, { shard: 8 })).rejects.toMatchObject({ code: "DIRECTORY_UNUSABLE" });
  await place.disk.remove(join(place.directory, "synced"));
  await expect(open(place, { shard: 8 })).rejects.toMatchObject({ code: "DIRECTORY_UNUSABLE" });
});
