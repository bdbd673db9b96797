/** Checks the segments, index files and snapshots of a stopped shard. It changes no file. */
import { silentLogger } from "../../common/util/logger.js";
import { DamageList } from "../log/segments/damage-list.js";
import type { Disk } from "../log/disk/disk.js";
import { SEGMENT_HEADER_BYTES } from "../log/segments/fragments.js";
import { IndexAudit } from "../log/index/index-audit.js";
import type { Damage, Indexer, RecordRef } from "../log/log-store.js";
import { SegmentScanner } from "../log/segments/segment-scanner.js";
import { ShardDirectory } from "../log/shard-directory.js";
import type { Snapshot } from "../log/snapshots/snapshot-file.js";
import { explainDiskError } from "../log/disk/storage-errors.js";
import { missingStateError, type DirectoryContents, inspectDirectory } from "../log/inspect-directory.js";
import { findLogEnd } from "../log/segments/tail-recovery.js";

export interface VerifyOptions {
  disk: Disk;
  directory: string;
  shard: number;
  indexer: Indexer;
  indexerVersion: number;
  /** The newest usable snapshot, before any record. */
  onSnapshot?: (snapshot: Snapshot) => void;
  /** Each intact record, in order. `record` is valid only during the call. */
  onRecord?: (record: Buffer, ref: RecordRef, segment: number) => void;
  /** Damage that took records, in its place among them. */
  onDamage?: (damage: Damage) => void;
}

export interface FileFinding {
  /**
   * - `lost`: only a replica or a backup can bring it back.
   * - `rebuildable`: no record is lost, and the store makes up for it by itself.
   * - `torn`: a write that a crash cut short. It was never acknowledged, and the next start sets it aside.
   */
  readonly severity: "lost" | "rebuildable" | "torn";
  readonly part: "segment" | "index" | "snapshot" | "mark";
  readonly file: string;
  /** A sentence about the file. */
  readonly text: string;
}

export interface VerifyReport {
  /** Includes those whose file is missing. */
  readonly segmentCount: number;
  readonly recordCount: number;
  /** The size of the log, without what retention has removed. */
  readonly logBytes: number;
  readonly endPosition: number;
  /** The parts of the log in which records are lost. */
  readonly damage: readonly Damage[];
  /** Empty if all is well. */
  readonly findings: readonly FileFinding[];
  /** False if the store would refuse to open. */
  readonly canOpen: boolean;
}

/** Reads every file of a shard that is not in use, and changes none. Throws for another shard or format version. */
export async function verifyLogStore(options: VerifyOptions): Promise<VerifyReport> {
  try {
    return await verify(new ShardDirectory(options.disk, options.directory, options.shard), options);
  } catch (caught) {
    throw explainDiskError(caught, options.directory);
  }
}

async function verify(directory: ShardDirectory, options: VerifyOptions): Promise<VerifyReport> {
  const contents = await inspectDirectory(directory, options.indexerVersion);
  const { end: endPosition, torn } = await findLogEnd(directory, contents.tail);
  const open = { start: contents.tail.base, end: endPosition };
  const segments = open.end > open.start ? [...contents.sealed, open] : contents.sealed;
  const present = new Set(directory.select(contents.names, "log").map(({ path }) => path));
  const audit = new IndexAudit(directory, contents.indexFiles.usable, contents.removed, options.indexer);
  const damage = new DamageList(silentLogger);
  const findings: FileFinding[] = [];
  let recordCount = 0;
  if (contents.snapshots.newest) options.onSnapshot?.(contents.snapshots.newest);

  for (const segment of segments) {
    const scanner = new SegmentScanner(directory, segment.start);
    const file = scanner.path;
    const hasHeader = await scanner.hasIntactHeader();
    const hasIndexFile = audit.enter(segment);
    let isDamaged = false;
    for await (const batch of scanner.records(segment)) {
      for (const item of batch) {
        if ("record" in item) {
          recordCount++;
          audit.expect(item.record, item.ref);
          options.onRecord?.(item.record, item.ref, segment.start);
        } else {
          isDamaged = true;
          audit.noteDamage();
          damage.add(item);
          options.onDamage?.(item);
        }
      }
    }
    if (isDamaged) continue;
    if (!hasHeader) {
      const text = `Its first ${SEGMENT_HEADER_BYTES} bytes, the header, are damaged. Its records are intact.`;
      findings.push({ severity: "rebuildable", part: "segment", file, text });
    }
    // Above the snapshot, an index file may simply not be due yet.
    if (!hasIndexFile && segment !== open && segment.end <= (contents.snapshots.newest?.position ?? 0)) {
      findings.push({
        severity: "rebuildable",
        part: "index",
        file,
        text: "It has no index. The next start builds one.",
      });
    }
  }

  for (const { start, end, file } of damage.all) {
    const text = present.has(file)
      ? `The records at positions ${start} to ${end} are damaged or cut off.`
      : `It is missing, and with it the records at positions ${start} to ${end}.`;
    findings.push({ severity: "lost", part: "segment", file, text });
  }
  if (torn) {
    const text = `It ends with ${torn.end - torn.start} bytes of an unfinished write. The next start sets them aside.`;
    findings.push({ severity: "torn", part: "segment", file: directory.pathOf("log", open.start), text });
  }
  for (const file of [...contents.indexFiles.damaged, ...(await audit.findWrongFiles())]) {
    findings.push({
      severity: "rebuildable",
      part: "index",
      file,
      text: "It is damaged. A running server rebuilds it from the log.",
    });
  }
  const canOpen = missingStateError(directory, contents) === undefined;
  findings.push(...stateFindings(directory, contents, canOpen, endPosition));
  return {
    segmentCount: segments.length,
    recordCount,
    logBytes: contents.removed.countOutside({ start: 0, end: endPosition }),
    endPosition,
    damage: damage.all,
    findings,
    canOpen,
  };
}

function stateFindings(
  directory: ShardDirectory,
  contents: DirectoryContents,
  canOpen: boolean,
  endPosition: number,
): FileFinding[] {
  const findings: FileFinding[] = [];
  const severity = canOpen ? "rebuildable" : "lost";
  const outlook = canOpen
    ? `The state follows from ${contents.snapshots.newest ? "the other snapshot and " : ""}the log.`
    : "Retention has removed the records to rebuild the state from.";
  for (const { path, missing } of contents.snapshots.unusable) {
    findings.push({
      severity,
      part: "snapshot",
      file: path,
      text: `It is ${missing ? "missing" : "damaged"}. ${outlook}`,
    });
  }
  if (!canOpen && findings.length === 0) {
    findings.push({ severity, part: "snapshot", file: directory.path, text: `It has no usable snapshot. ${outlook}` });
  }
  if (contents.intactSlotCount < 2 && endPosition > 0) {
    const text = "It is damaged or missing. The next start writes it again.";
    findings.push({ severity: "rebuildable", part: "mark", file: directory.markPath, text });
  }
  return findings;
}
