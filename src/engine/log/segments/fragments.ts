/**
 * The log is divided into units of 8 KiB. A record is stored as one or more fragments, and no fragment crosses a unit
 * boundary, so a reader can always find the next fragment after damage.
 *
 * Fragment header, little-endian: checksum (u32), payload length (u16), flags (u16), epoch (u32), and the distance back
 * to the start of the write that carried it (u32). The checksum covers the rest of the header and the payload, and is
 * seeded by shard and position, so that bytes from another place cannot pass.
 */
import { crc32 } from "../../../common/util/crc32.js";
import { decodeChecked, encodeChecked, type FileFormat } from "../disk/checked-file.js";
import { decodeFields, encodeFields } from "../disk/numbers.js";
import type { ShardDirectory } from "../shard-directory.js";
import { wrongShard } from "../disk/storage-errors.js";

export const FRAGMENT_HEADER_BYTES = 16;
export const UNIT_BYTES = 8192;
export const SEGMENT_HEADER_BYTES = 40;

export const RECORD_START = 0x01;
export const RECORD_END = 0x02;
export const APPEND_END = 0x04;
export const RECORD = 0x10;
/** The last fragment of a segment. Its zeros reach to the unit's edge, where the next segment starts. */
export const SEAL = 0x20;

const UNIT_PAYLOAD_BYTES = UNIT_BYTES - FRAGMENT_HEADER_BYTES;
const SEGMENT_FORMAT: FileFormat = { kind: "log-file", version: 1 };
const SEGMENT_FIELDS = ["shard", "base"] as const;

/** Bytes from `position` to the next edge of a unit: 1 to UNIT_BYTES. */
export function unitRoom(position: number): number {
  return UNIT_BYTES - (position & (UNIT_BYTES - 1));
}

/**
 * Where the next fragment starts, at or after `position`. The rest of a unit stays zero if no payload would fit in it.
 */
export function fragmentStart(position: number): number {
  const room = unitRoom(position);
  return room <= FRAGMENT_HEADER_BYTES ? position + room : position;
}

/** The position after a record whose first fragment is at `position`. */
export function recordEnd(position: number, byteLength: number): number {
  const overflow = byteLength - (unitRoom(position) - FRAGMENT_HEADER_BYTES);
  const fragmentCount = overflow > 0 ? 1 + Math.ceil(overflow / UNIT_PAYLOAD_BYTES) : 1;
  return position + byteLength + fragmentCount * FRAGMENT_HEADER_BYTES;
}

export function checksumSeed(shard: number, position: number): number {
  return (position ^ Math.imul(position / 2 ** 32, 0x85ebca6b) ^ Math.imul(shard + 1, 0x9e3779b1)) >>> 0;
}

export function fragmentLength(bytes: Buffer, at: number): number {
  return bytes[at + 4]! | (bytes[at + 5]! << 8);
}

export function fragmentFlags(bytes: Buffer, at: number): number {
  return bytes[at + 6]! | (bytes[at + 7]! << 8);
}

export function fragmentEpoch(bytes: Buffer, at: number): number {
  return bytes.readUInt32LE(at + 8);
}

/** Where the write that first carried the fragment started. Everything below that position was synced before it. */
export function fragmentWriteStart(bytes: Buffer, at: number, position: number): number {
  return position - bytes.readUInt32LE(at + 12);
}

/** Whether an intact fragment for `position` lies at `bytes[at]`. */
export function isFragment(bytes: Buffer, at: number, position: number, shard: number): boolean {
  if (at + FRAGMENT_HEADER_BYTES > bytes.length) return false;
  const flags = fragmentFlags(bytes, at);
  if (flags !== SEAL && (flags & ~(RECORD_START | RECORD_END | APPEND_END)) !== RECORD) return false;
  const size = FRAGMENT_HEADER_BYTES + fragmentLength(bytes, at);
  if (size > unitRoom(position) || at + size > bytes.length) return false;
  return crc32(bytes, at + 4, at + size, checksumSeed(shard, position)) === bytes.readUInt32LE(at);
}

export function encodeSegmentHeader(shard: number, base: number): Buffer {
  return encodeChecked(SEGMENT_FORMAT, encodeFields(SEGMENT_FIELDS, { shard, base }));
}

/** Whether a segment's header is intact. Throws if it is of another format version or shard. */
export function checkSegmentHeader(bytes: Buffer, directory: ShardDirectory, base: number): boolean {
  const path = directory.pathOf("log", base);
  const header = decodeFields(SEGMENT_FIELDS, decodeChecked(bytes, SEGMENT_FORMAT, path));
  if (header && header.shard !== directory.shard) throw wrongShard(path, header.shard, directory.shard);
  return header?.base === base;
}
