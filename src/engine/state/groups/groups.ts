/**
 * The groups of a shard and their progress, as a function of the log. A group has one subscription, or in broadcast
 * mode one for each member. A record for a group that no longer exists is ignored.
 */
import { fromBinary, type MessageInitShape } from "@bufbuild/protobuf";
import type { GroupDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import {
  type DeadLetterStored,
  type FailurePage,
  type GroupDefined,
  type Presence,
  PresenceChange,
  type Progress,
  type Trim,
} from "../../../../gen/gantry/store/v1/records_pb.js";
import {
  GroupsSectionSchema,
  type SubscriptionSnapshot,
  type SubscriptionSnapshotSchema,
} from "../../../../gen/gantry/store/v1/snapshot_pb.js";
import { type Group, Mode, OnDeadLetter } from "../../../../gen/gantry/v1/group_pb.js";
import { LIMITS } from "../../../common/model/limits.js";
import { sameFilter } from "../filter/compile-filter.js";
import { FailureMemory, FailureTotals } from "./failure-memory.js";
import { encodeGroups, type Encoding } from "./groups-section.js";
import { migrateIdleLimit } from "./idle-limit.js";
import { type MessageFilter, messageFilter } from "../filter/message-filter.js";
import { forEachPassed, PassedRanges } from "../records/passed-ranges.js";
import { QueueProgress } from "./queue-progress.js";
import { RangeSet } from "../../../common/util/range-set.js";
import type { TopicState } from "../topics.js";

export type OffsetsByQueue = Record<number, number>;

/** The prefix of the name that the broker gives an unnamed broadcast member. A user's name cannot start with it. */
export const UNNAMED_PREFIX = "~";
/** The prefix for an unnamed member whose client chose an id, so that it can resume after a reconnect. */
export const RESUMABLE_PREFIX = "~~";

const UNTOUCHED: Readonly<QueueProgress> = new QueueProgress(new FailureMemory(new FailureTotals()));

/** One reader of a topic's messages: a shared group as a whole, or one member of a broadcast group. */
export class Subscription {
  present: boolean = false;
  /** When `present` last changed. */
  sinceMs: number;
  /** How much time had counted towards its idle limit at `countedAtMs`. */
  idleMs: number = 0;
  countedAtMs: number;
  readonly queues: Map<number, QueueProgress> = new Map();
  /** The memory that its failures and parked keys take. */
  readonly footprint: FailureMemory;

  constructor(
    readonly group: GroupState,
    /** Empty in a shared group, and for a broadcast group's `vacancy`. */
    readonly member: string,
    sinceMs: number,
  ) {
    this.sinceMs = this.countedAtMs = sinceMs;
    this.footprint = new FailureMemory(group.failureMemory);
  }

  get isUnnamed(): boolean {
    return this.member.startsWith(UNNAMED_PREFIX);
  }

  /** The subscription is forgotten when its member's stream ends. */
  get isTransient(): boolean {
    return this.isUnnamed && !this.member.startsWith(RESUMABLE_PREFIX);
  }

  get idleLimitMs(): number {
    return Math.min(
      Number(this.group.settings.maxIdleMs) || Infinity,
      this.isUnnamed ? LIMITS.unnamedAwayMs : Infinity,
    );
  }

  get isCountingIdleTime(): boolean {
    return !this.present && !this.group.settings.paused && this.idleLimitMs < Infinity;
  }

  /** For reading. An untouched queue stays unrecorded, so do not keep the result across a write. */
  queue(number: number): Readonly<QueueProgress> {
    return this.queues.get(number) ?? UNTOUCHED;
  }

  use(number: number): QueueProgress {
    let progress = this.queues.get(number);
    if (!progress) this.queues.set(number, (progress = new QueueProgress(this.footprint)));
    return progress;
  }

  pass(ranges: Uint8Array): void {
    forEachPassed(ranges, (queue, start, end) => this.use(queue).passed.add(start, end));
  }

  save(): MessageInitShape<typeof SubscriptionSnapshotSchema> {
    const passed = new PassedRanges();
    const queues = [];
    for (const [queue, progress] of this.queues) {
      passed.add(queue, 0, progress.passed.nextAbsent(0));
      if (progress.isPlain) continue;
      queues.push({ progress: progress.toChange(queue), dead: progress.dead, pages: progress.spilled.all() });
    }
    const { member, present, sinceMs, idleMs, countedAtMs } = this;
    return { member, present, sinceMs, idleMs, countedAtMs, queues, passed: passed.take() };
  }

  restore({ present, idleMs, countedAtMs, queues, passed }: SubscriptionSnapshot): void {
    this.present = present;
    this.idleMs = idleMs;
    this.countedAtMs = countedAtMs || this.sinceMs;
    this.pass(passed);
    for (const saved of queues) this.use(saved.progress!.queue).restore(saved);
  }

  moveTo(starts: OffsetsByQueue, topic?: TopicState): void {
    for (const [number, offset] of Object.entries(starts)) {
      const queue = Number(number);
      const earliest = topic?.queue(queue).earliest ?? 0;
      if (offset > 0 || earliest > 0 || this.queues.has(queue)) this.use(queue).moveTo(offset, earliest);
    }
  }

  /** The subscription has had no member for longer than its idle limit, so it no longer holds back retention. */
  isIdle(nowMs: number): boolean {
    return this.isCountingIdleTime && this.idleMsAt(nowMs) >= this.idleLimitMs;
  }

  /**
   * Counts the time from `countedAtMs` to `timeMs`. The shard must have been up, with the same settings, throughout.
   */
  countIdleTime(timeMs: number): void {
    if (this.isCountingIdleTime) this.idleMs = this.idleMsAt(timeMs);
    this.countedAtMs = timeMs;
  }

  private idleMsAt(nowMs: number): number {
    return this.idleMs + Math.max(0, nowMs - this.countedAtMs);
  }
}

export class GroupState {
  readonly id: string;
  readonly topicId: string;
  definition: GroupDefinition;
  passes: MessageFilter;
  /** Where a new named member of a broadcast group starts. */
  starts: OffsetsByQueue = {};
  readonly subscriptions: Map<string, Subscription> = new Map();
  /** The numbers of its dead letters. The letters themselves are found through the Index. */
  readonly deadLetters: RangeSet = new RangeSet();
  lastDeadLetter: number = 0;
  /** The missed messages and dead letters of a broadcast group's forgotten members, by queue. */
  formerMissed: OffsetsByQueue = {};
  formerDead: OffsetsByQueue = {};

  constructor(
    definition: GroupDefinition,
    readonly failureMemory: FailureTotals,
  ) {
    this.id = definition.id;
    this.topicId = definition.topicId;
    this.definition = migrateIdleLimit(definition);
    this.passes = messageFilter(definition.settings!.filter);
  }

  get settings(): Group {
    return this.definition.settings!;
  }

  get isBroadcast(): boolean {
    return this.settings.mode === Mode.BROADCAST;
  }

  subscribe(member: string, timeMs: number): Subscription {
    const subscription = new Subscription(this, member, timeMs);
    this.subscriptions.set(member, subscription);
    return subscription;
  }

  /** The placeholder subscription that holds a broadcast group's messages until its first member joins. */
  get vacancy(): Subscription | undefined {
    return this.isBroadcast ? this.subscriptions.get("") : undefined;
  }

  redefine(definition: GroupDefinition, timeMs: number): void {
    const keepsFilter = sameFilter(this.settings.filter, definition.settings!.filter);
    for (const subscription of this.subscriptions.values()) {
      subscription.countIdleTime(timeMs);
      if (!keepsFilter) for (const progress of subscription.queues.values()) progress.refilter();
    }
    this.definition = migrateIdleLimit(definition);
    if (!keepsFilter) this.passes = messageFilter(this.settings.filter);
  }

  forget(member: string, missed: OffsetsByQueue = {}): void {
    for (const [queue, { dead }] of this.subscriptions.get(member)?.queues ?? []) addTo(this.formerDead, queue, dead);
    for (const [queue, count] of Object.entries(missed)) addTo(this.formerMissed, Number(queue), count);
    this.subscriptions.get(member)?.footprint.release();
    this.subscriptions.delete(member);
  }
}

function addTo(counts: OffsetsByQueue, queue: number, count: number): void {
  if (count !== 0) counts[queue] = Math.max(0, (counts[queue] ?? 0) + count);
}

export class Groups {
  readonly byId: Map<string, GroupState> = new Map();
  private readonly byTopic: Map<string, Set<GroupState>> = new Map();
  readonly failureMemory: FailureTotals = new FailureTotals();

  ofTopic(topicId: string): GroupState[] {
    return [...(this.byTopic.get(topicId) ?? [])];
  }

  subscriptionsOf(topicId: string): Subscription[] {
    return this.ofTopic(topicId).flatMap((group) => [...group.subscriptions.values()]);
  }

  define({ definition, starts, timeMs }: GroupDefined, topic?: TopicState): void {
    let group = this.byId.get(definition!.id);
    if (group) group.redefine(definition!, timeMs);
    else {
      group = this.add(definition!);
      group.subscribe("", timeMs);
    }
    for (const [queue, offset] of group.isBroadcast ? Object.entries(starts) : [])
      group.starts[Number(queue)] = Math.max(offset, topic?.queue(Number(queue)).earliest ?? 0);
    for (const subscription of group.subscriptions.values()) {
      subscription.moveTo(starts, topic);
      if (group.settings.onDeadLetter !== OnDeadLetter.CONTINUE) continue;
      for (const progress of subscription.queues.values()) progress.unblockDeadLetters();
    }
  }

  drop(groupId: string): void {
    const group = this.byId.get(groupId);
    if (!group) return;
    this.byId.delete(groupId);
    for (const { footprint } of group.subscriptions.values()) footprint.release();
    const siblings = this.byTopic.get(group.topicId)!;
    siblings.delete(group);
    if (siblings.size === 0) this.byTopic.delete(group.topicId);
  }

  applyPresence({ groupId, member, change, timeMs, starts, missed }: Presence): void {
    const group = this.byId.get(groupId);
    if (!group) return;
    if (change === PresenceChange.FORGOTTEN) return group.forget(member, missed);
    const { vacancy } = group;
    if (vacancy) group.forget("", Object.fromEntries([...vacancy.queues].map(([queue, one]) => [queue, one.missed])));
    let subscription = group.subscriptions.get(member);
    if (!subscription) {
      subscription = group.subscribe(member, timeMs);
      subscription.moveTo(subscription.isUnnamed ? starts : group.starts);
    }
    subscription.present = change === PresenceChange.JOINED;
    subscription.sinceMs = subscription.countedAtMs = timeMs;
    subscription.idleMs = 0;
  }

  /**
   * A new epoch disconnects every member. The shard may have been down, so the time since the last count is not idle
   * time.
   */
  applyEpoch(timeMs: number): void {
    for (const group of this.byId.values()) {
      for (const subscription of group.subscriptions.values()) {
        if (subscription.isTransient) group.forget(subscription.member);
        subscription.countedAtMs = timeMs;
        if (subscription.present || subscription.sinceMs === 0) subscription.sinceMs = timeMs;
        subscription.present = false;
      }
    }
  }

  applyProgress({ groupId, member, queues, passed }: Progress): void {
    const group = this.byId.get(groupId);
    group?.subscriptions.get(member)?.pass(passed);
    for (const change of queues) {
      for (const number of change.revived) group?.deadLetters.remove(number, number + 1);
      // Dead letters beyond the member's own count were left by a forgotten member of the same name.
      const counted = group?.subscriptions.get(member)?.queue(change.queue).dead ?? 0;
      if (group?.isBroadcast) addTo(group.formerDead, change.queue, Math.min(0, counted - change.revived.length));
      group?.subscriptions.get(member)?.use(change.queue).apply(change);
    }
  }

  applyFailurePage(page: FailurePage): void {
    this.byId.get(page.groupId)?.subscriptions.get(page.member)?.use(page.queue).applyPage(page);
  }

  applyDeadLetter(letter: DeadLetterStored): void {
    const group = this.byId.get(letter.groupId);
    if (!group) return;
    group.lastDeadLetter = letter.number;
    group.deadLetters.add(letter.number, letter.number + 1);
    group.subscriptions.get(letter.member)?.use(letter.held!.queue).applyDeadLetter(letter);
  }

  applyTrim({ topicId, queues }: Trim, topic: TopicState | undefined): void {
    for (const group of this.ofTopic(topicId)) {
      for (const { queue, earliest, heldFrom } of queues) {
        if (group.isBroadcast) group.starts[queue] = Math.max(group.starts[queue] ?? 0, earliest);
        const jumps = topic?.queue(queue).jumps;
        for (const subscription of group.subscriptions.values())
          subscription.use(queue).trim(earliest, jumps, heldFrom);
      }
    }
  }

  /** Copies the state now, and leaves the encoding for later. */
  capture(): Encoding<Uint8Array> {
    const groups = [...this.byId.values()].map((group) => ({
      definition: group.definition,
      starts: { ...group.starts },
      deadLetters: group.deadLetters.toPairs(),
      lastDeadLetter: group.lastDeadLetter,
      formerMissed: { ...group.formerMissed },
      formerDead: { ...group.formerDead },
      hasHadMember: group.isBroadcast && !group.vacancy,
      vacancy: group.vacancy?.save(),
      subscriptions: [...group.subscriptions.values()].flatMap((one) => (one === group.vacancy ? [] : one.save())),
    }));
    return encodeGroups(groups);
  }

  restore(section: Uint8Array): void {
    for (const saved of fromBinary(GroupsSectionSchema, section).groups) {
      const group = this.add(saved.definition!);
      group.starts = saved.starts;
      group.deadLetters.addPairs(saved.deadLetters);
      group.lastDeadLetter = saved.lastDeadLetter;
      group.formerMissed = saved.formerMissed;
      group.formerDead = saved.formerDead;
      for (const one of saved.vacancy ? [saved.vacancy] : saved.subscriptions)
        group.subscribe(one.member, one.sinceMs).restore(one);
      // A snapshot from before vacancies were stored does not say whether a member has come and gone, nor when.
      if (group.subscriptions.size === 0 && !saved.hasHadMember) group.subscribe("", 0).moveTo(group.starts);
    }
  }

  private add(definition: GroupDefinition): GroupState {
    const group = new GroupState(definition, this.failureMemory);
    this.byId.set(group.id, group);
    this.byTopic.set(group.topicId, (this.byTopic.get(group.topicId) ?? new Set<GroupState>()).add(group));
    return group;
  }
}
