/** Finding messages by key, by id and by place. */
import { create, type MessageInitShape } from "@bufbuild/protobuf";
import { FindMessagesRequestSchema, MessageState } from "../../../../../gen/gantry/v1/admin_pb.js";
import type { ReceivedMessage } from "../../../../../gen/gantry/v1/message_pb.js";
import type { Principal } from "../../../api/access/access.js";
import { TIME_MS_MAX } from "../../../api/checks.js";
import { Rejection } from "../errors.js";
import { placeOfPhysicalOffset } from "../messages/hosts.js";
import { RecordWriter } from "../messages/record-writer.js";
import type { Request } from "../request.js";
import type { Answer, FrontContext } from "../service.js";
import { RESPONSE } from "../wire/codes.js";

/** As in RocketMQ. */
const FOUND_MAX = 64;
/** One more message, of 4 MB at most, still leaves the answer within a frame. */
const FOUND_BYTES = 8 * 1024 * 1024;
/** Each time costs a read, so a table has them only for so many rows. */
const TIMED_ROWS_MAX = 256;

type Search = MessageInitShape<typeof FindMessagesRequestSchema>;

export interface Place {
  readonly topic: string;
  readonly queue: number;
  readonly offset: number;
}

function searchAt({ topic, queue, offset }: Place): Search {
  return { topic, by: { case: "at", value: { queue, offset: BigInt(offset) } } };
}

/** Clients say "any time" with 0 and the largest long. */
export function clampTime(timeMs: number): bigint {
  return BigInt(Math.min(Math.max(timeMs, 0), TIME_MS_MAX));
}

export class Lookups {
  constructor(private readonly context: FrontContext) {}

  async byKey(request: Request): Promise<Answer> {
    const { indexType, _UNIQUE_KEY_QUERY: isById } = request.fields;
    if (indexType === "T") {
      throw new Rejection(RESPONSE.notSupported, "Gantry has no lookup by tag. Use: gantry consume TOPIC --tags TAG");
    }
    const value = request.text("key");
    const search: Search = { topic: request.topicOf(request.text("topic")) };
    if (isById === "true" || indexType === "U") search.by = { case: "id", value };
    else {
      search.by = { case: "lookupKey", value };
      search.sinceMs = clampTime(request.integer("beginTimestamp", 0));
      // The client's end is inclusive.
      search.untilMs = clampTime(Math.max(request.integer("endTimestamp", TIME_MS_MAX), 0) + 1);
    }
    const body = await this.records(request, search, Math.min(Math.max(request.integer("maxNum", 1), 1), FOUND_MAX));
    if (!body) return { code: RESPONSE.notFound, remark: "No stored message has that key or id in that time." };
    const fields = { indexLastUpdateTimestamp: String(this.context.clock.wallMs()), indexLastUpdatePhyoffset: "0" };
    return { fields, body };
  }

  async byOffsetId(request: Request): Promise<Answer> {
    if (!request.fields.topic) {
      const text = "An offset id needs its topic, which clients send from 5.3. Look for the message's own id instead.";
      throw new Rejection(RESPONSE.notSupported, text);
    }
    const place = { topic: request.topicOf(request.fields.topic), ...placeOfPhysicalOffset(request.bigint("offset")) };
    const body = await this.records(request, searchAt(place), 1);
    return body ? { body } : { code: RESPONSE.systemError, remark: "No stored message has that offset id." };
  }

  /** When each message was stored. 0 if it is gone, or if the caller may not read it. */
  async storeTimes(principal: Principal, places: readonly Place[]): Promise<number[]> {
    const times = places.map((): number => 0);
    for (const [index, place] of places.slice(0, TIMED_ROWS_MAX).entries()) {
      if (place.offset < 0 || !this.context.access.allows(principal, "consume", { topic: place.topic })) continue;
      for await (const { storedAtMs } of this.find(principal, searchAt(place))) times[index] = Number(storedAtMs);
    }
    return times;
  }

  private async records(request: Request, search: Search, countMax: number): Promise<Buffer | undefined> {
    const writer = new RecordWriter(request.peer.storeHost);
    for await (const message of this.find(request.principal, { ...search, pageSize: countMax })) {
      writer.add(message, { topic: request.text("topic") });
      if (writer.count === countMax || writer.bytes >= FOUND_BYTES) break;
    }
    return writer.count > 0 ? writer.finish() : undefined;
  }

  /** Leaves out delayed and half messages, which have no offset yet. */
  private async *find(principal: Principal, search: Search): AsyncGenerator<ReceivedMessage> {
    let pageToken = "";
    do {
      const request = { ...create(FindMessagesRequestSchema, search), pageToken };
      const { messages = [], nextPageToken = "" } = await this.context.api.admin.findMessages(principal, request);
      for (const { message, state } of messages) if (state === MessageState.ENQUEUED) yield message as ReceivedMessage;
      pageToken = nextPageToken;
    } while (pageToken !== "");
  }
}
