import { GantryError } from "../../common/model/errors.js";
import type { Numbered } from "../../common/util/numbered.js";
import { formatLease, parseLease } from "../../common/model/ids.js";
import { DecodedMessage } from "../messages/message-decoder.js";
import type { Settler } from "./settler.js";
import type { Delivery, LeasedMessage } from "../types.js";
import type { Deferred } from "../waiting.js";

/** What must run in order: an order key, or a queue's number. */
export type SequenceKey = string | number;

/** This consumer's membership on one shard, for as long as one stream lasts. */
export interface ShardMember {
  readonly handle: string;
  readonly topic: string;
  readonly settler: Settler;
  /** Those that have not ended, by number, in the order received. */
  readonly leases: Numbered<Lease>;
  readonly fences: Map<SequenceKey, Fence>;
}

/** Set where this consumer broke a sequence off. What arrives behind it may have been withdrawn on the way. */
export interface Fence {
  readonly offset: number;
  /** Resolves once the broker knows of the break. */
  readonly known: Promise<void>;
  held: Lease[];
  checking: boolean;
}

export function leaseLost(why: string, outcomeUnknown: boolean = false): GantryError {
  return new GantryError("LEASE_LOST", `The message's lease was lost: ${why}.`, {
    hint: "The message may be delivered again, so make handlers safe to repeat.",
    outcomeUnknown,
  });
}

/** A delivery, and the encoded message at `bytes[start, end)`. */
export interface Arrival {
  readonly number: number;
  readonly key: SequenceKey | undefined;
  readonly offset: number;
  readonly attempt: number;
  readonly bytes: Buffer;
  readonly start: number;
  readonly end: number;
}

/** Thousands wait at a time, so it keeps the message encoded: a decoded one lives only as long as its handler runs. */
export class Lease {
  readonly member: ShardMember;
  readonly number: number;
  readonly key: SequenceKey | undefined;
  readonly offset: number;
  readonly attempt: number;
  readonly bytes: Buffer;
  readonly messageStart: number;
  readonly messageEnd: number;
  readonly receivedMs: number;
  /** By then the lease has surely run out: it is counted from our receipt, which the broker's clock is ahead of. */
  deadlineMs: number;
  /** When to renew it or hand it back. Infinity while a renewal is under way. */
  reviewMs: number;
  /** "ended" is final, whether it was settled or lost. */
  state: "waiting" | "running" | "ended" = "waiting";
  lost: GantryError | undefined = undefined;
  lostMs: number = 0;
  /** Set if a caller wants to hear how settling it went. */
  outcome: Deferred<void> | undefined = undefined;
  private controller: AbortController | undefined = undefined;

  constructor(member: ShardMember, { number, key, offset, attempt, bytes, start, end }: Arrival, nowMs: number) {
    this.member = member;
    this.number = number;
    this.key = key;
    this.offset = offset;
    this.attempt = attempt;
    this.bytes = bytes;
    this.messageStart = start;
    this.messageEnd = end;
    this.receivedMs = this.deadlineMs = this.reviewMs = nowMs;
  }

  get signal(): AbortSignal {
    this.controller ??= new AbortController();
    if (this.lost) this.controller.abort(this.lost);
    return this.controller.signal;
  }

  end(): void {
    this.state = "ended";
    this.member.leases.delete(this.number);
  }

  lose(error: GantryError): void {
    this.end();
    this.lost = error;
    this.lostMs = performance.now();
    // Listeners are user code, and must not run in the middle of our bookkeeping.
    if (this.controller) queueMicrotask((): void => this.controller!.abort(error));
  }
}

export class DeliveredMessage extends DecodedMessage implements Delivery {
  declare readonly attempt: number;
  readonly #lease: Lease;

  constructor(lease: Lease) {
    super(
      lease.member.topic,
      lease.bytes,
      lease.messageStart,
      lease.messageEnd,
      typeof lease.key === "string" ? lease.key : undefined,
    );
    this.attempt = lease.attempt;
    this.#lease = lease;
  }

  /** Made on first use: an AbortController costs more than all the rest of a delivery. */
  get signal(): AbortSignal {
    return this.#lease.signal;
  }
}

type Settling = Pick<LeasedMessage, "ack" | "nack" | "release">;

export class SettleableMessage extends DeliveredMessage implements LeasedMessage {
  readonly #settling: Settling;

  constructor(lease: Lease, settling: Settling) {
    super(lease);
    this.#settling = settling;
  }

  get ack(): Settling["ack"] {
    return this.#settling.ack;
  }

  get nack(): Settling["nack"] {
    return this.#settling.nack;
  }

  get release(): Settling["release"] {
    return this.#settling.release;
  }
}

export interface Range {
  readonly first: string;
  count: number;
}

export function toRanges(leases: readonly Lease[]): Range[] {
  // Leases mostly end in the order received, so stretches are found first, and only those are sorted.
  const stretches: { handle: string; first: number; count: number }[] = [];
  let last: (typeof stretches)[number] | undefined;
  for (const { member, number } of leases) {
    if (last?.handle === member.handle && last.first + last.count === number) last.count++;
    else stretches.push((last = { handle: member.handle, first: number, count: 1 }));
  }
  stretches.sort((a, b): number => (a.handle === b.handle ? a.first - b.first : a.handle < b.handle ? -1 : 1));
  const ranges: Range[] = [];
  last = undefined;
  for (const stretch of stretches) {
    const { handle, first, count } = stretch;
    if (last?.handle === handle && last.first + last.count === first) ranges.at(-1)!.count += count;
    else ranges.push({ first: formatLease(handle, first), count });
    last = stretch;
  }
  return ranges;
}

/** Those of `leases` that the ranges name. */
export function inRanges(leases: readonly Lease[], ranges: readonly Range[]): Set<Lease> {
  if (ranges.length === 0) return new Set();
  const handles = new Set<string>();
  for (const { first, count } of ranges) {
    const start = parseLease(first);
    for (let index = 0; start && index < count; index++) handles.add(formatLease(start.member, start.number + index));
  }
  return new Set(leases.filter((lease: Lease) => handles.has(formatLease(lease.member.handle, lease.number))));
}
