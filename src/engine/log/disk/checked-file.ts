/**
 * Small files in an envelope with a checksum, a kind and a version. A crash during a write leaves the old content or
 * the new. A reader gets the exact payload or an error, and damage is never taken for a newer format.
 */
import { dirname } from "node:path";
import { crc32 } from "../../../common/util/crc32.js";
import { invariant } from "../../../common/model/errors.js";
import { FORMAT_VERSION } from "../../../common/model/cluster/format-version.js";
import { type Disk, type DiskFile, readRange, readWholeFile, withFile, writeWholeFile } from "./disk.js";
import { explainDiskError, fileDamaged, formatUnsupported } from "./storage-errors.js";

export interface FileFormat {
  /** What the file holds, in up to 32 ASCII characters. */
  readonly kind: string;
  readonly version: number;
  /** The oldest version that is read as well. Default: only `version` is. */
  readonly oldest?: number;
}

/**
 * The envelope, little-endian: "GNTY", checksum of all that follows it (u32), version (u16), length of the kind (u16),
 * length of the payload (u32), the kind, the payload. It is the same in every version, so that a flipped bit is never
 * taken for a newer format.
 */
const MAGIC = "GNTY";
const FIXED_BYTES = 16;
const KIND_BYTES_MAX = 32;

/** The kinds of file whose newest version in this release is not 1. */
const NEWEST_VERSIONS: ReadonlyMap<string, number> = new Map([["identity", FORMAT_VERSION]]);

export const TEMPORARY_SUFFIX = ".tmp";

export function encodeChecked({ kind, version }: FileFormat, payload: Uint8Array | Uint8Array[]): Buffer {
  invariant(kind.length <= KIND_BYTES_MAX, "a file's kind is too long", { kind });
  const parts = Array.isArray(payload) ? payload : [payload];
  const bytes = Buffer.concat([Buffer.alloc(FIXED_BYTES + kind.length), ...parts]);
  bytes.write(MAGIC, 0, "latin1");
  bytes.writeUInt16LE(version, 8);
  bytes.writeUInt16LE(kind.length, 10);
  bytes.writeUInt32LE(bytes.length - FIXED_BYTES - kind.length, 12);
  bytes.write(kind, FIXED_BYTES, "latin1");
  bytes.writeUInt32LE(crc32(bytes, 8), 4);
  return bytes;
}

/** The payload of the envelope that `bytes` starts with, or undefined if that is damaged or of another kind. */
export function decodeChecked(bytes: Buffer, format: FileFormat, path: string): Buffer | undefined {
  if (bytes.length < FIXED_BYTES || bytes.toString("latin1", 0, 4) !== MAGIC) return undefined;
  const start = FIXED_BYTES + bytes.readUInt16LE(10);
  const end = start + bytes.readUInt32LE(12);
  if (end > bytes.length || crc32(bytes, 8, end) !== bytes.readUInt32LE(4)) return undefined;
  if (bytes.toString("latin1", FIXED_BYTES, start) !== format.kind) return undefined;
  const version = bytes.readUInt16LE(8);
  if (version > format.version || version < (format.oldest ?? format.version))
    throw formatUnsupported(path, version, format.version);
  return bytes.subarray(start, end);
}

/** Replaces a file durably: a crash leaves the old content or the new. Calls for one path must not overlap. */
export async function writeCheckedFile(
  disk: Disk,
  path: string,
  format: FileFormat,
  payload: Uint8Array | Uint8Array[],
): Promise<void> {
  const bytes = encodeChecked(format, payload);
  const temporary = path + TEMPORARY_SUFFIX;
  try {
    await writeWholeFile(disk, temporary, bytes);
    await disk.rename(temporary, path);
    await disk.syncDirectory(dirname(path));
  } catch (caught) {
    await disk.remove(temporary).catch((): void => undefined);
    throw explainDiskError(caught, path);
  }
}

/** The payload, or undefined if the file is absent. Throws DATA_DAMAGED or FORMAT_UNSUPPORTED. */
export async function readCheckedFile(disk: Disk, path: string, format: FileFormat): Promise<Buffer | undefined> {
  const bytes = await readWholeFile(disk, path).catch((caught: unknown): never => {
    throw explainDiskError(caught, path);
  });
  if (!bytes) return undefined;
  const payload = decodeChecked(bytes, format, path);
  if (payload && FIXED_BYTES + format.kind.length + payload.length === bytes.length) return payload;
  throw fileDamaged(path, bytes.length === 0 ? "it is empty" : `it fails its check as a ${format.kind} file`);
}

/** Throws FORMAT_UNSUPPORTED if the file starts with an intact envelope, of whatever kind, from a later release. */
export async function refuseNewerFile(disk: Disk, path: string): Promise<void> {
  // What cannot be read is left to whoever needs it.
  const head = await withFile(disk, path, "read", (file: DiskFile) => readRange(file, 0, FIXED_BYTES)).catch(
    (): undefined => undefined,
  );
  if (head?.length !== FIXED_BYTES || head.toString("latin1", 0, 4) !== MAGIC || head.readUInt16LE(8) <= 1) return;
  const bytes = await readWholeFile(disk, path);
  const kind = bytes?.toString("latin1", FIXED_BYTES, FIXED_BYTES + head.readUInt16LE(10));
  if (bytes) decodeChecked(bytes, { kind: kind!, version: NEWEST_VERSIONS.get(kind!) ?? 1, oldest: 1 }, path);
}
