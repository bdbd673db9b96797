import { posix } from "node:path";
import type { Disk, DiskFile, OpenMode } from "../../src/engine/log/disk/disk.js";

const SECTOR_BYTES = 512;

/** A seeded source of numbers in [0, 1). */
export function seededRandom(seed: number): () => number {
  let state = Math.imul(seed + 1, 0x9e3779b1);
  return () => {
    state = (state + 0x6d2b79f5) | 0;
    let mixed = Math.imul(state ^ (state >>> 15), state | 1);
    mixed ^= mixed + Math.imul(mixed ^ (mixed >>> 7), mixed | 61);
    return ((mixed ^ (mixed >>> 14)) >>> 0) / 2 ** 32;
  };
}

class Bytes {
  private buffer = Buffer.alloc(0);
  size = 0;

  get view(): Buffer {
    return this.buffer.subarray(0, this.size);
  }

  resize(size: number): void {
    if (size > this.buffer.length) {
      const grown = Buffer.alloc(Math.max(size, this.buffer.length * 2));
      grown.set(this.view);
      this.buffer = grown;
    } else if (size < this.size) this.buffer.fill(0, size, this.size);
    this.size = size;
  }

  write(bytes: Uint8Array, offset: number): void {
    this.resize(Math.max(this.size, offset + bytes.length));
    this.buffer.set(bytes, offset);
  }
}

type Change = { offset: number; bytes: Buffer } | { size: number };

class Inode {
  /** What reads see: the page cache. */
  readonly cached = new Bytes();
  readonly stored = new Bytes();
  unsynced: Change[] = [];
}

/** One atomic change of names: each path now leads to an inode, or to nothing. */
type Relink = [path: string, inode: Inode | undefined][];

type Operation = "open" | "read" | "write" | "sync" | "truncate" | "rename" | "remove" | "syncDirectory" | "other";

interface Fault {
  operation: Operation;
  path: RegExp;
  code: string;
}

function failure(code: string, path: string): Error {
  return Object.assign(new Error(`${code}: simulated, ${path}`), { code });
}

function apply(bytes: Bytes, change: Change): void {
  if ("size" in change) bytes.resize(change.size);
  else bytes.write(change.bytes, change.offset);
}

function relink(names: Map<string, Inode>, change: Relink): void {
  for (const [path, inode] of change) {
    if (inode) names.set(path, inode);
    else names.delete(path);
  }
}

/**
 * A disk in memory that promises no more than POSIX does. It uses no timers, and the seed decides everything.
 * Sectors are written whole or not at all. A failed sync behaves as on Linux: reads still see the data, later syncs
 * succeed, and the data may never reach the disk.
 */
export class SimulatedDisk implements Disk {
  /** Writes that would take the files past this fail with ENOSPC, after writing what fits. */
  capacityBytes: number;
  /** Calls so far. A durable write counts twice, as a write and a sync. */
  operationCount = 0;
  openFileCount = 0;

  private readonly random: () => number;
  private readonly directories = new Set<string>(["/"]);
  private readonly names = new Map<string, Inode>();
  private readonly storedNames = new Map<string, Inode>();
  private unsyncedNames: Relink[] = [];
  private readonly faults: Fault[] = [];
  private readonly holds = new Set<{ path: RegExp; released: Promise<void>; release(): void }>();
  private cutAt = Infinity;
  private off = false;

  constructor(options: { seed: number; capacityBytes?: number }) {
    this.random = seededRandom(options.seed);
    this.capacityBytes = options.capacityBytes ?? 2 ** 40;
  }

  /** The power has gone, and every call fails. */
  get isOff(): boolean {
    return this.off;
  }

  get usedBytes(): number {
    let total = 0;
    for (const inode of this.names.values()) total += inode.cached.size;
    return total;
  }

  /** Cuts the power just before the `count`th call from now. `powerCut` then gives what is left. */
  cutAtOperation(count: number): void {
    this.cutAt = this.operationCount + count;
  }

  /** Returns what a reboot finds. This instance fails every call from now on. */
  powerCut(): SimulatedDisk {
    this.switchOff();
    const next = new SimulatedDisk({ seed: Math.floor(this.random() * 2 ** 31), capacityBytes: this.capacityBytes });
    for (const directory of this.directories) next.directories.add(directory);
    const names = new Map(this.storedNames);
    const nameSurvives = this.chooseFate();
    for (const change of this.unsyncedNames) if (nameSurvives()) relink(names, change);
    for (const [path, inode] of names) {
      const bytes = new Bytes();
      bytes.write(inode.stored.view, 0);
      this.applySome(bytes, inode.unsynced);
      next.setFile(path, bytes.view);
    }
    return next;
  }

  /** Fails the next call of that kind on a matching path, once. */
  failNext(operation: Operation, path: RegExp = /./, code = "EIO"): void {
    this.faults.push({ operation, path, code });
  }

  failNextSync(path?: RegExp): void {
    this.failNext("sync", path);
  }

  failNextWrite(path?: RegExp, code?: string): void {
    this.failNext("write", path, code);
  }

  /** Forgets the failures that have not struck yet. */
  clearFaults(): void {
    this.faults.length = 0;
  }

  /** Syncs of matching files wait until the returned function is called. */
  holdSyncs(path: RegExp = /./): () => void {
    let resolve!: () => void;
    const released = new Promise<void>((done) => (resolve = done));
    const release = () => {
      this.holds.delete(hold);
      resolve();
    };
    const hold = { path, released, release };
    this.holds.add(hold);
    return release;
  }

  /** Every file's path, sorted. */
  paths(): string[] {
    return [...this.names.keys()].sort();
  }

  getFile(path: string): Buffer {
    return Buffer.from(this.find(path).cached.view);
  }

  /** Replaces or creates a file, durably, behind the back of whoever has it open. */
  setFile(path: string, bytes: Uint8Array): void {
    path = posix.resolve("/", path);
    const inode = this.names.get(path) ?? new Inode();
    for (const copy of [inode.cached, inode.stored]) {
      copy.resize(0);
      copy.write(bytes, 0);
    }
    inode.unsynced = [];
    this.names.set(path, inode);
    this.storedNames.set(path, inode);
  }

  /** Flips one bit: the given one, counted from the start of the file, or else any. Returns which. */
  flipBit(path: string, bit?: number): number {
    const { cached, stored } = this.find(path);
    bit ??= Math.floor(this.random() * cached.size * 8);
    for (const { view } of [cached, stored]) if (bit >> 3 < view.length) view[bit >> 3]! ^= 1 << (bit & 7);
    return bit;
  }

  async open(path: string, mode: OpenMode): Promise<DiskFile> {
    await this.begin("open", path);
    path = posix.resolve("/", path);
    if (mode !== "read" && !this.names.has(path)) {
      this.findDirectory(posix.dirname(path));
      this.changeNames([[path, new Inode()]]);
    }
    const inode = this.find(path);
    if (mode === "replace" && inode.cached.size > 0) this.change(inode, { size: 0 });
    this.openFileCount++;
    let closed = false;
    const check = (writes: boolean) => {
      if (closed || (writes && mode === "read")) throw failure("EBADF", path);
    };
    return {
      read: async (into, offset) => {
        await this.begin("read", path);
        check(false);
        return offset >= inode.cached.size ? 0 : inode.cached.view.copy(into, 0, offset);
      },
      write: async (chunks, offset) => {
        await this.begin("write", path);
        check(true);
        const bytes = Buffer.concat(chunks);
        const room = Math.max(0, this.capacityBytes - this.usedBytes) + inode.cached.size - offset;
        if (room > 0 && bytes.length > 0) this.change(inode, { offset, bytes: bytes.subarray(0, room) });
        if (room < bytes.length) throw failure("ENOSPC", path);
        if (mode === "durable") await this.sync(inode, path, inode.unsynced.slice(-1));
      },
      truncate: async (size) => {
        await this.begin("truncate", path);
        check(true);
        this.change(inode, { size });
      },
      sync: async () => {
        check(false);
        await this.sync(inode, path, [...inode.unsynced]);
      },
      close: async () => {
        if (!closed) this.openFileCount--;
        closed = true;
        await this.begin("other", path);
      },
    };
  }

  async size(path: string): Promise<number> {
    await this.begin("other", path);
    return this.find(path).cached.size;
  }

  async list(directory: string): Promise<string[]> {
    await this.begin("other", directory);
    const parent = this.findDirectory(directory);
    return [...this.names.keys(), ...this.directories]
      .filter((path) => path !== "/" && posix.dirname(path) === parent)
      .map((path) => posix.basename(path))
      .sort();
  }

  async makeDirectory(directory: string): Promise<void> {
    await this.begin("other", directory);
    for (let path = posix.resolve("/", directory); path !== "/"; path = posix.dirname(path)) this.directories.add(path);
  }

  async rename(from: string, to: string): Promise<void> {
    await this.begin("rename", from);
    this.findDirectory(posix.dirname(to));
    this.changeNames([
      [posix.resolve("/", from), undefined],
      [posix.resolve("/", to), this.find(from)],
    ]);
  }

  async remove(path: string): Promise<void> {
    await this.begin("remove", path);
    path = posix.resolve("/", path);
    if (this.names.has(path)) this.changeNames([[path, undefined]]);
  }

  async removeDirectory(directory: string): Promise<void> {
    if (!this.directories.has(posix.resolve("/", directory))) return;
    if ((await this.list(directory)).length > 0) throw Object.assign(new Error(directory), { code: "ENOTEMPTY" });
    this.directories.delete(posix.resolve("/", directory));
  }

  async syncDirectory(directory: string): Promise<void> {
    await this.begin("syncDirectory", directory);
    this.checkPower(directory);
    const parent = this.findDirectory(directory);
    this.unsyncedNames = this.unsyncedNames.filter((change) => {
      if (!change.some(([path]) => posix.dirname(path) === parent)) return true;
      relink(this.storedNames, change);
      return false;
    });
  }

  async freeBytes(directory: string): Promise<number> {
    await this.begin("other", directory);
    return Math.max(0, this.capacityBytes - this.usedBytes);
  }

  freeFiles(_directory: string): Promise<number> {
    return Promise.resolve(Infinity);
  }

  /** Takes a few turns, so that calls in flight together finish in varying orders. */
  private async begin(operation: Operation, path: string): Promise<void> {
    if (!this.off) for (let turns = Math.floor(this.random() * 4); turns >= 0; turns--) await Promise.resolve();
    if (++this.operationCount >= this.cutAt) this.switchOff();
    this.checkPower(path);
    const index = this.faults.findIndex((fault) => fault.operation === operation && fault.path.test(path));
    if (index >= 0) throw failure(this.faults.splice(index, 1)[0]!.code, path);
  }

  /** A sync asks again after `begin`: it must not succeed if `powerCut` came in the turn between. */
  private checkPower(path: string): void {
    if (this.off) throw failure("EIO", `${path}: the power is off`);
  }

  private async sync(inode: Inode, path: string, changes: Change[]): Promise<void> {
    for (const hold of this.holds) if (hold.path.test(path)) await hold.released;
    try {
      await this.begin("sync", path);
      this.checkPower(path);
    } catch (error) {
      if (this.off) throw error;
      this.applySome(inode.stored, changes);
      inode.unsynced = inode.unsynced.filter((change) => !changes.includes(change));
      throw error;
    }
    // Changes of size, and older writes to the same bytes, cannot land after these.
    const last = changes.length > 0 ? inode.unsynced.indexOf(changes.at(-1)!) : -1;
    inode.unsynced = inode.unsynced.filter((change, index) => {
      if (index > last || !("size" in change || changes.includes(change) || overlaps(change, changes))) return true;
      apply(inode.stored, change);
      return false;
    });
  }

  /** Each sector of each change lands or not, and the file may or may not have grown to hold what was lost. */
  private applySome(bytes: Bytes, changes: Change[]): void {
    const survives = this.chooseFate();
    for (const change of changes) {
      if ("size" in change) {
        if (survives()) apply(bytes, change);
        continue;
      }
      const end = change.offset + change.bytes.length;
      for (let at = change.offset, next; at < end; at = next) {
        next = Math.min(end, (Math.floor(at / SECTOR_BYTES) + 1) * SECTOR_BYTES);
        if (survives()) bytes.write(change.bytes.subarray(at - change.offset, next - change.offset), at);
      }
      if (end > bytes.size && this.random() < 0.3) bytes.resize(end);
    }
  }

  /** Keeps nothing, everything, a first part, nearly everything, or a random half. */
  private chooseFate(): () => boolean {
    const fate = Math.floor(this.random() * 5);
    let alive = true;
    if (fate === 2) return () => (alive &&= this.random() < 0.85);
    const chance = [0, 1, 0, 0.95, 0.5][fate]!;
    return () => this.random() < chance;
  }

  private switchOff(): void {
    this.off = true;
    for (const hold of this.holds) hold.release();
  }

  private change(inode: Inode, change: Change): void {
    apply(inode.cached, change);
    inode.unsynced.push(change);
  }

  private changeNames(change: Relink): void {
    relink(this.names, change);
    this.unsyncedNames.push(change);
  }

  private find(path: string): Inode {
    const inode = this.names.get(posix.resolve("/", path));
    if (!inode) throw failure("ENOENT", path);
    return inode;
  }

  private findDirectory(directory: string): string {
    const path = posix.resolve("/", directory);
    if (!this.directories.has(path)) throw failure("ENOENT", directory);
    return path;
  }
}

function overlaps(write: { offset: number; bytes: Buffer }, others: Change[]): boolean {
  return others.some(
    (other) =>
      "bytes" in other &&
      other.offset < write.offset + write.bytes.length &&
      write.offset < other.offset + other.bytes.length,
  );
}
