/** How large anything may be that is written to a log or sent to another node. */
import { LIMITS } from "../limits.js";

const MIB = 1024 * 1024;

/** The most that a node takes in one message. */
export const PEER_MESSAGE_BYTES_MAX: number = 4 * LIMITS.requestBytes;

/**
 * A follower receives an append in one piece, so an append must fit a peer message with the log's framing around it.
 */
export const APPEND_BYTES_MAX: number = PEER_MESSAGE_BYTES_MAX - MIB;

/** Whatever grows with users' data is written and sent in parts of about this size. */
export const PART_BYTES: number = MIB;

/** Divides items, in order, into parts of at most `bytesMax`. An item that is larger is a part by itself. */
export function* inParts<Item>(
  items: Iterable<Item>,
  bytesOf: (item: Item) => number,
  bytesMax: number = PART_BYTES,
): Generator<Item[]> {
  let part: Item[] = [];
  let partBytes = 0;
  for (const item of items) {
    const bytes = bytesOf(item);
    if (part.length > 0 && partBytes + bytes > bytesMax) {
      yield part;
      part = [];
      partBytes = 0;
    }
    part.push(item);
    partBytes += bytes;
  }
  if (part.length > 0) yield part;
}
