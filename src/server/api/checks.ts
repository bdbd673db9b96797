/** Checks of request fields. Each error names the field as the .proto files do. */
import { create, type DescEnum } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { Selection } from "../../../gen/gantry/v1/group_pb.js";
import { Edge, EdgeSchema, type Position, PositionSchema } from "../../../gen/gantry/v1/message_pb.js";
import { compileFilter } from "../../engine/state/filter/compile-filter.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { isSenderId, type MessageId, parseMessageId } from "../../common/model/ids.js";
import { DEFAULTS, LIMITS } from "../../common/model/limits.js";
import { checkName, noSuchQueue } from "../../common/model/names.js";
import type { Page } from "../../common/model/shard-api.js";
import { tooLarge } from "../../common/model/at-limit.js";
import { fieldName, fieldValue, type Wording, type Words, words } from "../../common/model/wording.js";

/** The last millisecond of the year 9999. The Index holds times in 48 bits. */
export const TIME_MS_MAX = 253_402_300_799_999;

export function invalidField(field: string, problem: Words, hint: Words): GantryError {
  return new GantryError("INVALID_ARGUMENT", words`${fieldName(field)}: ${problem}.`, { hint, field });
}

/** Passes a field that is not set. Without a `max`, the value must still be exact as a number. */
export function checkRange(
  field: string,
  value: number | bigint | undefined,
  min: number = 0,
  max: number = Number.MAX_SAFE_INTEGER,
): void {
  if (value === undefined || (value >= min && value <= max)) return;
  const show = (count: number | bigint): Wording => fieldValue(field, count, count.toLocaleString("en-US"));
  const hint = words`Use a value from ${show(min)} to ${show(max)}.`;
  if (value < min) throw invalidField(field, words`${show(value)} is below the minimum of ${show(min)}`, hint);
  const reason = words`${fieldName(field)}: ${show(value)} is over the limit of ${show(max)}.`;
  throw new GantryError("LIMIT_EXCEEDED", reason, { hint, field });
}

export function notUpgraded(feature: Words): GantryError {
  return new GantryError("FORMAT_UNSUPPORTED", words`${feature} needs every node of the cluster to run this release.`, {
    hint: "Finish the upgrade, and see how far it is with: gantry cluster status",
  });
}

/** Refuses a feature that a node of the last release would misread. */
export function checkFormat(directory: { allowsFormat(version: number): boolean }, feature: Words): void {
  if (!directory.allowsFormat(2)) throw notUpgraded(feature);
}

export function checkCount(field: string, count: number, max: number, unit: string): void {
  if (count > max) throw tooLarge(field, count, max, unit, `Use fewer ${unit}.`);
}

export function checkKey(field: string, key: string): void {
  checkCount(field, Buffer.byteLength(key), LIMITS.keyBytes, "bytes");
}

export function checkEnum(field: string, schema: DescEnum, value: number): void {
  if (schema.value[value]) return;
  const names = schema.values.slice(1).map(({ name }: { name: string }): string => name);
  throw invalidField(field, `${value} is not a value that this broker knows`, `Use one of ${names.join(", ")}.`);
}

/** An enum's value as the CLI and the SDK write it. */
export function enumWord(schema: DescEnum, value: number): string {
  return schema.value[value]!.localName.toLowerCase();
}

export function checkQueue(field: string, topic: TopicDefinition, queue: number): void {
  const count = topic.queueShards.length;
  if (queue >= count) throw noSuchQueue(topic.settings!.name, queue, count, field);
}

/** Returns the queues sorted, and without repeats. */
export function checkQueues(field: string, topic: TopicDefinition, queues: readonly number[]): number[] {
  for (const queue of queues) checkQueue(field, topic, queue);
  return [...new Set(queues)].sort((a: number, b: number): number => a - b);
}

/** The queues that a position gives offsets for. */
export function queuesIn(position: Position | undefined): number[] {
  return position?.place.case === "offsets" ? Object.keys(position.place.value.queues).map(Number) : [];
}

export function isUnset(position: Position | undefined): boolean {
  const place = position?.place;
  return place?.case === undefined || (place.case === "edge" && place.value === Edge.UNSPECIFIED);
}

/** Returns the position, or the earliest message if it is unset. The caller checks its queues with `checkQueues`. */
export function checkPosition(field: string, position: Position | undefined): Position {
  if (!position || isUnset(position)) return create(PositionSchema, { place: { case: "edge", value: Edge.EARLIEST } });
  const { place } = position;
  if (place.case === "edge") checkEnum(`${field}.edge`, EdgeSchema, place.value);
  if (place.case === "timeMs") checkRange(`${field}.time_ms`, place.value, 0, TIME_MS_MAX);
  if (place.case === "offsets") {
    for (const offset of Object.values(place.value.queues)) checkRange(`${field}.offsets`, offset);
  }
  return position;
}

export function checkMessageId(field: string, text: string): MessageId {
  const id = parseMessageId(text);
  if (id) return id;
  throw invalidField(
    field,
    text === "" ? "it is missing" : `${quote(text)} is not a message id`,
    "Use the id that the send returned.",
  );
}

export function checkPage({ pageSize, pageToken }: { pageSize: number; pageToken: string }): Page {
  checkRange("page_size", pageSize, 0, LIMITS.pageSize);
  return { size: pageSize || DEFAULTS.pageSize, token: pageToken };
}

/** Whether the selection has any condition. Its `all` field is ignored. */
export function narrows({ id, orderKey, queue, offset, filter, errorContains, error, member }: Selection): boolean {
  const hasText = id !== "" || orderKey !== "" || errorContains !== "" || member !== "";
  return (
    hasText || error !== undefined || queue !== undefined || offset !== undefined || compileFilter(filter) !== undefined
  );
}

export function checkSelection(topic: TopicDefinition, selection: Selection | undefined): Selection {
  const narrowed = selection !== undefined && narrows(selection);
  if (!selection || (!selection.all && !narrowed)) {
    throw invalidField("selection", "it is empty", 'Choose messages by id, order key, queue or filter, or set "all".');
  }
  if (selection.all && narrowed)
    throw invalidField("selection", '"all" is set beside other fields', "Set one or the other.");
  if (selection.id !== "" && !isSenderId(selection.id)) checkMessageId("selection.id", selection.id);
  if (selection.member !== "") checkName("member", selection.member);
  if (selection.queue !== undefined) checkQueue("selection.queue", topic, selection.queue);
  else if (selection.offset !== undefined)
    throw invalidField("selection.offset", "it has no queue", "Set the queue too.");
  checkRange("selection.offset", selection.offset);
  checkKey("selection.order_key", selection.orderKey);
  checkCount("selection.error_contains", Buffer.byteLength(selection.errorContains), LIMITS.errorBytes, "bytes");
  checkCount("selection.error", Buffer.byteLength(selection.error ?? ""), LIMITS.errorBytes, "bytes");
  return { ...selection, id: selection.id.toLowerCase() };
}
