/** One pull's share of one shard: its leases, how many more it should get, and what it is about to be told. */
import { type MemberLoad, MemberLoadSchema } from "../../../../../../gen/gantry/peer/v1/flow_pb.js";
import { memberIdOf } from "../../../../../common/model/ids.js";
import type { JoinOptions, LeasedSlice, PullSink } from "../../../../../common/model/shard-api.js";
import { RangeSet } from "../../../../../common/util/range-set.js";
import { LeaseHistory } from "./lease-history.js";
import { Lease, LeaseTable, type LeaseTerms } from "./lease-table.js";
import { handlersFor, type Load, type Permit } from "./permit.js";
import { type LoadedRun, positionOf } from "../run-layout.js";
import type { Now } from "../steps.js";

/** A member is sent about twice what it settles in this time. */
const PACE_INTERVAL_MS = 50;
/** Under a rate limit, it is sent what it settles in about this time, which must outlast a distant member's round trip. */
const LIMITED_PACE_MS = 500;
/** Even a slow member gets a few messages ahead, so that it does not wait for each. */
const PREFETCH_MIN = 8;
/** A member is fast if, in one interval, it settles this many messages in all and for each of its handlers. */
const FAST_MESSAGES = { total: 256, perHandler: 16 };

/** How a lease ended. The first three are the member's doing, and the last is the broker's. */
export type LeaseEnd = "acknowledged" | "failed" | "released" | "withdrawn";

type OpenSlice = { -readonly [Field in keyof LeasedSlice]: LeasedSlice[Field] };

/** What one step has for a member. */
export class Frame {
  refundMessages: number = 0;
  refundBytes: number = 0;
  /** For `PullSink.refund`. */
  readonly ended: number[] = [];
  /** Lease numbers. */
  readonly withdrawn: RangeSet = new RangeSet();
  readonly slices: OpenSlice[] = [];
  /** There was a message for the member, and its sink had no room at all. */
  isStarved: boolean = false;
  /** The member is asked to release what it has not started. */
  recall: boolean = false;
  /** For `PullSink.heldBack`, if that has changed. */
  isHeldBack: boolean | undefined = undefined;

  constructor(readonly member: Member) {}
}

export class Member {
  readonly leases: LeaseTable = new LeaseTable();
  state: "joining" | "active" | "leaving" = "joining";
  readonly history: LeaseHistory = new LeaseHistory();
  /** The member is leaving, and wants its pull to end once it holds nothing. */
  isDraining: boolean = false;
  /** How many of its messages are behind another that it holds, in one sequence. 0 while keys are not tracked. */
  followers: number = 0;
  /** No lease ends before this. */
  deadlineMs: number = Infinity;
  recalledAtMs: number = -Infinity;
  suspectCount: number = 0;
  /** The priority of the messages that are being handed out. */
  priority: number = 0;
  /** In the last round, only the group's limits kept a message from it. */
  awaitsPermit: boolean = false;
  /** How many suspects it holds, by their limit. */
  private readonly suspectsByLimit: Map<number, number> = new Map();
  /** How many messages it holds of each priority above 0. */
  private readonly urgentCounts: number[] = [];
  private frame: Frame | undefined;
  /** The lease of the frame's last slice. */
  private newest: Lease | undefined;
  private nextNumber: number = 1;
  private roomMessages: number = 0;
  private roomBytes: number = 0;
  private window: number = 0;
  private prefetch: number = 0;
  private awaitedPriority: number = 0;
  private permit: Permit | undefined;
  /** What it holds from other shards. Known only while there is a permit. */
  private elsewhere: Load | undefined;
  private wasHeldBack: boolean = false;
  /** How many messages it has lately settled at once. */
  private batchSize: number = 0;
  private paceSinceMs: number = 0;
  private settledNow: number = 0;
  private settledBefore: number = 0;
  /** Each settlement counts as one, and fades over `LIMITED_PACE_MS`. */
  private settledLately: number = 0;
  /** The member has been asked to release its prefetched messages, and has finished no message since. */
  private isStuck: boolean = false;

  constructor(
    readonly handle: string,
    readonly options: JoinOptions,
    /** The core only reads the sink's room. The driver makes all other calls. */
    readonly sink: PullSink,
    readonly joinedAtMs: number,
  ) {}

  /** How many of the member's messages wait for no other, so that it could work on them side by side. */
  get heads(): number {
    return this.leases.size - this.followers;
  }

  /** The same, over all shards if that is known. */
  get allHeads(): number {
    return this.heads + (this.elsewhere?.heads ?? 0);
  }

  get isFast(): boolean {
    const settled = Math.max(this.settledNow, this.settledBefore);
    return settled >= Math.max(FAST_MESSAGES.total, FAST_MESSAGES.perHandler * this.options.concurrency);
  }

  get isWindowFull(): boolean {
    return this.roomInWindow <= 0;
  }

  /** A permit or the pull's credit may run out before the window is full, so one sequence could use all of it up. */
  get isRationed(): boolean {
    const { roomMessages } = this;
    return (
      this.permit !== undefined || (roomMessages > 0 && roomMessages < this.roomInWindow + this.options.concurrency)
    );
  }

  /** It has a free handler, and room for a message. */
  get isIdle(): boolean {
    return this.heads < Math.max(1, this.options.concurrency) && this.roomMessages > 0;
  }

  usePermit(permit: Permit | undefined): void {
    this.permit = permit;
    this.elsewhere = permit?.elsewhere?.get(memberIdOf(this.options.id));
    this.awaitsPermit = false;
    this.awaitedPriority = 0;
  }

  /** For the group's limiter. */
  describeLoad(): MemberLoad {
    return {
      $typeName: MemberLoadSchema.typeName,
      id: memberIdOf(this.options.id),
      heads: this.heads,
      prefetch: Math.max(0, this.prefetch - this.followers),
      room: this.awaitsPermit ? Math.max(1, this.wantedHeads) : 0,
      priority: this.awaitedPriority,
    };
  }

  /** Reads its room and sets its window. Call it before a round of leasing. */
  survey(nowMs: number): void {
    const elapsedMs = nowMs - this.paceSinceMs;
    if (elapsedMs >= PACE_INTERVAL_MS) {
      // The earlier figure decays slowly, so that one slow moment does not shut the window.
      const rate = (this.settledNow * PACE_INTERVAL_MS) / elapsedMs;
      this.settledBefore = Math.max(rate, this.settledBefore / 2 ** (elapsedMs / PACE_INTERVAL_MS / 2));
      this.settledLately = this.settledLately * Math.exp(-elapsedMs / LIMITED_PACE_MS) + this.settledNow;
      this.settledNow = 0;
      this.paceSinceMs = nowMs;
    }
    const { concurrency, minPrefetch = 0 } = this.options;
    const paced = Math.floor(2 * Math.max(this.settledNow, this.settledBefore));
    const wanted = this.permit
      ? this.permit.prefetchFor(paced, Math.round(this.settledLately + this.settledNow), minPrefetch, this.batchSize)
      : Math.max(PREFETCH_MIN, minPrefetch, concurrency, paced);
    this.prefetch = this.isStuck ? 0 : wanted;
    this.window = concurrency === 0 ? Infinity : concurrency + this.prefetch;
    this.roomBytes = this.state === "active" ? this.sink.roomBytes() : 0;
    this.roomMessages = this.roomBytes > 0 ? this.sink.roomMessages() : 0;
  }

  /** How many messages it can take that wait for no other. A window full of one sequence does not keep them out. */
  get roomForHeads(): number {
    return Math.min(this.wantedHeads, this.roomMessages, this.permittedHeads);
  }

  /** Whether the member can take one more head. Call this only for a real message, since a refusal asks for credit. */
  takesHead(): boolean {
    return this.wantedHeads > 0 && this.hasRoom(0) && this.isPermitted(this.permittedHeads);
  }

  /** A message is being read that will need a permit at once. If the member has room for it, it goes on asking for one. */
  expectHead(): void {
    if (this.wantedHeads > 0 && this.hasRoom(0)) this.isPermitted(0);
  }

  /** Whether it can take a message behind one that it holds, and still have room for other sequences. */
  takesFollower(): boolean {
    const { keepsSequence, concurrency } = this.options;
    const reserve = Math.min(Math.max(0, concurrency - this.heads), this.followers);
    if (!keepsSequence || this.roomInWindow <= 0) return false;
    if (!this.permit) return this.hasRoom(reserve);
    // A follower has to wait however many handlers are free, so it counts against the prefetch alone.
    const isWanted = concurrency === 0 || this.followers < this.prefetch;
    return isWanted && this.hasRoom(reserve) && this.isPermitted(this.permit.left);
  }

  /** Whether one more suspect keeps it within the limit of each suspect. */
  takesSuspect(limit: number): boolean {
    for (const held of this.suspectsByLimit.keys()) if (this.suspectCount >= held) return false;
    return this.suspectCount < limit;
  }

  /** The member holds a suspect that must be its only one. */
  get holdsLoneSuspect(): boolean {
    return this.suspectsByLimit.has(1);
  }

  /** The number that the next message will get. */
  get nextLease(): number {
    return this.nextNumber;
  }

  /** Leases the messages from `start` on: at least one, and up to `until` if there is room. Returns the end. */
  lease(loaded: LoadedRun, start: number, until: number, terms: LeaseTerms, now: Now, timeoutMs: number): number {
    const nowMs = now.monotonicMs;
    const { run, layout } = loaded;
    const end = layout.endWithin(start, until, this.roomBytes);
    const count = end - start;
    const first = this.nextNumber;
    const { slices } = this.openFrame();
    const { newest } = this;
    const bytes = layout.bytesBetween(start, end);
    const continues = newest?.layout === layout && newest.terms === terms && newest.offsetOf(first) === start;
    if (continues) this.leases.lengthen(newest, count);
    else {
      this.newest = new Lease(run.queue, layout, terms, first, first + count, start - first, nowMs, nowMs + timeoutMs);
      this.leases.add(this.newest);
      this.deadlineMs = Math.min(this.deadlineMs, nowMs + timeoutMs);
    }
    const slice = continues ? slices[slices.length - 1] : undefined;
    if (slice?.bytes === run.record) {
      slice.count += count;
      slice.end += bytes;
    } else {
      const position = positionOf(loaded, start);
      slices.push({
        bytes: run.record,
        start: position,
        end: position + bytes,
        count,
        queue: run.queue,
        firstOffset: start,
        storedAtMs: run.storedAtMs,
        epoch: run.epoch,
        firstSerial: run.firstSerial + start - run.firstOffset,
        firstLease: first,
        attempt: (terms.failure?.attempts ?? 0) + 1,
        leaseEndsAtMs: Math.floor(now.wallMs + timeoutMs),
        priority: terms.priority,
        sentAtMs: 0,
      });
    }
    if (layout.expiryAt(start) < Infinity) slices[slices.length - 1]!.sentAtMs = Math.floor(now.wallMs);
    this.nextNumber += count;
    if (this.permit) this.permit.left -= count;
    this.roomBytes -= bytes;
    this.roomMessages = this.roomBytes > 0 ? this.roomMessages - count : 0;
    if (terms.suspectLimit > 0) this.countSuspects(terms.suspectLimit, count);
    if (terms.priority > 0) this.urgentCounts[terms.priority] = (this.urgentCounts[terms.priority] ?? 0) + count;
    return end;
  }

  /** Ends the numbers `[from, until)` of a lease. The member is told only of those that it did not end itself. */
  endLease(lease: Lease, from: number, until: number, how: LeaseEnd): void {
    const frame = this.openFrame();
    this.leases.remove(lease, from, until);
    frame.refundMessages += until - from;
    frame.refundBytes += lease.layout.bytesBetween(lease.offsetOf(from), lease.offsetOf(until));
    if (lease.terms.suspectLimit > 0) this.countSuspects(lease.terms.suspectLimit, from - until);
    if (lease.terms.priority > 0) this.urgentCounts[lease.terms.priority]! -= until - from;
    if (how === "withdrawn") frame.withdrawn.add(from, until);
    this.history.ended(from, until, how === "acknowledged");
    if (frame.ended.at(-1) === from) frame.ended[frame.ended.length - 1] = until;
    else if (this.options.reportsEnded) frame.ended.push(from, until);
    if (how !== "acknowledged" && how !== "failed") return;
    this.settledNow += until - from;
    this.isStuck = false;
  }

  /** Asks it to release the messages that it has not started. It gets no prefetch until it finishes a message. */
  recall(nowMs: number): void {
    this.recalledAtMs = nowMs;
    this.isStuck = true;
    this.openFrame().recall = true;
  }

  takeFrame(awaitsRead: boolean): Frame | undefined {
    const isHeldBack = this.awaitsPermit || awaitsRead;
    if (isHeldBack !== this.wasHeldBack) this.openFrame().isHeldBack = this.wasHeldBack = isHeldBack;
    const { frame } = this;
    if (frame?.refundMessages) this.batchSize = Math.max(frame.refundMessages, Math.floor(0.75 * this.batchSize));
    this.frame = this.newest = undefined;
    return frame;
  }

  private openFrame(): Frame {
    return (this.frame ??= new Frame(this));
  }

  /** A few urgent messages go beyond the window, also when it has shrunk far below what the member holds. */
  private get roomInWindow(): number {
    const { priority } = this;
    const room = this.window - this.leases.size;
    if (priority === 0 || this.isStuck) return room;
    return priority * Math.ceil(this.options.concurrency / 4) + Math.max(room, -(this.urgentCounts[priority] ?? 0));
  }

  private get wantedHeads(): number {
    return Math.max(0, this.roomInWindow, this.options.concurrency - this.heads);
  }

  private get permittedHeads(): number {
    return this.permit ? Math.min(this.permit.left, this.wantedHeads - handlersFor(this.elsewhere)) : Infinity;
  }

  private isPermitted(count: number): boolean {
    if (count > 0) return true;
    this.awaitsPermit = true;
    this.awaitedPriority = Math.max(this.awaitedPriority, this.priority);
    return false;
  }

  private hasRoom(reserve: number): boolean {
    if (this.roomMessages <= 0 && this.state === "active") this.openFrame().isStarved = true;
    return this.roomMessages > reserve;
  }

  private countSuspects(limit: number, change: number): void {
    this.suspectCount += change;
    const count = (this.suspectsByLimit.get(limit) ?? 0) + change;
    if (count > 0) this.suspectsByLimit.set(limit, count);
    else this.suspectsByLimit.delete(limit);
  }
}
