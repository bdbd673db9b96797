import { type DescMessage, fromBinary, isMessage, type JsonObject, toJson } from "@bufbuild/protobuf";
import { asBuffer } from "../../common/model/encoding/wire.js";

const NO_BYTES = new Uint8Array();

/**
 * Empties every `body` below a message, and returns the function that writes them into its JSON. The library builds
 * base64 a character at a time, which for the largest body stalls the broker and takes many times its size in memory.
 */
function setBodiesAside(holder: object): (json: JsonObject) => void {
  const fields = holder as Record<string, unknown>;
  const steps = Object.entries(fields).flatMap(([name, value]): ((json: JsonObject) => void)[] => {
    if (name === "body" && value instanceof Uint8Array && value.length > 0) {
      fields[name] = NO_BYTES;
      return [(json) => (json[name] = asBuffer(value).toString("base64"))];
    }
    if (!isMessage(value) && !(Array.isArray(value) && isMessage(value[0]))) return [];
    const restore = setBodiesAside(value);
    return [(json) => restore(json[name] as JsonObject)];
  });
  return (json: JsonObject): void => steps.forEach((step) => step(json));
}

/** Encoded protobuf as one line of JSON. */
export function jsonLine(schema: DescMessage, encoded: Buffer): string {
  const message = fromBinary(schema, encoded);
  const restoreBodies = setBodiesAside(message);
  const json = toJson(schema, message) as JsonObject;
  restoreBodies(json);
  return `${JSON.stringify(json)}\n`;
}
