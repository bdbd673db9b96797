/** Bodies are stored unpacked, so that every API can read them. */
import { unzipSync } from "node:zlib";
import { GantryError } from "../../common/model/errors.js";
import { LIMITS } from "../../common/model/limits.js";
import { MESSAGE_LIMITS } from "../../common/model/messages/message-rules.js";

/** The `field` of the error for a body that cannot be unpacked. */
export const BODY_ENCODING_FIELD = "body_encoding";

export interface Codec {
  readonly name: string;
  /** Throws a RangeError past `bytesMax`, and anything else if the bytes are not of this codec. */
  unpack(body: Buffer, bytesMax: number): Buffer;
}

/** Takes either framing, zlib's or gzip's. The C++ client sends the first under the name of the second. */
export function unzip(body: Buffer, bytesMax: number): Buffer {
  return unzipSync(body, { maxOutputLength: bytesMax });
}

export function unpackBody(body: Buffer, codec: Codec): Buffer {
  try {
    return codec.unpack(body, LIMITS.bodyBytes);
  } catch (caught) {
    if (!(caught instanceof RangeError)) {
      throw new GantryError("INVALID_ARGUMENT", `The body is not valid ${codec.name}.`, { field: BODY_ENCODING_FIELD });
    }
    const { field, hint } = MESSAGE_LIMITS.body;
    const reason = `Unpacked, the body is over the limit of ${LIMITS.bodyBytes} bytes.`;
    throw new GantryError("LIMIT_EXCEEDED", reason, { hint, field });
  }
}
