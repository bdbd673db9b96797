/** Converts between protobuf's JSON and its binary encoding, which is what the handlers take and give. */
import {
  type DescField,
  type DescMessage,
  fromBinary,
  fromJson,
  type JsonValue,
  ScalarType,
  toJson,
} from "@bufbuild/protobuf";
import { tooLarge } from "../../../common/model/at-limit.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { encode } from "../../../common/rpc/codec.js";

const UTF8 = new TextDecoder("utf-8", { fatal: true });
const NO_BYTES = new Uint8Array();

type Fields = Record<string, unknown>;

const fieldsToBodies: Map<DescMessage, DescField[]> = new Map();

function hasBody(schema: DescMessage): boolean {
  return schema.field.body?.scalar === ScalarType.BYTES;
}

function fieldsLeadingToBodies(schema: DescMessage): DescField[] {
  if (!fieldsToBodies.has(schema)) {
    // This placeholder ends the recursion for a message that contains its own type.
    fieldsToBodies.set(schema, []);
    const leads = ({ message, fieldKind, oneof }: DescField): boolean =>
      !!message && fieldKind !== "map" && !oneof && (hasBody(message) || fieldsLeadingToBodies(message).length > 0);
    fieldsToBodies.set(schema, schema.fields.filter(leads));
  }
  return fieldsToBodies.get(schema)!;
}

/**
 * The objects with a `body` field in a message or in its JSON, in the same order for both. Bodies are converted apart
 * from the rest: the library does base64 a character at a time, which for the largest body stalls the broker.
 */
function bodyHolders(schema: DescMessage, value: unknown, holders: Fields[] = []): Fields[] {
  if (typeof value !== "object" || value === null) return holders;
  const fields = value as Fields;
  if (hasBody(schema)) holders.push(fields);
  for (const { message, jsonName, name } of fieldsLeadingToBodies(schema)) {
    const inner = fields[jsonName] ?? fields[name];
    if (Array.isArray(inner)) for (const item of inner) bodyHolders(message!, item, holders);
    else bodyHolders(message!, inner, holders);
  }
  return holders;
}

export function binaryToJson(schema: DescMessage, encoded: Buffer): string {
  const message = fromBinary(schema, encoded);
  const bodies = bodyHolders(schema, message).map((holder: Fields): string => {
    const body = asBuffer(holder.body as Uint8Array).toString("base64");
    holder.body = NO_BYTES;
    return body;
  });
  const json = toJson(schema, message);
  for (const [index, holder] of bodyHolders(schema, json).entries()) if (bodies[index]) holder.body = bodies[index];
  return JSON.stringify(json);
}

/** Node's decoder skips what it does not understand, so any but the usual spelling is left for the library to judge. */
function takeBody(holder: Fields): Buffer | undefined {
  if (typeof holder.body !== "string") return undefined;
  const body = Buffer.from(holder.body, "base64");
  if (body.toString("base64") !== holder.body) return undefined;
  holder.body = "";
  return body;
}

const [QUOTE, BACKSLASH, COMMA, OPEN_BRACE, OPEN_BRACKET] = Buffer.from('"\\,{[');
/** An item brings the names of its fields with it. */
const VALUES_MAX = 2 * LIMITS.requestItems;

/** Stepping through this many bytes costs about as much as one search. */
const SHORT_STRING_BYTES = 32;

/** The position of the quote that ends a string. It is at or past the end of the text if there is none. */
function closingQuote(text: Buffer, opening: number): number {
  for (let at = opening + 1; at < text.length; at++) {
    for (const until = at + SHORT_STRING_BYTES; at < until; at++) {
      if (text[at] === QUOTE) return at;
      if (text[at] === BACKSLASH) at++;
    }
    at = text.indexOf(QUOTE!, at);
    if (at < 0) break;
    let backslashes = 0;
    while (text[at - 1 - backslashes] === BACKSLASH) backslashes++;
    if (backslashes % 2 === 0) return at;
  }
  return text.length;
}

/** As in binary, a tiny value costs a hundred bytes to hold. Refuses a text with too many, unparsed. */
function checkValueCount(text: Buffer): void {
  if (text.length <= VALUES_MAX) return;
  let count = 0;
  for (let at = 0; at < text.length; at++) {
    const byte = text[at];
    if (byte === QUOTE) at = closingQuote(text, at);
    else if (byte === COMMA || byte === OPEN_BRACE || byte === OPEN_BRACKET) count++;
  }
  if (count > VALUES_MAX) throw tooLarge("request", count, VALUES_MAX, "JSON values", "Send less at once.");
}

/** An empty text is an empty message. */
export function jsonToBinary(schema: DescMessage, text: Buffer, ignoreUnknownFields: boolean): Buffer {
  checkValueCount(text);
  try {
    const json = JSON.parse(UTF8.decode(text).trim() || "{}") as JsonValue;
    const bodies = bodyHolders(schema, json).map(takeBody);
    const message = fromJson(schema, json, { ignoreUnknownFields });
    for (const [index, holder] of bodyHolders(schema, message).entries()) holder.body = bodies[index] ?? holder.body;
    return encode(schema, message);
  } catch (caught) {
    const reason = `The body is not a ${schema.name}: ${quote((caught as Error).message)}.`;
    throw new GantryError("INVALID_ARGUMENT", reason, { hint: "Send protobuf's JSON in UTF-8, with bytes in base64." });
  }
}
