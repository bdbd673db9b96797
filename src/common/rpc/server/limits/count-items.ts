import type { DescField, DescMessage } from "@bufbuild/protobuf";
import { LIMITS } from "../../../model/limits.js";
import { DELIMITED, WireReader } from "../../../model/encoding/wire.js";
import { tooLarge } from "../../../model/at-limit.js";

/** An empty item takes two bytes to send, and a hundred or more to hold. Refuses a request with too many, undecoded. */
export function checkItemCount(schema: DescMessage, request: Buffer): void {
  if (request.length <= 2 * LIMITS.requestItems) return;
  const count = countItems(schema, new WireReader(request), request);
  if (count > LIMITS.requestItems) throw tooLarge("request", count, LIMITS.requestItems, "items", "Send less at once.");
}

/** No request's schema contains itself, so the depth is the schema's. */
function countItems(schema: DescMessage, reader: WireReader, request: Buffer): number {
  let count = 0;
  while (reader.at < reader.end) {
    const tag = reader.varint();
    const field = schema.fields.find(({ number }: DescField): boolean => number === Math.floor(tag / 8));
    if (field?.message || field?.fieldKind === "list" || field?.fieldKind === "map") count++;
    if (field?.message && field.fieldKind !== "map" && tag % 8 === DELIMITED) {
      count += countItems(field.message, new WireReader(request, reader.delimited(), reader.at), request);
    } else {
      reader.skip(tag);
    }
  }
  return count;
}
