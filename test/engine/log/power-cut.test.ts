import { expect, it } from "vitest";
import type { RecordRef } from "../../../src/engine/log/log-store.js";
import { seededRandom, SimulatedDisk } from "../../support/simulated-disk.js";
import { ALL, idOf, KiB, open, type Opened, range, record, settle, START, verify } from "./harness.js";

const SEED_COUNT = Number(process.env.GANTRY_STORAGE_SEEDS ?? 60);
const directory = "/data";

interface Append {
  ids: number[];
  sizes: number[];
  refs: RecordRef[];
  segment: number;
  end: number;
  epoch: number;
}

/** What a correct log may hold. */
class Model {
  appends: Append[] = [];
  acknowledged = 0;
  snapshotAtLeast = 0;
  readonly removed = new Set<number>();
  readonly beingRemoved = new Set<number>();
  nextId = 0;
}

async function work(opened: Opened, disk: SimulatedDisk, model: Model, random: () => number) {
  const { store, clock } = opened;
  const pick = (count: number) => Math.floor(random() * count);
  const ignore = () => undefined;
  store.listen({ synced: (position) => (model.acknowledged = position), failed: ignore });
  let epoch = store.lastEpoch + 1;
  const smallOnly = random() < 0.3;
  for (let step = pick(120); step > 0 && !disk.isOff && opened.failures.length === 0; step--) {
    const choice = random();
    if (choice < 0.6) {
      const sizes = range(1 + pick(4)).map(() => 4 + pick(smallOnly ? 300 : [60, 600, 9000, 20_000][pick(4)]!));
      const ids = sizes.map(() => model.nextId++);
      if (random() < 0.05) epoch++;
      const refs = store.append(
        ids.map((id, at) => record(id, sizes[at])),
        epoch,
      );
      model.appends.push({ ids, sizes, refs, segment: store.openSegment, end: store.endPosition, epoch });
    } else if (choice < 0.7) store.markCommitted(store.syncedPosition);
    else if (choice < 0.78) {
      const position = store.syncedPosition;
      const saving = store.saveSnapshot(position, new Map([["at", Buffer.from(String(position))]]));
      void saving.then(() => (model.snapshotAtLeast = position), ignore);
    } else if (choice < 0.86) {
      const removable = store.segments().filter((segment) => segment.removable);
      const base = removable[pick(removable.length)]?.base;
      if (base === undefined) continue;
      model.beingRemoved.add(base);
      void store.removeSegment(base).then(() => model.removed.add(base), ignore);
    } else if (choice < 0.9) clock.fire();
    else if (choice < 0.905) disk.failNextSync(/\.log$/);
    else if (choice < 0.91) disk.failNextWrite(/\.(log|tmp)$/, "ENOSPC");
    if (random() < 0.3) await settle();
    else for (let turns = pick(30); turns > 0; turns--) await Promise.resolve();
  }
}

async function check({ store, replayed, skipped, restored }: Opened, model: Model) {
  expect([skipped, store.damage]).toEqual([[], []]);
  expect(store.endPosition).toBeGreaterThanOrEqual(model.acknowledged);
  expect(store.syncedPosition).toBe(store.endPosition);
  // What recovery reports as synced has to last, like anything acknowledged.
  model.acknowledged = store.endPosition;
  model.appends = model.appends.filter((append) => append.end <= store.endPosition);
  expect(store.lastEpoch).toBeGreaterThanOrEqual(model.appends.at(-1)?.epoch ?? 0);

  const from = restored[0] ? Number(Buffer.from(restored[0].get("at")!).toString()) : 0;
  expect(from).toBe(store.snapshotPosition);
  expect(from).toBeGreaterThanOrEqual(model.snapshotAtLeast);
  const flatten = (appends: Append[]) =>
    appends.flatMap(({ ids, refs, segment }) =>
      ids.map((id, at) => [id, refs[at]!.position, refs[at]!.byteLength, segment]),
    );
  expect(
    replayed.map(({ record, ref, segment }) => [idOf(record), ref.position, record.length, segment]).join(" "),
  ).toBe(flatten(model.appends.filter((append) => append.end > from)).join(" "));

  const bases = new Set(store.segments().map((segment) => segment.base));
  for (const base of model.beingRemoved) if (!bases.has(base)) model.removed.add(base);
  model.beingRemoved.clear();
  expect([...model.removed].filter((base) => bases.has(base))).toEqual([]);
  const live = flatten(model.appends.filter((append) => !model.removed.has(append.segment)));
  const entries = await store.scan(ALL, START, Infinity);
  expect(entries.map((entry) => [entry.major, entry.position, entry.byteLength]).join(" ")).toBe(
    live.map((fields) => fields.slice(0, 3)).join(" "),
  );
  const outcomes = await store.read(entries);
  const wrong = entries.filter(({ major, byteLength }, at) => {
    const outcome = outcomes[at]!;
    return typeof outcome === "string" || !outcome.equals(record(major, byteLength));
  });
  expect(wrong).toEqual([]);
}

it.each(range(SEED_COUNT))("keeps all that was acknowledged, and only whole appends, seed %i", async (seed) => {
  const random = seededRandom(seed);
  const options = { segmentBytes: [16, 32, 64][seed % 3]! * KiB };
  const model = new Model();
  let disk = new SimulatedDisk({ seed });
  for (let life = 0; life < 8; life++) {
    while (random() < 0.4) {
      disk.cutAtOperation(1 + Math.floor(random() * 90));
      await open({ disk, directory }, options).then(
        ({ store }) => (model.acknowledged = store.syncedPosition),
        (error) => expect(disk.isOff, String(error)).toBe(true),
      );
      disk = disk.powerCut();
    }
    if (life > 0) {
      const { findings } = await verify({ disk, directory });
      // A crash may come before an index file is written, and does no other harm.
      expect(findings.filter(({ severity, text }) => severity !== "torn" && !text.includes("no index"))).toEqual([]);
    }
    const opened = await open({ disk, directory }, options);
    await check(opened, model);
    const ending = random();
    if (ending < 0.6) disk.cutAtOperation(1 + Math.floor(random() * 400));
    await work(opened, disk, model, random);
    if (ending > 0.8 || opened.failures.length > 0) {
      await opened.store.close().catch(() => undefined);
      // With no reboot, the page cache may still show what a failed sync never stored.
      if (ending >= 0.6 && opened.failures.length > 0) {
        disk.clearFaults();
        await check(await open({ disk, directory }, options), model);
      }
    }
    disk = disk.powerCut();
    await settle();
  }
});
