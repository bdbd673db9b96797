import type { MessageInitShape } from "@bufbuild/protobuf";
import { Edge, type Position as PositionProto, type PositionSchema } from "../../../gen/gantry/v1/message_pb.js";
import { invalid, isDate, isRecord, uint32, uint64, wrongType } from "../../common/model/check.js";
import type { MessageFilter, Position, QueueOffsets } from "../types.js";

export type PositionInit = MessageInitShape<typeof PositionSchema>;

export function position(value: unknown, field: string): void {
  if (value === "earliest" || value === "latest" || isDate(value)) return;
  if (!isRecord(value)) throw wrongType(field, '"earliest", "latest", a Date, or offsets by queue', value);
  for (const [queue, offset] of Object.entries(value)) {
    uint32(/^\d+$/.test(queue) ? Number(queue) : queue, `Each queue of ${field}`);
    uint64(offset, `Each offset of ${field}`);
  }
}

export function positionOrOffset(value: unknown, field: string): void {
  if (typeof value === "number") uint64(value, field);
  else position(value, field);
}

export function queueList(queue: number | readonly number[] | undefined): number[] {
  return queue === undefined ? [] : [...new Set([queue].flat())];
}

/** A bare offset means something in one queue only. */
export function withQueue(place: Position | number, queues: readonly number[], field: string): Position {
  if (typeof place !== "number") return place;
  if (queues.length === 1) return { [queues[0]!]: place };
  throw invalid(
    `${field} is an offset, and each queue has its own.`,
    "Name one queue, give an offset for each such as { 0: 120, 1: 77 }, or give a time as a Date.",
  );
}

export function isOffsets(place: Position | undefined): place is QueueOffsets {
  return typeof place === "object" && !isDate(place);
}

export function positionToProto(place: Position | undefined): PositionInit | undefined {
  if (place === undefined) return undefined;
  if (place === "earliest") return { place: { case: "edge", value: Edge.EARLIEST } };
  if (place === "latest") return { place: { case: "edge", value: Edge.LATEST } };
  if (isDate(place)) return { place: { case: "timeMs", value: BigInt(Math.max(0, place.getTime())) } };
  const queues = Object.fromEntries(Object.entries(place).map(([queue, offset]) => [queue, BigInt(offset)]));
  return { place: { case: "offsets", value: { queues } } };
}

export function offsetsFromProto(offsets: Readonly<Record<number, bigint>>): QueueOffsets {
  return Object.fromEntries(Object.entries(offsets).map(([queue, offset]) => [queue, Number(offset)]));
}

export function positionFromProto(proto: PositionProto | undefined): Position {
  const place = proto?.place;
  if (place?.case === "timeMs") return new Date(Number(place.value));
  if (place?.case === "offsets") return offsetsFromProto(place.value.queues);
  return place?.value === Edge.LATEST ? "latest" : "earliest";
}

export function filterToProto({ tags, filter }: MessageFilter): { tags: string[]; sql: string } | undefined {
  return tags === undefined && filter === undefined ? undefined : { tags: [...(tags ?? [])], sql: filter ?? "" };
}
