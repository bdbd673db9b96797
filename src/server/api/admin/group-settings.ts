import { create, equals } from "@bufbuild/protobuf";
import { FilterParts, FilterPartsSchema } from "../../../../gen/gantry/v1/admin_pb.js";
import {
  type Group,
  GroupSchema,
  Mode,
  ModeSchema,
  OnDeadLetter,
  OnDeadLetterSchema,
  Order,
  OrderSchema,
} from "../../../../gen/gantry/v1/group_pb.js";
import {
  EdgeSchema,
  type Filter,
  FilterSchema,
  type Position,
  PositionSchema,
} from "../../../../gen/gantry/v1/message_pb.js";
import { compileFilter, describeFilter, sameFilter } from "../../../engine/state/filter/compile-filter.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { DEFAULTS, LIMITS } from "../../../common/model/limits.js";
import { checkName } from "../../../common/model/names.js";
import { checkCount, checkEnum, checkPosition, checkRange, enumWord, invalid, isUnset } from "../checks.js";
import { describeDifferences, differ, type Difference } from "./differences.js";

/** Checks the settings that a request gives. An unset `start` comes back as undefined. */
export function checkGroup(asked: Group = create(GroupSchema)): Group {
  checkName("topic", asked.topic);
  checkName("group", asked.name);
  checkEnum("mode", ModeSchema, asked.mode);
  checkEnum("order", OrderSchema, asked.order);
  checkEnum("on_dead_letter", OnDeadLetterSchema, asked.onDeadLetter);
  compileFilter(asked.filter);
  checkRange("max_attempts", asked.maxAttempts, 1, LIMITS.attempts);
  checkCount("backoff_ms", asked.backoffMs.length, LIMITS.backoffSteps, "steps");
  for (const stepMs of asked.backoffMs) checkRange("backoff_ms", stepMs, 0, LIMITS.delayMs);
  checkRange("ack_timeout_ms", asked.ackTimeoutMs, 1, LIMITS.leaseMs);
  checkRange("max_lease_ms", asked.maxLeaseMs, 1, LIMITS.leaseMs);
  checkRange("max_idle_ms", asked.maxIdleMs);
  return { ...asked, start: isUnset(asked.start) ? undefined : checkPosition("start", asked.start) };
}

function overlay(base: Group, asked: Group): Group {
  const ackTimeoutMs = asked.ackTimeoutMs ?? base.ackTimeoutMs!;
  if (asked.maxLeaseMs !== undefined && asked.maxLeaseMs < ackTimeoutMs) {
    const problem = `${asked.maxLeaseMs} is less than ack_timeout_ms, which is ${ackTimeoutMs}`;
    throw invalid("max_lease_ms", problem, "Raise it, or lower the acknowledgement timeout.");
  }
  return {
    ...base,
    filter: asked.filter ?? base.filter,
    maxAttempts: asked.maxAttempts ?? base.maxAttempts,
    backoffMs: asked.backoffMs.length > 0 ? asked.backoffMs : base.backoffMs,
    ackTimeoutMs,
    maxLeaseMs: asked.maxLeaseMs ?? (base.maxLeaseMs! > ackTimeoutMs ? base.maxLeaseMs : ackTimeoutMs),
    onDeadLetter: asked.onDeadLetter || base.onDeadLetter,
    maxIdleMs: asked.maxIdleMs ?? base.maxIdleMs,
    paused: asked.paused ?? base.paused,
  };
}

/** The settings of a new group, with every default filled in. */
export function newGroup(asked: Group): Group {
  const defaults = create(GroupSchema, {
    name: asked.name,
    topic: asked.topic,
    mode: asked.mode || Mode.SHARED,
    order: asked.order || Order.KEY,
    filter: {},
    start: checkPosition("start", asked.start),
    maxAttempts: DEFAULTS.maxAttempts,
    backoffMs: DEFAULTS.backoffMs.map(BigInt),
    ackTimeoutMs: BigInt(DEFAULTS.ackTimeoutMs),
    maxLeaseMs: BigInt(DEFAULTS.maxLeaseMs),
    onDeadLetter: OnDeadLetter.BLOCK,
    maxIdleMs: 0n,
    paused: false,
  });
  return overlay(defaults, asked);
}

function describePosition({ place }: Position): string {
  if (place.case === "edge") return enumWord(EdgeSchema, place.value);
  if (place.case === "timeMs") return new Date(Number(place.value)).toISOString();
  const offsets = Object.entries(place.value?.queues ?? {}).map(
    ([queue, offset]: [string, bigint]) => `${queue}=${offset}`,
  );
  return `offsets ${quote(offsets.join(","))}`;
}

function kindDifferences(existing: Group, asked: Group): Difference[] {
  return [
    ...differ("mode", existing.mode, asked.mode || undefined, (mode: Mode) => enumWord(ModeSchema, mode)),
    ...differ("order", existing.order, asked.order || undefined, (order: Order) => enumWord(OrderSchema, order)),
  ];
}

function startDifferences(existing: Group, asked: Group): Difference[] {
  const same = (a: Position, b: Position): boolean => equals(PositionSchema, a, b);
  return differ("from", existing.start!, asked.start, describePosition, same);
}

/** Those that no update can remove. */
export function fixedDifferences(existing: Group, asked: Group): Difference[] {
  return [...kindDifferences(existing, asked), ...startDifferences(existing, asked)];
}

/** What every member of a group must agree on. */
function subscriptionDifferences(existing: Group, asked: Group): Difference[] {
  return [
    ...kindDifferences(existing, asked),
    ...differ("filter", existing.filter, asked.filter, describeFilter, sameFilter),
  ];
}

export function checkSubscription(existing: Group, asked: Group): void {
  const differences = subscriptionDifferences(existing, asked);
  if (differences.length === 0) return;
  const side = (which: "existing" | "asked"): string =>
    differences
      .map((one: Difference) => (one.field === "filter" ? one[which] : `${one.field} ${one[which]}`))
      .join(", ");
  const onlyFilter = differences.every(({ field }: Difference): boolean => field === "filter");
  const update = `, or change the group's with: gantry group update ${asked.name} --topic ${asked.topic}`;
  throw new GantryError(
    "GROUP_MISMATCH",
    `Group ${quote(asked.name)} has ${side("existing")}, but this consumer asks for ${side("asked")}.`,
    { hint: `Leave the setting out to take the group's, or use another group${onlyFilter ? update : "."}` },
  );
}

export function groupDifferences(existing: Group, asked: Group): Difference[] {
  const deadLetterWord = (value: OnDeadLetter): string => enumWord(OnDeadLetterSchema, value);
  return [
    ...subscriptionDifferences(existing, asked),
    ...startDifferences(existing, asked),
    ...differ("max_attempts", existing.maxAttempts, asked.maxAttempts),
    ...differ("backoff_ms", existing.backoffMs.join(), asked.backoffMs.join() || undefined, quote),
    ...differ("ack_timeout_ms", existing.ackTimeoutMs, asked.ackTimeoutMs),
    ...differ("max_lease_ms", existing.maxLeaseMs, asked.maxLeaseMs),
    ...differ("on_dead_letter", existing.onDeadLetter, asked.onDeadLetter || undefined, deadLetterWord),
    ...differ("max_idle_ms", existing.maxIdleMs, asked.maxIdleMs),
    ...differ("paused", existing.paused, asked.paused),
  ];
}

/** The parts of its filter that an update gives, when it does not say. */
function impliedParts(existing: Filter, { tags, sql }: Filter): FilterParts {
  if (tags.length > 0 === (sql !== "")) return FilterParts.BOTH;
  const other = sql === "" ? existing.sql !== "" : existing.tags.length > 0;
  const repeats = sameFilter(sql === "" ? { ...existing, sql } : { ...existing, tags }, { tags, sql });
  // Sending one part back unchanged is how a client that replaces the whole filter removes the other part.
  if (other && repeats) {
    const [given, missing] = sql === "" ? ["tags", "SQL condition"] : ["SQL condition", "tags"];
    const problem = `it repeats the group's ${given} alone, so it is not clear whether to remove the ${missing}`;
    throw invalid("filter", problem, "Say which parts to change in filter_parts, or upgrade the SDK or the command.");
  }
  return sql === "" ? FilterParts.TAGS : FilterParts.SQL;
}

function updatedFilter(existing: Filter, asked: Filter, stated: FilterParts): Filter {
  const parts = stated || impliedParts(existing, asked);
  return {
    ...asked,
    tags: parts === FilterParts.SQL ? existing.tags : asked.tags,
    sql: parts === FilterParts.TAGS ? existing.sql : asked.sql,
  };
}

export function updatedGroup(existing: Group, asked: Group, parts: FilterParts = FilterParts.UNSPECIFIED): Group {
  checkEnum("filter_parts", FilterPartsSchema, parts);
  const [fixed] = fixedDifferences(existing, asked);
  if (!fixed) {
    const given = asked.filter ?? (parts === FilterParts.UNSPECIFIED ? undefined : create(FilterSchema));
    return overlay(existing, { ...asked, filter: given && updatedFilter(existing.filter!, given, parts) });
  }
  const hint =
    fixed.field === "from"
      ? `Move the group with: gantry group seek ${existing.name} --topic ${existing.topic}`
      : "Create another group, or delete this one first.";
  throw invalid(fixed.field, `it is fixed at creation (${describeDifferences([fixed])})`, hint);
}
