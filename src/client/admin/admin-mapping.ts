/** Converts between the Admin service's protobuf messages and the SDK's plain data. */
import { type MessageInitShape, ScalarType } from "@bufbuild/protobuf";
import { type FoundMessage as FoundProto, MessageState, type QueueMove } from "../../../gen/gantry/v1/admin_pb.js";
import * as groups from "../../../gen/gantry/v1/group_pb.js";
import * as topics from "../../../gen/gantry/v1/topic_pb.js";
import type { Transaction as TransactionProto } from "../../../gen/gantry/v1/transaction_pb.js";
import {
  flag,
  listOf,
  named,
  oneOf,
  type FieldRule,
  type Rules,
  text,
  uint32,
  uint64,
  invalid,
} from "../../common/model/check.js";
import {
  currentValue,
  GROUP_SETTINGS,
  protoFields,
  type Setting,
  type SettingValue,
  TOPIC_SETTINGS,
} from "../../common/model/settings.js";
import { FILTER_RULES } from "../options.js";
import { messageFromProto, withoutOffset } from "../messages/message-decoder.js";
import { filterToProto, position, positionFromProto, positionToProto } from "../reader/positions.js";
import type * as sdk from "../types.js";

export interface EnumMapping<Name extends string> {
  readonly rule: FieldRule;
  toProto(name: Name | undefined): number;
  /** An unset value is the first name, the default. */
  fromProto(value: number): Name;
}

export function mapping<Name extends string>(values: Record<Name, number>): EnumMapping<Name> {
  const names = Object.keys(values) as Name[];
  return {
    rule: oneOf(...names),
    toProto: (name: Name | undefined): number => (name === undefined ? 0 : values[name]),
    fromProto: (value: number): Name => names.find((name: Name): boolean => values[name] === value) ?? names[0]!,
  };
}

const { Mode, Order, DeliveryState } = groups;
export const MODES: EnumMapping<sdk.GroupMode> = mapping({ shared: Mode.SHARED, broadcast: Mode.BROADCAST });
export const ORDERS: EnumMapping<sdk.GroupOrder> = mapping({ key: Order.KEY, queue: Order.QUEUE, none: Order.NONE });
const MESSAGE_STATES = mapping({
  enqueued: MessageState.ENQUEUED,
  delayed: MessageState.DELAYED,
  undecided: MessageState.UNDECIDED,
});
const DELIVERY_STATES = mapping({
  // This is first, so a state that only a later release knows is read as "unknown".
  unknown: DeliveryState.UNKNOWN,
  waiting: DeliveryState.WAITING,
  "in-flight": DeliveryState.IN_FLIGHT,
  retrying: DeliveryState.RETRYING,
  deferred: DeliveryState.DEFERRED,
  acknowledged: DeliveryState.ACKNOWLEDGED,
  dead: DeliveryState.DEAD,
  filtered: DeliveryState.FILTERED,
  skipped: DeliveryState.SKIPPED,
  purged: DeliveryState.PURGED,
  "passed-by-seek": DeliveryState.PASSED_BY_SEEK,
  "before-start": DeliveryState.BEFORE_START,
  missed: DeliveryState.MISSED,
  expired: DeliveryState.EXPIRED,
});

/** The settings among a protobuf message's fields. The SDK's type must have each, or the code below does not compile. */
type SettingKey<Proto> = Exclude<keyof Proto, `$${string}` | "name" | "topic" | "filter" | "start">;
type TopicValues = Pick<sdk.Topic, SettingKey<topics.Topic>>;
type GroupValues = Pick<sdk.Group, SettingKey<groups.Group>>;

/** Checks the type only. The server checks the bounds, since it may be of another release. */
function settingRule({ field, kind, choices }: Setting): FieldRule {
  const number = field.scalar === ScalarType.UINT32 ? uint32 : uint64;
  if (kind === "number") return number;
  if (kind === "choice") return oneOf(...choices);
  if (kind !== "numbers") return kind === "boolean" ? flag : text;
  return listOf(number);
}

function bySetting<Shape>(settings: readonly Setting[], valueOf: (setting: Setting) => unknown): Shape {
  return Object.fromEntries(settings.map((setting: Setting) => [setting.key, valueOf(setting)])) as Shape;
}

function settingsToProto(settings: readonly Setting[], values: object): Record<string, unknown> {
  return protoFields(settings, ({ key }: Setting) => (values as Record<string, SettingValue | undefined>)[key]);
}

export const TOPIC_RULES: Rules<sdk.Topic> = {
  name: named("topic"),
  ...bySetting<Rules<TopicValues>>(TOPIC_SETTINGS, settingRule),
  broker: named("broker"),
};

export const GROUP_NAME_RULES: Rules<sdk.GroupName> = { name: named("group"), topic: named("topic") };

export const GROUP_RULES: Rules<sdk.Group> = {
  ...GROUP_NAME_RULES,
  ...FILTER_RULES,
  from: position,
  ...bySetting<Rules<GroupValues>>(GROUP_SETTINGS, settingRule),
};

/** The API takes an empty field for an absent one, which would select more messages than were meant. */
function nonEmptyText(value: unknown, field: string): void {
  text(value, field);
  if (value === "") throw invalid(`${field} is empty.`, "Give it a value, or leave it out.");
}

export const SELECTION_RULES: Rules<sdk.Selection> = {
  ...FILTER_RULES,
  topic: named("topic"),
  group: named("group"),
  all: flag,
  id: nonEmptyText,
  orderKey: nonEmptyText,
  queue: uint32,
  offset: uint64,
  errorContains: nonEmptyText,
  error: text,
  member: nonEmptyText,
};

function toBigInt(value: number | undefined): bigint | undefined {
  return value === undefined ? undefined : BigInt(value);
}

function time(timeMs: bigint): Date {
  return new Date(Number(timeMs));
}

export function timeIfSet(timeMs: bigint): Date | undefined {
  return timeMs === 0n ? undefined : time(timeMs);
}

export function topicToProto(topic: sdk.TopicSettings): MessageInitShape<typeof topics.TopicSchema> {
  return { name: topic.name, ...settingsToProto(TOPIC_SETTINGS, topic) };
}

export function topicFromProto(topic: topics.Topic): sdk.Topic {
  return { name: topic.name, ...bySetting<TopicValues>(TOPIC_SETTINGS, (setting) => currentValue(setting, topic)) };
}

export function topicStatusFromProto(status: topics.TopicStatus): sdk.TopicDescription["status"] {
  return {
    queues: status.queues.map((queue: topics.QueueStatus): sdk.QueueStatus => ({
      queue: queue.queue,
      shard: queue.shard,
      earliestOffset: Number(queue.earliestOffset),
      nextOffset: Number(queue.nextOffset),
      bytes: Number(queue.bytes),
      messages: Number(queue.messages),
      jumps: queue.jumps.map(({ fromOffset, toOffset, cause, timeMs }) => ({
        fromOffset: Number(fromOffset),
        toOffset: Number(toOffset),
        cause: (["unknown", "damage", "forced-leader", "repair", "restore"] as const)[cause] ?? "unknown",
        at: time(timeMs),
      })),
      ...(queue.omittedJumps > 0 && { omittedJumps: queue.omittedJumps }),
    })),
    delayed: Number(status.delayed),
    undecided: Number(status.undecided),
  };
}

export function groupToProto(group: sdk.GroupSettings): MessageInitShape<typeof groups.GroupSchema> {
  return {
    name: group.name,
    topic: group.topic,
    ...settingsToProto(GROUP_SETTINGS, group),
    filter: filterToProto(group),
    start: positionToProto(group.from),
  };
}

export function groupFromProto(group: groups.Group): sdk.Group {
  return {
    name: group.name,
    topic: group.topic,
    ...bySetting<GroupValues>(GROUP_SETTINGS, (setting) => currentValue(setting, group)),
    tags: group.filter?.tags ?? [],
    filter: group.filter?.sql ?? "",
    from: positionFromProto(group.start),
  };
}

export function blockerFromProto(blocker: groups.Blocker): sdk.Blocker {
  return {
    queue: blocker.queue,
    offset: Number(blocker.offset),
    orderKey: blocker.orderKey || undefined,
    member: blocker.member || undefined,
    attempts: blocker.attempts,
    error: blocker.error,
    dead: blocker.dead,
    retryAt: timeIfSet(blocker.retryAtMs),
    waiting: Number(blocker.waiting),
    damaged: blocker.damaged,
    running: blocker.running,
    deferred: blocker.deferred,
  };
}

export function moveFromProto({ queue, fromOffset, toOffset, effect }: QueueMove): sdk.QueueMove {
  return {
    queue,
    fromOffset: Number(fromOffset),
    toOffset: Number(toOffset),
    effect: effect && {
      replayed: Number(effect.replayed),
      skipped: Number(effect.skipped),
      unblocked: Number(effect.unblocked),
      approximate: effect.approximate,
    },
  };
}

export function groupStatusFromProto(status: groups.GroupStatus): sdk.GroupDescription["status"] {
  return {
    queues: status.queues.map((queue: groups.QueueBacklog): sdk.QueueBacklog => ({
      queue: queue.queue,
      member: queue.member || undefined,
      offset: Number(queue.offset),
      nextOffset: Number(queue.nextOffset),
      ready: Number(queue.ready),
      blocked: Number(queue.blocked),
      inFlight: Number(queue.inFlight),
      retrying: Number(queue.retrying),
      deferred: Number(queue.deferred),
      dead: Number(queue.dead),
      missed: Number(queue.missed),
      skipped: Number(queue.skipped),
      expired: Number(queue.expired),
      oldestStoredAt: timeIfSet(queue.oldestStoredAtMs),
      stalled: queue.stalled || undefined,
    })),
    members: status.members.map((member: groups.Member): sdk.Member => ({
      id: member.id,
      name: member.name || undefined,
      connected: member.connected,
      since: time(member.sinceMs),
      inFlight: Number(member.inFlight),
      commitsOffsets: member.commitsOffsets,
    })),
    blockers: status.blockers.map(blockerFromProto),
    blockerCount: Number(status.blockerCount),
    emitted: Number(status.emitted),
    outbox: Number(status.outbox),
    limitReached: ([undefined, "rateLimit", "maxInFlight"] as const)[status.limitReached],
    abandoned: status.abandoned.map(({ member, sinceMs, messages }: groups.Abandoned): sdk.Abandoned => ({
      member: member || undefined,
      since: time(sinceMs),
      messages: Number(messages),
    })),
  };
}

export function selectionToProto(selection: sdk.Selection): {
  topic: string;
  group: string;
  selection: MessageInitShape<typeof groups.SelectionSchema> | undefined;
} {
  const { topic, group, all, id, orderKey, queue, offset, errorContains, error, member } = selection;
  const chosen = {
    all,
    id,
    orderKey,
    queue,
    offset: toBigInt(offset),
    errorContains,
    error,
    member,
    filter: filterToProto(selection),
  };
  const isEmpty = Object.values(chosen).every((value: unknown): boolean => value === undefined || value === false);
  return { topic, group, selection: isEmpty ? undefined : chosen };
}

export function deadLetterFromProto(topic: string, letter: groups.DeadLetter): sdk.DeadLetter {
  return {
    message: messageFromProto(topic, letter.message),
    attempts: letter.attempts,
    error: letter.error,
    diedAt: time(letter.diedAtMs),
    member: letter.member || undefined,
    blocking: letter.blocking,
  };
}

export function transactionFromProto(transaction: TransactionProto): sdk.UndecidedTransaction {
  const { id, topic, group, preparedAtMs, checks, parked, otherMessages, otherTopics } = transaction;
  const others = otherMessages > 0 ? { others: { messages: otherMessages, topics: otherTopics } } : {};
  const plain = { id, topic, transactionGroup: group, preparedAt: time(preparedAtMs), checks, parked, ...others };
  if (!transaction.preview) return plain;
  const { tag, orderKey, lookupKeys, body, bodyBytes } = transaction.preview;
  return { ...plain, preview: { tag: tag || undefined, orderKey: orderKey || undefined, lookupKeys, body, bodyBytes } };
}

export function foundFromProto(topic: string, found: FoundProto): sdk.FoundMessage {
  const message = messageFromProto(topic, found.message);
  const state = MESSAGE_STATES.fromProto(found.state);
  return {
    message: state === "enqueued" ? message : withoutOffset(message),
    state,
    standings: found.standings.map((standing: groups.Standing): sdk.Standing => ({
      group: standing.group,
      member: standing.member || undefined,
      state: DELIVERY_STATES.fromProto(standing.state),
      attempts: standing.attempts,
      error: standing.error || undefined,
      retryAt: timeIfSet(standing.retryAtMs),
    })),
    ...(found.standingsCut && { standingsCut: true }),
    dueAt: timeIfSet(found.dueAtMs),
  };
}
