/**
 * Keeps a shard's two newest snapshots. Each is read back after it is written. The log may be deleted only below the
 * older one, so one damaged snapshot loses nothing.
 */
import { invariant } from "../../../common/model/errors.js";
import { Semaphore } from "../../../common/util/semaphore.js";
import { writeCheckedFile } from "../disk/checked-file.js";
import { isDiskFull } from "../disk/disk.js";
import type { ShardDirectory } from "../shard-directory.js";
import { encodeSnapshot, readSnapshot, type Snapshot, SNAPSHOT_FORMAT } from "./snapshot-file.js";
import { fileDamaged } from "../disk/storage-errors.js";

export interface KeptSnapshot {
  readonly sequence: number;
  readonly position: number;
}

export interface SnapshotInventory {
  /** Up to two that are verified and usable, newest first. */
  readonly kept: readonly KeptSnapshot[];
  /** The content of the first of those. */
  readonly newest: Snapshot | undefined;
  /** Files that are damaged, or that the mark names and are missing. Newest first. */
  readonly unusable: readonly { readonly path: string; readonly missing: boolean }[];
  /** Files to delete once another snapshot is saved. */
  readonly obsolete: readonly string[];
  readonly lastSequence: number;
}

/** Reads a directory's snapshots. One below `removedEnd` is of no use, as records after it are gone. */
export async function inspectSnapshots(
  directory: ShardDirectory,
  names: readonly string[],
  expected: readonly number[],
  removedEnd: number,
): Promise<SnapshotInventory> {
  const present = new Set<number>();
  for (const { numbers } of directory.select(names, "snapshot")) present.add(numbers[0]!);
  const sequences = [...new Set([...present, ...expected])].sort((a: number, b: number): number => b - a);
  const kept: KeptSnapshot[] = [];
  const unusable: { path: string; missing: boolean }[] = [];
  const obsolete: string[] = [];
  let newest: Snapshot | undefined;
  for (const sequence of sequences) {
    if (sequence === 0) continue;
    const path = directory.pathOf("snapshot", sequence);
    const snapshot = kept.length < 2 ? await readSnapshot(directory, path) : undefined;
    if (snapshot && snapshot.position >= removedEnd) {
      newest ??= snapshot;
      kept.push({ sequence, position: snapshot.position });
      continue;
    }
    if (!snapshot && kept.length < 2) unusable.push({ path, missing: !present.has(sequence) });
    if (present.has(sequence)) obsolete.push(path);
  }
  return { kept, newest, unusable, obsolete, lastSequence: sequences[0] ?? 0 };
}

export class SnapshotStore {
  /** Newest first. */
  kept: readonly KeptSnapshot[];

  /** The size of the last snapshot that was read at the start or handed to `save`. */
  lastBytes: number;

  private readonly turns: Semaphore = new Semaphore(1);
  private readonly obsolete: string[];
  private lastSequence: number;
  /** The last one asked for, if it found the disk full. */
  private postponed: { position: number; payload: Uint8Array[] } | undefined;

  constructor(
    private readonly directory: ShardDirectory,
    inventory: SnapshotInventory,
    private readonly whenSynced: (position: number) => Promise<void>,
    private readonly saved: () => void,
  ) {
    this.kept = inventory.kept;
    this.lastBytes = [...(inventory.newest?.sections.values() ?? [])].reduce((sum, { length }) => sum + length, 0);
    this.obsolete = [...inventory.obsolete];
    this.lastSequence = inventory.lastSequence;
  }

  /** The log below this position can be deleted, because even the older snapshot covers it. */
  get coveredEnd(): number {
    return this.kept[1]?.position ?? 0;
  }

  /** The sections are copied before this returns. */
  save(snapshot: Snapshot): Promise<void> {
    const payload = encodeSnapshot(this.directory.shard, snapshot);
    this.lastBytes = payload.reduce((sum, { length }) => sum + length, 0);
    return this.turns.run((): Promise<void> => this.write(snapshot.position, payload));
  }

  /** Writes the postponed snapshot, if there is one. */
  retry(): Promise<void> {
    return this.turns.run(async (): Promise<void> => {
      if (this.postponed) await this.write(this.postponed.position, this.postponed.payload);
    });
  }

  /** Returns the files of the kept snapshots that no longer read back. They are kept no longer. */
  dropDamaged(): Promise<string[]> {
    return this.turns.run(async (): Promise<string[]> => {
      const damaged: string[] = [];
      for (const one of this.kept) {
        const path = this.directory.pathOf("snapshot", one.sequence);
        if (await readSnapshot(this.directory, path)) continue;
        this.kept = this.kept.filter((other: KeptSnapshot): boolean => other !== one);
        damaged.push(path);
      }
      this.obsolete.push(...damaged);
      return damaged;
    });
  }

  /** Resolves when no write is under way. */
  idle(): Promise<void> {
    return this.turns.idle();
  }

  private async write(position: number, payload: Uint8Array[]): Promise<void> {
    const { directory } = this;
    invariant(position >= (this.kept[0]?.position ?? 0), "a snapshot older than the last", { position });
    const sequence = this.lastSequence + 1;
    const path = directory.pathOf("snapshot", sequence);
    this.postponed = undefined;
    try {
      await this.whenSynced(position);
      await writeCheckedFile(directory.disk, path, SNAPSHOT_FORMAT, payload);
    } catch (caught) {
      if (isDiskFull(caught)) this.postponed = { position, payload };
      throw caught;
    }
    if (!(await readSnapshot(directory, path))) throw fileDamaged(path, "it does not read back as it was written");
    this.lastSequence = sequence;
    if (this.kept[1]) this.obsolete.push(directory.pathOf("snapshot", this.kept[1].sequence));
    this.kept = [{ sequence, position }, ...this.kept.slice(0, 1)];
    this.saved();
    for (; this.obsolete.length > 0; this.obsolete.pop()) await directory.disk.remove(this.obsolete.at(-1)!);
  }
}
