/** Reads back what failures refer to: their messages, and the pages that they were spilled to. */
import type { Failure, FailurePage } from "../../../../gen/gantry/store/v1/records_pb.js";
import { decodeEvent, heldMessage } from "../../state/records/records.js";
import type { StoredMessage } from "../../state/records/run.js";
import { terms } from "../../state/records/terms.js";
import type { TopicState } from "../../state/topics.js";
import type { RecordFinder } from "../record-finder.js";

const READ_BYTES = 1024 * 1024;

/** Undefined if the record is damaged, or the page has been emptied and cleaned away. */
export async function readPage(
  reader: RecordFinder,
  groupId: string,
  position: number,
): Promise<FailurePage | undefined> {
  const from = { major: position, minor: 0 };
  const [hit] = await reader.search({ term: terms.failurePage(groupId), from, limit: 1, throughMajor: position });
  const event = hit?.records[0] && decodeEvent(hit.records[0]);
  return event?.case === "failurePage" ? event.value : undefined;
}

/**
 * Reads the first of one queue's failed messages, and those of the others that the same read brings. The failures are
 * in offset order. The result is by offset, and a message that is gone maps to undefined.
 */
export async function readFailedMessages(
  reader: RecordFinder,
  topic: TopicState,
  groupId: string,
  queue: number,
  failures: readonly Failure[],
): Promise<Map<number, StoredMessage | undefined>> {
  const first = failures[0]!;
  if (first.deadLetter === 0) {
    const offsets = failures.flatMap(({ offset, deadLetter }) => (deadLetter === 0 ? offset : []));
    return reader.messagesAt(topic, queue, offsets, READ_BYTES);
  }
  // A redriven message comes from its dead letter, since the queue may have dropped it.
  const offsetByNumber = new Map(failures.map(({ deadLetter, offset }) => [deadLetter, offset]));
  let count = 1;
  while (offsetByNumber.has(first.deadLetter + count)) count++;
  const found = new Map<number, StoredMessage | undefined>();
  for (const { number, letter } of await reader.deadLetters(groupId, first.deadLetter, count)) {
    const offset = offsetByNumber.get(number);
    if (letter && offset !== undefined) found.set(offset, heldMessage(letter.held!, offset));
  }
  if (!found.has(first.offset)) found.set(first.offset, await reader.messageAt(topic, queue, first.offset));
  return found;
}
