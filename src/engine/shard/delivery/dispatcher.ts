/**
 * Drives one subscription's dispatch core while it has members: gives it its inputs and the time, and carries out what
 * it returns. It makes no decision about a message. When the last member leaves, it is thrown away.
 */
import type { LeaseSpan } from "../../../common/model/ids.js";
import type { FindShard, Settlement } from "../../../common/model/shard-api.js";
import type { GroupState, Subscription } from "../../state/groups/groups.js";
import type { EventInit } from "../../state/records/records.js";
import type { StoredMessage } from "../../state/records/run.js";
import type { TopicState } from "../../state/topics.js";
import { Alarm } from "../background.js";
import { readFailedMessages } from "../failures/failed-messages.js";
import type { Needs } from "../parts.js";
import type { GroupCounts } from "../queries/counters.js";
import type { CopyAccount } from "../reader/copy-pool.js";
import type { RunFeed, RunSupply } from "../reader/run-feed.js";
import { logDamage } from "./damage-log.js";
import { DispatchCore, type Input, type Output } from "./dispatch/dispatch-core.js";
import type { DispatchView } from "./dispatch/dispatch-view.js";
import type { Frame, Member } from "./dispatch/members/member.js";
import { isLimited } from "./dispatch/members/permit.js";
import type { SoftState } from "./dispatch/scope.js";
import type { Effect, KeyRead, LetterRead, Now, UrgentRead } from "./dispatch/steps.js";
import type { Gate } from "./flow/gate.js";
import type { GroupLimits } from "./flow/group-limits.js";
import { OldQueueWatch } from "./old-queue-watch.js";
import { RetrySchedule } from "./retry-schedule.js";
import type { SuspectLocking } from "./suspect-locking.js";
import { readUrgent } from "./urgent-messages.js";

/** Finding expired leases looks at all of a member's, so it is not done for each one. */
const EXPIRY_INTERVAL_MS = 10;
/** How often damaged messages that hold the group up are read again, in case they have been repaired. */
const DAMAGE_INTERVAL_MS = 10_000;
/** Queues are opened in one turn until they have this many failures and parked keys. */
const OPENING_ROWS = 4096;

export type DispatcherDeps = Needs<"journal" | "reader" | "runs" | "clock" | "background" | "logger" | "counters"> & {
  exhausted(subscription: Subscription, queue: number, offset: number): void;
  findShard?: FindShard | undefined;
  limits: GroupLimits;
  spill: {
    grew(subscription: Subscription, count: number): void;
    load(subscription: Subscription, queue: number, position: number): Promise<void>;
  };
};

/** Appends all of a settlement's records at once, with records of its own. `stale` are the leases that it left alone. */
export type SettlementWriter = (group: GroupState, records: EventInit[], stale: readonly LeaseSpan[]) => void;

export class Dispatcher {
  readonly view: DispatchView;
  private readonly core: DispatchCore;
  private readonly retries: RetrySchedule;
  private readonly feed: RunFeed;
  private readonly copies: CopyAccount;
  private readonly alarm: Alarm;
  private readonly damageAlarm: Alarm;
  private readonly openingAlarm: Alarm;
  private readonly counts: GroupCounts;
  /** Queues that the core has yet to be told of. */
  private readonly unopened: number[];
  private oldQueues: OldQueueWatch | undefined;
  /** Set once the group has had a limit. */
  private gate: Gate | undefined;
  private isLoadingPage: boolean = false;
  private isClosed: boolean = false;

  constructor(
    private readonly deps: DispatcherDeps,
    private readonly topic: TopicState,
    readonly subscription: Subscription,
    private readonly softState: SoftState,
    private readonly suspectLocking: Pick<SuspectLocking, "acquire">,
  ) {
    this.core = new DispatchCore(topic, subscription, softState);
    this.view = this.core.view;
    this.retries = new RetrySchedule(subscription, (priority) => this.core.retryRoom(priority));
    this.counts = deps.counters.ofGroup(subscription.group);
    this.alarm = new Alarm(deps, () => this.tell({ kind: "expire" }));
    this.damageAlarm = new Alarm(deps, () => this.rereadDamaged());
    this.openingAlarm = new Alarm(deps, () => {
      this.openQueues();
      this.wake();
    });
    this.feed = deps.runs.open(topic, {
      turn: (supplies) => this.turn(supplies),
      reclaim: () => this.tell({ kind: "reclaim" }),
    });
    this.copies = deps.runs.budget.copies.open(() => this.wake());
    this.unopened = [...topic.queues.keys()];
    this.openQueues();
    this.joinGate();
  }

  /** Hands out what it can, in its next turn. */
  wake(): void {
    if (!this.isClosed) this.feed.requestTurn();
  }

  add(member: Member): void {
    this.step({ kind: "join", member });
  }

  remove(member: Member, isLost: boolean): void {
    this.tell({ kind: "leave", member, isLost });
  }

  settle(member: Member, spans: readonly LeaseSpan[], settlement: Settlement, write?: SettlementWriter): LeaseSpan[] {
    const { stale } = this.step({ kind: "settle", member, spans, settlement }, this.now(), write);
    this.wake();
    return stale;
  }

  /** Tells a member that wants its pull to end, once it holds nothing. */
  endIfDrained(member: Member): void {
    if (!member.isDraining || member.leases.size > 0) return;
    member.isDraining = false;
    const { background, journal } = this.deps;
    background.run(() => journal.committed().then(() => member.sink.drained?.()));
  }

  /** The reader brings new messages to the scans by itself. The core must hear only of new queues and urgent messages. */
  grew(queue: number): void {
    const { view, topic } = this;
    if (!view.hasQueue(queue) || (topic.hasPriorities && view.hasUrgentAhead(queue)))
      this.tell({ kind: "queues", queues: [queue] });
  }

  /** Stored failures were changed from outside. */
  reconcile(queue: number, offsets: readonly number[]): void {
    this.tell({ kind: "failuresChanged", queue, offsets });
  }

  /** Call it after `reconcile`. */
  redriven(messages: readonly StoredMessage[]): void {
    this.tell({ kind: "redriven", messages });
  }

  /** A page of failures is new, or has lost some. */
  schedulePage(queue: number, position: number): void {
    this.retries.addPage({ queue, position });
    this.wake();
  }

  rereadDamaged(): void {
    this.tell({ kind: "rereadDamaged" });
  }

  trimmed(queues: readonly number[]): void {
    this.tell({ kind: "trimmed", queues });
  }

  /** The group has a new definition, which may have moved it in these queues. */
  redefined(movedQueues: readonly number[]): void {
    for (const { sink } of [...this.view.members]) sink.changed(this.subscription.group.settings);
    this.joinGate();
    this.tell({ kind: "redefined", movedQueues });
  }

  close(): void {
    this.isClosed = true;
    this.oldQueues?.close();
    this.alarm.cancel();
    this.damageAlarm.cancel();
    this.openingAlarm.cancel();
    this.feed.close();
    this.copies.close();
    this.gate?.remove(this);
  }

  private now(): Now {
    const { clock } = this.deps;
    return { monotonicMs: clock.monotonicMs(), wallMs: clock.wallMs() };
  }

  private tell(input: Input): void {
    if (this.isClosed) return;
    this.step(input);
    this.wake();
  }

  private turn(supplies: readonly RunSupply[]): void {
    const { core, retries, alarm, copies } = this;
    const now = this.now();
    if (this.topic.definition.keySteps.length > 0) this.watchOldQueues();
    if (supplies.length > 0) this.step({ kind: "runs", supplies }, now);
    let againAtMs: number;
    do {
      this.loadDuePage(now.wallMs);
      const due = retries.takeDue(now.wallMs);
      if (due.length > 0) this.step({ kind: "retriesDue", retries: due }, now);
      const permit = this.gate?.permitOf(this);
      ({ againAtMs } = this.step({ kind: "handOut", budgetBytes: copies.allowedBytes, permit }, now));
      if (this.isClosed) return;
    } while (againAtMs <= now.monotonicMs && !this.feed.isTurnOver);
    if (againAtMs <= now.monotonicMs) this.wake();
    else if (copies.bytes > copies.allowedBytes) this.step({ kind: "dropCopies" }, now);
    if (this.unopened.length > 0) this.openingAlarm.within(0);
    if (this.softState.suspectLock.isWanted) this.suspectLocking.acquire();
    if (againAtMs > now.monotonicMs && !this.keepsPermit) this.gate?.finished(this);
    const dueMs = Math.min(core.deadlineMs, againAtMs);
    if (dueMs < Infinity) alarm.within(Math.max(dueMs - now.monotonicMs, EXPIRY_INTERVAL_MS));
    if (!this.softState.damage.isEmpty && this.softState.damage.list().length > 0)
      this.damageAlarm.within(DAMAGE_INTERVAL_MS);
    // If the core has no room for retries, no alarm is needed: the settlement that makes room starts a turn.
    alarm.atWallTime(retries.nextDueMs(!this.isLoadingPage));
  }

  private get keepsPermit(): boolean {
    return this.core.reservesPermit && (this.gate?.permitOf(this)?.left ?? 0) > 0;
  }

  private joinGate(): void {
    const { group } = this.subscription;
    if (isLimited(group.settings)) (this.gate = this.deps.limits.gateOf({ topic: this.topic, group })).add(this);
  }

  /** Each blocked key costs the core some work, and an outage leaves up to a hundred thousand. */
  private openQueues(): void {
    const { unopened, subscription } = this;
    let count = 0;
    for (let rows = 0; count < unopened.length && rows < OPENING_ROWS; count++)
      rows += subscription.queue(unopened[count]!).heldCount;
    this.step({ kind: "queues", queues: unopened.splice(0, count) });
  }

  private watchOldQueues(): void {
    const { deps, topic, subscription, softState } = this;
    const learnt = (): void => this.tell({ kind: "keysFinished" });
    (this.oldQueues ??= new OldQueueWatch(deps, topic, subscription, softState.moved, learnt)).review();
  }

  private loadDuePage(wallMs: number): void {
    const page = this.isLoadingPage ? undefined : this.retries.takeDuePage(wallMs);
    if (!page) return;
    this.isLoadingPage = true;
    this.deps.background.run(async (): Promise<void> => {
      await this.deps.spill.load(this.subscription, page.queue, page.position);
      this.isLoadingPage = false;
      this.wake();
    });
  }

  private step(input: Input, now: Now = this.now(), write?: SettlementWriter): Output {
    const output = this.core.step(input, now);
    if (!this.isClosed) this.copies.hold(this.core.copyBytes);
    if (write) write(this.subscription.group, output.appends.flat(), output.stale);
    else for (const records of output.appends) this.deps.journal.write(records);
    this.counts.acknowledged += output.acknowledged;
    this.counts.failed += output.failed;
    this.counts.deferred += output.deferred;
    if (output.failed + output.deferred > 0) this.deps.spill.grew(this.subscription, output.failed + output.deferred);
    for (const effect of output.effects) this.carryOut(effect);
    for (const frame of output.frames) {
      send(frame);
      this.endIfDrained(frame.member);
    }
    return output;
  }

  private carryOut(effect: Effect): void {
    const { deps, feed, subscription } = this;
    switch (effect.kind) {
      case "requestRuns":
        return feed.request(effect.request);
      case "cancelRequest":
        return feed.cancel(effect.request);
      case "releaseRun":
        return feed.release(effect.run);
      case "readKey":
        return deps.background.run(() => this.readKey(effect.read));
      case "readUrgent":
        return deps.background.run(() => this.readUrgent(effect.read));
      case "readLetters":
        return deps.background.run(() => this.readLetters(effect.read));
      case "scheduleRetry":
        return this.retries.add(effect.queue, effect.failure);
      case "exhausted":
        return deps.exhausted(subscription, effect.queue, effect.offset);
      case "damaged":
        return logDamage(deps.logger, subscription, effect.damage, effect.isHeld);
    }
  }

  private async readKey(read: KeyRead): Promise<void> {
    const found = await this.deps.reader.messagesOfKey(this.topic, read.queue, read.key, read);
    this.tell({ kind: "keyMessages", read, found });
  }

  private async readUrgent(read: UrgentRead): Promise<void> {
    this.tell({ kind: "urgentMessages", read, found: await readUrgent(this.deps.reader, this.topic, read) });
  }

  private async readLetters(read: LetterRead): Promise<void> {
    const { reader } = this.deps;
    const found = await readFailedMessages(reader, this.topic, this.subscription.group.id, read.queue, read.failures);
    this.tell({ kind: "letters", read, found });
  }
}

function send({
  member: { sink, handle },
  refundMessages,
  refundBytes,
  ended,
  withdrawn,
  slices,
  isStarved,
  isHeldBack,
  recall,
}: Frame): void {
  if (refundMessages > 0) sink.refund(refundMessages, refundBytes, ended);
  for (const { count, start, end } of slices) sink.charge(count, end - start);
  if (isHeldBack !== undefined) sink.heldBack?.(isHeldBack);
  if (isStarved) sink.starved?.();
  if (slices.length === 0 && withdrawn.isEmpty && !recall) return;
  const spans = withdrawn.toRanges().map(({ start, end }) => ({ member: handle, first: start, count: end - start }));
  sink.deliver({ member: handle, withdrawn: spans, slices, recall });
}
