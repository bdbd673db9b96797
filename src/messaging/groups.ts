import { create, fromBinary, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import type { GroupDefinition } from "../../gen/gantry/store/v1/definitions_pb.js";
import {
  type DeadLetterStored,
  type GroupDefined,
  type Presence,
  PresenceChange,
  type Progress,
  type Trim,
} from "../../gen/gantry/store/v1/records_pb.js";
import { GroupsSectionSchema, type SubscriptionSnapshotSchema } from "../../gen/gantry/store/v1/snapshot_pb.js";
import { type Group, Mode, OnDeadLetter } from "../../gen/gantry/v1/group_pb.js";
import { type MessageFilter, messageFilter } from "./message-filter.js";
import { forEachPassed, PassedRanges } from "./passed-ranges.js";
import { QueueProgress } from "./queue-progress.js";
import { RangeSet } from "./range-set.js";
import type { TopicState } from "./topics.js";

export type OffsetsByQueue = Record<number, number>;

/** Begins the name that an unnamed broadcast member is given. No user's name can. */
export const UNNAMED_PREFIX = "~";

const UNTOUCHED: Readonly<QueueProgress> = new QueueProgress();

/** One reader of a topic's messages: a shared group as a whole, or one member of a broadcast group. */
export class Subscription {
  readonly group: GroupState;
  /** Empty in a shared group. */
  readonly member: string;
  present: boolean = false;
  /** When `present` last changed. */
  sinceMs: number;
  readonly queues: Map<number, QueueProgress> = new Map();

  constructor(group: GroupState, member: string, sinceMs: number) {
    this.group = group;
    this.member = member;
    this.sinceMs = sinceMs;
  }

  /** For reading. An untouched queue stays unrecorded, so do not keep the result across a write. */
  queue(number: number): Readonly<QueueProgress> {
    return this.queues.get(number) ?? UNTOUCHED;
  }

  use(number: number): QueueProgress {
    let progress = this.queues.get(number);
    if (!progress) this.queues.set(number, (progress = new QueueProgress()));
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
      if (!progress.isPlain) queues.push({ progress: progress.toChange(queue), dead: progress.dead });
    }
    return { member: this.member, present: this.present, sinceMs: this.sinceMs, queues, passed: passed.take() };
  }

  moveTo(starts: OffsetsByQueue): void {
    for (const [queue, offset] of Object.entries(starts)) {
      if (offset > 0 || this.queues.has(Number(queue))) this.use(Number(queue)).moveTo(offset);
    }
  }

  /** It has been without members for too long to hold messages. */
  isIdle(nowMs: number): boolean {
    const maxIdleMs = Number(this.group.settings.maxIdleMs);
    return !this.present && maxIdleMs > 0 && nowMs - this.sinceMs >= maxIdleMs;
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

  constructor(definition: GroupDefinition) {
    this.id = definition.id;
    this.topicId = definition.topicId;
    this.definition = definition;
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
}

/** The groups of one shard, and their progress. */
export class Groups {
  readonly byId: Map<string, GroupState> = new Map();
  private readonly byTopic: Map<string, Set<GroupState>> = new Map();

  ofTopic(topicId: string): GroupState[] {
    return [...(this.byTopic.get(topicId) ?? [])];
  }

  subscriptionsOf(topicId: string): Subscription[] {
    return this.ofTopic(topicId).flatMap((group) => [...group.subscriptions.values()]);
  }

  define({ definition, starts, timeMs }: GroupDefined): void {
    let group = this.byId.get(definition!.id);
    if (group) {
      group.definition = definition!;
      group.passes = messageFilter(group.settings.filter);
    } else {
      group = this.add(definition!);
      if (!group.isBroadcast) group.subscribe("", timeMs);
    }
    if (group.isBroadcast) Object.assign(group.starts, starts);
    for (const subscription of group.subscriptions.values()) {
      subscription.moveTo(starts);
      if (group.settings.onDeadLetter !== OnDeadLetter.CONTINUE) continue;
      for (const progress of subscription.queues.values()) progress.unblockDeadLetters();
    }
  }

  drop(groupId: string): void {
    const group = this.byId.get(groupId);
    if (!group) return;
    this.byId.delete(groupId);
    const siblings = this.byTopic.get(group.topicId)!;
    siblings.delete(group);
    if (siblings.size === 0) this.byTopic.delete(group.topicId);
  }

  applyPresence({ groupId, member, change, timeMs, starts }: Presence): void {
    const group = this.byId.get(groupId);
    if (!group) return;
    if (change === PresenceChange.FORGOTTEN) {
      group.subscriptions.delete(member);
      return;
    }
    let subscription = group.subscriptions.get(member);
    if (!subscription) {
      subscription = group.subscribe(member, timeMs);
      subscription.moveTo(member.startsWith(UNNAMED_PREFIX) ? starts : group.starts);
    }
    subscription.present = change === PresenceChange.JOINED;
    subscription.sinceMs = timeMs;
  }

  /** Members are gone with their epoch. */
  applyEpoch(timeMs: number): void {
    for (const group of this.byId.values()) {
      for (const subscription of group.subscriptions.values()) {
        if (subscription.member.startsWith(UNNAMED_PREFIX)) group.subscriptions.delete(subscription.member);
        if (subscription.present) subscription.sinceMs = timeMs;
        subscription.present = false;
      }
    }
  }

  applyProgress({ groupId, member, queues, passed }: Progress): void {
    const group = this.byId.get(groupId);
    group?.subscriptions.get(member)?.pass(passed);
    for (const change of queues) {
      for (const number of change.revived) group?.deadLetters.remove(number, number + 1);
      group?.subscriptions.get(member)?.use(change.queue).apply(change);
    }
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
      for (const { queue, earliest } of queues) {
        if (group.isBroadcast) group.starts[queue] = Math.max(group.starts[queue] ?? 0, earliest);
        const jumps = topic?.queue(queue).jumps;
        for (const subscription of group.subscriptions.values()) subscription.use(queue).trim(earliest, jumps);
      }
    }
  }

  save(): Uint8Array {
    const groups = [...this.byId.values()].map((group) => ({
      definition: group.definition,
      starts: group.starts,
      deadLetters: group.deadLetters.toPairs(),
      lastDeadLetter: group.lastDeadLetter,
      subscriptions: [...group.subscriptions.values()].map((subscription) => subscription.save()),
    }));
    return toBinary(GroupsSectionSchema, create(GroupsSectionSchema, { groups }));
  }

  restore(section: Uint8Array): void {
    for (const saved of fromBinary(GroupsSectionSchema, section).groups) {
      const group = this.add(saved.definition!);
      group.starts = saved.starts;
      group.deadLetters.addPairs(saved.deadLetters);
      group.lastDeadLetter = saved.lastDeadLetter;
      for (const { member, present, sinceMs, queues, passed } of saved.subscriptions) {
        const subscription = group.subscribe(member, sinceMs);
        subscription.present = present;
        subscription.pass(passed);
        for (const { progress: change, dead } of queues) {
          const progress = subscription.use(change!.queue);
          progress.apply(change!);
          progress.dead = dead;
        }
      }
    }
  }

  private add(definition: GroupDefinition): GroupState {
    const group = new GroupState(definition);
    this.byId.set(group.id, group);
    this.byTopic.set(group.topicId, (this.byTopic.get(group.topicId) ?? new Set<GroupState>()).add(group));
    return group;
  }
}
