/**
 * A message's `origin` holds the fields of a RocketMQ message that Gantry has no place for. It is a SystemProperties of
 * the gRPC protocol, whichever protocol brought the message, so that each can deliver the other's.
 */
import { SystemPropertiesSchema } from "../../../gen/apache/rocketmq/v2/messaging_pb.js";
import type { FieldWriter } from "../../common/model/encoding/field-writer.js";
import { ORIGIN_MARK, SEND_DIGEST_MARK, SENDER_ID_AT, senderIdBytes } from "../../common/model/encoding/origin.js";
import { asBuffer, DELIMITED, fieldTag, LastBytes, VARINT, WireReader } from "../../common/model/encoding/wire.js";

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

/** Where a field's value lies in a buffer. */
export class Span {
  start: number = 0;
  end: number = 0;

  get length(): number {
    return this.end - this.start;
  }

  read(from: WireReader): void {
    this.start = from.delimited();
    this.end = from.at;
  }

  clear(): void {
    this.start = this.end = 0;
  }

  textIn(bytes: Buffer): string {
    return bytes.toString("utf8", this.start, this.end);
  }
}

/** An origin whose texts are not decoded. One instance is reused for message after message. */
export class OriginFields {
  readonly messageId: Span = new Span();
  readonly bornHost: Span = new Span();
  readonly traceContext: Span = new Span();
  bornAtMs: number = 0;
  flag: number = 0;
  /** It differs from the last origin only in its id, as within a batch, so the other fields were not read again. */
  repeatsLast: boolean = false;
  private lastRest: LastBytes | undefined;

  /**
   * False, with every field empty, for a message that came through neither of RocketMQ's protocols. `isNext` says that
   * the last origin is still in `bytes`.
   */
  scan(bytes: Buffer, start: number, end: number, isNext: boolean = false): boolean {
    if (end - start < ORIGIN_MARK.length || bytes[start] !== ORIGIN_MARK[0] || bytes[start + 1] !== ORIGIN_MARK[1])
      return this.clear();
    if (!isNext || !this.lastRest) this.lastRest = new LastBytes(bytes);
    const idBytes = senderIdBytes(bytes, start, end);
    this.messageId.start = start + SENDER_ID_AT;
    this.messageId.end = start + SENDER_ID_AT + idBytes;
    const restStart = idBytes > 0 ? this.messageId.end : start + ORIGIN_MARK.length;
    if ((this.repeatsLast = this.lastRest.repeatsAt(restStart, end - restStart))) return true;
    this.clearRest();
    try {
      for (reader.reset(bytes, restStart, end); reader.at < end;) {
        const tag = reader.varint();
        if (tag === TAGS.born) this.bornAtMs = readTimeMs();
        else if (tag === TAGS.bornHost) this.bornHost.read(reader);
        else if (tag === TAGS.traceContext) this.traceContext.read(reader);
        else if (tag === TAGS.flag) this.flag = reader.varint() | 0;
        else reader.skip(tag);
      }
      return true;
    } catch {
      // Any sender can fill the field.
      return this.clear();
    }
  }

  private clear(): false {
    this.repeatsLast = false;
    this.lastRest = undefined;
    this.messageId.clear();
    this.clearRest();
    return false;
  }

  private clearRest(): void {
    this.bornHost.clear();
    this.traceContext.clear();
    this.bornAtMs = this.flag = 0;
  }
}

const found = new OriginFields();

/** Undefined for a message that came through neither of RocketMQ's protocols. */
export function originOf({ origin }: { readonly origin: Uint8Array }): Origin | undefined {
  const bytes = asBuffer(origin);
  if (!found.scan(bytes, 0, bytes.length)) return undefined;
  const { messageId, bornHost, traceContext, bornAtMs, flag } = found;
  const trace = traceContext.end > 0 ? traceContext.textIn(bytes) : undefined;
  return { messageId: messageId.textIn(bytes), bornHost: bornHost.textIn(bytes), traceContext: trace, bornAtMs, flag };
}
