/**
 * A message's `origin` holds what RocketMQ's clients say of it and Gantry has no place for. It is a SystemProperties of
 * the gRPC protocol, whichever protocol brought the message, so that each can deliver the other's.
 */
import { SystemPropertiesSchema } from "../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { encodeFields, type Field } from "../../common/model/encoding/encode-fields.js";
import { ORIGIN_MARK } from "../../common/model/encoding/origin.js";
import { DELIMITED, fieldTag, VARINT, WireReader } from "../../common/model/encoding/wire.js";

export interface Origin {
  /** The classic client's id for the message. The gRPC gateway stores its clients' as the idempotency key. */
  messageId: string;
  bornAtMs: number;
  bornHost: string;
  traceContext: string | undefined;
  /** The application's own 32 bits. */
  flag: number;
}

const { field } = SystemPropertiesSchema;
/** SystemProperties has no such field. */
const FLAG_FIELD = 2046;
const HOST_CHARACTERS_MAX = 128;
const TRACE_CHARACTERS_MAX = 128;
const TAGS = {
  messageId: fieldTag(field.messageId.number, DELIMITED),
  born: fieldTag(field.bornTimestamp.number, DELIMITED),
  bornHost: fieldTag(field.bornHost.number, DELIMITED),
  traceContext: fieldTag(field.traceContext.number, DELIMITED),
  flag: fieldTag(FLAG_FIELD, VARINT),
  seconds: fieldTag(1, VARINT),
} as const;

/** A map's entry and a Timestamp each have the fields 1 and 2. */
export function encodePair(first: Field[1], second: Field[1]): Buffer {
  return encodeFields([
    [1, first],
    [2, second],
  ]);
}

/** What follows the origin's mark. The id comes first, where a shard looks for it. */
export function encodeOriginFields(origin: Partial<Origin>): Buffer {
  const bornAtMs = Math.min(Math.max(0, origin.bornAtMs ?? 0), Number.MAX_SAFE_INTEGER);
  return encodeFields([
    [field.messageId.number, origin.messageId || undefined],
    [
      field.bornTimestamp.number,
      bornAtMs ? encodePair(Math.floor(bornAtMs / 1000), (bornAtMs % 1000) * 1e6) : undefined,
    ],
    [field.bornHost.number, origin.bornHost?.slice(0, HOST_CHARACTERS_MAX) || undefined],
    [field.traceContext.number, origin.traceContext?.slice(0, TRACE_CHARACTERS_MAX)],
    [FLAG_FIELD, (origin.flag ?? 0) >>> 0 || undefined],
  ]);
}

const reader = new WireReader(Buffer.alloc(0));

function readTimeMs(): number {
  const end = reader.varint() + reader.at;
  let ms = 0;
  while (reader.at < end) {
    const isSeconds = reader.varint() === TAGS.seconds;
    ms += isSeconds ? reader.varint() * 1000 : Math.floor(reader.varint() / 1e6);
  }
  return Math.min(ms, Number.MAX_SAFE_INTEGER);
}

/** Reads `bytes[start, end)`. Undefined for a message that came through neither of RocketMQ's protocols. */
export function readOrigin(bytes: Buffer, start: number, end: number): Origin | undefined {
  if (end - start < ORIGIN_MARK.length || bytes[start] !== ORIGIN_MARK[0] || bytes[start + 1] !== ORIGIN_MARK[1]) {
    return undefined;
  }
  const origin: Origin = { messageId: "", bornAtMs: 0, bornHost: "", traceContext: undefined, flag: 0 };
  try {
    for (reader.reset(bytes, start + ORIGIN_MARK.length, end); reader.at < end;) {
      const tag = reader.varint();
      if (tag === TAGS.messageId) origin.messageId = reader.text();
      else if (tag === TAGS.born) origin.bornAtMs = readTimeMs();
      else if (tag === TAGS.bornHost) origin.bornHost = reader.text();
      else if (tag === TAGS.traceContext) origin.traceContext = reader.text();
      else if (tag === TAGS.flag) origin.flag = reader.varint() | 0;
      else reader.skip(tag);
    }
    return origin;
  } catch {
    // Any sender can fill the field.
    return undefined;
  }
}
