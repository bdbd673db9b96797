/**
 * The backlogs of a subscription's queues, and whether they track order keys.
 *
 * A lone member that keeps sequences needs no help with order: it is sent each queue in offset order, and there is no
 * state for any key. Tracking starts, from the keys in its leases, when that is no longer enough: another member joins,
 * a message fails, is released or is settled out of turn, or the member is slow and may have too few keys to work on.
 */
import { Order } from "../../../../../gen/gantry/v1/group_pb.js";
import { invariant } from "../../../../common/model/errors.js";
import { Agenda } from "./agenda.js";
import { Backlog } from "./backlog.js";
import type { Lease } from "./members/lease-table.js";
import type { Member } from "./members/member.js";
import type { Roster } from "./members/roster.js";
import type { Scope } from "./scope.js";
import type { Sequence } from "./sequence.js";

/** Starting and stopping each look at every lease, so tracking lasts at least this long. */
const TRACKING_MS_MIN = 250;

export class Backlogs {
  readonly agenda: Agenda<Backlog> = new Agenda();
  /** With holes. Each run looks here, and a large map is much slower to search. */
  private readonly byQueue: (Backlog | undefined)[] = [];
  private keys: { kind: "tracked"; untilMs: number } | { kind: "untracked" } = { kind: "tracked", untilMs: -Infinity };
  /** The lone member's leases when `trackIfShortOfKeys` last counted their keys. */
  private readonly counted: { nextLease: number; size: number } = { nextLease: 0, size: 0 };

  constructor(
    private readonly scope: Scope,
    private readonly roster: Roster,
  ) {}

  get tracksKeys(): boolean {
    return this.keys.kind === "tracked";
  }

  all(): Backlog[] {
    return this.byQueue.filter((backlog) => backlog !== undefined);
  }

  find(queue: number): Backlog | undefined {
    return this.byQueue[queue];
  }

  open(queue: number): Backlog {
    let backlog = this.byQueue[queue];
    if (backlog) return backlog;
    this.byQueue[queue] = backlog = new Backlog(this.scope, this.agenda, queue);
    const { failures, parked, suspects } = backlog.scan.progress;
    if (suspects.isEmpty) this.scope.softState.suspectLimits.forgetQueue(queue);
    if (failures.size + parked.size > 0) {
      this.trackKeys();
      backlog.restore();
    }
    if (backlog.scan.source.priorityEnds) this.agenda.prioritized.add(backlog);
    backlog.schedule();
    return backlog;
  }

  grew(queue: number): void {
    const backlog = this.open(queue);
    if (backlog.scan.source.priorityEnds) this.agenda.prioritized.add(backlog);
  }

  close(queue: number): void {
    this.byQueue[queue]?.close();
    this.byQueue[queue] = undefined;
  }

  /** The sequence of a leased message, if it is in one. */
  sequenceOf(lease: Lease, number: number): Sequence | undefined {
    const key = this.scope.sequenceKeyAt(lease.layout, lease.offsetOf(number));
    if (key === undefined) return undefined;
    this.trackKeys();
    const sequence = this.open(lease.queue).sequences.get(key);
    invariant(sequence?.holder, "a leased message is missing from its sequence");
    return sequence;
  }

  trackKeys(): void {
    if (this.tracksKeys) return;
    const { scope } = this;
    this.keys = { kind: "tracked", untilMs: scope.now.monotonicMs + TRACKING_MS_MIN };
    for (const member of this.roster.members) {
      for (const lease of member.leases.all()) {
        if (!scope.hasSequences(lease.layout)) continue;
        const backlog = this.open(lease.queue);
        for (let number = lease.first; number < lease.end; number++) {
          const key = scope.sequenceKeyAt(lease.layout, lease.offsetOf(number));
          if (key !== undefined) backlog.sequenceOf(key).addLease(member, number);
        }
      }
    }
  }

  /** Starts or stops tracking to suit the members. Call it before a round of leasing. */
  adjustTracking(): void {
    const { members } = this.roster;
    const lone = members.length === 1 ? members[0] : undefined;
    if (!lone?.options.keepsSequence) return this.trackKeys();
    // Other slow members are left to `trackIfShortOfKeys`.
    if (isSlow(lone) && (this.scope.order === Order.QUEUE || lone.isRationed)) return this.trackKeys();
    const nowMs = this.scope.now.monotonicMs;
    if (this.keys.kind === "untracked" || nowMs < this.keys.untilMs) return;
    this.keys.untilMs = nowMs + TRACKING_MS_MIN;
    if (isSlow(lone) && lone.followers > 0 && lone.heads <= lone.options.concurrency) return;
    for (const { sequences } of this.all()) {
      for (const { waiting, parking, boost, isRetrying } of sequences.values())
        if (waiting.size > 0 || parking || boost || isRetrying) return;
    }
    this.keys = { kind: "untracked" };
    for (const backlog of this.all()) {
      if (backlog.sequences.size > 0) backlog.sequences.clear();
      if (backlog.state === "paused") backlog.schedule();
    }
    this.agenda.flowing.clear();
    lone.followers = 0;
    this.counted.nextLease = 0;
  }

  /**
   * Call it after a round of leasing. Starts tracking, and returns true, if a slow member's window is full of too few
   * keys to keep its handlers busy. Counting keys costs far less than tracking them.
   */
  trackIfShortOfKeys(): boolean {
    const { counted } = this;
    const lone = this.roster.members[0];
    if (this.tracksKeys || !lone?.isWindowFull || !isSlow(lone)) return false;
    if (counted.nextLease === lone.nextLease && counted.size === lone.leases.size) return false;
    counted.nextLease = lone.nextLease;
    counted.size = lone.leases.size;
    if (this.hasWorkForAllHandlers(lone)) return false;
    this.trackKeys();
    return true;
  }

  private hasWorkForAllHandlers({ leases, options }: Member): boolean {
    const keys = new Set<string>();
    let unkeyedCount = 0;
    for (const lease of leases.all()) {
      for (let number = lease.first; number < lease.end; number++) {
        const key = this.scope.sequenceKeyAt(lease.layout, lease.offsetOf(number));
        if (key === undefined) unkeyedCount++;
        else keys.add(key);
        if (keys.size + unkeyedCount >= options.concurrency) return true;
      }
    }
    return false;
  }
}

/** The member has several handlers, and some of them could be idle for long while it works through one key. */
function isSlow({ options, isFast }: Member): boolean {
  return options.concurrency > 1 && !isFast;
}
