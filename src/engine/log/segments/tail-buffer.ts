/** The newest bytes of the log, framed as on disk. Writes go out from here, and recent reads are served from here. */
import { wordsOf } from "../../../common/model/encoding/wire.js";
import { crc32 } from "../../../common/util/crc32.js";
import {
  APPEND_END,
  checksumSeed,
  FRAGMENT_HEADER_BYTES,
  fragmentStart,
  RECORD,
  RECORD_END,
  RECORD_START,
  recordEnd,
  SEAL,
  UNIT_BYTES,
  unitRoom,
} from "./fragments.js";
import type { RecordRef } from "../log-store.js";
import { RecordJoiner } from "./record-joiner.js";

/** A whole number of units, so that no fragment crosses from one chunk to the next. */
const CHUNK_BYTES = 32 * UNIT_BYTES;
const SPARE_CHUNKS_MAX = 16;
const ZEROS: Buffer = Buffer.alloc(UNIT_BYTES);

interface Chunk {
  readonly bytes: Buffer;
  readonly view: DataView;
}

export class TailBuffer {
  private readonly chunks: Chunk[] = [];
  private readonly spare: Chunk[] = [];
  private readonly joiner: RecordJoiner = new RecordJoiner();
  /** The position of the first chunk's first byte. */
  private origin: number;
  private start: number;

  constructor(
    private readonly shard: number,
    public end: number,
  ) {
    this.start = end;
    this.origin = end - (end % CHUNK_BYTES);
  }

  holds(position: number): boolean {
    return position >= this.start;
  }

  /** Adds bytes that are framed already. */
  putRaw(bytes: Uint8Array): void {
    for (let done = 0; done < bytes.length;) {
      const at = this.end & (CHUNK_BYTES - 1);
      const part = bytes.subarray(done, done + CHUNK_BYTES - at);
      this.chunkAt(this.end).bytes.set(part, at);
      done += part.length;
      this.end += part.length;
    }
  }

  /** Frames a record, and returns its position. `writeStart` is where the write that will carry it starts. */
  putRecord(record: Buffer, endsAppend: boolean, epoch: number, writeStart: number): number {
    this.pad();
    const position = this.end;
    let flags = RECORD | RECORD_START;
    let done = 0;
    for (let room = unitRoom(position) - FRAGMENT_HEADER_BYTES; record.length - done > room;) {
      this.putFragment(new Uint8Array(record.buffer, record.byteOffset + done, room), flags, epoch, writeStart);
      done += room;
      room = UNIT_BYTES - FRAGMENT_HEADER_BYTES;
      flags = RECORD;
    }
    const rest = done === 0 ? record : new Uint8Array(record.buffer, record.byteOffset + done, record.length - done);
    this.putFragment(rest, flags | RECORD_END | (endsAppend ? APPEND_END : 0), epoch, writeStart);
    return position;
  }

  putSeal(epoch: number, writeStart: number): void {
    this.pad();
    this.putFragment(ZEROS.subarray(0, unitRoom(this.end) - FRAGMENT_HEADER_BYTES), SEAL, epoch, writeStart);
  }

  /** Views of `[start, end)`. They are valid until `release` is called with a position past them. */
  slices(start: number, end: number): Uint8Array[] {
    const slices: Uint8Array[] = [];
    for (let position = start; position < end;) {
      const at = position & (CHUNK_BYTES - 1);
      const size = Math.min(end - position, CHUNK_BYTES - at);
      slices.push(this.chunkAt(position).bytes.subarray(at, at + size));
      position += size;
    }
    return slices;
  }

  copyRecord(
    { position, byteLength }: RecordRef,
    target: Buffer = Buffer.allocUnsafe(byteLength),
    at: number = 0,
  ): Buffer {
    const end = recordEnd(position, byteLength);
    for (; position < end; position += unitRoom(position)) {
      this.joiner.add(this.chunkAt(position).bytes, position & (CHUNK_BYTES - 1));
    }
    return this.joiner.takeInto(target, at);
  }

  /** Forgets whole chunks below `position`, and keeps a few for reuse. */
  release(position: number): void {
    while (this.origin + CHUNK_BYTES <= position) {
      const chunk = this.chunks.shift()!;
      if (this.spare.length < SPARE_CHUNKS_MAX) this.spare.push(chunk);
      this.origin += CHUNK_BYTES;
      this.start = this.origin;
    }
  }

  private pad(): void {
    const gap = fragmentStart(this.end) - this.end;
    if (gap > 0) this.putRaw(ZEROS.subarray(0, gap));
  }

  private putFragment(payload: Uint8Array, flags: number, epoch: number, writeStart: number): void {
    const position = this.end;
    const { bytes, view } = this.chunkAt(position);
    const at = position & (CHUNK_BYTES - 1);
    const size = FRAGMENT_HEADER_BYTES + payload.length;
    view.setUint16(at + 4, payload.length, true);
    view.setUint16(at + 6, flags, true);
    view.setUint32(at + 8, epoch, true);
    view.setUint32(at + 12, position - writeStart, true);
    bytes.set(payload, at + FRAGMENT_HEADER_BYTES);
    view.setUint32(at, crc32(bytes, at + 4, at + size, checksumSeed(this.shard, position)), true);
    this.end = position + size;
  }

  private chunkAt(position: number): Chunk {
    const index = Math.floor((position - this.origin) / CHUNK_BYTES);
    if (index === this.chunks.length) this.chunks.push(this.spare.pop() ?? newChunk());
    return this.chunks[index]!;
  }
}

function newChunk(): Chunk {
  const bytes = Buffer.allocUnsafeSlow(CHUNK_BYTES);
  return { bytes, view: wordsOf(bytes) };
}
