/** The messages that a leader has just prepared. Most outcomes follow within milliseconds, and then read nothing. */
import type { MessageBytes, StoredMessage } from "../../state/records/run.js";
import type { SerialId, Undecided } from "../../state/transactions.js";
import { copyBytes } from "../../../common/model/encoding/wire.js";

/** One ring for all the shards of a process. Unused pages cost nothing. */
const ring = Buffer.allocUnsafeSlow(8 * 1024 * 1024);
/** Counts every byte since the first, so a place is overwritten once this is a whole ring ahead of it. */
let ringEnd = 0;

const MESSAGE_BYTES_MAX = ring.length / 16;
const SLOTS = 4096;

interface Slot extends SerialId {
  readonly place: number;
  readonly length: number;
}

export class RecentHalves {
  /** By serial. A newer message takes an older one's slot. */
  private readonly slots: (Slot | undefined)[] = new Array<Slot | undefined>(SLOTS);

  add({ epoch, serial }: SerialId, { bytes, start, end }: MessageBytes): void {
    const length = end - start;
    if (length > MESSAGE_BYTES_MAX) return;
    const left = ring.length - (ringEnd % ring.length);
    if (length > left) ringEnd += left;
    copyBytes(bytes, start, end, ring, ringEnd % ring.length);
    this.slots[serial % SLOTS] = { epoch, serial, place: ringEnd, length };
    ringEnd += length;
  }

  /** Use the result in the same tick. */
  get({ epoch, serial, queue, preparedAtMs }: Undecided): StoredMessage | undefined {
    const slot = this.slots[serial % SLOTS];
    if (slot?.serial !== serial || slot.epoch !== epoch || ringEnd - slot.place > ring.length) return undefined;
    const start = slot.place % ring.length;
    return { bytes: ring, start, end: start + slot.length, queue, offset: 0, storedAtMs: preparedAtMs, epoch, serial };
  }
}
