import { join, sep } from "node:path";
import type { Disk } from "./disk/disk.js";

/** The endings of a shard's numbered files, and how many numbers each name holds. */
const NUMBER_COUNTS = { log: 1, removed: 2, index: 3, snapshot: 1, torn: 1 } as const;
const DIGITS = 16;

export type FileKind = keyof typeof NUMBER_COUNTS;

export interface NumberedFile {
  readonly path: string;
  readonly numbers: readonly number[];
}

/** Where one shard's files are, and what they are called. */
export class ShardDirectory {
  constructor(
    readonly disk: Disk,
    readonly path: string,
    readonly shard: number,
  ) {}

  get markPath(): string {
    return join(this.path, "synced");
  }

  pathOf(kind: FileKind, ...numbers: number[]): string {
    const stem = numbers.map((value: number): string => String(value).padStart(DIGITS, "0")).join("-");
    return join(this.path, `${stem}.${kind}`);
  }

  /** Those of `names` that are files of a kind, in the same order. */
  select(names: readonly string[], kind: FileKind): NumberedFile[] {
    const pattern = new RegExp(`^\\d{${DIGITS}}(-\\d{${DIGITS}}){${NUMBER_COUNTS[kind] - 1}}\\.${kind}$`);
    // There may be 100,000 names, and `join` is slow.
    const folder = join(this.path, sep);
    return names
      .filter((name: string): boolean => name.endsWith(kind) && pattern.test(name))
      .map((name: string): NumberedFile => ({
        path: folder + name,
        numbers: name
          .slice(0, -kind.length - 1)
          .split("-")
          .map(Number),
      }));
  }

  sync(): Promise<void> {
    return this.disk.syncDirectory(this.path);
  }
}
