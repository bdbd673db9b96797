/** Any legal encoding of a request means to the broker what its usual encoding means to protobuf-es. */
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import fc from "fast-check";
import { expect, test } from "vitest";
import { PullRequestSchema, SettleRequestSchema } from "../../../../gen/gantry/v1/consumer_pb.js";
import { MessageSchema, ReceivedMessageSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { SendRequestSchema } from "../../../../gen/gantry/v1/producer_pb.js";
import { decodeRequest } from "../../../../src/common/rpc/server/rpc-server.js";
import { scanSend } from "../../../../src/server/grpc/scan-send.js";
import { GantryError } from "../../../../src/common/model/errors.js";
import { type IncomingMessage, scanMessage } from "../../../../src/common/model/encoding/message-scan.js";
import { readAcks } from "../../../../src/common/model/encoding/settle-frames.js";
import { WireReader } from "../../../../src/common/model/encoding/wire.js";

const key = fc.string({ unit: "binary", minLength: 1, maxLength: 50 }).filter((text) => text !== "__proto__");
const request = fc
  .record({
    topic: key,
    messages: fc.array(
      fc.record({
        body: fc.uint8Array({ maxLength: 300, size: "max" }),
        tag: key,
        orderKey: key,
        lookupKeys: fc.array(key, { maxLength: 2 }),
        properties: fc.dictionary(key, key, { maxKeys: 3, noNullPrototype: true }),
        deliverAtMs: fc.bigInt(0n, 2n ** 64n - 1n),
      }),
      { maxLength: 3 },
    ),
    transaction: fc.record({ group: key, maxChecks: fc.nat(1000) }),
    sequence: fc.record({
      producer: fc.uint8Array({ minLength: 16, maxLength: 16 }),
      shard: fc.nat(9),
      number: fc.bigInt(0n, 2n ** 40n),
    }),
  })
  .map((fields) => create(SendRequestSchema, fields));

type Pick = (count: number) => number;
/** Which fields hold messages, and which numbers are not in use. */
type Layout = { nested: Record<number, Layout>; free: number[]; inParts?: boolean };
const SINGLE: Layout = { nested: {}, free: [40, 2000], inParts: true };
const ENTRY: Layout = { nested: {}, free: [3, 10] };
// 10 to 14 are the fields that the broker adds to a message that it hands out.
const MESSAGE: Layout = { nested: { 5: ENTRY }, free: [10, 11, 12, 13, 14, 16, 2 ** 29 - 1] };
const REQUEST: Layout = { nested: { 2: MESSAGE, 3: SINGLE, 4: SINGLE }, free: [40, 2000] };

function padded(bytes: number[], lengthMax: number, pick: Pick): Buffer {
  const zeros = pick(4) === 0 ? pick(lengthMax - bytes.length + 1) : 0;
  const all = [...bytes, ...new Array<number>(zeros).fill(0)];
  return Buffer.from(all.map((byte, index) => (index < all.length - 1 ? byte | 128 : byte)));
}

function varint(value: number, pick: Pick): Buffer {
  const bytes = [value % 128];
  for (let rest = Math.floor(value / 128); rest > 0; rest = Math.floor(rest / 128)) bytes.push(rest % 128);
  return padded(bytes, 5, pick);
}

function delimited(field: number, value: Buffer, pick: Pick): Buffer {
  return Buffer.concat([varint(field * 8 + 2, pick), varint(value.length, pick), value]);
}

function unknownField(field: number, pick: Pick): Buffer {
  const tag = (wireType: number) => varint(field * 8 + wireType, pick);
  const kinds = [
    () => [tag(0), varint(pick(1000), pick)],
    () => [tag(1), Buffer.alloc(8, 0x52)],
    () => [delimited(field, Buffer.from("forged"), pick)],
    () => [tag(3), unknownField(1 + pick(15), pick), tag(4)],
    () => [tag(5), Buffer.alloc(4, 0x52)],
  ];
  return Buffer.concat(kinds[pick(kinds.length)]!());
}

/** The fields of a usual encoding, written in other legal ways, among unknown ones. */
function disguise(bytes: Buffer, layout: Layout, pick: Pick): Buffer[] {
  const fields: Buffer[] = [];
  for (const reader = new WireReader(bytes); ;) {
    if (pick(5) === 0) fields.push(unknownField(layout.free[pick(layout.free.length)]!, pick));
    if (reader.at === reader.end) return fields;
    const tag = reader.varint();
    const start = reader.at;
    if (tag % 8 === 0) {
      reader.varint();
      fields.push(Buffer.concat([varint(tag, pick), padded([...bytes.subarray(start, reader.at)], 10, pick)]));
      continue;
    }
    const value = bytes.subarray(reader.delimited(), reader.at);
    const inner = layout.nested[tag >> 3];
    const parts = inner ? disguise(value, inner, pick) : [value];
    const cut = inner?.inParts ? pick(parts.length + 1) : 0;
    if (cut > 0) fields.push(delimited(tag >> 3, Buffer.concat(parts.slice(0, cut)), pick));
    fields.push(delimited(tag >> 3, Buffer.concat(parts.slice(cut)), pick));
  }
}

const stored = ({ bytes, start, end }: IncomingMessage) => bytes.subarray(start, end);

test("padding, unknown fields, groups and fields in parts change nothing that is stored", () => {
  const property = fc.property(request, fc.infiniteStream(fc.noBias(fc.nat())), (sent, numbers) => {
    const usual = Buffer.from(toBinary(SendRequestSchema, sent));
    const encoded = Buffer.concat(disguise(usual, REQUEST, (count) => numbers.next().value % count));
    const { messages, ...rest } = scanSend(encoded);
    expect(messages.map((one) => (one instanceof GantryError ? one.reason : stored(one).toString("hex")))).toEqual(
      sent.messages.map((one) => Buffer.from(toBinary(MessageSchema, one)).toString("hex")),
    );
    expect(toBinary(SendRequestSchema, create(SendRequestSchema, rest))).toEqual(
      toBinary(SendRequestSchema, { ...sent, messages: [] }),
    );
  });
  fc.assert(property, { seed: 16, numRuns: 500 });
});

const POSITION: Layout = { ...SINGLE, nested: { 3: { ...SINGLE, nested: { 1: ENTRY } } } };
const SETTLING: Layout = { ...SINGLE, nested: { 2: { nested: {}, free: [40] } } };
const SETTLEMENT: Layout = { nested: { 2: SETTLING, 3: SETTLING, 4: SETTLING, 5: SETTLING }, free: [40] };
const leases = { leases: ["0.ab:1", "0.ab:3"], ranges: [{ first: "0.ab:9", count: 300 }] };
const pull = create(PullRequestSchema, {
  topic: "orders",
  concurrency: 300,
  renewLeases: true,
  filter: { tags: ["a", "b"], sql: "a = 1" },
  start: { place: { case: "offsets", value: { queues: { 1: 2n ** 40n, 7: 3n } } } },
  shards: [1, 300],
});
const settle = create(SettleRequestSchema, {
  settlements: [
    { id: 2n ** 63n, action: { case: "ack", value: leases } },
    { id: 2n, action: { case: "nack", value: { ...leases, error: "no", delayMs: 0n } } },
  ],
});

test.each([
  ["pull", PullRequestSchema, pull, { nested: { 10: SINGLE, 11: POSITION }, free: [40, 2000] }],
  ["settlement", SettleRequestSchema, settle, { nested: { 1: SETTLEMENT }, free: [40, 2000] }],
] as const)("they change nothing in a %s either", (_, schema, sent, layout) => {
  const property = fc.property(fc.infiniteStream(fc.noBias(fc.nat())), (numbers) => {
    const fields = disguise(Buffer.from(toBinary(schema, sent)), layout, (count) => numbers.next().value % count);
    // Only a long request is scanned by hand first, to count its items.
    const long = numbers.next().value % 10 === 0 ? [delimited(41, Buffer.alloc(1_000_000), () => 1)] : [];
    expect(decodeRequest(schema, Buffer.concat([...fields, ...long]))).toEqual(sent);
  });
  fc.assert(property, { seed: 20, numRuns: 200 });
});

test("the scanner of plain acknowledgements reads such an encoding rightly, or leaves it to the generated code", () => {
  const settlements = [{ id: 300n, action: { case: "ack", value: { ranges: leases.ranges } } } as const];
  const sent = create(SettleRequestSchema, { settlements });
  const usual = Buffer.from(toBinary(SettleRequestSchema, sent));
  const property = fc.property(fc.infiniteStream(fc.noBias(fc.nat())), (numbers) => {
    const fields = disguise(usual, { nested: { 1: SETTLEMENT }, free: [40] }, (count) => numbers.next().value % count);
    expect(readAcks(Buffer.concat(fields)) ?? sent.settlements).toEqual(sent.settlements);
  });
  fc.assert(property, { seed: 20, numRuns: 2000 });
});

test("fields may come in any order, the last of a repeated scalar counts, and a list may be packed or not", () => {
  const pullBytes = Buffer.from([0x68, 1, 0x28, 9, 0x6a, 2, 2, 3, 0x0a, 1, 0x78, 0x68, 4, 0x28, 32, 0x0a, 1, 0x74]);
  const wanted = { topic: "t", concurrency: 32, shards: [1, 2, 3, 4] };
  expect(decodeRequest(PullRequestSchema, pullBytes)).toMatchObject(wanted);
  const message = [0x1a, 1, 0x78, 0x30, 9, 0x0a, 1, 0x78, 0x30, 5, 0x1a, 1, 0x6b, 0x0a, 1, 0x62];
  const { topic, messages } = scanSend(Buffer.from([0x0a, 1, 0x78, 0x12, message.length, ...message, 0x0a, 1, 0x74]));
  const scanned = messages[0] as IncomingMessage;
  const orderKey = scanned.bytes.toString("utf8", scanned.orderKeyStart, scanned.orderKeyEnd);
  expect([topic, orderKey, scanned.delayMs]).toEqual(["t", "k", 5]);
  expect(fromBinary(MessageSchema, stored(scanned))).toMatchObject({ body: Buffer.from("b"), orderKey: "k" });
});

test("a received message that is sent as it came keeps none of the broker's fields", () => {
  const fields = { id: "forged", offset: 7n, storedAtMs: 1n, lease: "forged", attempt: 3 };
  const bytes = Buffer.from(toBinary(ReceivedMessageSchema, create(ReceivedMessageSchema, { tag: "t", ...fields })));
  expect(fromBinary(ReceivedMessageSchema, stored(scanMessage(bytes, 0, bytes.length)))).toEqual(
    create(ReceivedMessageSchema, { tag: "t" }),
  );
});
