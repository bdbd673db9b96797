/**
 * The commonest frames of a Settle stream, by hand: acknowledgements of ranges, and results with nothing to report. A
 * client of many topics makes one of each for every few messages. The readers decline anything else.
 */
import {
  AckRequestSchema,
  LeaseRangeSchema,
  type Settlement,
  SettlementSchema,
  type LeaseRange,
} from "../../../../gen/gantry/v1/consumer_pb.js";
import { DELIMITED, delimitedBytes, fieldTag, VARINT, varintBytes, WireReader, writeVarint } from "./wire.js";

const TAGS = {
  /** A request's settlement, or a response's result. */
  item: fieldTag(1, DELIMITED),
  id: fieldTag(1, VARINT),
  ack: fieldTag(2, DELIMITED),
  range: fieldTag(2, DELIMITED),
  first: fieldTag(1, DELIMITED),
  count: fieldTag(2, VARINT),
} as const;
const UINT32_MAX = 0xffffffff;

type Range = Pick<LeaseRange, "first" | "count">;

function put(target: Buffer, at: number, tag: number, value: number): number {
  target[at] = tag;
  return writeVarint(target, at + 1, value);
}

function rangeBytes({ first, count }: Range): number {
  return delimitedBytes(first.length) + 1 + varintBytes(count);
}

/** A SettleRequest with one settlement. Leases are ASCII. */
export function encodeAck(id: number, ranges: readonly Range[]): Buffer {
  let ackBytes = 0;
  for (const range of ranges) ackBytes += delimitedBytes(rangeBytes(range));
  const bytes = 1 + varintBytes(id) + delimitedBytes(ackBytes);
  const target = Buffer.allocUnsafe(delimitedBytes(bytes));
  let at = put(target, put(target, put(target, 0, TAGS.item, bytes), TAGS.id, id), TAGS.ack, ackBytes);
  for (const range of ranges) {
    at = put(target, put(target, at, TAGS.range, rangeBytes(range)), TAGS.first, range.first.length);
    at = put(target, at + target.write(range.first, at, "latin1"), TAGS.count, range.count);
  }
  return target;
}

/** A SettleResponse with one result, which has only its id. */
export function encodeDone(id: number): Buffer {
  const bytes = 1 + varintBytes(id);
  const target = Buffer.allocUnsafe(delimitedBytes(bytes));
  put(target, put(target, 0, TAGS.item, bytes), TAGS.id, id);
  return target;
}

/** Steps over a tag, if it is the next. */
function takes(reader: WireReader, tag: number): boolean {
  if (reader.at >= reader.end || reader.bytes[reader.at] !== tag) return false;
  reader.at++;
  return true;
}

/** Steps into a message, and returns its end. NaN if another field is next. */
function enter(reader: WireReader, tag: number): number {
  return takes(reader, tag) ? reader.varint() + reader.at : NaN;
}

/** Undefined unless the id is there, and exact as a number. */
function readId(reader: WireReader): number | undefined {
  const id = takes(reader, TAGS.id) ? reader.varint() : undefined;
  return Number.isSafeInteger(id) ? id : undefined;
}

function readRange(reader: WireReader): LeaseRange | undefined {
  const end = enter(reader, TAGS.range);
  if (!(reader.at < end) || !takes(reader, TAGS.first)) return undefined;
  const first = reader.text();
  if (!takes(reader, TAGS.count)) return undefined;
  const count = reader.varint();
  return reader.at === end && count <= UINT32_MAX ? { $typeName: LeaseRangeSchema.typeName, first, count } : undefined;
}

/** A SettleRequest's settlements, if all are as `encodeAck` writes them. */
export function readAcks(request: Buffer): Settlement[] | undefined {
  const settlements: Settlement[] = [];
  for (const reader = new WireReader(request); reader.at < reader.end;) {
    const end = enter(reader, TAGS.item);
    const id = reader.at < end ? readId(reader) : undefined;
    if (id === undefined || enter(reader, TAGS.ack) !== end) return undefined;
    const ranges: LeaseRange[] = [];
    while (reader.at < end) {
      const range = readRange(reader);
      if (!range || reader.at > end) return undefined;
      ranges.push(range);
    }
    const value = { $typeName: AckRequestSchema.typeName, leases: [], ranges };
    settlements.push({ $typeName: SettlementSchema.typeName, id: BigInt(id), action: { case: "ack", value } });
  }
  return settlements;
}

/** The ids of a SettleResponse's results, if all are as `encodeDone` writes them. */
export function readDone(response: Buffer): number[] | undefined {
  const ids: number[] = [];
  for (const reader = new WireReader(response); reader.at < reader.end;) {
    const end = enter(reader, TAGS.item);
    const id = reader.at < end ? readId(reader) : undefined;
    if (id === undefined || reader.at !== end) return undefined;
    ids.push(id);
  }
  return ids;
}
