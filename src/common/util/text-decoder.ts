import { TextDecoder, getBOMEncoding } from "@exodus/bytes/encoding-lite.js";

/**
 * The decoder for a user's file that starts with `head`: UTF-8, unless a byte-order mark says otherwise. It drops the
 * mark, and throws on bytes that are not valid.
 */
export function textDecoder(head: Uint8Array): InstanceType<typeof TextDecoder> {
  return new TextDecoder(getBOMEncoding(head) ?? "utf-8", { fatal: true });
}

/** A whole file's text. Undefined if it is not text, which includes UTF-16 without its mark, as that has NULs. */
export function decodeText(bytes: Uint8Array): string | undefined {
  try {
    const text = textDecoder(bytes).decode(bytes);
    return text.includes("\0") ? undefined : text;
  } catch {
    return undefined;
  }
}
