import type { FileCache } from "../disk/file-cache.js";

export const WINDOW_BYTES: number = 1024 * 1024;
/** A window reaches this far into the next, so that few records lie in neither. */
export const OVERLAP_BYTES: number = 72 * 1024;
const WINDOWS_MAX = 12;
const VISITS_MAX = 256;

interface Window {
  readonly buffer: Buffer;
  /** The bytes that the file had there. */
  readonly bytes: Promise<Buffer>;
  users: number;
  /** How many reads have come to it. */
  visitors: number;
}

/**
 * Queues are interleaved in the log, so the readers of a backlog each want a few small pieces of the same stretch. When
 * a second reader comes to a stretch, it is read once, whole, for all of them. A lone reader reads only what it needs.
 */
export class WindowCache {
  private readonly files: FileCache;
  /** By position, least recently used first. */
  private readonly windows: Map<number, Window> = new Map();
  /** Windows that are not held, and that one read has come to. */
  private readonly visits: Set<number> = new Set();

  constructor(files: FileCache) {
    this.files = files;
  }

  /** Notes that a read wants bytes of the window at `start`, and says whether to get them through `use`. */
  visit(start: number): boolean {
    // Readers that shared the stretch before this one are about to come here.
    const follows = (this.windows.get(start - WINDOW_BYTES)?.visitors ?? 0) > 1;
    if (follows || this.windows.has(start) || this.visits.has(start)) return true;
    this.visits.add(start);
    if (this.visits.size > VISITS_MAX) this.visits.delete(this.visits.values().next().value!);
    return false;
  }

  /** The window must lie wholly in the synced log. Its bytes are good only during `take`, and empty if unreadable. */
  async use(start: number, file: () => string, fileOffset: number, take: (bytes: Buffer) => void): Promise<void> {
    const window = this.windows.get(start) ?? this.load(file(), fileOffset);
    this.visits.delete(start);
    this.windows.delete(start);
    this.windows.set(start, window);
    window.users++;
    window.visitors++;
    const bytes = await window.bytes;
    window.users--;
    take(bytes);
  }

  private load(file: string, fileOffset: number): Window {
    let spare: Buffer | undefined;
    for (const [start, { buffer, users }] of this.windows) {
      if (this.windows.size < WINDOWS_MAX) break;
      this.windows.delete(start);
      if (users === 0) spare = buffer;
    }
    const buffer = spare ?? Buffer.allocUnsafeSlow(WINDOW_BYTES + OVERLAP_BYTES);
    // Whoever finds too little here reads for itself, and hears of the error then.
    const bytes = this.files.read(file, buffer, fileOffset).catch((): number => 0);
    return { buffer, bytes: bytes.then((length: number): Buffer => buffer.subarray(0, length)), users: 0, visitors: 0 };
  }
}
