/** The part of a message's `origin` that a shard reads. The rest belongs to the gateway. */

/** Starts a stored origin, and stands for its format: a SystemProperties with the fields that Gantry has no place for. */
export const ORIGIN_MARK: Buffer = Buffer.from("R1");
export const SEND_DIGEST_BYTES = 16;
/** The digest comes first, as field 2047, which SystemProperties does not have. */
export const SEND_DIGEST_MARK: Buffer = Buffer.from([...ORIGIN_MARK, 0xfa, 0x7f, SEND_DIGEST_BYTES]);

/** Tells a resend from another message that a client library gave the same id. */
export function sendDigestIn(origin: Buffer): string | undefined {
  const start = SEND_DIGEST_MARK.length;
  if (origin.length < start + SEND_DIGEST_BYTES || SEND_DIGEST_MARK.compare(origin, 0, start) !== 0) return undefined;
  return origin.toString("base64url", start, start + SEND_DIGEST_BYTES);
}

/** In an origin without a digest, a classic client's id for the message comes first, as field 3. */
export const SENDER_ID_MARK: Buffer = Buffer.from([...ORIGIN_MARK, 0x1a]);
/** Where that id starts: after the mark, and its length in one byte. */
export const SENDER_ID_AT: number = SENDER_ID_MARK.length + 1;
export const SENDER_ID_BYTES_MAX = 127;

/** The length of the sender's id in the origin `bytes[start, end)`, or 0 if it has none. */
export function senderIdBytes(bytes: Uint8Array, start: number, end: number): number {
  for (let index = 0; index < SENDER_ID_MARK.length; index++)
    if (bytes[start + index] !== SENDER_ID_MARK[index]) return 0;
  const length = bytes[start + SENDER_ID_MARK.length]!;
  return length <= SENDER_ID_BYTES_MAX && start + SENDER_ID_AT + length <= end ? length : 0;
}
