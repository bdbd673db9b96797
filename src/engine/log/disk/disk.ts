/**
 * - `read`: the file must exist.
 * - `replace`: created, or emptied if it exists. Writes are durable only after `sync`.
 * - `durable`: created if absent, else kept. Each write is synced before it resolves.
 */
export type OpenMode = "read" | "replace" | "durable";

/** On a full disk, only an essential write may take room from the reserve. */
export type Urgency = "essential" | "deferrable";

/** A large synced write is fastest if it ends at a multiple of this. */
export const BLOCK_BYTES = 4096;

export interface DiskFile {
  /** Fills `into`, and returns fewer bytes only at the end of the file. */
  read(into: Uint8Array, offset: number): Promise<number>;
  /**
   * Writes all the chunks, back to back. They must not change until this settles. A failure may leave a part.
   * It is essential unless `urgency` says otherwise.
   */
  write(chunks: readonly Uint8Array[], offset: number, urgency?: Urgency): Promise<void>;
  truncate(sizeBytes: number): Promise<void>;
  /** Makes the content and size durable, but not the file's name: that takes `syncDirectory`. */
  sync(): Promise<void>;
  close(): Promise<void>;
}

/** All file access goes through this, so that tests can cut the power. Failures carry Node's `code`. */
export interface Disk {
  /** `urgency` is that of creating the file. */
  open(path: string, mode: OpenMode, urgency?: Urgency): Promise<DiskFile>;
  size(path: string): Promise<number>;
  /** Only on a disk that has a faster way than `size` for thousands of files. */
  sizes?: ((paths: readonly string[]) => Promise<number[]>) | undefined;
  /** The names of a directory's files and folders, sorted. */
  list(directory: string): Promise<string[]>;
  /** Creates a directory and any missing parents, durably. */
  makeDirectory(directory: string): Promise<void>;
  /** Atomic, and replaces `to`. */
  rename(from: string, to: string): Promise<void>;
  /** Deletes a file. An absent one is no error. */
  remove(path: string): Promise<void>;
  /** Deletes an empty directory. An absent one is no error. */
  removeDirectory(directory: string): Promise<void>;
  /** Makes the creates, renames and deletes in a directory durable. */
  syncDirectory(directory: string): Promise<void>;
  freeBytes(directory: string): Promise<number>;
  /** How many more files there are inodes for. Infinity on a file system that does not count them. */
  freeFiles(directory: string): Promise<number>;
  /** Only on a disk with a reserve: makes it hold `neededBytes` more, until the returned function is called. */
  reserveRoom?: ((neededBytes: () => number) => () => void) | undefined;
}

export function errorCode(caught: unknown): string | undefined {
  const code = (caught as { code?: unknown } | null | undefined)?.code;
  return typeof code === "string" ? code : undefined;
}

export function isAbsent(caught: unknown): boolean {
  return errorCode(caught) === "ENOENT";
}

export function isDiskFull(caught: unknown): boolean {
  const code = errorCode(caught);
  return code === "ENOSPC" || code === "EDQUOT" || code === "DISK_FULL";
}

export async function withFile<T>(
  disk: Disk,
  path: string,
  mode: OpenMode,
  use: (file: DiskFile) => Promise<T>,
): Promise<T> {
  const file = await disk.open(path, mode);
  try {
    return await use(file);
  } finally {
    await file.close();
  }
}

const FEW_FILES = 1024;

export function sizesOf(disk: Disk, paths: readonly string[]): Promise<number[]> {
  if (disk.sizes && paths.length > FEW_FILES) return disk.sizes(paths);
  return Promise.all(paths.map((path: string): Promise<number> => disk.size(path)));
}

/** Up to `byteLength` bytes from `offset`, in a new buffer. */
export async function readRange(file: DiskFile, offset: number, byteLength: number): Promise<Buffer> {
  const bytes = Buffer.allocUnsafeSlow(byteLength);
  return bytes.subarray(0, await file.read(bytes, offset));
}

/** The whole file, or undefined if it is absent. */
export async function readWholeFile(disk: Disk, path: string): Promise<Buffer | undefined> {
  try {
    const sizeBytes = await disk.size(path);
    return await withFile(disk, path, "read", (file: DiskFile): Promise<Buffer> => readRange(file, 0, sizeBytes));
  } catch (caught) {
    if (isAbsent(caught)) return undefined;
    throw caught;
  }
}

/** Syncs the content, but not the name. */
export function writeWholeFile(disk: Disk, path: string, bytes: Uint8Array): Promise<void> {
  return withFile(disk, path, "replace", async (file: DiskFile): Promise<void> => {
    await file.write([bytes], 0);
    await file.sync();
  });
}
