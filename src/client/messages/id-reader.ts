import type { WireReader } from "../../common/model/encoding/wire.js";

const TAIL_BYTES = 2;
const HEAD_BYTES_MAX = 64;

/** Reads ids without a slow call into Node for each: neighbouring messages have ids that differ only at the end. */
export class IdReader {
  private readonly headBytes: Uint8Array = new Uint8Array(HEAD_BYTES_MAX);
  private head: string = "";

  read(reader: WireReader): string {
    const start = reader.delimited();
    const { bytes, at: end } = reader;
    const { head, headBytes } = this;
    let same = head.length === end - start - TAIL_BYTES;
    for (let index = head.length - 1; same && index >= 0; index--) same = headBytes[index] === bytes[start + index];
    if (same && (bytes[end - 2]! | bytes[end - 1]!) < 128)
      return head + String.fromCharCode(bytes[end - 2]!, bytes[end - 1]!);
    const id = bytes.toString("utf8", start, end);
    if (id.length === end - start && id.length > TAIL_BYTES && id.length <= HEAD_BYTES_MAX) {
      this.head = id.slice(0, -TAIL_BYTES);
      for (let at = start; at < end; at++) headBytes[at - start] = bytes[at]!;
    }
    return id;
  }
}
