/** Reads the requests of atomic steps. Their messages are checked, and stay encoded. */
import { AckAndSendRequestSchema, type Settlement, SettleRequestSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import { PrepareAllRequestSchema } from "../../../gen/gantry/v1/producer_pb.js";
import { scanMessage } from "../../common/model/encoding/message-scan.js";
import { ackAndSendIn } from "../../common/model/encoding/settle-frames.js";
import { DELIMITED, fieldTag, VARINT, WireReader } from "../../common/model/encoding/wire.js";
import { GantryError } from "../../common/model/errors.js";
import { checkLimit, MESSAGE_LIMITS } from "../../common/model/messages/message-rules.js";
import { encode } from "../../common/rpc/codec.js";
import { decodeRequest } from "../../common/rpc/server/rpc-server.js";
import type { AckAndSend } from "../api/consumer/emit-api.js";
import type { PrepareAll } from "../api/producer/prepare-all.js";
import type { ScannedMessages } from "../api/producer/topic-batches.js";

/** AckAndSendRequest.emissions, and PrepareAllRequest.topics. A TopicMessages is an Emission without sources. */
const LIST = fieldTag(3, DELIMITED);
const TOPIC = fieldTag(1, DELIMITED);
const MESSAGE = fieldTag(2, DELIMITED);
const SOURCES = fieldTag(3, DELIMITED);
const SOURCE = fieldTag(3, VARINT);

/** A settlement of a stream. `encoded` is an AckAndSendRequest, which is scanned in its turn so that it fails alone. */
export type StreamedSettlement = Settlement | { readonly id: bigint; readonly encoded: Buffer };

function scanned(bytes: Buffer, start: number, end: number): ScannedMessages["messages"][number] {
  try {
    return scanMessage(bytes, start, end);
  } catch (caught) {
    if (caught instanceof GantryError) return caught;
    throw caught;
  }
}

/** Counts what it has read, so that no request makes more objects than the limit on messages. */
class ListScan {
  readonly lists: ScannedMessages[] = [];
  private readonly otherFields: Buffer[] = [];
  private messageCount: number = 0;
  private sourceCount: number = 0;

  constructor(private readonly request: Buffer) {
    checkLimit(MESSAGE_LIMITS.batchBytes, request.length, "request");
    let from = 0;
    for (const reader = new WireReader(request); reader.at < reader.end;) {
      const start = reader.at;
      const tag = reader.varint();
      if (tag !== LIST) {
        reader.skip(tag);
        continue;
      }
      if (start > from) this.otherFields.push(request.subarray(from, start));
      checkLimit(
        MESSAGE_LIMITS.emittedMessages,
        this.lists.push(this.scanList(reader.delimited(), reader.at)),
        "topics",
      );
      from = reader.at;
    }
    this.otherFields.push(request.subarray(from));
  }

  /** The request without its lists. */
  get rest(): Buffer {
    return Buffer.concat(this.otherFields);
  }

  private scanList(start: number, end: number): ScannedMessages {
    const { request } = this;
    const list = { topic: "", messages: [] as ScannedMessages["messages"][number][], sources: [] as number[] };
    for (const reader = new WireReader(request, start, end); reader.at < end;) {
      const tag = reader.varint();
      if (tag === MESSAGE) {
        checkLimit(MESSAGE_LIMITS.emittedMessages, ++this.messageCount);
        list.messages.push(scanned(request, reader.delimited(), reader.at));
      } else if (tag === TOPIC) list.topic = reader.text();
      else if (tag === SOURCE) this.addSource(list.sources, reader);
      else if (tag !== SOURCES) reader.skip(tag);
      else
        for (const packed = new WireReader(request, reader.delimited(), reader.at); packed.at < packed.end;)
          this.addSource(list.sources, packed);
    }
    return list;
  }

  private addSource(sources: number[], reader: WireReader): void {
    checkLimit(MESSAGE_LIMITS.emittedMessages, ++this.sourceCount, "sources");
    sources.push(reader.varint());
  }
}

export function scanAckAndSend(request: Buffer): AckAndSend {
  const { lists, rest } = new ListScan(request);
  const { leases, ranges } = decodeRequest(AckAndSendRequestSchema, rest);
  return { leases, ranges, emissions: lists };
}

export function scanPrepareAll(request: Buffer): PrepareAll {
  const { lists, rest } = new ListScan(request);
  const { transaction, sequence } = decodeRequest(PrepareAllRequestSchema, rest);
  return { transaction, sequence, topics: lists };
}

/** The SDK sends each `ack_and_send` in a request of its own. Such a request stays encoded, and any other is decoded. */
export function scanSettlements(request: Buffer): StreamedSettlement[] {
  const lone = ackAndSendIn(request);
  if (lone) return [lone];
  return decodeRequest(SettleRequestSchema, request).settlements.map((settlement) => {
    const { id, action } = settlement;
    return action.case === "ackAndSend" ? { id, encoded: encode(AckAndSendRequestSchema, action.value) } : settlement;
  });
}
