/** What a search of the Index returns, and how timers and half messages are read out of it. */
import type { Delayed, TopicBatch } from "../../../gen/gantry/store/v1/records_pb.js";
import { type Rank, RANK_MAX } from "../log/log-store.js";
import { timerAt } from "../state/records/delayed.js";
import { decodeEvent, type Event, heldMessage } from "../state/records/records.js";
import type { StoredMessage } from "../state/records/run.js";

/** The intact records of one rank. There are several while the compactor moves one, and none if all are damaged. */
export interface Hit extends Rank {
  readonly records: Buffer[];
  /** Some record of this rank could not be read. */
  damaged: boolean;
  /** The sizes of those records, which the Index still knows. */
  damagedSizes?: number[];
  /** It is known that the search would find nothing after this. */
  isLast: boolean;
}

/** Everything in the log that bears one id. */
export interface IdHits {
  readonly enqueued: { topicId: string; message: StoredMessage } | undefined;
  readonly events: Event[];
  readonly damaged: boolean;
}

export function rankAfter({ major, minor }: Rank): Rank {
  return minor < RANK_MAX ? { major, minor: minor + 1 } : { major: major + 1, minor: 0 };
}

/**
 * The timer at one rank of a wheel, unless it is cancelled or damaged. Only copies of it and its cancellation share its
 * rank, so a damaged record of another size is a cancellation.
 */
export function pendingTimerIn({ records, minor, damagedSizes }: Hit): Delayed | undefined {
  if (damagedSizes?.some((size) => size !== records[0]?.length)) return undefined;
  let delayed: Delayed | undefined;
  for (const record of records) {
    const event = eventOf(record);
    if (event.case !== "delayed") return undefined;
    delayed = event.value;
  }
  return delayed && timerAt(delayed, minor - delayed.slot!.number);
}

/** Many hits in a row may share one record of timers. */
const decoded: WeakMap<Buffer, Event> = new WeakMap();

function eventOf(record: Buffer): Event {
  let event = decoded.get(record);
  if (event) return event;
  event = decodeEvent(record);
  if (event.case === "delayed" && event.value.following.length > 0) decoded.set(record, event);
  return event;
}

/** What the record says of the message with this serial. */
export function eventFor(record: Buffer, serial: number): Event {
  const event = decodeEvent(record);
  if (event.case !== "delayed") return event;
  return { case: "delayed", value: timerAt(event.value, serial - event.value.held!.id!.serial) };
}

export function halfIn({ events }: IdHits): StoredMessage | undefined {
  const half = events.find((event) => event.case === "half");
  return half && heldMessage(half.value.held!);
}

export function outboxBatchIn({ events }: IdHits): TopicBatch | undefined {
  return events.find((event) => event.case === "outboxBatch")?.value.batch;
}

/** The other messages of a transaction of several. */
export function othersIn({ events }: IdHits): TopicBatch[] {
  return events.find((event) => event.case === "half")?.value.others ?? [];
}
