import type { Disk, DiskFile, OpenMode } from "../../../src/engine/log/disk/disk.js";
import type { SimulatedDisk } from "../../support/simulated-disk.js";
import type { Process } from "./world.js";

export interface DiskPace {
  /** How long the next call takes. */
  delayMs(syncs: boolean): number;
  /** A file is about to be changed. */
  changing(path: string): void;
}

/** One process's view of a disk. Changes take time, so that messages and power cuts come in the middle of them. */
export class SlowDisk implements Disk {
  constructor(
    private readonly disk: SimulatedDisk,
    private readonly process: Process,
    private readonly pace: DiskPace,
  ) {}

  async open(path: string, mode: OpenMode): Promise<DiskFile> {
    if (mode !== "read") await this.wait(false, path);
    const file = await this.disk.open(path, mode);
    return {
      read: (into, offset) => this.wait(false).then(() => file.read(into, offset)),
      write: (chunks, offset) =>
        mode === "durable"
          ? this.syncing(path, () => file.write(chunks, offset))
          : this.wait(false, path).then(() => file.write(chunks, offset)),
      truncate: (sizeBytes) => this.wait(false, path).then(() => file.truncate(sizeBytes)),
      sync: () => this.syncing(path, () => file.sync()),
      close: () => file.close(),
    };
  }

  size(path: string): Promise<number> {
    return this.disk.size(path);
  }

  list(directory: string): Promise<string[]> {
    return this.wait(false).then(() => this.disk.list(directory));
  }

  makeDirectory(directory: string): Promise<void> {
    return this.disk.makeDirectory(directory);
  }

  removeDirectory(directory: string): Promise<void> {
    return this.wait(false).then(() => this.disk.removeDirectory(directory));
  }

  rename(from: string, to: string): Promise<void> {
    return this.wait(false, from).then(() => this.disk.rename(from, to));
  }

  remove(path: string): Promise<void> {
    return this.wait(false, path).then(() => this.disk.remove(path));
  }

  syncDirectory(directory: string): Promise<void> {
    return this.wait(true).then(() => this.disk.syncDirectory(directory));
  }

  freeBytes(directory: string): Promise<number> {
    return this.disk.freeBytes(directory);
  }

  freeFiles(directory: string): Promise<number> {
    return this.disk.freeFiles(directory);
  }

  private wait(syncs: boolean, changes?: string): Promise<void> {
    if (changes) this.pace.changing(changes);
    return new Promise((resolve) => this.process.schedule(this.pace.delayMs(syncs), resolve));
  }

  /** The bytes reach the page cache at once, and the disk only at the end. */
  private syncing(path: string, work: () => Promise<void>): Promise<void> {
    const { process } = this;
    if (!process.alive) throw new Error("A dead process wrote to its disk.");
    const release = this.disk.holdSyncs({ test: (other: string) => other === path } as RegExp);
    process.onDeath.add(release);
    void this.wait(true, path).then(() => {
      process.onDeath.delete(release);
      release();
    });
    return new Promise((resolve, reject) => {
      work().then(
        () => process.alive && resolve(),
        (error: Error) => process.alive && reject(error),
      );
    });
  }
}
