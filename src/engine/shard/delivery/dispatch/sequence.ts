import type { Failure } from "../../../../../gen/gantry/store/v1/records_pb.js";
import { Fifo } from "../../../../common/util/fifo.js";
import type { Member } from "./members/member.js";
import type { LoadedRun } from "./run-layout.js";

/** A message that the scan has gone past, and that is neither leased nor settled. Most messages never are one. */
export class Waiting {
  /** Kept while there is room, and read again when it is needed. */
  copy: LoadedRun | undefined = undefined;
  /** It was ready, and lost its copy before it could go out. */
  wasDropped: boolean = false;
  /** The highest priority of this message and the later ones of its sequence. It is fixed while the message is ready. */
  priority: number = 0;

  constructor(
    readonly offset: number,
    readonly sequence: Sequence | undefined,
    /** Set if stored progress lists it among the failures. */
    public failure: Failure | undefined,
    /** Stored progress lists it under its parked key. */
    readonly isParked: boolean,
    readonly sinceMs: number,
  ) {}
}

/** The messages of one key that were left in the log, up to the offset `through`. */
export interface Parking {
  /** The first parked offset that has not been read back. */
  next: number;
  through: number;
  /** How many parked messages have been read back and are not settled. */
  loadedCount: number;
  isRefilling: boolean;
}

/** A key has urgent messages that are not in memory yet. Those before them inherit their priority. */
export class Boost {
  /** The key's messages below this have been fetched. */
  next: number = 0;
  isFetching: boolean = false;
  /** The offset of the last urgent message, of any priority. */
  through: number = 0;
  /** The same by priority, with holes. */
  private readonly throughs: number[] = [];

  add(offset: number, priority: number): void {
    this.through = Math.max(this.through, offset);
    this.throughs[priority] = Math.max(this.throughs[priority] ?? 0, offset);
  }

  priorityAt(offset: number): number {
    return Math.max(
      0,
      this.throughs.findLastIndex((through) => through >= offset),
    );
  }
}

/**
 * The unsettled messages of one order key, or of one queue, in order: those that one member holds, then those that
 * wait in memory, then those that are parked in the log.
 */
export class Sequence {
  /** Set while `leased` is not empty. */
  holder: Member | undefined = undefined;
  /** The holder's lease numbers. */
  readonly leased: Fifo<number> = new Fifo();
  /** The holder's first message has failed before. */
  isRetrying: boolean = false;
  /** In offset order. */
  readonly waiting: Fifo<Waiting> = new Fifo();
  parking: Parking | undefined = undefined;
  boost: Boost | undefined = undefined;
  /** The filter has dropped some parked messages, so a short count does not show damage. */
  isFiltered: boolean = false;

  constructor(readonly key: string) {}

  /** Its first message has failed, and the rest wait for that one's retry. */
  get isBlocked(): boolean {
    return this.holder ? this.isRetrying : this.waiting.at(0)?.failure !== undefined;
  }

  /** The priority for the lease of the sequence's next message. It must not overtake those that the holder has. */
  capPriority(priority: number): number {
    if (priority === 0 || !this.holder) return priority;
    return Math.min(priority, this.holder.leases.get(this.leased.at(this.leased.size - 1)!).terms.priority);
  }

  addLease(member: Member, number: number): void {
    if (this.holder) {
      member.followers++;
      this.leased.push(number);
    } else {
      this.holder = member;
      // Most sequences never have a second lease, and a push would make room for many.
      this.leased.replace([number]);
    }
  }

  addWaiting(message: Waiting): void {
    // A blocked key has one message here, perhaps for hours, and a push would make room for many.
    if (this.waiting.size === 0) this.waiting.replace([message]);
    else this.waiting.push(message);
  }

  removeFirstLease(): void {
    this.leased.shift();
    this.isRetrying = false;
    if (this.leased.size > 0) this.holder!.followers--;
    else this.holder = undefined;
  }

  /** Removes this lease and those behind it, and returns them. */
  removeLeasesFrom(number: number): number[] {
    const kept = this.leased.toArray();
    const removed = kept.splice(kept.indexOf(number));
    this.leased.replace(kept);
    this.holder!.followers -= kept.length > 0 ? removed.length : removed.length - 1;
    if (kept.length > 0) return removed;
    this.holder = undefined;
    this.isRetrying = false;
    return removed;
  }

  /** Puts `waiting` in order after messages were appended to it. */
  sortWaiting(): void {
    this.waiting.replace(this.waiting.toArray().sort((a, b) => a.offset - b.offset));
  }

  removeWaiting(message: Waiting): void {
    if (this.waiting.at(0) === message) this.waiting.shift();
    else this.waiting.replace(this.waiting.toArray().filter((other) => other !== message));
  }
}
