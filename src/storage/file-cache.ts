import type { Disk, DiskFile } from "./disk.js";
import { storeClosed } from "./storage-errors.js";

const OPEN_FILES_MAX = 128;

interface Entry {
  readonly file: Promise<DiskFile>;
  readerCount: number;
  /** The number of its latest read. */
  lastRead: number;
  evicted: boolean;
}

/** Keeps the most recently read files open. A file closes only when its last read has ended. */
export class FileCache {
  private readonly entries: Map<string, Entry> = new Map();
  private openCount: number = 0;
  private readCount: number = 0;
  private allClosed: (() => void) | undefined;

  constructor(private readonly disk: Disk) {}

  async read(path: string, into: Uint8Array, offset: number): Promise<number> {
    if (this.allClosed) throw storeClosed();
    const entry = this.entries.get(path) ?? this.open(path);
    entry.lastRead = ++this.readCount;
    entry.readerCount++;
    try {
      return await (await entry.file).read(into, offset);
    } catch (caught) {
      if (this.entries.get(path) === entry) this.evict(path);
      throw caught;
    } finally {
      entry.readerCount--;
      this.closeIfUnused(entry);
    }
  }

  /** A deleted file keeps its space for as long as it is open. */
  evict(path: string): void {
    const entry = this.entries.get(path);
    if (!entry) return;
    this.entries.delete(path);
    entry.evicted = true;
    this.closeIfUnused(entry);
  }

  close(): Promise<void> {
    return new Promise((resolve: () => void): void => {
      this.allClosed = resolve;
      for (const path of this.entries.keys()) this.evict(path);
      if (this.openCount === 0) resolve();
    });
  }

  private open(path: string): Entry {
    if (this.entries.size >= OPEN_FILES_MAX) {
      const [oldest] = [...this.entries].reduce((a, b) => (b[1].lastRead < a[1].lastRead ? b : a));
      this.evict(oldest);
    }
    this.openCount++;
    const entry: Entry = { file: this.disk.open(path, "read"), readerCount: 0, lastRead: 0, evicted: false };
    this.entries.set(path, entry);
    return entry;
  }

  private closeIfUnused(entry: Entry): void {
    if (!entry.evicted || entry.readerCount > 0) return;
    const done = (): void => {
      if (--this.openCount === 0) this.allClosed?.();
    };
    entry.file.then((file: DiskFile): Promise<void> => file.close()).then(done, done);
  }
}
