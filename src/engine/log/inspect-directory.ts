/**
 * Works out what a shard's directory holds before anything is changed: segments, removals, snapshots, index files, and
 * the floor below which the log is known to have been synced.
 */
import { join } from "node:path";
import type { GantryError } from "../../common/model/errors.js";
import { TEMPORARY_SUFFIX } from "./disk/checked-file.js";
import { sizesOf } from "./disk/disk.js";
import { INSTALLING_NAME } from "./transfer/installing.js";
import { SEGMENT_HEADER_BYTES } from "./segments/fragments.js";
import { inspectIndexFiles, type IndexInventory } from "./index/index-inventory.js";
import type { Damage } from "./log-store.js";
import { type MarkReading, readMark } from "./segments/mark-file.js";
import { RangeSet } from "../../common/util/range-set.js";
import type { Range } from "../../common/util/ranges.js";
import { SegmentScanner } from "./segments/segment-scanner.js";
import type { NumberedFile, ShardDirectory } from "./shard-directory.js";
import { inspectSnapshots, type SnapshotInventory } from "./snapshots/snapshot-store.js";
import { fileError, type PathNamer } from "./disk/storage-errors.js";

/** The last segment, before it is known where its intact appends end. */
export interface Tail {
  readonly base: number;
  /** Undefined if there is no such file. */
  readonly fileBytes: number | undefined;
  /**
   * The log is known to have been synced up to here. Bad bytes below it are damage. Bad bytes from here on are a torn
   * tail.
   */
  readonly floor: number;
}

/** What a shard's directory holds. */
export interface DirectoryContents extends MarkReading {
  readonly names: readonly string[];
  readonly sealed: Range[];
  readonly removed: RangeSet;
  /** No position from here on was ever removed. */
  readonly removedEnd: number;
  readonly tail: Tail;
  /** What the names and sizes of files show to be missing. */
  readonly damage: readonly Damage[];
  readonly snapshots: SnapshotInventory;
  readonly indexFiles: IndexInventory;
  /** Files that an interrupted job left behind. */
  readonly leftovers: readonly string[];
}

/** Changes nothing, so a directory of another shard or format version is refused untouched. */
export async function inspectDirectory(directory: ShardDirectory, indexerVersion: number): Promise<DirectoryContents> {
  const listed = await directory.disk.list(directory.path);
  const isHalfInstalled = listed.includes(INSTALLING_NAME);
  const names = isHalfInstalled ? [] : listed;
  const reading = isHalfInstalled ? { mark: undefined, intactSlotCount: 0 } : await readMark(directory);
  const { mark } = reading;
  const leftovers = names
    .filter((name: string): boolean => /^\d{16}/.test(name) && name.endsWith(TEMPORARY_SUFFIX))
    .map((name: string): string => join(directory.path, name));
  const removed = readRemovals(directory, names, leftovers);
  const removedEnd = Math.max(removed.end, mark?.removedEnd ?? 0);
  const expected = mark ? [mark.newestSnapshot, mark.olderSnapshot] : [];
  const snapshots = await inspectSnapshots(directory, names, expected, removedEnd);
  const indexFiles = await inspectIndexFiles(directory, names, indexerVersion);

  const bases: number[] = [];
  const paths: string[] = [];
  for (const { path, numbers } of directory.select(names, "log")) {
    if (removed.has(numbers[0]!)) leftovers.push(path);
    else {
      bases.push(numbers[0]!);
      paths.push(path);
    }
  }
  const sizes = new Map((await sizesOf(directory.disk, paths)).map((size, at) => [bases[at]!, size]));
  // Each of these is a segment boundary, and was recorded only after everything below it was synced.
  const base = Math.max(bases.at(-1) ?? 0, mark?.syncedBase ?? 0, removedEnd, indexFiles.usable.at(-1)?.end ?? 0);
  const floor = Math.max(base, mark?.syncedPosition ?? 0, snapshots.newest?.position ?? 0);
  const tail = await inspectTail(directory, { base, fileBytes: sizes.get(base), floor }, !mark?.copying);
  const { sealed, damage } = await inspectSealed(directory, sizes, removed, tail.base);
  return { ...reading, names, sealed, removed, removedEnd, tail, damage, snapshots, indexFiles, leftovers };
}

/** Without a snapshot, the state follows only from a log that is complete from its start. */
export function missingStateError(directory: ShardDirectory, contents: DirectoryContents): GantryError | undefined {
  if (contents.snapshots.newest || contents.removedEnd === 0) return undefined;
  const cause = (name: PathNamer): string =>
    contents.snapshots.unusable
      .slice(0, 2)
      .map(({ path, missing }): string => `${name(path)} is ${missing ? "missing" : "damaged"}`)
      .join(" and ") || `the folder ${name(directory.path)} has no .snapshot file`;
  return fileError(
    "DATA_DAMAGED",
    (name) =>
      `Shard ${directory.shard} has no usable snapshot, and retention has removed the records to rebuild one: ${cause(name)}.`,
    { hint: "Nothing was changed. Restore the directory from a backup, or save what is left with: gantry repair" },
  );
}

function readRemovals(directory: ShardDirectory, names: readonly string[], leftovers: string[]): RangeSet {
  const removed = new RangeSet();
  const files = directory.select(names, "removed");
  const rangeOf = ({ numbers }: NumberedFile): Range => ({ start: numbers[0]!, end: numbers[1]! });
  for (const { start, end } of files.map(rangeOf)) removed.add(start, end);
  const paths = new Set(files.map((file: NumberedFile): string => file.path));
  for (const file of files) {
    const { start, end } = removed.joined(rangeOf(file));
    const widest = directory.pathOf("removed", start, end);
    if (widest !== file.path && paths.has(widest)) leftovers.push(file.path);
  }
  return removed;
}

async function inspectTail(directory: ShardDirectory, tail: Tail, hasOwnWriteStarts: boolean): Promise<Tail> {
  if (tail.fileBytes === undefined) return tail;
  const scanner = new SegmentScanner(directory, tail.base);
  await scanner.hasIntactHeader();
  const fileEnd = tail.base + tail.fileBytes;
  if (fileEnd <= tail.floor && (await scanner.isSealedAt(fileEnd))) {
    return { base: fileEnd, fileBytes: undefined, floor: tail.floor };
  }
  const writeStart = hasOwnWriteStarts ? await scanner.highestWriteStart({ start: tail.floor, end: fileEnd }) : 0;
  return { ...tail, floor: Math.max(tail.floor, writeStart) };
}

/** Every position below the tail is in a file, removed on purpose, or lost. */
async function inspectSealed(
  directory: ShardDirectory,
  sizes: ReadonlyMap<number, number>,
  removed: RangeSet,
  tailBase: number,
): Promise<{ sealed: Range[]; damage: Damage[] }> {
  const edges = new Set([0, tailBase, ...sizes.keys()]);
  for (const { start, end } of removed.toRanges()) edges.add(start).add(end);
  const sorted = [...edges].sort((a: number, b: number): number => a - b);
  const sealed: Range[] = [];
  const damage: Damage[] = [];
  for (const [index, edge] of sorted.entries()) {
    if (edge >= tailBase || removed.has(edge)) continue;
    const end = sorted[index + 1]!;
    let start = edge;
    const fileEnd = start + (sizes.get(start) ?? 0);
    if (fileEnd < end) {
      if (await new SegmentScanner(directory, start).isSealedAt(fileEnd)) {
        sealed.push({ start, end: fileEnd });
        start = fileEnd;
      }
      const lostFrom = fileEnd < start + SEGMENT_HEADER_BYTES ? start : fileEnd;
      damage.push({ start: lostFrom, end, file: directory.pathOf("log", start) });
    }
    sealed.push({ start, end });
  }
  return { sealed, damage };
}
