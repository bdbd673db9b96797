/**
 * The ways in which leases end. A sequence makes progress only at its first message, and a lease that ends without
 * success takes those behind it in its sequence with it.
 */
import { FailureState } from "../../../../../gen/gantry/store/v1/records_pb.js";
import type { LeaseSpan } from "../../../../common/model/ids.js";
import type { Settlement } from "../../../../common/model/shard-api.js";
import { RangeSet } from "../../../../common/util/range-set.js";
import { afterDeferral, afterFailedAttempt, type FailedAttempt } from "../../../state/groups/retry-policy.js";
import type { Backlog } from "./backlog.js";
import type { Backlogs } from "./backlogs.js";
import type { Lease } from "./members/lease-table.js";
import type { LeaseEnd, Member } from "./members/member.js";
import type { Scope } from "./scope.js";
import type { Sequence } from "./sequence.js";

const CRASH: FailedAttempt = { error: "The consumer was lost while it held this message.", isCrash: true };

/** Why a message has to wait for its next delivery. */
type Outcome = FailedAttempt | Extract<Settlement, { kind: "defer" }>;

/** Acts on some of `[from, until)` of a lease, starting at `from`. Returns how many, or 0 if `from` was out of turn. */
type Action = (lease: Lease, from: number, until: number) => number;

/** Applies an action to the member's leases among `numbers`, in rising order. Returns those it had no effect on. */
function applyTo(member: Member, numbers: readonly number[], act: Action): RangeSet {
  const stale = new RangeSet();
  for (let index = 0; index < numbers.length; index += 2) {
    const end = numbers[index + 1]!;
    for (let number = numbers[index]!; number < end;) {
      const lease = member.leases.firstIn(number, end);
      const from = lease ? Math.max(number, lease.first) : end;
      if (from > number) stale.add(number, from);
      if (!lease) break;
      const count = act(lease, from, Math.min(end, lease.end));
      if (count === 0) stale.add(from, from + 1);
      number = from + Math.max(1, count);
    }
  }
  return stale;
}

export class Settlements {
  constructor(
    private readonly scope: Scope,
    private readonly backlogs: Backlogs,
  ) {}

  /** Returns the leases that it had no effect on. */
  settle(member: Member, spans: readonly LeaseSpan[], settlement: Settlement): LeaseSpan[] {
    const given = new RangeSet();
    for (const { first, count } of [...spans].sort((a, b) => a.first - b.first)) given.add(first, first + count);
    const numbers = given.toPairs();
    // Releasing one lease withdraws those behind it. They must not count as stale, so look before releasing any.
    const ended = settlement.kind === "release" && applyTo(member, numbers, (_, from, until) => until - from);
    const stale = applyTo(member, numbers, this.actionFor(member, settlement));
    return (ended || stale)
      .toRanges()
      .map(({ start, end }) => ({ member: member.handle, first: start, count: end - start }));
  }

  /** Ends up to `countMax` leases whose deadline has passed. */
  expire(member: Member, countMax: number): void {
    const nowMs = this.scope.now.monotonicMs;
    if (member.deadlineMs > nowMs) return;
    const expired: number[] = [];
    let left = countMax;
    member.deadlineMs = Infinity;
    for (const { first, end, deadlineMs } of member.leases.all()) {
      const count = deadlineMs <= nowMs ? Math.min(left, end - first) : 0;
      if (count > 0) expired.push(first, first + count);
      if (count < end - first) member.deadlineMs = Math.min(member.deadlineMs, deadlineMs);
      left -= count;
    }
    const delayMs = member.options.retriesExpiredAtOnce ? 0 : undefined;
    applyTo(member, expired, (lease, number) => {
      const error = `Not acknowledged within ${Math.round(lease.deadlineMs - lease.sinceMs)} ms.`;
      return this.fail(member, lease, number, { error, delayMs }, "withdrawn");
    });
  }

  /** A lost member may have crashed on any message that it held. */
  markSuspects(member: Member): void {
    const { output, topic, now } = this.scope;
    const { suspectLimits, suspectLock } = this.scope.softState;
    const { suspectCount } = member;
    const leases = member.leases.all();
    for (const { queue, first, end, offsetShift, terms } of leases) {
      const range = [first + offsetShift, end + offsetShift] as const;
      output.change(queue).suspected.add(...range);
      if (terms.suspectLimit > 0) suspectLimits.halve(queue, ...range, suspectCount);
      else suspectLimits.forget(queue, ...range);
    }
    if (suspectCount > 0) suspectLock.lostAtMs = now.monotonicMs;
    const lone = suspectCount === 1 ? leases.find(({ terms }) => terms.suspectLimit > 0) : undefined;
    if (lone && suspectLock.covers(topic, lone.sinceMs, now.monotonicMs))
      this.fail(member, lone, lone.first, CRASH, "withdrawn");
  }

  /** Takes back all that a member holds, for the other members. */
  abandon(member: Member): void {
    this.backlogs.trackKeys();
    const sequences = new Map<Sequence, Backlog>();
    for (const lease of member.leases.all()) {
      const backlog = this.backlogs.open(lease.queue);
      for (let number = lease.first; number < lease.end; number++) {
        const sequence = this.backlogs.sequenceOf(lease, number);
        backlog.addReturned(lease.offsetOf(number), sequence, lease.terms);
        if (sequence) sequences.set(sequence, backlog);
      }
      member.endLease(lease, lease.first, lease.end, "withdrawn");
    }
    for (const [sequence, backlog] of sequences) {
      sequence.removeLeasesFrom(sequence.leased.at(0)!);
      sequence.sortWaiting();
      backlog.review(sequence);
      this.scope.output.endAppendIfFull();
    }
  }

  /** Withdraws the leases of messages that a trim has removed. */
  withdrawTrimmed(member: Member): void {
    const trimmed: number[] = [];
    for (const { queue, first, end, offsetShift, terms } of member.leases.all()) {
      const backlog = this.backlogs.open(queue);
      if (backlog.isTrimmed(first + offsetShift, terms.failure))
        trimmed.push(first, Math.min(end, backlog.scan.source.heldFrom - offsetShift));
    }
    applyTo(member, trimmed, (lease, number) => this.takeBack(member, lease, number, "withdrawn"));
  }

  private actionFor(member: Member, settlement: Settlement): Action {
    switch (settlement.kind) {
      case "ack":
        return (lease, from, until) => this.acknowledge(member, lease, from, until);
      case "nack":
      case "defer":
        return (lease, number) => this.fail(member, lease, number, settlement, "failed");
      case "release":
        return (lease, number) => this.takeBack(member, lease, number, "released");
      case "extend":
        return (lease, from, until) =>
          this.extend(member, member.leases.isolate(lease, from, until), settlement.durationMs);
    }
  }

  private extend(member: Member, lease: Lease, durationMs: number): number {
    const { subscription, now, leaseMsMax } = this.scope;
    const wantedMs = member.options.renewsLeases
      ? Infinity
      : durationMs || Number(subscription.group.settings.ackTimeoutMs);
    lease.deadlineMs = Math.min(lease.sinceMs + leaseMsMax, now.monotonicMs + wantedMs);
    member.deadlineMs = Math.min(member.deadlineMs, lease.deadlineMs);
    return lease.end - lease.first;
  }

  private acknowledge(member: Member, lease: Lease, from: number, until: number): number {
    const { scope, backlogs } = this;
    const { queue, terms } = lease;
    // Nothing can be ahead of a member's oldest leases, so their keys need not be looked at.
    const isInTurn =
      !scope.hasSequences(lease.layout) || (!backlogs.tracksKeys && from === member.leases.oldest!.first);
    const sequence = isInTurn ? undefined : backlogs.sequenceOf(lease, from);
    if (sequence && sequence.leased.at(0) !== from) return this.takeBackOutOfTurn(member, lease, from);
    const count = isInTurn ? until - from : 1;
    const start = lease.offsetOf(from);
    member.endLease(lease, from, from + count, "acknowledged");
    scope.output.acknowledged += count;
    if (!sequence && !terms.failure && terms.suspectLimit === 0) {
      scope.output.pass(queue, start, start + count);
      return count;
    }
    const backlog = backlogs.open(queue);
    if (count === 1) backlog.recordSettled(start, sequence, terms);
    else scope.output.pass(queue, start, start + count);
    if (terms.suspectLimit > 0) backlog.clearSuspects(start, start + count);
    if (sequence) {
      sequence.removeFirstLease();
      backlog.review(sequence);
    }
    scope.output.endAppendIfFull();
    return count;
  }

  /** Counts a failed attempt, or defers the message. */
  private fail(member: Member, lease: Lease, number: number, attempt: Outcome, how: LeaseEnd): number {
    const { output, subscription, now } = this.scope;
    const { queue, terms } = lease;
    const sequence = this.backlogs.sequenceOf(lease, number);
    if (sequence && sequence.leased.at(0) !== number) return this.takeBackOutOfTurn(member, lease, number);
    const backlog = this.backlogs.open(queue);
    const offset = lease.offsetOf(number);
    const { layout } = lease;
    const priority = this.scope.priorityAt(layout, offset);
    const message = { offset, orderKey: layout.orderKeyAt(offset), priority, expiresAtMs: layout.expiryAt(offset) };
    const failure =
      "error" in attempt
        ? afterFailedAttempt(subscription.group.settings, message, terms.failure, attempt, now.wallMs)
        : afterDeferral(message, terms.failure, now.wallMs + attempt.delayMs);
    const isExhausted = failure.state === FailureState.EXHAUSTED;
    output[failure.deferred ? "deferred" : "failed"]++;
    member.endLease(lease, number, number + 1, how);
    if (sequence) this.returnLeases(member, backlog, sequence, sequence.removeLeasesFrom(number).slice(1), "withdrawn");
    if (terms.failure) backlog.retrying.delete(offset);
    else backlog.recordSettled(offset, sequence, terms);
    // The member lived to fail or defer this message, so the message is no longer a suspect.
    if (terms.suspectLimit > 0 && (!("error" in attempt && attempt.isCrash) || isExhausted))
      backlog.clearSuspects(offset, offset + 1);
    output.change(queue).setFailure(failure);
    backlog.addFailure(failure);
    if (sequence) backlog.review(sequence);
    if (isExhausted) output.emit({ kind: "exhausted", queue, offset });
    output.endAppendIfFull();
    return 1;
  }

  /** A message that was settled before the one ahead of it has to come again, after that one. */
  private takeBackOutOfTurn(member: Member, lease: Lease, number: number): number {
    this.takeBack(member, lease, number, "withdrawn");
    return 0;
  }

  /** Ends a lease, and those behind it, at no cost in attempts. */
  private takeBack(member: Member, lease: Lease, number: number, how: LeaseEnd): number {
    const backlog = this.backlogs.open(lease.queue);
    const sequence = this.backlogs.sequenceOf(lease, number);
    this.returnLeases(member, backlog, sequence, sequence ? sequence.removeLeasesFrom(number) : [number], how);
    if (sequence) backlog.review(sequence);
    return 1;
  }

  /** The first of the leases ends as `how` says, and the others are withdrawn. */
  private returnLeases(
    member: Member,
    backlog: Backlog,
    sequence: Sequence | undefined,
    numbers: readonly number[],
    how: LeaseEnd,
  ): void {
    for (const number of numbers) {
      const lease = member.leases.get(number);
      member.endLease(lease, number, number + 1, number === numbers[0] ? how : "withdrawn");
      backlog.addReturned(lease.offsetOf(number), sequence, lease.terms);
    }
    if (numbers.length > 0) sequence?.sortWaiting();
  }
}
