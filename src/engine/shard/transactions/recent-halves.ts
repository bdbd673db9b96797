/** The messages that a leader has just prepared. Most outcomes follow within milliseconds, and then read nothing. */
import { type TopicBatch as PackedBatch, TopicBatchSchema } from "../../../../gen/gantry/store/v1/records_pb.js";
import { totalBytes } from "../../../common/model/encoding/message-scan.js";
import { packTopicBatch } from "../../../common/model/encoding/topic-batches.js";
import type { TopicBatch } from "../../../common/model/shard-api.js";
import type { MessageBytes, StoredMessage } from "../../state/records/run.js";
import type { SerialId, Undecided } from "../../state/transactions.js";
import { copyBytes } from "../../../common/model/encoding/wire.js";

/** One ring for all the shards of a process. Unused pages cost nothing. */
const ring = Buffer.allocUnsafeSlow(8 * 1024 * 1024);
/** Counts every byte since the first, so a place is overwritten once this is a whole ring ahead of it. */
let ringEnd = 0;

const MESSAGE_BYTES_MAX = ring.length / 16;
const SLOTS = 4096;

/** A stretch of the ring. */
interface Extent {
  readonly place: number;
  readonly length: number;
}

interface Slot extends SerialId, Extent {
  /** The other messages of a transaction of several. They were written to the ring after the half message. */
  readonly others: readonly (Extent & Pick<PackedBatch, "topic">)[];
}

export interface RecentHalf {
  readonly message: StoredMessage;
  readonly others: PackedBatch[];
}

function writeToRing(bytes: Uint8Array, start: number, end: number): Extent {
  const length = end - start;
  const left = ring.length - (ringEnd % ring.length);
  if (length > left) ringEnd += left;
  copyBytes(bytes, start, end, ring, ringEnd % ring.length);
  ringEnd += length;
  return { place: ringEnd - length, length };
}

function viewInRing({ place, length }: Extent): Buffer {
  const start = place % ring.length;
  return ring.subarray(start, start + length);
}

export class RecentHalves {
  /** By serial. A newer message takes an older one's slot. */
  private readonly slots: (Slot | undefined)[] = new Array<Slot | undefined>(SLOTS);

  add({ epoch, serial }: SerialId, { bytes, start, end }: MessageBytes, batches: readonly TopicBatch[] = []): void {
    if (batches.reduce((sum, { messages }) => sum + totalBytes(messages), end - start) > MESSAGE_BYTES_MAX) return;
    const { place, length } = writeToRing(bytes, start, end);
    const others = batches
      .map(packTopicBatch)
      .map(({ topic, messages }) => ({ topic, ...writeToRing(messages, 0, messages.length) }));
    this.slots[serial % SLOTS] = { epoch, serial, place, length, others };
  }

  /** The result has views of the ring, so use it in the same tick. */
  get({ epoch, serial, queue, preparedAtMs }: Undecided): RecentHalf | undefined {
    const slot = this.slots[serial % SLOTS];
    if (slot?.serial !== serial || slot.epoch !== epoch || ringEnd - slot.place > ring.length) return undefined;
    const start = slot.place % ring.length;
    const end = start + slot.length;
    const $typeName = TopicBatchSchema.typeName;
    return {
      message: { bytes: ring, start, end, queue, offset: 0, storedAtMs: preparedAtMs, epoch, serial },
      others: slot.others.map((other) => ({ $typeName, topic: other.topic, messages: viewInRing(other) })),
    };
  }
}
