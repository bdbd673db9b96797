/**
 * Delivery for one subscription, as a state machine. It does no I/O, reads no clock and starts no timer: `step` takes
 * one input and the time, and returns what its driver must write, read and send.
 *
 * The driver writes a step's appends before anything else, and before the next step. So at the start of each step,
 * stored progress agrees with the core, and the core can be thrown away and rebuilt from it.
 */
import type { Failure } from "../../../../../gen/gantry/store/v1/records_pb.js";
import type { LeaseSpan } from "../../../../common/model/ids.js";
import type { Settlement } from "../../../../common/model/shard-api.js";
import type { Subscription } from "../../../state/groups/groups.js";
import type { StoredMessage } from "../../../state/records/run.js";
import type { TopicState } from "../../../state/topics.js";
import type { RunSupply } from "../../reader/run-feed.js";
import { Backlogs } from "./backlogs.js";
import { DispatchView } from "./dispatch-view.js";
import { Handout } from "./handout.js";
import { Lookahead, type UrgentMessages } from "./lookahead.js";
import type { Frame, Member } from "./members/member.js";
import { isLimited, Permit } from "./members/permit.js";
import { type KeyMessages, Rereads } from "./rereads.js";
import { Roster } from "./members/roster.js";
import { type SoftState, Scope } from "./scope.js";
import { Settlements } from "./settlements.js";
import type { Decisions, KeyRead, LetterRead, Now, UrgentRead } from "./steps.js";

/** The core takes due retries only while fewer messages than this of their priority are ready. */
const READY_MAX = { usual: 4096, urgent: 512 };
/** Each expired message becomes a stored failure, so one step ends only this many of a member's leases. */
const EXPIRIES_MAX = 2048;

export interface DueRetry {
  readonly queue: number;
  readonly failure: Failure;
}

export type Input =
  | { readonly kind: "join"; readonly member: Member }
  /** After its last member has left, a core takes no more inputs. */
  | { readonly kind: "leave"; readonly member: Member; readonly isLost: boolean }
  | {
      readonly kind: "settle";
      readonly member: Member;
      readonly spans: readonly LeaseSpan[];
      readonly settlement: Settlement;
    }
  /** Leases messages, which no other input does. A group with a limit gets no more than the permit has left. */
  | { readonly kind: "handOut"; readonly budgetBytes: number; readonly permit?: Permit | undefined }
  /** Ends the leases whose deadline has passed. */
  | { readonly kind: "expire" }
  | { readonly kind: "retriesDue"; readonly retries: readonly DueRetry[] }
  /** The messages of dead letters that have just been redriven. Those that there is room for need no second read. */
  | { readonly kind: "redriven"; readonly messages: readonly StoredMessage[] }
  | { readonly kind: "runs"; readonly supplies: readonly RunSupply[] }
  | { readonly kind: "keyMessages"; readonly read: KeyRead; readonly found: KeyMessages }
  | { readonly kind: "urgentMessages"; readonly read: UrgentRead; readonly found: UrgentMessages }
  | { readonly kind: "letters"; readonly read: LetterRead; readonly found: Map<number, StoredMessage | undefined> }
  /** Damaged messages may have been repaired or skipped. */
  | { readonly kind: "rereadDamaged" }
  /** Keys have been finished in the queues that they have moved from. */
  | { readonly kind: "keysFinished" }
  /** The reader needs its runs back. */
  | { readonly kind: "reclaim" }
  /** The core holds more copies than it may. Their messages are read again when they are needed. */
  | { readonly kind: "dropCopies" }
  /** These queues have messages, or new urgent ones. */
  | { readonly kind: "queues"; readonly queues: readonly number[] }
  /** Something other than the core has changed the stored failures at these offsets. */
  | { readonly kind: "failuresChanged"; readonly queue: number; readonly offsets: readonly number[] }
  | { readonly kind: "trimmed"; readonly queues: readonly number[] }
  /** The group has a new definition, which has moved it in these queues. */
  | { readonly kind: "redefined"; readonly movedQueues: readonly number[] };

export interface Output extends Decisions {
  readonly frames: readonly Frame[];
  /** For "settle": the leases that it had no effect on. */
  readonly stale: LeaseSpan[];
  /** For "handOut": when to hand out again if nothing else happens, by the monotonic clock. It may be now. */
  readonly againAtMs: number;
}

export class DispatchCore {
  readonly view: DispatchView;
  private readonly roster: Roster = new Roster((limit) => this.scope.admitsSuspect(limit));
  private readonly scope: Scope;
  private readonly backlogs: Backlogs;
  private readonly settlements: Settlements;
  private readonly rereads: Rereads;
  private readonly lookahead: Lookahead;
  private readonly handout: Handout;
  /**
   * A message that is too large for the group's share of copies is being read. It is dropped again unless a member can take
   * it in the turn that brings it, so members must keep their credit until that turn.
   */
  private awaitsDropped: boolean = false;

  constructor(topic: TopicState, subscription: Subscription, softState: SoftState) {
    this.scope = new Scope(topic, subscription, softState);
    this.backlogs = new Backlogs(this.scope, this.roster);
    this.settlements = new Settlements(this.scope, this.backlogs);
    this.rereads = new Rereads(this.scope, this.backlogs.agenda);
    this.lookahead = new Lookahead(this.scope, this.backlogs);
    this.handout = new Handout(this.scope, this.roster, this.backlogs, this.rereads, this.lookahead);
    this.view = new DispatchView(this.roster, this.backlogs);
  }

  /** How many due retries of this priority the core would take now. */
  retryRoom(priority: number): number {
    return Math.max(
      0,
      (priority > 0 ? READY_MAX.urgent : READY_MAX.usual) - this.backlogs.agenda.level(priority).readyCount,
    );
  }

  /** The size of its own copies of messages. */
  get copyBytes(): number {
    const { copyBytes, pausedRuns } = this.backlogs.agenda;
    return copyBytes + pausedRuns.bytes;
  }

  /** The permit should wait for a message that is being read. */
  get reservesPermit(): boolean {
    return this.handout.reservesPermit;
  }

  /** No lease ends before this. */
  get deadlineMs(): number {
    return this.roster.deadlineMs;
  }

  step(input: Input, now: Now): Output {
    this.scope.now = now;
    let stale: LeaseSpan[] = [];
    let againAtMs = Infinity;
    if (input.kind === "settle") stale = this.settlements.settle(input.member, input.spans, input.settlement);
    else if (input.kind === "handOut") againAtMs = this.handOut(input.budgetBytes, input.permit);
    else this.apply(input);
    const { appends, effects, acknowledged, failed, deferred } = this.scope.output.take();
    const frames = this.roster.takeFrames(this.awaitsDropped);
    if (input.kind === "leave") this.roster.remove(input.member);
    return { appends, effects, acknowledged, failed, deferred, frames, stale, againAtMs };
  }

  private handOut(budgetBytes: number, permit: Permit | undefined): number {
    // Waiting messages get two thirds of the room for copies. The runs of paused queues get the rest.
    this.scope.budgetBytes = (budgetBytes * 2) / 3;
    const { settings } = this.scope.subscription.group;
    this.roster.usePermit(isLimited(settings) ? (permit ?? new Permit(settings)) : undefined);
    const againAtMs = settings.paused ? Infinity : this.handout.round();
    this.awaitsDropped = !settings.paused && this.rereads.awaitsDropped;
    return againAtMs;
  }

  private apply(input: Exclude<Input, { kind: "settle" | "handOut" }>): void {
    const { roster, backlogs, settlements, rereads } = this;
    switch (input.kind) {
      case "join":
        return roster.add(input.member);
      case "leave":
        return this.leave(input.member, input.isLost);
      case "expire":
        return roster.members.forEach((member) => settlements.expire(member, EXPIRIES_MAX));
      case "retriesDue":
        return input.retries.forEach(({ queue, failure }) => backlogs.open(queue).addDue(failure));
      case "redriven":
        return input.messages.slice(0, this.retryRoom(0)).forEach((one) => backlogs.open(one.queue).addRedriven(one));
      case "runs":
        return input.supplies.forEach((supply) => this.supply(supply));
      case "keyMessages":
        if (!this.lookahead.supplyKey(input.read, input.found)) rereads.supplyKey(input.read, input.found);
        return;
      case "urgentMessages":
        return this.lookahead.supplyLane(input.read, input.found);
      case "letters":
        return rereads.supplyLetters(input.read, input.found);
      case "rereadDamaged":
      case "keysFinished":
        return this.reviewAll();
      case "reclaim":
        return this.dropRuns();
      case "dropCopies":
        return backlogs.all().forEach((backlog) => backlog.dropCopies());
      case "queues":
        return input.queues.forEach((queue) => backlogs.grew(queue));
      case "failuresChanged":
        return this.reconcile(input.queue, input.offsets);
      case "trimmed":
        return this.trimmed(input.queues);
      case "redefined":
        return this.redefined(new Set(input.movedQueues));
    }
  }

  private leave(member: Member, isLost: boolean): void {
    if (isLost) this.settlements.markSuspects(member);
    if (this.roster.members.length > 1) return this.settlements.abandon(member);
    // Stored progress has all that the next core needs.
    for (const lease of member.leases.all()) member.endLease(lease, lease.first, lease.end, "withdrawn");
  }

  private supply(supply: RunSupply): void {
    const { request, runs } = supply;
    const backlog = this.backlogs.find(request.queue);
    if (request.until !== undefined) this.rereads.supplyRuns(supply);
    else if (backlog?.scan.supply(supply)) return backlog.schedule();
    for (const run of runs) this.scope.output.emit({ kind: "releaseRun", run });
  }

  private reviewAll(): void {
    for (const backlog of this.backlogs.all()) {
      backlog.reviewAll();
      if (backlog.state === "paused") backlog.schedule();
    }
  }

  private dropRuns(): void {
    this.handout.awaitsRoom = true;
    for (const backlog of this.backlogs.all()) {
      if (backlog.state === "paused") continue;
      backlog.scan.dropRuns();
      backlog.schedule();
    }
  }

  private reconcile(queue: number, offsets: readonly number[]): void {
    const backlog = this.backlogs.open(queue);
    const { failures } = backlog.scan.progress;
    for (const offset of offsets) {
      const failure = failures.get(offset);
      if (failure && this.scope.sequenceKey(failure.orderKey) !== undefined) this.backlogs.trackKeys();
      backlog.reconcile(offset);
      this.scope.output.endAppendIfFull();
    }
    backlog.schedule();
  }

  private trimmed(queues: readonly number[]): void {
    for (const member of this.roster.members) this.settlements.withdrawTrimmed(member);
    for (const queue of queues) this.backlogs.open(queue).dropTrimmed();
  }

  private redefined(moved: ReadonlySet<number>): void {
    const { backlogs } = this;
    const reopened = [...moved].filter((queue) => backlogs.find(queue));
    for (const queue of reopened) backlogs.close(queue);
    for (const member of this.roster.members) {
      for (const lease of member.leases.all())
        if (moved.has(lease.queue)) member.endLease(lease, lease.first, lease.end, "withdrawn");
    }
    // A seek keeps the failures that are held below the earliest offset, and their retries must be scheduled again.
    for (const queue of reopened) this.reconcile(queue, [...backlogs.open(queue).scan.progress.failures.keys()]);
    // Damage and dead letters may have stopped blocking their sequences.
    if (!this.scope.softState.damage.isEmpty) this.reviewAll();
    for (const { queue, waiting, scan } of backlogs.all()) {
      const { failures } = scan.progress;
      const changed = [...waiting.values()].filter(
        ({ offset, failure }) => failure && failure !== failures.get(offset),
      );
      if (changed.length > 0)
        this.reconcile(
          queue,
          changed.map(({ offset }) => offset),
        );
    }
  }
}
