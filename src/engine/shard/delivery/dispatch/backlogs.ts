/**
 * The backlogs of a subscription's queues, and whether they track order keys.
 *
 * A lone member that keeps sequences needs no help with order: it is sent each queue in offset order, and there is no
 * state for any key. Tracking starts, from the keys in its leases, when that is no longer enough: another member joins,
 * a message fails, is released or is settled out of turn, or the member is so slow that it needs other keys to work on.
 */
import { invariant } from "../../../../common/model/errors.js";
import { Agenda } from "./agenda.js";
import { Backlog } from "./backlog.js";
import type { Lease } from "./members/lease-table.js";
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
    if (!lone?.options.keepsSequence || (lone.options.concurrency > 1 && !lone.isFast)) return this.trackKeys();
    const nowMs = this.scope.now.monotonicMs;
    if (this.keys.kind === "untracked" || nowMs < this.keys.untilMs) return;
    this.keys.untilMs = nowMs + TRACKING_MS_MIN;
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
  }
}
