/**
 * A frame, big-endian: i32 length of the rest, u8 header format, u24 header length, the header, the body.
 *
 * A header is JSON (format 0) or binary (format 1): i16 code, u8 language, i16 version, i32 opaque, i32 flag,
 * i32 length + remark, i32 length + fields. Each field is i16 length + name, i32 length + value.
 */
import { GantryError } from "../../../../common/model/errors.js";
import { REQUEST } from "./codes.js";
import type { OutputBuffer } from "./output-buffer.js";

export type Fields = Readonly<Record<string, string | undefined>>;

/** A request or a response, as it was read. */
export interface Command {
  readonly code: number;
  /** The sender's release: 317 is Go, 409 is Java 4.9.8, 413 is 5.0.0. */
  readonly version: number;
  /** A response repeats its request's. */
  readonly opaque: number;
  readonly flag: number;
  readonly remark: string;
  readonly fields: Fields;
  readonly body: Buffer;
  readonly headerBytes: number;
}

/** A function writes ASCII that needs no escapes, and makes room for it. */
export type FieldValue = string | number | bigint | boolean | ((out: OutputBuffer) => void);

/** What a sender chooses of a command. Values go out as text, and undefined ones are left out. */
export interface Content {
  readonly remark?: string | undefined;
  readonly fields?: Readonly<Record<string, FieldValue | undefined>> | undefined;
  readonly body?: Buffer | undefined;
  /** Called once the socket has no more use for the body. It may never be. */
  readonly sent?: (() => void) | undefined;
}

export const FLAG = { response: 1, oneWay: 2 } as const;
/** The frame's length, the header's format and the header's length. */
export const PREFIX_BYTES = 8;
export const NO_BODY: Buffer = Buffer.alloc(0);

const JSON_FORMAT = 0;
const BINARY_FORMAT = 1;
const BINARY_FIXED_BYTES = 13;
/** The binary header has 16 bits for a code, and pop's codes lose the rest. */
const CUT_CODES: ReadonlyMap<number, number> = new Map(
  [REQUEST.pop, REQUEST.ack, REQUEST.changeInvisibleTime].map((code) => [code & 0xffff, code]),
);

export function notRemoting(what: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", `The bytes are not RocketMQ's Remoting protocol: ${what}.`);
}

function isInt32(value: unknown): value is number {
  return typeof value === "number" && (value | 0) === value;
}

function decodeJsonHeader(text: string, body: Buffer): Command {
  let header: Partial<Record<string, unknown>> | null;
  try {
    header = JSON.parse(text) as typeof header;
  } catch {
    throw notRemoting("a header is not JSON");
  }
  const { code, version = 0, opaque = 0, flag = 0, remark, extFields } = header ?? {};
  if (!isInt32(code) || !isInt32(version) || !isInt32(opaque) || !isInt32(flag)) {
    throw notRemoting("a header's code, version, opaque or flag is not a 32-bit number");
  }
  const fields = (extFields ?? {}) as Record<string, unknown>;
  if (typeof fields !== "object" || Array.isArray(fields)) throw notRemoting("extFields is not an object");
  for (const name in fields) {
    const value = fields[name];
    if (typeof value === "string") continue;
    // The C++ client writes some numbers bare.
    if (typeof value === "number" || typeof value === "boolean") fields[name] = String(value);
    else if (value === null) delete fields[name];
    else throw notRemoting("a field's value is not text");
  }
  return {
    code,
    version,
    opaque,
    flag,
    remark: typeof remark === "string" ? remark : "",
    fields: fields as Fields,
    body,
    headerBytes: text.length,
  };
}

function decodeBinaryHeader(header: Buffer, body: Buffer): Command {
  let at = BINARY_FIXED_BYTES;
  const length = (lengthBytes: 2 | 4): number => {
    const count = at + lengthBytes <= header.length ? header.readUIntBE(at, lengthBytes) : Infinity;
    at += lengthBytes;
    if (count > header.length - at) throw notRemoting("a binary header is cut off");
    return count;
  };
  const text = (lengthBytes: 2 | 4): string => {
    const count = length(lengthBytes);
    return header.toString("utf8", at, (at += count));
  };
  const remark = text(4);
  const fields: Record<string, string> = {};
  for (const end = length(4) + at; at < end;) {
    const name = text(2);
    fields[name] = text(4);
  }
  const code = header.readUInt16BE(0);
  return {
    code: CUT_CODES.get(code) ?? code,
    version: header.readInt16BE(3),
    opaque: header.readInt32BE(5),
    flag: header.readInt32BE(9),
    remark,
    fields,
    body,
    headerBytes: header.length,
  };
}

/** Decodes the whole frame `bytes[start, end)`, whose prefix `FrameReader` has checked. The body is not a copy. */
export function decodeCommand(bytes: Buffer, start: number, end: number): Command {
  const headerStart = start + PREFIX_BYTES;
  const bodyStart = headerStart + bytes.readUIntBE(start + 5, 3);
  const body = bodyStart === end ? NO_BODY : bytes.subarray(bodyStart, end);
  const format = bytes[start + 4];
  if (format === JSON_FORMAT) return decodeJsonHeader(bytes.toString("utf8", headerStart, bodyStart), body);
  if (format === BINARY_FORMAT) return decodeBinaryHeader(bytes.subarray(headerStart, bodyStart), body);
  throw notRemoting(`${format} is not a header format`);
}

/** A body of standard JSON. */
export function jsonBody(value: unknown): Buffer {
  return Buffer.from(JSON.stringify(value));
}
