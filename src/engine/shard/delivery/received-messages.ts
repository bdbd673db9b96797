/** Stored messages on their way to a client: as slices of runs, or as objects. */
import { fromBinary } from "@bufbuild/protobuf";
import { type ReceivedMessage, ReceivedMessageSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { viewOf } from "../../state/records/records.js";
import type { StoredMessage } from "../../state/records/run.js";
import { formatMessageId } from "../../../common/model/ids.js";
import type { RunSlice } from "../../../common/model/shard-api.js";
import { encodeMessages, OVERHEAD_BYTES_MAX, RESPONSE_BYTES } from "../../../common/model/encoding/pull-responses.js";
import { varintBytes } from "../../../common/model/encoding/wire.js";

export { OVERHEAD_BYTES_MAX };

/** Gathers messages that lie in runs into one ReadResponse, and joins neighbours into slices. */
export class MessageBatch {
  private slices: { -readonly [Field in keyof RunSlice]: RunSlice[Field] }[] = [];
  private bytes: number = 0;

  get isEmpty(): boolean {
    return this.slices.length === 0;
  }

  /** Whether the response should be sent before this message is added. */
  isFullFor({ start, end }: StoredMessage): boolean {
    return !this.isEmpty && this.bytes + end - start + OVERHEAD_BYTES_MAX > RESPONSE_BYTES;
  }

  add(message: StoredMessage): void {
    const { bytes, end, queue, offset, storedAtMs, epoch, serial } = message;
    const size = end - message.start;
    const start = message.start - varintBytes(size);
    const last = this.slices.at(-1);
    this.bytes += size + OVERHEAD_BYTES_MAX;
    if (last?.bytes === bytes && last.end === start) {
      last.end = end;
      last.count++;
    } else {
      this.slices.push({
        bytes,
        start,
        end,
        count: 1,
        queue,
        firstOffset: offset,
        storedAtMs,
        epoch,
        firstSerial: serial,
      });
    }
  }

  /** Empties the batch. */
  take(shard: number): Buffer {
    this.bytes = 0;
    return encodeMessages(shard, this.slices.splice(0))[0] ?? Buffer.alloc(0);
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
