/**
 * Recovers the last segment after a crash. Complete appends are kept, and a torn one is saved aside and cut off.
 * Nothing below the floor is ever cut.
 */
import type { Logger } from "../../../common/util/logger.js";
import { type FileFormat, writeCheckedFile } from "../disk/checked-file.js";
import { type DiskFile, isDiskFull, withFile } from "../disk/disk.js";
import type { Range } from "../../../common/util/ranges.js";
import { SegmentScanner } from "./segment-scanner.js";
import type { NumberedFile, ShardDirectory } from "../shard-directory.js";
import type { Tail } from "../inspect-directory.js";

const TORN_FORMAT: FileFormat = { kind: "torn-tail", version: 1 };
const TORN_FILES_KEPT = 8;

export interface LogEnd {
  /** After the last complete append, and never below the floor. */
  readonly end: number;
  /** The segment ends there, and the next one has no file yet. */
  readonly sealed: boolean;
  /** What a crash left after `end`, without the zeros that follow it. */
  readonly torn: Range | undefined;
}

/** Changes nothing. */
export async function findLogEnd(directory: ShardDirectory, { base, fileBytes, floor }: Tail): Promise<LogEnd> {
  const scanner = new SegmentScanner(directory, base);
  const fileEnd = base + (fileBytes ?? 0);
  const { end, sealed } = await scanner.followAppends({ start: floor, end: fileEnd });
  let tornEnd = end;
  for await (const { bytes, position } of scanner.windows({ start: end, end: fileEnd })) {
    let length = bytes.length;
    while (length > 0 && bytes[length - 1] === 0) length--;
    if (length > 0) tornEnd = position + length;
  }
  return { end, sealed, torn: tornEnd > end ? { start: end, end: tornEnd } : undefined };
}

/** Leaves the last segment synced, and ending with its last complete append. A crash in here can be recovered from too. */
export async function recoverTail(directory: ShardDirectory, tail: Tail, logger: Logger): Promise<LogEnd> {
  const { base, fileBytes, floor } = tail;
  if (fileBytes === undefined) return { end: floor, sealed: false, torn: undefined };
  const scanner = new SegmentScanner(directory, base);
  return withFile(directory.disk, scanner.path, "durable", async (file: DiskFile): Promise<LogEnd> => {
    const found = await findLogEnd(directory, tail);
    if (found.torn) await setAside(directory, scanner, found.torn, logger);
    if (base + fileBytes > found.end) await file.truncate(found.end - base);
    // After a failed sync the page cache may hold bytes that the disk lacks, and that no later sync would write.
    for await (const { bytes, position } of scanner.windows({ start: floor, end: found.end })) {
      await file.write([bytes], position - base);
    }
    await file.sync();
    return found;
  });
}

async function setAside(
  directory: ShardDirectory,
  scanner: SegmentScanner,
  torn: Range,
  logger: Logger,
): Promise<void> {
  const parts: Buffer[] = [];
  for await (const { bytes } of scanner.windows(torn)) parts.push(bytes);
  const keptIn = await keepAside(directory, torn.start, Buffer.concat(parts));
  logger.warn({ ...torn, file: scanner.path, keptIn }, "cut an unfinished write from the end of the log");
}

/** Saves bytes that are about to be cut. Returns the file's path, or undefined if the disk has no room for it. */
export async function keepAside(directory: ShardDirectory, start: number, bytes: Buffer): Promise<string | undefined> {
  const { disk } = directory;
  const keptIn = directory.pathOf("torn", start);
  try {
    await writeCheckedFile(disk, keptIn, TORN_FORMAT, bytes);
  } catch (caught) {
    if (!isDiskFull(caught)) throw caught;
    return undefined;
  }
  const others = directory
    .select(await disk.list(directory.path), "torn")
    .filter(({ path }: NumberedFile): boolean => path !== keptIn);
  for (const { path } of others.slice(0, 1 - TORN_FILES_KEPT)) await disk.remove(path);
  return keptIn;
}
