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
import {
  copyBytes,
  DELIMITED,
  delimitedBytes,
  fieldTag,
  VARINT,
  varintBytes,
  WireReader,
  writeVarint,
} from "./wire.js";

const TAGS = {
  /** A request's settlement, or a response's result. */
  item: fieldTag(1, DELIMITED),
  id: fieldTag(1, VARINT),
  ack: fieldTag(2, DELIMITED),
  ackAndSend: fieldTag(10, DELIMITED),
  range: fieldTag(2, DELIMITED),
  emission: fieldTag(3, DELIMITED),
  topic: fieldTag(1, DELIMITED),
  sources: fieldTag(3, DELIMITED),
  first: fieldTag(1, DELIMITED),
  count: fieldTag(2, VARINT),
} as const;
const UINT32_MAX = 0xffffffff;

type Range = Pick<LeaseRange, "first" | "count">;

/** One entry of `Emission.messages`, with its tag and length. */
export interface EncodedEntry {
  readonly bytes: Buffer;
  readonly start: number;
  readonly end: number;
}

/** An AckAndSendRequest whose messages are encoded already. */
export interface EmittingAck {
  readonly ranges: readonly Range[];
  /** By topic. */
  readonly emissions: ReadonlyMap<
    string,
    { readonly entries: readonly EncodedEntry[]; readonly sources: readonly number[] }
  >;
}

function put(target: Buffer, at: number, tag: number, value: number): number {
  target[at] = tag;
  return writeVarint(target, at + 1, value);
}

function rangeBytes({ first, count }: Range): number {
  return delimitedBytes(first.length) + 1 + varintBytes(count);
}

/** A SettleRequest with one settlement. Leases are ASCII. */
export function encodeAck(id: number, ranges: readonly Range[]): Buffer {
  return startSettlement(id, TAGS.ack, ranges, 0);
}

/** The same for an acknowledgement with messages. The names of topics are ASCII too. */
export function encodeAckAndSend(id: number, { ranges, emissions }: EmittingAck): Buffer {
  const sized = [...emissions].map(([topic, { entries, sources }]) => {
    const sourceBytes = sources.reduce((sum, source) => sum + varintBytes(source), 0);
    const headBytes = delimitedBytes(topic.length) + delimitedBytes(sourceBytes);
    return {
      topic,
      entries,
      sources,
      sourceBytes,
      bytes: entries.reduce((sum, { start, end }) => sum + end - start, headBytes),
    };
  });
  const totalBytes = sized.reduce((sum, { bytes }) => sum + delimitedBytes(bytes), 0);
  const target = startSettlement(id, TAGS.ackAndSend, ranges, totalBytes);
  let at = target.length - totalBytes;
  for (const { topic, entries, sources, sourceBytes, bytes } of sized) {
    at = put(target, put(target, at, TAGS.emission, bytes), TAGS.topic, topic.length);
    at += target.write(topic, at, "latin1");
    for (let index = 0; index < entries.length;) {
      const { bytes: slab, start } = entries[index]!;
      let { end } = entries[index++]!;
      // Neighbours are copied together.
      while (entries[index]?.bytes === slab && entries[index]!.start === end) end = entries[index++]!.end;
      at = copyBytes(slab, start, end, target, at);
    }
    at = put(target, at, TAGS.sources, sourceBytes);
    for (const source of sources) at = writeVarint(target, at, source);
  }
  return target;
}

/** A request with one settlement of these ranges, and room at its end for the action's other fields. */
function startSettlement(id: number, tag: number, ranges: readonly Range[], otherBytes: number): Buffer {
  let ackBytes = otherBytes;
  for (const range of ranges) ackBytes += delimitedBytes(rangeBytes(range));
  const bytes = 1 + varintBytes(id) + delimitedBytes(ackBytes);
  const target = Buffer.allocUnsafe(delimitedBytes(bytes));
  let at = put(target, put(target, put(target, 0, TAGS.item, bytes), TAGS.id, id), tag, ackBytes);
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

/** The id and the encoded action of a SettleRequest's only settlement, if it is an `ack_and_send` after an id. */
export function ackAndSendIn(request: Buffer): { id: bigint; encoded: Buffer } | undefined {
  const reader = new WireReader(request);
  const id = enter(reader, TAGS.item) === request.length ? readId(reader) : undefined;
  if (id === undefined || enter(reader, TAGS.ackAndSend) !== request.length) return undefined;
  return { id: BigInt(id), encoded: request.subarray(reader.at) };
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
