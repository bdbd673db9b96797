/** The rules of a group's settings that group.proto cannot declare: the filter, the start, and the longest lease. */
import { create, equals } from "@bufbuild/protobuf";
import { FilterParts, FilterPartsSchema } from "../../../../gen/gantry/v1/admin_pb.js";
import { type Group, GroupSchema } from "../../../../gen/gantry/v1/group_pb.js";
import {
  EdgeSchema,
  type Filter,
  FilterSchema,
  type Position,
  PositionSchema,
} from "../../../../gen/gantry/v1/message_pb.js";
import { isLimited } from "../../../engine/shard/delivery/dispatch/members/permit.js";
import { compileFilter, describeFilter, sameFilter } from "../../../engine/state/filter/compile-filter.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { checkName } from "../../../common/model/names.js";
import { GROUP_SETTINGS, type Setting, settingOf } from "../../../common/model/settings.js";
import { fieldName, fieldValue, joinWords, type Wording, words } from "../../../common/model/wording.js";
import { checkEnum, checkFormat, checkPosition, enumWord, invalidField, isUnset } from "../checks.js";
import type { ApiContext } from "../context.js";
import { checkSettings, type Difference, mergeSettings, settingDifferences, whyNotAllowed } from "./setting-rules.js";

const FILTER: Setting = settingOf(GroupSchema.field.filter);
const START: Setting = settingOf(GroupSchema.field.start);
/** With the filter, these are what every member of a group must agree on. */
const SUBSCRIPTION_SETTINGS: readonly Setting[] = [GroupSchema.field.mode, GroupSchema.field.order].map(settingOf);

/** Checks the settings that a request gives. An unset `start` comes back as undefined. */
export function checkGroup(asked: Group = create(GroupSchema)): Group {
  checkName("topic", asked.topic);
  checkName("group", asked.name);
  checkSettings(GROUP_SETTINGS, asked);
  compileFilter(asked.filter);
  return { ...asked, start: isUnset(asked.start) ? undefined : checkPosition("start", asked.start) };
}

/** A node of an earlier release would drop the limits, and deliver at full speed. */
export function checkLimitsAllowed({ directory }: ApiContext, asked: Group): void {
  if (!isLimited(asked)) return;
  checkFormat(directory, words`A group with ${fieldName("rate_limit")} or ${fieldName("max_in_flight")}`);
}

function merge(base: Group, asked: Group): Group {
  const merged = { ...mergeSettings(GROUP_SETTINGS, base, asked), filter: asked.filter ?? base.filter };
  if (merged.maxLeaseMs! >= merged.ackTimeoutMs!) return merged;
  if (asked.maxLeaseMs === undefined) return { ...merged, maxLeaseMs: merged.ackTimeoutMs };
  const lease = fieldValue("max_lease_ms", asked.maxLeaseMs);
  const timeout = fieldValue("ack_timeout_ms", merged.ackTimeoutMs!);
  const problem = words`${lease} is less than ${fieldName("ack_timeout_ms")}, which is ${timeout}`;
  throw invalidField("max_lease_ms", problem, "Raise it, or lower the acknowledgement timeout.");
}

/** The settings of a new group, with every default filled in. */
export function newGroup(asked: Group): Group {
  const { name, topic, start } = asked;
  return merge(create(GroupSchema, { name, topic, filter: {}, start: checkPosition("start", start) }), asked);
}

function describePosition({ place }: Position): string {
  if (place.case === "edge") return enumWord(EdgeSchema, place.value);
  if (place.case === "timeMs") return new Date(Number(place.value)).toISOString();
  const offsets = Object.entries(place.value?.queues ?? {}).map(
    ([queue, offset]: [string, bigint]) => `${queue}=${offset}`,
  );
  return `offsets ${quote(offsets.join(","))}`;
}

function startDifferences({ start: before }: Group, { start: after }: Group): Difference[] {
  if (!after || equals(PositionSchema, before!, after)) return [];
  const [existing, asked] = [describePosition(before!), describePosition(after)];
  return [{ setting: START, field: "from", existing, asked, isAllowed: START.change === "any" }];
}

function filterDifferences({ filter: before }: Group, { filter: after }: Group): Difference[] {
  if (!after || sameFilter(before, after)) return [];
  const [existing, asked] = [describeFilter(before), describeFilter(after)];
  return [{ setting: FILTER, field: "filter", existing, asked, isAllowed: FILTER.change === "any" }];
}

/** Refuses a consumer that asks for another mode, order or filter than its group has. */
export function checkSubscription(existing: Group, asked: Group): void {
  const differences = [
    ...settingDifferences(SUBSCRIPTION_SETTINGS, existing, asked),
    ...filterDifferences(existing, asked),
  ];
  if (differences.length === 0) return;
  const side = (which: "existing" | "asked"): Wording =>
    joinWords(
      differences.map((one) => (one.field === "filter" ? one[which] : words`${one.field} ${one[which]}`)),
      ", ",
    );
  const onlyFilter = differences.every(({ field }: Difference): boolean => field === "filter");
  const update = `, or change the group's with: gantry group update ${asked.name} --topic ${asked.topic}`;
  throw new GantryError(
    "GROUP_MISMATCH",
    words`Group ${quote(asked.name)} has ${side("existing")}, but this consumer asks for ${side("asked")}.`,
    { hint: `Leave the setting out to take the group's, or use another group${onlyFilter ? update : "."}` },
  );
}

export function groupDifferences(existing: Group, asked: Group): Difference[] {
  return [
    ...settingDifferences(GROUP_SETTINGS, existing, asked),
    ...filterDifferences(existing, asked),
    ...startDifferences(existing, asked),
  ].sort((a, b) => a.setting.field.number - b.setting.field.number);
}

/** Which parts of the filter an update changes, when the request has no `filter_parts`. */
function impliedParts(existing: Filter, { tags, sql }: Filter): FilterParts {
  if (tags.length > 0 === (sql !== "")) return FilterParts.BOTH;
  const other = sql === "" ? existing.sql !== "" : existing.tags.length > 0;
  const repeats = sameFilter(sql === "" ? { ...existing, sql } : { ...existing, tags }, { tags, sql });
  // Sending one part back unchanged is how a client that replaces the whole filter removes the other part.
  if (other && repeats) {
    const [given, missing] = sql === "" ? ["tags", "SQL condition"] : ["SQL condition", "tags"];
    const problem = `it repeats the group's ${given} alone, so it is not clear whether to remove the ${missing}`;
    throw invalidField(
      "filter",
      problem,
      "Say which parts to change in filter_parts, or upgrade the SDK or the command.",
    );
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
  const refused = groupDifferences(existing, asked).find(({ isAllowed }: Difference): boolean => !isAllowed);
  if (!refused) {
    const given = asked.filter ?? (parts === FilterParts.UNSPECIFIED ? undefined : create(FilterSchema));
    return merge(existing, { ...asked, filter: given && updatedFilter(existing.filter!, given, parts) });
  }
  const hint =
    refused.setting === START
      ? `Move the group with: gantry group seek ${existing.name} --topic ${existing.topic}`
      : "Create another group, or delete this one first.";
  throw invalidField(refused.field, whyNotAllowed("group", refused), hint);
}
