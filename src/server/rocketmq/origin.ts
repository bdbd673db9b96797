/**
 * A message's `origin` holds what RocketMQ's clients say of it and Gantry has no place for. It is a SystemProperties of
 * the gRPC protocol, whichever protocol brought the message, so that each can deliver the other's.
 */
import { SystemPropertiesSchema } from "../../../gen/apache/rocketmq/v2/messaging_pb.js";
import type { FieldWriter } from "../../common/model/encoding/field-writer.js";
import { ORIGIN_MARK, SEND_DIGEST_MARK } from "../../common/model/encoding/origin.js";
import { asBuffer, DELIMITED, fieldTag, VARINT, WireReader } from "../../common/model/encoding/wire.js";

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

/** The digest, or else the id, comes first, where a shard looks for it. */
export function writeOrigin(writer: FieldWriter, origin: Origin, sendDigest: Buffer | undefined): void {
  writer.raw(sendDigest ? SEND_DIGEST_MARK : ORIGIN_MARK);
  if (sendDigest) writer.raw(sendDigest);
  writer.text(field.messageId.number, origin.messageId);
  if (origin.bornAtMs > 0) {
    const bornAtMs = Math.min(origin.bornAtMs, Number.MAX_SAFE_INTEGER);
    const timestamp = writer.open(field.bornTimestamp.number);
    writer.uint(1, Math.floor(bornAtMs / 1000));
    writer.uint(2, (bornAtMs % 1000) * 1e6);
    writer.close(timestamp);
  }
  writer.text(field.bornHost.number, origin.bornHost.slice(0, HOST_CHARACTERS_MAX));
  writer.text(field.traceContext.number, origin.traceContext?.slice(0, TRACE_CHARACTERS_MAX) ?? "");
  writer.uint(FLAG_FIELD, origin.flag >>> 0);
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

export function originOf({ origin }: { readonly origin: Uint8Array }): Origin | undefined {
  return readOrigin(asBuffer(origin), 0, origin.length);
}
