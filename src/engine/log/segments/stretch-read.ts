/** A scan's read of one stretch of a segment. It goes into one of a few aligned buffers, which saves a direct read a copy. */
import type { Range } from "../../../common/util/ranges.js";
import { makeAlignedBuffers } from "../disk/aligned-memory.js";
import { BLOCK_BYTES } from "../disk/disk.js";
import type { Prefetched } from "../log-store.js";
import type { SegmentFiles } from "../transfer/segment-files.js";

export const STRETCH_BYTES_MAX: number = 1024 * 1024;
/** A read is widened to whole blocks. */
const BUFFER_BYTES = STRETCH_BYTES_MAX + 2 * BLOCK_BYTES;
const BUFFER_COUNT = 6;

export interface Stretch extends Range {
  /** Where its segment starts. */
  readonly base: number;
}

let spare: Buffer[] | undefined;
/** The reads that have ended and still have an aligned buffer, oldest first. A scan may never come for its own. */
const unreleased: Set<StretchRead> = new Set();

export class StretchRead implements Prefetched {
  readonly start: number;
  readonly ended: Promise<void>;
  /** Short if the file is. The start of another read may move them, so keep no view across one. */
  bytes: Buffer = Buffer.alloc(0);
  private aligned: Buffer | undefined;

  constructor(files: SegmentFiles, { base, start, end }: Stretch) {
    this.start = start;
    const lead = (start - base) % BLOCK_BYTES;
    const size = Math.ceil((lead + end - start) / BLOCK_BYTES) * BLOCK_BYTES;
    if (spare?.length === 0) unreleased.values().next().value?.moveOut();
    this.aligned = (spare ??= makeAlignedBuffers(BUFFER_COUNT, BUFFER_BYTES)).pop();
    const into = this.aligned?.subarray(0, size) ?? Buffer.allocUnsafe(size);
    this.ended = files.read(base, { start: start - lead, end }, into).then((blocks: Buffer): void => {
      this.bytes = blocks.subarray(lead, lead + end - start);
      if (this.aligned) unreleased.add(this);
    });
    this.ended.catch((): void => this.release());
  }

  /** The bytes are not needed any more. */
  release(): void {
    if (this.aligned) spare!.push(this.aligned);
    this.aligned = undefined;
    unreleased.delete(this);
  }

  private moveOut(): void {
    this.bytes = Buffer.from(this.bytes);
    this.release();
  }
}
