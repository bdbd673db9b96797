/** Keeps recently read files open, within one budget for the disk. A file closes only when its last read has ended. */
import { descriptorsFor } from "../../../common/util/open-files.js";
import { Semaphore } from "../../../common/util/semaphore.js";
import type { Disk, DiskFile } from "./disk.js";
import { storeClosed } from "./storage-errors.js";

const OPEN_FILES_MAX = 4096;

interface Entry {
  readonly cache: FileCache;
  readonly path: string;
  readonly file: Promise<DiskFile>;
  /** With it, a read reaches the disk within its call, and runs beside what the caller does next. */
  opened?: DiskFile;
  readerCount: number;
  evicted: boolean;
}

/** What the caches of one disk, and so of one broker, share. */
class FilePool {
  readonly capacity: number = descriptorsFor("cachedFiles", OPEN_FILES_MAX);
  /** No more reads run than files may be open, so a read that needs room always finds an idle file. */
  readonly reads: Semaphore = new Semaphore(this.capacity);
  /** The open files that nobody reads, least recently read first. */
  readonly idle: Set<Entry> = new Set();
  /** Of files that are idle or being read. */
  openCount: number = 0;
}

const pools: WeakMap<Disk, FilePool> = new WeakMap();

export class FileCache {
  private readonly entries: Map<string, Entry> = new Map();
  private readonly pool: FilePool;
  private unclosedCount: number = 0;
  private allClosed: (() => void) | undefined;

  constructor(private readonly disk: Disk) {
    this.pool = pools.get(disk) ?? new FilePool();
    pools.set(disk, this.pool);
  }

  read(path: string, into: Uint8Array, offset: number): Promise<number> {
    return this.pool.reads.run(async (): Promise<number> => {
      if (this.allClosed) throw storeClosed();
      const entry = this.entries.get(path) ?? this.open(path);
      if (entry.readerCount++ === 0) this.pool.idle.delete(entry);
      try {
        return await (entry.opened ??= await entry.file).read(into, offset);
      } catch (caught) {
        if (this.entries.get(path) === entry) this.evict(path);
        throw caught;
      } finally {
        if (--entry.readerCount === 0) {
          if (entry.evicted) void this.closeFile(entry);
          else this.pool.idle.add(entry);
        }
      }
    });
  }

  /** A deleted file keeps its space for as long as it is open. */
  evict(path: string): void {
    const entry = this.entries.get(path);
    if (entry) void this.forget(entry);
  }

  close(): Promise<void> {
    return new Promise((resolve: () => void): void => {
      this.allClosed = resolve;
      for (const path of this.entries.keys()) this.evict(path);
      if (this.unclosedCount === 0) resolve();
    });
  }

  private open(path: string): Entry {
    const { pool, disk } = this;
    const [oldest] = pool.openCount >= pool.capacity ? pool.idle : [];
    const file = oldest?.cache.forget(oldest)?.then(() => disk.open(path, "read")) ?? disk.open(path, "read");
    const entry: Entry = { cache: this, path, file, readerCount: 0, evicted: false };
    pool.openCount++;
    this.unclosedCount++;
    this.entries.set(path, entry);
    return entry;
  }

  /** Closes an idle file, and leaves any other to its last read. */
  private forget(entry: Entry): Promise<void> | undefined {
    this.entries.delete(entry.path);
    entry.evicted = true;
    return this.pool.idle.delete(entry) ? this.closeFile(entry) : undefined;
  }

  /** Never rejects. */
  private closeFile(entry: Entry): Promise<void> {
    const done = (): void => {
      if (--this.unclosedCount === 0) this.allClosed?.();
    };
    this.pool.openCount--;
    return entry.file.then((file: DiskFile): Promise<void> => file.close()).then(done, done);
  }
}
