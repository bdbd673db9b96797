import type { StoredMessage } from "../../../state/records/run.js";
import { formatMemberHandle, randomId } from "../../../../common/model/ids.js";
import { Numbered } from "../../../../common/util/numbered.js";
import type { JoinOptions, LeasedSlice, PullSink } from "../../../../common/model/shard-api.js";
import { MessageBatch } from "../received-messages.js";
import type { Entry } from "./entry.js";

/** A member is sent about twice what it settles in this time. */
const PACE_INTERVAL_MS = 50;
/** Even a slow member gets a few messages ahead, so that it does not wait for each. */
const WINDOW_MIN = 8;
const LARGE_MESSAGE_BYTES = 1024 * 1024;

/** One pull's share of one shard: its leases, its pace, and what is about to be sent to it. */
export class Member {
  readonly handle: string;
  readonly options: JoinOptions;
  readonly sink: PullSink;
  readonly joinedAtMs: number;
  /** By lease number, in rising order. */
  readonly leases: Numbered<Entry> = new Numbered();
  /** How many of its leases it could work on side by side. */
  heads: number = 0;
  suspect: Entry | undefined;
  /** No lease ends before this. */
  deadlineMs: number = Infinity;
  state: "joining" | "active" | "leaving" = "joining";
  private readonly batch: MessageBatch = new MessageBatch();
  private withdrawn: { member: string; first: number; count: number }[] = [];
  private lastLease: number = 0;
  private paceSinceMs: number = 0;
  private settledNow: number = 0;
  private settledBefore: number = 0;
  private window: number = 0;
  private refundMessages: number = 0;
  private refundBytes: number = 0;

  constructor(shard: number, options: JoinOptions, sink: PullSink, joinedAtMs: number) {
    this.handle = formatMemberHandle(shard, randomId());
    this.options = options;
    this.sink = sink;
    this.joinedAtMs = joinedAtMs;
  }

  /** Sets the window for this moment. */
  pace(nowMs: number): void {
    const elapsedMs = nowMs - this.paceSinceMs;
    if (elapsedMs >= PACE_INTERVAL_MS) {
      // Halving the last figure keeps one slow moment from shutting the window.
      const rate = (this.settledNow * PACE_INTERVAL_MS) / elapsedMs;
      this.settledBefore = Math.max(rate, this.settledBefore / 2 ** (elapsedMs / PACE_INTERVAL_MS / 2));
      this.settledNow = 0;
      this.paceSinceMs = nowMs;
    }
    const { concurrency } = this.options;
    const ahead = Math.max(WINDOW_MIN, concurrency, 2 * this.settledNow, 2 * this.settledBefore);
    this.window = concurrency === 0 ? Infinity : Math.max(concurrency + ahead, this.options.minPrefetch ?? 0);
  }

  /** It can take a message that waits for no other. A window full of one sequence does not keep it from that. */
  get takesHead(): boolean {
    return this.wantsHead && this.hasRoom(0);
  }

  /** `takesHead` for a caller with no message at hand, which must not make the sink ask for room. */
  get couldTakeHead(): boolean {
    return this.wantsHead && this.state === "active" && this.sink.roomMessages() > 0 && this.sink.roomBytes() > 0;
  }

  /** It can take a message behind one that it holds, and still have room for other sequences. */
  get takesFollower(): boolean {
    const { keepsSequence, concurrency } = this.options;
    const reserve = Math.min(Math.max(0, concurrency - this.heads), this.leases.size - this.heads);
    return keepsSequence && this.leases.size < this.window && this.hasRoom(reserve);
  }

  lend(entry: Entry, message: StoredMessage, nowMs: number, timeoutMs: number): void {
    if (this.batch.isFullFor(message)) this.flush();
    entry.member = this;
    entry.lease = ++this.lastLease;
    entry.leasedBytes = message.end - message.start;
    entry.sinceMs = nowMs;
    entry.deadlineMs = nowMs + timeoutMs;
    this.deadlineMs = Math.min(this.deadlineMs, entry.deadlineMs);
    this.leases.set(entry.lease, entry);
    if (entry.suspect) this.suspect = entry;
    if (entry.isFirst) this.heads++;
    this.sink.charge(1, entry.leasedBytes);
    this.batch.add(message, entry.lease, (entry.failure?.attempts ?? 0) + 1);
    // The stream must count it before the next is leased, or that lease could run out while it queues on a slow link.
    if (entry.leasedBytes >= LARGE_MESSAGE_BYTES) this.flush();
  }

  /** Ends a lease. The member is told only of those that it did not end itself. */
  takeBack(entry: Entry, how: "settled" | "released" | "withdrawn"): void {
    this.leases.delete(entry.lease);
    entry.member = undefined;
    if (this.suspect === entry) this.suspect = undefined;
    if (entry.isFirst) this.heads--;
    this.refundMessages++;
    this.refundBytes += entry.leasedBytes;
    if (how === "settled") this.settledNow++;
    if (how !== "withdrawn") return;
    const last = this.withdrawn.at(-1);
    if (last && last.first + last.count === entry.lease) last.count++;
    else this.withdrawn.push({ member: this.handle, first: entry.lease, count: 1 });
  }

  /** Tells the stream what has happened since the last call. */
  flush(): void {
    const { sink, batch, withdrawn, refundMessages, refundBytes } = this;
    this.refundMessages = this.refundBytes = 0;
    if (refundMessages > 0) sink.refund(refundMessages, refundBytes);
    if (withdrawn.length === 0 && batch.isEmpty) return;
    this.withdrawn = [];
    const slices: LeasedSlice[] = batch.takeSlices();
    sink.deliver({ member: this.handle, withdrawn, slices });
  }

  private get wantsHead(): boolean {
    return this.leases.size < this.window || this.heads < this.options.concurrency;
  }

  private hasRoom(reserve: number): boolean {
    if (this.state !== "active") return false;
    const room = this.sink.roomBytes() > 0 ? this.sink.roomMessages() : 0;
    if (room <= 0) this.sink.starved?.();
    return room > reserve;
  }
}
