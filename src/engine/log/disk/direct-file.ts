/**
 * Large transfers go past the page cache, with O_DIRECT. At full load, finding and filling its pages is most of what a
 * write costs. This is only a shortcut: whatever it declines is done the plain way, with the same result.
 */
import fs from "node:fs";
import { promisify } from "node:util";
import { DirectPolicy } from "./direct-policy.js";
import { BLOCK_BYTES, errorCode, isDiskFull } from "./disk.js";

const open = promisify(fs.open);
const read = promisify(fs.read);
const write = promisify(fs.write);
const statfs = promisify(fs.statfs);

const WRITE_BYTES_MIN = 256 * 1024;
const READ_BYTES_MIN = 256 * 1024;
/** Only these are trusted to keep the cache true beside direct writes: ext4 and XFS. */
const FILE_SYSTEMS: ReadonlySet<number> = new Set([0xef53, 0x58465342]);
const STAGE_BYTES = 4 * 1024 * 1024;
const STAGES = 4;
const WASM_PAGE_BYTES = 65_536;

declare const WebAssembly: { Memory: new (pages: { initial: number; maximum: number }) => { buffer: ArrayBuffer } };

/** The kernel wants aligned memory, and WebAssembly's is the only kind that Node aligns. Unused pages cost nothing. */
function makeStages(): Uint8Array[] {
  try {
    const pages = (STAGES * STAGE_BYTES) / WASM_PAGE_BYTES;
    const { buffer } = new WebAssembly.Memory({ initial: pages, maximum: pages });
    return Array.from(
      { length: STAGES },
      (_: unknown, index: number) => new Uint8Array(buffer, index * STAGE_BYTES, STAGE_BYTES),
    );
  } catch {
    // As under --jitless, or a limit on virtual memory.
    return [];
  }
}

let freeStages: Uint8Array[] | undefined;
const policy = new DirectPolicy();

/** A second way into an open file. Its owner must tell it of every change that goes the plain way. */
export class DirectFile {
  private opening: Promise<number | undefined> | undefined;
  private refused: boolean = process.platform !== "linux";
  /** The last block of the latest write, which an append starts in. */
  private last: { readonly offset: number; readonly bytes: Uint8Array } | undefined;

  /** `flags` are those that `descriptor` was opened with, less any that create or empty a file. */
  constructor(
    private readonly descriptor: number,
    private readonly flags: number,
  ) {}

  takesRead(byteCount: number): boolean {
    return !this.refused && policy.readsPay && byteCount >= READ_BYTES_MIN && byteCount < STAGE_BYTES - 2 * BLOCK_BYTES;
  }

  takesWrite(byteCount: number, offset: number): boolean {
    if (this.refused || byteCount < WRITE_BYTES_MIN || (offset + byteCount) % BLOCK_BYTES !== 0) return false;
    return policy.writesPay(performance.now());
  }

  /** As `DiskFile.read`, or undefined if it declines. */
  read(into: Uint8Array, offset: number): Promise<number | undefined> {
    return this.staged(async (descriptor: number, stage: Uint8Array): Promise<number | undefined> => {
      const lead = offset % BLOCK_BYTES;
      const size = Math.ceil((lead + into.length) / BLOCK_BYTES) * BLOCK_BYTES;
      const startedMs = performance.now();
      const { bytesRead } = await read(descriptor, stage, 0, size, offset - lead);
      const filled = Math.min(into.length, bytesRead - lead);
      // A short read may be the end of the file or an error further on, and the plain way can tell.
      if (filled < into.length && fs.fstatSync(descriptor).size > offset + filled) return undefined;
      if (filled <= 0) return 0;
      if (bytesRead >= READ_BYTES_MIN) policy.transferred(bytesRead, startedMs, performance.now());
      into.set(stage.subarray(lead, lead + filled));
      return filled;
    });
  }

  /** As `DiskFile.write`, for bytes that end at a block's edge. Undefined if it declines, maybe after writing a part. */
  write(chunks: readonly Uint8Array[], offset: number): Promise<true | undefined> {
    return this.staged(async (descriptor: number, stage: Uint8Array): Promise<true | undefined> => {
      let filled = offset % BLOCK_BYTES;
      let position = offset - filled;
      const lead = this.takeLead(offset);
      if (lead) stage.set(lead);
      else if (filled > 0 && (await read(this.descriptor, stage, 0, filled, position)).bytesRead < filled) return;
      let left = chunks.reduce((sum: number, chunk: Uint8Array): number => sum + chunk.length, 0);
      for (const chunk of chunks) {
        for (let done = 0; done < chunk.length;) {
          const part = chunk.subarray(done, done + STAGE_BYTES - filled);
          stage.set(part, filled);
          [done, filled, left] = [done + part.length, filled + part.length, left - part.length];
          if (left > 0 && filled < STAGE_BYTES) continue;
          const startedMs = performance.now();
          if ((await write(descriptor, stage, 0, filled, position)).bytesWritten < filled) return;
          if (filled >= WRITE_BYTES_MIN) policy.transferred(filled, startedMs, performance.now());
          position += filled;
          if (left === 0)
            this.last = { offset: position - BLOCK_BYTES, bytes: stage.slice(filled - BLOCK_BYTES, filled) };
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

  private async staged<Result>(
    transfer: (descriptor: number, stage: Uint8Array) => Promise<Result | undefined>,
  ): Promise<Result | undefined> {
    const descriptor = await (this.opening ??= this.open());
    const stage = descriptor === undefined || this.refused ? undefined : (freeStages ??= makeStages()).pop();
    if (!stage) return undefined;
    try {
      return await transfer(descriptor!, stage);
    } catch (caught) {
      // Any other failure of a synced write is final, and must not be papered over by a second try.
      if (errorCode(caught) === "EINVAL") this.refused = true;
      else if (!isDiskFull(caught)) throw caught;
      return undefined;
    } finally {
      freeStages!.push(stage);
    }
  }

  private async open(): Promise<number | undefined> {
    // The file's name may be another file's by now.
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
