/**
 * Large transfers bypass the page cache, with O_DIRECT. At full load, filling the cache is most of the cost of a write.
 * This is only an optimisation: a transfer that it declines goes through the page cache, with the same result.
 */
import fs from "node:fs";
import { promisify } from "node:util";
import { isAligned, makeAlignedBuffers } from "./aligned-memory.js";
import { DirectPolicy } from "./direct-policy.js";
import { BLOCK_BYTES, errorCode, isDiskFull } from "./disk.js";

const open = promisify(fs.open);
const read = promisify(fs.read);
const write = promisify(fs.write);
const statfs = promisify(fs.statfs);

const WRITE_BYTES_MIN = 256 * 1024;
const READ_BYTES_MIN = 256 * 1024;
/** Only ext4 and XFS are trusted to keep the page cache consistent with direct writes. */
const FILE_SYSTEMS: ReadonlySet<number> = new Set([0xef53, 0x58465342]);
const BUFFER_BYTES = 4 * 1024 * 1024;
const BUFFER_COUNT = 6;
/** Reads leave these to writes, which are slower through the page cache. */
const WRITE_BUFFER_COUNT = 2;

let freeBuffers: Uint8Array[] | undefined;
const policy = new DirectPolicy();

/** A second, direct descriptor for an open file. The owner must call `takeLead` before every buffered change. */
export class DirectFile {
  private opening: Promise<number | undefined> | undefined;
  private opened: number | undefined;
  private refused: boolean = process.platform !== "linux";
  /** The last block of the latest write, which an append starts in. */
  private last: { readonly offset: number; readonly bytes: Uint8Array } | undefined;

  /** `flags` are those that `descriptor` was opened with, less any that create or empty a file. */
  constructor(
    private readonly descriptor: number,
    private readonly flags: number,
  ) {}

  takesRead(byteCount: number): boolean {
    return (
      !this.refused && policy.readsDirectly && byteCount >= READ_BYTES_MIN && byteCount < BUFFER_BYTES - 2 * BLOCK_BYTES
    );
  }

  takesWrite(byteCount: number, offset: number): boolean {
    if (this.refused || byteCount < WRITE_BYTES_MIN || (offset + byteCount) % BLOCK_BYTES !== 0) return false;
    return policy.writesDirectly(performance.now());
  }

  /** As `DiskFile.read`, or undefined if it declines. Whole blocks go into aligned memory without a copy. */
  read(into: Uint8Array, offset: number): Promise<number | undefined> {
    const lead = offset % BLOCK_BYTES;
    const fill = async (descriptor: number, buffer: Uint8Array): Promise<number | undefined> => {
      const size = Math.ceil((lead + into.length) / BLOCK_BYTES) * BLOCK_BYTES;
      const startedMs = performance.now();
      const { bytesRead } = await read(descriptor, buffer, 0, size, offset - lead);
      const filled = Math.min(into.length, bytesRead - lead);
      // A short read may be the end of the file or an error further on. A buffered read tells which.
      if (filled < into.length && fs.fstatSync(descriptor).size > offset + filled) return undefined;
      if (filled <= 0) return 0;
      if (bytesRead >= READ_BYTES_MIN) policy.transferred(bytesRead, startedMs, performance.now());
      if (buffer !== into) into.set(buffer.subarray(lead, lead + filled));
      return filled;
    };
    return this.withBuffer(WRITE_BUFFER_COUNT, fill, lead === 0 && isAligned(into) ? into : undefined);
  }

  /** As `DiskFile.write`, for bytes that end at a block's edge. Undefined if it declines, maybe after writing a part. */
  write(chunks: readonly Uint8Array[], offset: number): Promise<true | undefined> {
    return this.withBuffer(0, async (descriptor: number, buffer: Uint8Array): Promise<true | undefined> => {
      let filled = offset % BLOCK_BYTES;
      let position = offset - filled;
      const lead = this.takeLead(offset);
      if (lead) buffer.set(lead);
      else if (filled > 0 && (await read(this.descriptor, buffer, 0, filled, position)).bytesRead < filled) return;
      let left = chunks.reduce((sum: number, chunk: Uint8Array): number => sum + chunk.length, 0);
      for (const chunk of chunks) {
        for (let done = 0; done < chunk.length;) {
          const part = chunk.subarray(done, done + BUFFER_BYTES - filled);
          buffer.set(part, filled);
          [done, filled, left] = [done + part.length, filled + part.length, left - part.length];
          if (left > 0 && filled < BUFFER_BYTES) continue;
          const startedMs = performance.now();
          if ((await write(descriptor, buffer, 0, filled, position)).bytesWritten < filled) return;
          if (filled >= WRITE_BYTES_MIN) policy.transferred(filled, startedMs, performance.now());
          position += filled;
          if (left === 0)
            this.last = {
              offset: position - BLOCK_BYTES,
              bytes: Buffer.from(buffer.subarray(filled - BLOCK_BYTES, filled)),
            };
          filled = 0;
        }
      }
      return true;
    });
  }

  /** Call it before any change. Returns what lies in the block before `offset`, if the latest write put it there. */
  takeLead(offset: number): Uint8Array | undefined {
    const { last } = this;
    this.last = undefined;
    const lead = offset % BLOCK_BYTES;
    return last?.offset === offset - lead ? last.bytes.subarray(0, lead) : undefined;
  }

  /** Returns its own descriptor, if it has one, for the owner to close. */
  release(): Promise<number | undefined> | undefined {
    this.refused = true;
    return this.opening;
  }

  /** Without the caller's `own` buffer, it declines unless more than `sparedCount` are free. */
  private async withBuffer<Result>(
    sparedCount: number,
    transfer: (descriptor: number, buffer: Uint8Array) => Promise<Result | undefined>,
    own?: Uint8Array,
  ): Promise<Result | undefined> {
    const descriptor = (this.opened ??= await (this.opening ??= this.open()));
    if (descriptor === undefined || this.refused) return undefined;
    freeBuffers ??= makeAlignedBuffers(BUFFER_COUNT, BUFFER_BYTES);
    if (!own && freeBuffers.length <= sparedCount) return undefined;
    const buffer = own ?? freeBuffers.pop()!;
    try {
      return await transfer(descriptor, buffer);
    } catch (caught) {
      // Any other failure of a synced write is final. A second attempt could hide it.
      if (errorCode(caught) === "EINVAL") this.refused = true;
      else if (!isDiskFull(caught)) throw caught;
      return undefined;
    } finally {
      if (!own) freeBuffers!.push(buffer);
    }
  }

  private async open(): Promise<number | undefined> {
    // Open by descriptor, because the path may name another file by now.
    const path = `/proc/self/fd/${this.descriptor}`;
    try {
      if (FILE_SYSTEMS.has((await statfs(path)).type)) return await open(path, this.flags | fs.constants.O_DIRECT);
    } catch {
      // No /proc, or no descriptor to spare.
    }
    this.refused = true;
    return undefined;
  }
}
