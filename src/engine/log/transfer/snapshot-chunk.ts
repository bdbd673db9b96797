/** The chunks of a snapshot transfer. Their stored kind is "seed-chunk". */
import { decodeChecked, encodeChecked, type FileFormat } from "../disk/checked-file.js";
import { decodeFields, encodeFields, NUMBER_BYTES } from "../disk/numbers.js";

const FORMAT: FileFormat = { kind: "seed-chunk", version: 1 };
const FIELDS = ["shard", "number", "part", "start", "end"] as const;

const CHUNK_BYTES_MAX: number = 1024 * 1024;
/** Leaves room for the envelope and the fields. */
export const CHUNK_DATA_BYTES_MAX: number = CHUNK_BYTES_MAX - 8192;

/** Comes first. The transferred log ends at `end`, in the segment whose base is `start`. */
export const HEAD = 1;
/** The data is the snapshot's file from offset `start`. The file has `end` bytes. */
export const SNAPSHOT = 2;
/** The positions from `start` to `end` were removed. */
export const REMOVED = 3;
/** The data is of the segment whose base is `start`, up to position `end`. */
export const SEGMENT = 4;
export const FINISH = 5;
/** The positions from `start` to `end` are left out, because the receiver said that it holds them. */
export const KEPT = 6;

/** A chunk names no file: the receiver makes each name from numbers. `number` counts the chunks from 0. */
export interface SnapshotChunk extends Readonly<Record<(typeof FIELDS)[number], number>> {
  readonly data: Buffer;
}

export function encodeSnapshotChunk(chunk: SnapshotChunk): Buffer {
  return encodeChecked(FORMAT, Buffer.concat([encodeFields(FIELDS, chunk), chunk.data]));
}

/** Undefined if it fails its checks. Throws if it is of another format version. */
export function decodeSnapshotChunk(bytes: Buffer, path: string): SnapshotChunk | undefined {
  const payload = bytes.length <= CHUNK_BYTES_MAX ? decodeChecked(bytes, FORMAT, path) : undefined;
  const fields = decodeFields(FIELDS, payload);
  if (!payload || !fields || !Object.values(fields).every(Number.isSafeInteger)) return undefined;
  return { ...fields, data: payload.subarray(FIELDS.length * NUMBER_BYTES) };
}
