/** Converts between protobuf's JSON and its binary encoding, which is what the handlers take and give. */
import {
  type DescMessage,
  fromBinary,
  fromJson,
  isMessage,
  type JsonObject,
  type JsonValue,
  toJson,
} from "@bufbuild/protobuf";
import { tooLarge } from "../../../common/model/at-limit.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { encode } from "../../../common/rpc/codec.js";

const UTF8 = new TextDecoder("utf-8", { fatal: true });
const NO_BYTES = new Uint8Array();

/**
 * Empties every `body` below a message, and returns the function that writes them into its JSON. The library builds
 * base64 a character at a time, which for the largest body stalls the broker and takes many times its size in memory.
 */
function setBodiesAside(holder: object): (json: JsonObject) => void {
  const fields = holder as Record<string, unknown>;
  const steps: ((json: JsonObject) => void)[] = [];
  for (const name of Object.keys(fields)) {
    const value = fields[name];
    if (typeof value !== "object") continue;
    if (name === "body" && value instanceof Uint8Array && value.length > 0) {
      fields[name] = NO_BYTES;
      steps.push((json) => (json[name] = asBuffer(value).toString("base64")));
    } else if (isMessage(value) || (Array.isArray(value) && isMessage(value[0]))) {
      const restore = setBodiesAside(value);
      steps.push((json) => restore(json[name] as JsonObject));
    }
  }
  return (json: JsonObject): void => steps.forEach((step) => step(json));
}

export function binaryToJson(schema: DescMessage, encoded: Buffer): JsonObject {
  const message = fromBinary(schema, encoded);
  const restoreBodies = setBodiesAside(message);
  const json = toJson(schema, message) as JsonObject;
  restoreBodies(json);
  return json;
}

const [QUOTE, BACKSLASH, COMMA, OPEN_BRACE, OPEN_BRACKET] = Buffer.from('"\\,{[');
/** An item brings the names of its fields with it. */
const VALUES_MAX = 2 * LIMITS.requestItems;

/** As in binary, a tiny value costs a hundred bytes to hold. Refuses a text with too many, unparsed. */
function checkValueCount(text: Buffer): void {
  if (text.length <= VALUES_MAX) return;
  let count = 0;
  let inString = false;
  for (let at = 0; at < text.length; at++) {
    const byte = text[at];
    if (byte === QUOTE) inString = !inString;
    else if (byte === BACKSLASH) at++;
    else if (!inString && (byte === COMMA || byte === OPEN_BRACE || byte === OPEN_BRACKET)) count++;
  }
  if (count > VALUES_MAX) throw tooLarge("request", count, VALUES_MAX, "JSON values", "Send less at once.");
}

/** An empty text is an empty message. */
export function jsonToBinary(schema: DescMessage, text: Buffer, ignoreUnknownFields: boolean): Buffer {
  checkValueCount(text);
  try {
    const json = JSON.parse(UTF8.decode(text).trim() || "{}") as JsonValue;
    return encode(schema, fromJson(schema, json, { ignoreUnknownFields }));
  } catch (caught) {
    const reason = `The body is not a ${schema.name}: ${quote((caught as Error).message)}.`;
    throw new GantryError("INVALID_ARGUMENT", reason, { hint: "Send protobuf's JSON in UTF-8, with bytes in base64." });
  }
}
