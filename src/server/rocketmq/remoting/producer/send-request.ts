/** Reads a send: its fields, which have long names or letters, and its one message or its batch. */
import { wordsOf } from "../../../../common/model/encoding/wire.js";
import { checkLimit, MESSAGE_LIMITS } from "../../../../common/model/messages/message-rules.js";
import { invalidField } from "../../../api/checks.js";
import { type Codec, unpackBody, unzip } from "../../bodies.js";
import { unpackLz4 } from "../messages/lz4.js";
import { parseProperties } from "../messages/properties.js";
import { unpackZstd } from "../messages/zstd.js";
import { type Request, CLIENT_HINT } from "../request.js";
import { REQUEST, SYS_FLAG } from "../wire/codes.js";

/** One message, as places in its request's `body` and `text`. */
export interface Entry {
  /** The application's own 32 bits. */
  readonly flag: number;
  readonly bodyStart: number;
  readonly bodyEnd: number;
  readonly textStart: number;
  readonly textEnd: number;
}

export interface SendRequest {
  /** This and the topic are as the client names them. */
  readonly group: string;
  readonly topic: string;
  /** Negative leaves the choice to the broker. */
  readonly queue: number;
  readonly isHalf: boolean;
  readonly isBatch: boolean;
  readonly bornAtMs: number;
  readonly reconsumeTimes: number;
  readonly maxReconsumeTimes: number | undefined;
  /** Unpacked. */
  readonly body: Buffer;
  /** Holds the properties. In a batch it is the body. */
  readonly text: Buffer;
  /** At least one. */
  readonly entries: readonly Entry[];
}

const LETTERS = {
  producerGroup: "a",
  topic: "b",
  queueId: "e",
  sysFlag: "f",
  bornTimestamp: "g",
  flag: "h",
  properties: "i",
  reconsumeTimes: "j",
  maxReconsumeTimes: "l",
  batch: "m",
} as const;
type FieldNames = Readonly<Record<keyof typeof LETTERS, string>>;
const LONG_NAMES = Object.fromEntries(Object.keys(LETTERS).map((name) => [name, name])) as FieldNames;

const ZLIB: Codec = { name: "zlib", unpack: unzip };
/** By the bits of `SYS_FLAG.codecMask`. Clients from before there was a choice leave them 0. */
const CODECS: readonly Codec[] = [
  ZLIB,
  { name: "LZ4", unpack: unpackLz4 },
  { name: "Zstandard", unpack: unpackZstd },
  ZLIB,
];
/** The size, two unused words, the flag and the body's length. */
const ENTRY_HEAD_BYTES = 20;

function plainBody(body: Buffer, sysFlag: number): Buffer {
  if (!(sysFlag & SYS_FLAG.compressed)) return body;
  const codec = CODECS[(sysFlag & SYS_FLAG.codecMask) >> 8];
  if (!codec) throw invalidField("sysFlag", "it names an unknown codec", "Use zlib, LZ4 or Zstandard.");
  return unpackBody(body, codec);
}

/** Each entry is: i32 size, i32 0, i32 0, i32 flag, i32 length + body, i16 length + properties. */
function entriesOfBatch(batch: Buffer): Entry[] {
  const entries: Entry[] = [];
  const words = wordsOf(batch);
  let at = 0;
  const take = (count: number): number => {
    if (count > batch.length - at) throw invalidField("batch", "a message is cut off", CLIENT_HINT);
    return (at += count) - count;
  };
  do {
    const head = take(ENTRY_HEAD_BYTES);
    const bodyStart = take(words.getUint32(head + 16));
    const bodyEnd = take(2);
    const textStart = take(words.getUint16(bodyEnd));
    entries.push({ flag: words.getInt32(head + 12), bodyStart, bodyEnd, textStart, textEnd: at });
    checkLimit(MESSAGE_LIMITS.batchMessages, entries.length);
  } while (at < batch.length);
  return entries;
}

export function readSend(request: Request): SendRequest {
  const { code, fields } = request;
  const names = code === REQUEST.send || code === REQUEST.reply ? LONG_NAMES : LETTERS;
  const sysFlag = request.integer(names.sysFlag, 0);
  const isBatch = code === REQUEST.sendBatch || fields[names.batch] === "true";
  const body = plainBody(request.body, sysFlag);
  const text = isBatch ? body : Buffer.from(fields[names.properties] ?? "");
  return {
    group: fields[names.producerGroup] ?? "",
    topic: request.text(names.topic),
    queue: request.integer(names.queueId, -1),
    isHalf: (sysFlag & SYS_FLAG.transactionMask) === SYS_FLAG.half,
    isBatch,
    bornAtMs: request.integer(names.bornTimestamp, 0),
    reconsumeTimes: request.integer(names.reconsumeTimes, 0),
    maxReconsumeTimes: fields[names.maxReconsumeTimes] ? request.integer(names.maxReconsumeTimes) : undefined,
    body,
    text,
    entries: isBatch
      ? entriesOfBatch(body)
      : [
          {
            flag: request.integer(names.flag, 0),
            bodyStart: 0,
            bodyEnd: body.length,
            textStart: 0,
            textEnd: text.length,
          },
        ],
  };
}

/** Of the first entry, unless another is given. */
export function propertiesOf(
  { text, entries }: SendRequest,
  { textStart, textEnd }: Entry = entries[0]!,
): Map<string, string> {
  return parseProperties(text.toString("utf8", textStart, textEnd));
}
