/** Stored messages on their way to a client: as slices of runs, or as objects. */
import { fromBinary } from "@bufbuild/protobuf";
import { type ReceivedMessage, ReceivedMessageSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { viewOf } from "../../state/records/records.js";
import type { StoredMessage } from "../../state/records/run.js";
import { formatMessageId } from "../../../common/model/ids.js";
import type { LeasedSlice, RunSlice } from "../../../common/model/shard-api.js";
import { encodeMessages, OVERHEAD_BYTES_MAX, RESPONSE_BYTES } from "../../../common/model/encoding/pull-responses.js";
import { copyBytes, varintBytes, writeVarint } from "../../../common/model/encoding/wire.js";

export { OVERHEAD_BYTES_MAX };

type OpenSlice = { -readonly [Field in keyof LeasedSlice]: LeasedSlice[Field] };

const PREFIX = Buffer.alloc(8);

/** Whether the message lies behind its length, as it does in a run. */
function hasPrefix({ bytes, start, end }: StoredMessage): boolean {
  const prefixBytes = writeVarint(PREFIX, 0, end - start);
  for (let index = 0; index < prefixBytes; index++)
    if (bytes[start - prefixBytes + index] !== PREFIX[index]) return false;
  return true;
}

/** A slice of one message. One that is kept outside a run is copied behind a length prefix. */
export function sliceOf(message: StoredMessage): RunSlice {
  const { queue, offset, storedAtMs, epoch, serial } = message;
  const size = message.end - message.start;
  let { bytes, end } = message;
  if (!hasPrefix(message)) {
    bytes = Buffer.allocUnsafe(varintBytes(size) + size);
    end = copyBytes(message.bytes, message.start, message.end, bytes, writeVarint(bytes, 0, size));
  }
  const start = end - size - varintBytes(size);
  return { bytes, start, end, count: 1, queue, firstOffset: offset, storedAtMs, epoch, firstSerial: serial };
}

/** Gathers the messages of one response, and joins neighbours into slices. */
export class MessageBatch {
  private slices: OpenSlice[] = [];
  private bytes: number = 0;

  get isEmpty(): boolean {
    return this.slices.length === 0;
  }

  /** Whether the response should be sent before this message is added. */
  isFullFor({ start, end }: StoredMessage): boolean {
    return !this.isEmpty && this.bytes + end - start + OVERHEAD_BYTES_MAX > RESPONSE_BYTES;
  }

  add(message: StoredMessage, firstLease: number = 0, attempt: number = 0): void {
    const size = message.end - message.start;
    this.bytes += size + OVERHEAD_BYTES_MAX;
    const last = this.slices.at(-1);
    const follows = last?.bytes === message.bytes && last.end + varintBytes(size) === message.start;
    if (follows && last.attempt === attempt && last.firstOffset + last.count === message.offset) {
      last.end = message.end;
      last.count++;
    } else this.slices.push({ ...sliceOf(message), firstLease, attempt });
  }

  /** Empties the batch. */
  takeSlices(): LeasedSlice[] {
    this.bytes = 0;
    return this.slices.splice(0);
  }

  /** Empties the batch into a ReadResponse. */
  take(shard: number): Buffer {
    return encodeMessages(shard, this.takeSlices())[0] ?? Buffer.alloc(0);
  }
}

/** The slow form, for answers that are built as objects. It keeps no larger buffer alive. */
export function toReceivedMessage(shard: number, message: StoredMessage): ReceivedMessage {
  const received = fromBinary(ReceivedMessageSchema, Buffer.from(viewOf(message)));
  received.id = formatMessageId({ shard, epoch: message.epoch, serial: message.serial });
  received.queue = message.queue;
  received.offset = BigInt(message.offset);
  received.storedAtMs = BigInt(message.storedAtMs);
  return received;
}
