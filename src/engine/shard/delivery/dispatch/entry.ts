import type { Failure } from "../../../../../gen/gantry/store/v1/records_pb.js";
import type { StoredMessage } from "../../../state/records/run.js";
import type { Feed } from "./feed.js";
import type { Member } from "./member.js";

/** An unsettled message that the dispatcher has taken up. It is leased while it has a `member`, and waits otherwise. */
export class Entry {
  readonly feed: Feed;
  readonly offset: number;
  readonly orderKey: string;
  /** Kept only while it waits, and only while there is room. It is read again when it is needed. */
  message: StoredMessage | undefined = undefined;
  /** Set if progress lists it among the failures. */
  failure: Failure | undefined = undefined;
  /** Progress lists it under its parked key. */
  parked: boolean = false;
  suspect: boolean = false;
  sequence: Sequence | undefined = undefined;
  /** The one behind it in its sequence. */
  next: Entry | undefined = undefined;
  /** It is on a list of entries that are ready to go out. */
  listed: boolean = false;
  /** The time under which it is among the retries. */
  dueMs: number = Infinity;
  gone: boolean = false;

  member: Member | undefined = undefined;
  lease: number = 0;
  leasedBytes: number = 0;
  /** When it was leased, or began to wait. Monotonic, like the deadline. */
  sinceMs: number = 0;
  deadlineMs: number = 0;

  constructor(feed: Feed, offset: number, orderKey: string) {
    this.feed = feed;
    this.offset = offset;
    this.orderKey = orderKey;
  }

  /** Retention has removed its message. A redriven one has a copy in its dead letter. */
  get isTrimmed(): boolean {
    return this.feed.isTrimmed(this.offset) && !this.failure?.deadLetter;
  }

  /** Nothing has to be settled before it. */
  get isFirst(): boolean {
    return this.sequence === undefined || this.sequence.head === this;
  }
}

/** The messages of one order key, or one queue, in order: first those that one member holds, then those that wait. */
export class Sequence {
  readonly feed: Feed;
  readonly key: string;
  head: Entry | undefined = undefined;
  firstWaiting: Entry | undefined = undefined;
  waitingCount: number = 0;
  /** Set while later messages of its key are parked in the log. */
  parking: Parking | undefined = undefined;
  /** A refill has met messages that the filter does not pass, so a parked key may come up short with none damaged. */
  filtered: boolean = false;
  private tail: Entry | undefined = undefined;

  constructor(feed: Feed, key: string) {
    this.feed = feed;
    this.key = key;
  }

  /** Adds a waiting entry, in offset order. Only a redriven dead letter goes anywhere but last. */
  add(entry: Entry): void {
    let before = this.tail;
    if (before && this.firstWaiting && before.offset > entry.offset) {
      before = undefined;
      for (let at = this.head; at && (at.member || at.offset < entry.offset); at = at.next) before = at;
    }
    entry.sequence = this;
    entry.next = before ? before.next : this.head;
    if (before) before.next = entry;
    else this.head = entry;
    if (!entry.next) this.tail = entry;
    if (entry.next === this.firstWaiting) this.firstWaiting = entry;
    this.waitingCount++;
  }

  /** The first waiting entry has been leased. */
  advance(): void {
    this.firstWaiting = this.firstWaiting!.next;
    this.waitingCount--;
  }

  /** This leased entry and those behind it wait again. */
  rewind(entry: Entry, count: number): void {
    this.firstWaiting = entry;
    this.waitingCount += count;
  }

  /** Leaves only the head, which is waiting. */
  cutAfter(head: Entry): void {
    head.next = undefined;
    this.tail = head;
    this.waitingCount = 1;
  }

  remove(entry: Entry, wasWaiting: boolean): void {
    let before: Entry | undefined;
    for (let at = this.head; at !== entry; at = at!.next) before = at;
    if (before) before.next = entry.next;
    else this.head = entry.next;
    if (this.tail === entry) this.tail = before;
    if (this.firstWaiting === entry) this.firstWaiting = entry.next;
    if (wasWaiting) this.waitingCount--;
    entry.next = undefined;
  }
}

export interface Parking {
  /** The first parked offset that is not among the sequence's entries yet. */
  next: number;
  through: number;
  /** How many of the sequence's entries are parked ones. */
  entries: number;
  refilling: boolean;
}
