/**
 * The Disk of real files, on Node's file system calls. A write either takes every byte or fails, and no call reaches a
 * descriptor that has been closed.
 */
import fs from "node:fs";
import { dirname, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { Semaphore } from "../../../common/util/semaphore.js";
import { DirectFile } from "./direct-file.js";
import { type Disk, type DiskFile, errorCode, isAbsent, type OpenMode } from "./disk.js";

// Plain descriptors cost less per call than FileHandles.
const open = promisify(fs.open);
const read = promisify(fs.read);
const writev = promisify(fs.writev);
const fdatasync = promisify(fs.fdatasync);
const fsync = promisify(fs.fsync);
const ftruncate = promisify(fs.ftruncate);
const close = promisify(fs.close);
const stat = promisify(fs.stat);

/**
 * Node has one pool of threads for the whole process, and lets name look-ups hold half of it. Reads get a quarter, with
 * the opens and stats that may have to read too. So the logs' durable writes always find a thread.
 */
const POOL_THREADS: number = Number(process.env.UV_THREADPOOL_SIZE) || 4;
const reads: Semaphore = new Semaphore(Math.max(2, Math.floor(POOL_THREADS / 4)));
const backgroundWrites: Semaphore = new Semaphore(1);

const DESCRIPTOR_WAIT_MS = 20;
const DESCRIPTOR_TRIES = 250;
const SIZES_SLICE_MS = 10;

/** On Linux, O_DSYNC writes and syncs in one trip to the pool. Elsewhere it may stop at the drive's cache. */
const WRITES_CAN_SYNC: boolean = process.platform === "linux";

const { O_RDONLY, O_RDWR, O_CREAT, O_TRUNC, O_DSYNC } = fs.constants;
const OPEN_FLAGS: Record<OpenMode, number> = {
  read: O_RDONLY,
  replace: O_RDWR | O_CREAT | O_TRUNC,
  durable: O_RDWR | O_CREAT | (WRITES_CAN_SYNC ? O_DSYNC : 0),
};

class NodeFile implements DiskFile {
  private readonly durable: boolean;
  private readonly direct: DirectFile;

  constructor(
    private descriptor: number,
    mode: OpenMode,
  ) {
    this.durable = mode === "durable";
    this.direct = new DirectFile(descriptor, OPEN_FLAGS[mode] & ~(O_CREAT | O_TRUNC));
  }

  read(into: Uint8Array, offset: number): Promise<number> {
    return reads.run(async (): Promise<number> => {
      const directly = this.direct.takesRead(into.length) ? await this.direct.read(into, offset) : undefined;
      if (directly !== undefined) return directly;
      let filled = 0;
      while (filled < into.length) {
        const { bytesRead } = await read(this.descriptor, into, filled, into.length - filled, offset + filled);
        if (bytesRead === 0) break;
        filled += bytesRead;
      }
      return filled;
    });
  }

  write(chunks: readonly Uint8Array[], offset: number): Promise<void> {
    if (this.durable) return this.writeDurably(chunks, offset);
    return backgroundWrites.run((): Promise<void> => this.writeAll(chunks, offset));
  }

  truncate(sizeBytes: number): Promise<void> {
    this.direct.takeLead(sizeBytes);
    return ftruncate(this.descriptor, sizeBytes);
  }

  sync(): Promise<void> {
    if (this.durable) return fdatasync(this.descriptor);
    return backgroundWrites.run((): Promise<void> => fdatasync(this.descriptor));
  }

  async close(): Promise<void> {
    const { descriptor } = this;
    // The number will be given to another file, which a late call must not reach.
    this.descriptor = -1;
    if (descriptor < 0) return;
    const direct = await this.direct.release();
    await Promise.all([close(descriptor), direct !== undefined && close(direct)]);
  }

  private async writeDurably(chunks: readonly Uint8Array[], offset: number): Promise<void> {
    const { direct } = this;
    const byteCount = chunks.reduce((sum: number, chunk: Uint8Array): number => sum + chunk.length, 0);
    if (direct.takesWrite(byteCount, offset) && (await direct.write(chunks, offset))) return;
    // The kernel writes whole blocks. It must not fill this one in from a page that is older than a direct write.
    const lead = direct.takeLead(offset);
    await (lead ? this.writeAll([lead, ...chunks], offset - lead.length) : this.writeAll(chunks, offset));
  }

  private async writeAll(chunks: readonly Uint8Array[], offset: number): Promise<void> {
    // A nearly full disk writes only a part, and reports no error.
    for (let left = dropBytes(chunks, 0); left.length > 0;) {
      const { bytesWritten } = await writev(this.descriptor, left, offset);
      if (bytesWritten === 0) throw Object.assign(new Error("EIO: the disk took no bytes"), { code: "EIO" });
      offset += bytesWritten;
      left = dropBytes(left, bytesWritten);
    }
    if (this.durable && !WRITES_CAN_SYNC) await fdatasync(this.descriptor);
  }
}

function dropBytes(chunks: readonly Uint8Array[], byteCount: number): Uint8Array[] {
  const left: Uint8Array[] = [];
  for (const chunk of chunks) {
    if (byteCount < chunk.length) left.push(byteCount > 0 ? chunk.subarray(byteCount) : chunk);
    byteCount = Math.max(0, byteCount - chunk.length);
  }
  return left;
}

/** A burst of connections can take the last descriptor for a moment, which is no reason for a shard to fail. */
async function withDescriptor<Result>(opening: () => Promise<Result>): Promise<Result> {
  for (let tries = 1; ; tries++) {
    try {
      return await opening();
    } catch (caught) {
      const code = errorCode(caught);
      if ((code !== "EMFILE" && code !== "ENFILE") || tries === DESCRIPTOR_TRIES) throw caught;
      await sleep(DESCRIPTOR_WAIT_MS);
    }
  }
}

/** Blocks are counted in `frsize`, which older releases of Node leave out. On most file systems it equals `bsize`. */
export function availableBytes({ bavail, bsize, frsize }: { bavail: number; bsize: number; frsize?: number }): number {
  return bavail * (frsize ?? bsize);
}

async function syncDirectory(directory: string): Promise<void> {
  const descriptor = await withDescriptor(() => open(directory, O_RDONLY));
  try {
    await fsync(descriptor);
  } finally {
    await close(descriptor);
  }
}

/** A trip to the pool costs several times what a stat does, so these are made here, in short slices. */
async function sizes(paths: readonly string[]): Promise<number[]> {
  const found: number[] = [];
  for (; found.length < paths.length; await sleep(0)) {
    const untilMs = performance.now() + SIZES_SLICE_MS;
    do found.push(fs.statSync(paths[found.length]!).size);
    while (found.length < paths.length && performance.now() < untilMs);
  }
  return found;
}

export const nodeDisk: Disk = {
  async open(path: string, mode: OpenMode): Promise<DiskFile> {
    const opening = (): Promise<number> => open(path, OPEN_FLAGS[mode], 0o600);
    return new NodeFile(await withDescriptor(mode === "read" ? () => reads.run(opening) : opening), mode);
  },
  async size(path: string): Promise<number> {
    return (await reads.run(() => stat(path))).size;
  },
  sizes,
  async list(directory: string): Promise<string[]> {
    return (await withDescriptor(() => fs.promises.readdir(directory))).sort();
  },
  async makeDirectory(directory: string): Promise<void> {
    const path = resolve(directory);
    const firstCreated = await fs.promises.mkdir(path, { recursive: true, mode: 0o700 });
    if (firstCreated === undefined) return;
    for (let created = path; created.length >= firstCreated.length; created = dirname(created)) {
      await syncDirectory(dirname(created));
    }
  },
  rename: (from: string, to: string): Promise<void> => fs.promises.rename(from, to),
  async remove(path: string): Promise<void> {
    try {
      await backgroundWrites.run((): Promise<void> => fs.promises.unlink(path));
    } catch (caught) {
      if (!isAbsent(caught)) throw caught;
    }
  },
  async removeDirectory(directory: string): Promise<void> {
    await fs.promises.rmdir(directory).catch((caught: unknown): void => {
      if (!isAbsent(caught)) throw caught;
    });
  },
  syncDirectory,
  async freeBytes(directory: string): Promise<number> {
    return availableBytes(await fs.promises.statfs(directory));
  },
  async freeFiles(directory: string): Promise<number> {
    const { files, ffree } = await fs.promises.statfs(directory);
    return files > 0 ? ffree : Infinity;
  },
};
