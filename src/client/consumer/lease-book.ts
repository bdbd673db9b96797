import type { GantryError } from "../../common/model/errors.js";
import { DEFAULTS } from "../../common/model/limits.js";
import { type Failure, failure } from "./handler-errors.js";
import { type Fence, type Lease, leaseLost, type SequenceKey, type ShardMember } from "./lease.js";
import type { WorkQueue } from "./work-queue.js";

/** Far more than a stream can have in transit, so the oldest fence has long been passed when it is forgotten. */
const FENCES_MAX = 2 * 65_536;
/** Ample time to read all that piled up while the process was frozen. */
const DOUBT_MS = 5000;
/** A lease is looked at after this share of its time, which leaves the rest for the renewal to arrive. */
const REVIEW_SHARE = 1 / 3;

export interface BookListener {
  /** More may be ready to start. */
  wake(): void;
  /** A running handler's lease is gone. */
  lost(lease: Lease, error: GantryError): void;
}

function isLive(lease: Lease): boolean {
  return lease.state !== "ended";
}

/** The leases that a consumer holds: keeps them alive, and keeps what lies behind a broken sequence from starting. */
export class LeaseBook {
  readonly members: Set<ShardMember> = new Set();
  ackTimeoutMs: number = DEFAULTS.ackTimeoutMs;
  maxLeaseMs: number = DEFAULTS.maxLeaseMs;
  private readonly queue: WorkQueue;
  private readonly listener: BookListener;
  /** When this process was last seen to run. `review` is called several times in each lease's time. */
  private awakeMs: number = performance.now();
  private doubtUntilMs: number = 0;
  /** Arrivals that wait for the broker's word that they are still alive, in the order received. */
  private readonly doubted: Lease[] = [];

  constructor(queue: WorkQueue, listener: BookListener) {
    this.queue = queue;
    this.listener = listener;
  }

  admit(lease: Lease): void {
    this.noteAwake(lease.receivedMs);
    this.prolong(lease, lease.receivedMs);
    lease.member.leases.set(lease.number, lease);
    if (lease.receivedMs >= this.doubtUntilMs && this.doubted.length === 0) this.enqueue(lease);
    else if (this.doubted.push(lease) === 1) void this.checkDoubted();
  }

  ack(lease: Lease): void {
    lease.end();
    lease.member.settler.ack(lease);
  }

  /** Of several in one sequence only the first fails: the broker withdraws the others. */
  nack(leases: readonly Lease[], how: Failure): void {
    this.breakOff(leases, (lease: Lease): void => {
      lease.end();
      lease.member.settler.nack(lease, how);
    });
  }

  release(leases: readonly Lease[]): void {
    this.breakOff(leases, (lease: Lease): void => {
      lease.end();
      lease.member.settler.release(lease);
    });
  }

  releaseWaiting(): void {
    this.release(this.all().filter((lease: Lease): boolean => lease.state === "waiting"));
  }

  /** The broker has ended it, and names those behind it too. */
  withdraw(lease: Lease): void {
    this.lose(lease, "the broker withdrew it, as after its deadline or a seek");
  }

  /** Its stream has ended. */
  forget(member: ShardMember, error: GantryError): void {
    this.members.delete(member);
    member.fences.clear();
    for (const lease of member.leases.values()) lease.lose(error);
  }

  /** Fails running leases that have surely run out. The broker may not have noticed yet, so it is told. */
  expire(leases: readonly Lease[], nowMs: number): void {
    this.breakOff(leases, (lease: Lease): void => {
      const why =
        nowMs - lease.receivedMs >= this.maxLeaseMs
          ? `the handler ran past the group's maxLeaseMs of ${this.maxLeaseMs} ms`
          : `it ran out ${Math.ceil(nowMs - lease.deadlineMs)} ms ago, with the event loop blocked or the broker out of reach`;
      this.lose(lease, why);
      lease.member.settler.nack(lease, failure(`The lease was lost: ${why}.`));
    });
  }

  /** Renews what runs and what waits behind it, and hands back what only waits for a free handler. */
  review(nowMs: number): void {
    this.noteAwake(nowMs);
    const expired: Lease[] = [];
    const unwanted: Lease[] = [];
    const wanted: Lease[] = [];
    for (const lease of this.all()) {
      if (nowMs >= lease.deadlineMs) (lease.state === "running" ? expired : unwanted).push(lease);
      else if (nowMs < lease.reviewMs) continue;
      else if (lease.state === "running") wanted.push(lease);
      // The cap counts from delivery, so a message that has waited long would leave its handler little time.
      else if (this.queue.isHeld(lease.key) && nowMs - lease.receivedMs < this.maxLeaseMs / 4) wanted.push(lease);
      else unwanted.push(lease);
    }
    this.expire(expired, nowMs);
    this.release(unwanted);
    for (const [member, leases] of byMember(wanted)) void this.renew(member, leases);
    this.queue.compact();
  }

  private noteAwake(nowMs: number): void {
    if (nowMs - this.awakeMs >= this.ackTimeoutMs) this.doubtUntilMs = nowMs + DOUBT_MS;
    this.awakeMs = nowMs;
  }

  private enqueue(lease: Lease): void {
    const { member, key } = lease;
    const fence = key !== undefined && member.fences.size > 0 ? member.fences.get(key) : undefined;
    if (fence) this.admitAtFence(lease, key!, fence);
    else this.queue.add(lease);
  }

  /** What arrives after a freeze may have lain in the socket past its deadline, with its withdrawal still behind it. */
  private async checkDoubted(): Promise<void> {
    const { doubted } = this;
    while (doubted.length > 0) {
      const asked = [...doubted];
      const answers = await Promise.all([...byMember(asked)].map(([member, leases]) => member.settler.extend(leases)));
      for (const stale of answers) for (const lease of stale) lease.end();
      for (const lease of doubted.splice(0, asked.length)) if (isLive(lease)) this.enqueue(lease);
      this.listener.wake();
    }
  }

  private all(): Lease[] {
    return [...this.members].flatMap((member: ShardMember): Lease[] => [...member.leases.values()]);
  }

  private prolong(lease: Lease, nowMs: number): void {
    lease.deadlineMs = Math.min(nowMs + this.ackTimeoutMs, lease.receivedMs + this.maxLeaseMs);
    lease.reviewMs = nowMs + this.ackTimeoutMs * REVIEW_SHARE;
  }

  private lose(lease: Lease, why: string): void {
    if (lease.state !== "running") return lease.end();
    const error = leaseLost(why);
    lease.lose(error);
    this.listener.lost(lease, error);
  }

  private async renew(member: ShardMember, leases: Lease[]): Promise<void> {
    for (const lease of leases) lease.reviewMs = Infinity;
    const stale = await member.settler.extend(leases);
    const nowMs = performance.now();
    for (const lease of leases) if (!stale.has(lease)) this.prolong(lease, nowMs);
    this.breakOff([...stale], (lease: Lease): void => this.withdraw(lease));
  }

  /** Ends the first of `leases` in each sequence by `end`, drops all that is held behind it, and fences the sequence. */
  private breakOff(leases: readonly Lease[], end: (lease: Lease) => void): void {
    for (const [member, chosen] of byMember(leases)) {
      const inSequence = new Set<Lease>();
      for (const lease of chosen) {
        if (lease.key === undefined) end(lease);
        else inSequence.add(lease);
      }
      if (inSequence.size === 0) continue;
      const broken = new Map<SequenceKey | undefined, Lease>();
      for (const lease of member.leases.values()) {
        const first = broken.get(lease.key);
        if (first) {
          // In a batch it runs beside the first, and has a signal of its own.
          if (first.lost && lease.state === "running") lease.lose(first.lost);
          else lease.end();
        } else if (inSequence.has(lease)) {
          broken.set(lease.key, lease);
          end(lease);
          this.fence(lease);
        }
      }
    }
  }

  private fence({ member, key, offset }: Lease): void {
    const { fences, settler } = member;
    fences.delete(key!);
    fences.set(key!, { offset, known: settler.flushed(), held: [], checking: false });
    if (fences.size > FENCES_MAX) fences.delete(fences.keys().next().value!);
  }

  /**
   * The message that broke the sequence off can only be a new delivery. A later one is either a follower that was in
   * transit, or the sequence going on after another member has dealt with the first. Only the broker can tell which.
   */
  private admitAtFence(lease: Lease, key: SequenceKey, fence: Fence): void {
    if (lease.offset === fence.offset && !fence.held.some(isLive)) {
      lease.member.fences.delete(key);
      return this.queue.add(lease);
    }
    fence.held.push(lease);
    if (!fence.checking) void this.checkFence(lease.member, key, fence);
  }

  private async checkFence(member: ShardMember, key: SequenceKey, fence: Fence): Promise<void> {
    fence.checking = true;
    await fence.known;
    for (let asked = fence.held.filter(isLive); asked.length > 0; asked = fence.held.filter(isLive)) {
      const stale = await member.settler.extend(asked);
      for (const lease of stale) lease.end();
      fence.held = fence.held.filter(isLive);
      if (!asked.some(isLive)) continue;
      // One that is alive was handed out after the break, and so were all that came after it.
      if (member.fences.get(key) === fence) member.fences.delete(key);
      for (const lease of fence.held.splice(0)) this.queue.add(lease);
      this.listener.wake();
    }
    fence.held = [];
    fence.checking = false;
  }
}

/** The live ones, in the order given. */
function byMember(leases: readonly Lease[]): Map<ShardMember, Lease[]> {
  const groups = new Map<ShardMember, Lease[]>();
  for (const lease of leases) {
    if (!isLive(lease)) continue;
    if (!groups.has(lease.member)) groups.set(lease.member, []);
    groups.get(lease.member)!.push(lease);
  }
  return groups;
}
