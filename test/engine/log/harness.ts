import fs from "node:fs";
import os from "node:os";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import type { Clock } from "../../../src/common/util/clock.js";
import type { GantryError } from "../../../src/common/model/errors.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { type Disk, readWholeFile, withFile } from "../../../src/engine/log/disk/disk.js";
import type { FileLogStore } from "../../../src/engine/log/file-log-store.js";
import type {
  Damage,
  Indexer,
  LogStoreOptions,
  RecordRef,
  SnapshotSections,
} from "../../../src/engine/log/log-store.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { openLogStore } from "../../../src/engine/log/open-log-store.js";
import { verifyLogStore, type VerifyOptions } from "../../../src/engine/offline/verify-log.js";
import { SimulatedDisk } from "../../support/simulated-disk.js";

export const KiB = 1024;
export const ALL = { high: 0, low: 0 };
export const START = { major: 0, minor: 0 };

/** Its timers fire only when told to. */
export class StillClock implements Clock {
  readonly timers = new Set<() => void>();
  monotonicMs = () => 0;
  wallMs = () => 0;

  after(_delayMs: number, action: () => void) {
    const timer = () => action();
    this.timers.add(timer);
    return { cancel: () => void this.timers.delete(timer) };
  }

  fire() {
    for (const timer of [...this.timers]) if (this.timers.delete(timer)) timer();
  }
}

/** A record whose every byte follows from its id and size. */
export function record(id: number, size = 100): Buffer {
  const bytes = Buffer.alloc(size, `<${id}/${size}>`);
  bytes.writeUInt32LE(id);
  return bytes;
}

export const idOf = (bytes: Buffer) => bytes.readUInt32LE(0);

/** Each record is found under ALL by its id, and under a term of its own. */
export const indexer: Indexer = (bytes, terms) => {
  if (bytes.length < 4) return;
  terms.add(0, 0, idOf(bytes), 0);
  terms.add(1, idOf(bytes), 0, 0);
};

export interface Place {
  disk: Disk;
  directory: string;
}

export function simulatedPlace(seed = 1) {
  return { disk: new SimulatedDisk({ seed }), directory: "/data/shard" };
}

export function realPlace(): Place {
  const directory = fs.mkdtempSync(join(os.tmpdir(), "gantry-storage-"));
  onTestFinished(() => fs.rmSync(directory, { recursive: true, force: true }));
  return { disk: nodeDisk, directory };
}

export const PLACES: { on: string; newPlace: () => Place }[] = [
  { on: "a simulated disk", newPlace: simulatedPlace },
  { on: "real files", newPlace: realPlace },
];

export async function open(place: Place, options: Partial<LogStoreOptions> = {}) {
  const clock = new StillClock();
  const replayed: { record: Buffer; ref: RecordRef; segment: number }[] = [];
  const skipped: Damage[] = [];
  const restored: SnapshotSections[] = [];
  const store = (await openLogStore({
    ...place,
    clock,
    logger: silentLogger,
    shard: 7,
    segmentBytes: 64 * KiB,
    indexer,
    indexerVersion: 1,
    replayer: {
      restore: (sections) => void restored.push(sections),
      replay: (bytes, ref, segment) => void replayed.push({ record: Buffer.from(bytes), ref, segment }),
      skip: (damage) => void skipped.push(damage),
    },
    ...options,
  })) as FileLogStore;
  const failures: GantryError[] = [];
  const wakers: (() => void)[] = [];
  const wake = () => wakers.splice(0).forEach((waker) => waker());
  store.listen({ synced: wake, failed: (error) => (failures.push(error), wake()) });
  const synced = async () => {
    for (const end = store.endPosition; store.syncedPosition < end;) {
      if (failures[0]) throw failures[0];
      await new Promise<void>((resolve) => wakers.push(resolve));
    }
  };
  /** Appends, waits for the sync, and commits. */
  const put = async (...records: Buffer[]) => {
    const refs = store.append(records, Math.max(1, store.lastEpoch));
    await synced();
    store.markCommitted(store.syncedPosition);
    return refs;
  };
  const snapshot = (text = "state") => store.saveSnapshot(store.syncedPosition, new Map([["s", Buffer.from(text)]]));
  const indexedIds = async () => (await store.scan(ALL, START, Infinity)).map((entry) => entry.major);
  const replayedIds = replayed.filter((item) => item.record.length >= 4).map((item) => idOf(item.record));
  return { store, clock, replayed, replayedIds, skipped, restored, failures, synced, put, snapshot, indexedIds };
}

export type Opened = Awaited<ReturnType<typeof open>>;

export const range = (count: number, first = 0) => Array.from({ length: count }, (_, index) => first + index);

/** One append for each id. */
export async function fill(opened: Opened, ids: number[], size: number) {
  const refs: RecordRef[] = [];
  for (const id of ids) refs.push(...(await opened.put(record(id, size))));
  await opened.store.idle();
  return refs;
}

export async function files({ disk, directory }: Place, ending = "") {
  return (await disk.list(directory)).filter((name) => name.endsWith(ending)).map((name) => join(directory, name));
}

export async function getFile({ disk }: Place, path: string) {
  return (await readWholeFile(disk, path))!;
}

export async function setFile({ disk }: Place, path: string, bytes: Uint8Array) {
  if (disk instanceof SimulatedDisk) disk.setFile(path, bytes);
  else await withFile(disk, path, "replace", (file) => file.write([bytes], 0));
}

export async function contents(place: Place) {
  const all = new Map<string, string>();
  for (const path of await files(place)) all.set(path, (await getFile(place, path)).toString("latin1"));
  return all;
}

/** On a simulated disk, all that can happen without a timer has happened when this resolves. */
export const settle = () => new Promise((resolve) => setImmediate(resolve));

/** Compares buffers quickly. */
export const asText = (items: (Buffer | string)[]) =>
  items.map((item) => (typeof item === "string" ? item : item.toString("latin1")));

export function verify(place: Place, options: Partial<VerifyOptions> = {}) {
  return verifyLogStore({ ...place, shard: 7, indexer, indexerVersion: 1, ...options });
}

/** What `kill -9` would leave at this moment, as a place of its own. */
export async function copyOf(from: Place, to: Place = simulatedPlace()) {
  await to.disk.makeDirectory(to.directory);
  for (const name of await from.disk.list(from.directory)) {
    await setFile(to, join(to.directory, name), await getFile(from, join(from.directory, name)));
  }
  return to;
}
