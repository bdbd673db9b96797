/** Holds the hand-written codecs to protobuf-es. */
import { crc32 as zlibCrc32 } from "node:zlib";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { BinaryWriter } from "@bufbuild/protobuf/wire";
import fc from "fast-check";
import { expect, test } from "vitest";
import { ReadResponseSchema } from "../../../../gen/gantry/v1/consumer_pb.js";
import { MessageSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { SendResponseSchema } from "../../../../gen/gantry/v1/producer_pb.js";
import { lookupKeysOf, MessageFields } from "../../../../src/engine/state/records/message-fields.js";
import { decodeReceipts, encodeReceipts } from "../../../../src/common/model/encoding/receipts.js";
import {
  framedBytes,
  messagesOf,
  readRun,
  RUN_HEADER_BYTES,
  writeRun,
} from "../../../../src/engine/state/records/run.js";
import { terms } from "../../../../src/engine/state/records/terms.js";
import { crc32 } from "../../../../src/common/util/crc32.js";
import { errorToProto } from "../../../../src/common/model/encoding/error-proto.js";
import { GantryError } from "../../../../src/common/model/errors.js";
import { formatMessageId, parseMessageId } from "../../../../src/common/model/ids.js";
import { LIMITS } from "../../../../src/common/model/limits.js";
import { type IncomingMessage, scanMessage } from "../../../../src/common/model/encoding/message-scan.js";
import { encodeSendResults, type Receipt } from "../../../../src/common/model/encoding/send-results.js";
import { varintBytes, WireReader, writeVarint } from "../../../../src/common/model/encoding/wire.js";
import { MessageBatch } from "../../../../src/engine/shard/delivery/received-messages.js";

const SEEDED = { seed: 4, numRuns: 200 };
const SHARD = 0xbeef;

const upTo = (max: number) => fc.oneof(fc.nat(200), fc.integer({ min: 0, max }));
const u48 = upTo(2 ** 48 - 1000);
const key = fc.oneof(
  fc.string({ unit: "binary", minLength: 1, maxLength: 20 }),
  fc.constantFrom("a", "\ufeffa", "k".repeat(255)),
);
const text = fc.oneof(fc.constant(""), key);
const encodedMessage = fc
  .tuple(
    fc.record({
      body: fc.uint8Array({ maxLength: 300, size: "max" }),
      tag: text,
      lookupKeys: fc.array(key, { maxLength: 3 }),
      properties: fc.dictionary(
        key.filter((name) => name !== "__proto__"),
        text,
        { maxKeys: 3, noNullPrototype: true },
      ),
    }),
    fc.oneof(fc.record({ orderKey: text, idempotencyKey: text }), fc.record({ queue: fc.nat(16_383) })),
    fc.oneof(fc.record({ delayMs: upTo(LIMITS.delayMs).map(BigInt) }), fc.record({ deliverAtMs: u48.map(BigInt) })),
  )
  .map(([content, route, time]) =>
    Buffer.from(toBinary(MessageSchema, create(MessageSchema, { ...content, ...route, ...time }))),
  );

/** Scans it in the middle of other bytes, as it arrives. */
function scan(encoded: Buffer): IncomingMessage {
  return scanMessage(Buffer.concat([Buffer.from([1, 2, 3]), encoded, Buffer.alloc(9, 1)]), 3, 3 + encoded.length);
}

function expectAgreement(encoded: Buffer, scanned: IncomingMessage): void {
  const { tag, orderKey, lookupKeys, properties, idempotencyKey, delayMs, deliverAtMs, queue } = fromBinary(
    MessageSchema,
    encoded,
  );
  const fields = new MessageFields(scanned);
  expect(fromBinary(MessageSchema, scanned.bytes.subarray(scanned.start, scanned.end))).toEqual(
    fromBinary(MessageSchema, encoded, { readUnknownFields: false }),
  );
  expect([fields.tag, fields.orderKey, lookupKeysOf(scanned)]).toEqual([tag, orderKey, lookupKeys]);
  expect(scanned.bytes.toString("utf8", scanned.orderKeyStart, scanned.orderKeyEnd)).toBe(orderKey);
  expect([scanned.idempotencyKey, scanned.hasLookupKeys, scanned.delayMs]).toEqual([
    idempotencyKey,
    lookupKeys.length > 0,
    Number(delayMs),
  ]);
  // Larger values stay large, and are refused by whoever knows the time and the topic.
  if (scanned.deliverAtMs < 2 ** 53) expect(scanned.deliverAtMs).toBe(Number(deliverAtMs));
  if (scanned.queue < 2 ** 32) expect(scanned.queue).toBe(queue ?? -1);
  for (const [name, value] of Object.entries(properties)) expect(fields.property(name)).toBe(value);
}

test("scanMessage accepts every legal message, and sees the fields that protobuf-es does", () => {
  fc.assert(
    fc.property(encodedMessage, (encoded) => expectAgreement(encoded, scan(encoded))),
    SEEDED,
  );
});

test("whatever scanMessage accepts of mangled or joined messages decodes the same, and the rest is refused plainly", () => {
  const edit = fc.tuple(fc.nat(), fc.nat(2), fc.uint8Array({ maxLength: 3 }));
  const counts = { accepted: 0, refused: 0 };
  const short = encodedMessage.map((encoded) =>
    Buffer.from(toBinary(MessageSchema, { ...fromBinary(MessageSchema, encoded), body: Buffer.from("b") })),
  );
  const property = fc.property(
    fc.array(short, { minLength: 1, maxLength: 2 }),
    fc.array(fc.array(edit, { maxLength: 2 }), { minLength: 20, maxLength: 20 }),
    (parts, tries) => {
      for (const edits of tries) {
        let bytes = Buffer.concat(parts);
        for (const [place, removed, added] of edits) {
          const at = place % (bytes.length + 1);
          bytes = Buffer.concat([bytes.subarray(0, at), added, bytes.subarray(at + removed)]);
        }
        let scanned;
        try {
          scanned = scan(bytes);
        } catch (caught) {
          expect(["INVALID_ARGUMENT", "LIMIT_EXCEEDED"]).toContain(GantryError.from(caught).code);
          counts.refused++;
          continue;
        }
        counts.accepted++;
        expectAgreement(bytes, scanned);
      }
    },
  );
  fc.assert(property, SEEDED);
  expect(Math.min(counts.accepted, counts.refused)).toBeGreaterThan(500);
});

test.each([
  ["a number past 64 bits, even if a later one replaces it", "38ffffffffffffffffff7f3801"],
  ["a group that never ends", "53"],
  ["a group that another's tag ends", "535c"],
  ["groups nested past any library's limit", "53".repeat(200) + "54".repeat(200)],
  ["field 0", "0001"],
  ["a known field of the wrong type", "0801"],
  ["text that is not UTF-8", "1202c328"],
  ["a surrogate", "1203eda080"],
  ["a property with no name", "2a03120161"],
])("scanMessage refuses %s", (_, hex) => {
  expect(() => scan(Buffer.from(hex, "hex"))).toThrow(GantryError);
});

const receipt = fc.record(
  {
    shard: fc.constant(SHARD),
    epoch: upTo(2 ** 32 - 1),
    serial: u48,
    queue: fc.oneof(fc.nat(1), fc.nat(16_383)),
    offset: fc.oneof(fc.constant(-1), u48),
    duplicate: fc.boolean(),
  },
  { noNullPrototype: true },
);
const stretch = fc.tuple(receipt, fc.nat(4)).map(([first, more]) =>
  Array.from({ length: more + 1 }, (_, index): Receipt => ({
    ...first,
    serial: first.serial + index,
    offset: first.offset + index,
  })),
);
const refusal = fc
  .string({ unit: "binary", maxLength: 200, size: "max" })
  .map((reason) => [new GantryError("LIMIT_EXCEEDED", reason, { hint: "Shorten it." })]);
const outcomes = fc.array(fc.oneof(stretch, refusal)).map((parts) => parts.flat());

test("encodeSendResults writes the bytes that protobuf-es does", () => {
  const property = fc.property(outcomes, (all) => {
    const results = all.map((one) =>
      one instanceof GantryError
        ? { error: errorToProto(one) }
        : {
            id: formatMessageId(one),
            queue: one.queue,
            duplicate: one.duplicate,
            ...(one.offset >= 0 && { offset: BigInt(one.offset) }),
          },
    );
    expect(encodeSendResults(all).toString("hex")).toBe(
      Buffer.from(toBinary(SendResponseSchema, create(SendResponseSchema, { results }))).toString("hex"),
    );
  });
  fc.assert(property, SEEDED);
});

test("a full batch of long refusals fits one response", () => {
  const error = new GantryError("INVALID_ARGUMENT", "語".repeat(500), { hint: "h".repeat(500) });
  const encoded = encodeSendResults(new Array<GantryError>(LIMITS.batchMessages).fill(error));
  expect(encoded.length).toBeLessThanOrEqual(LIMITS.responseBytes);
  expect(fromBinary(SendResponseSchema, encoded).results).toHaveLength(LIMITS.batchMessages);
});

test("stored receipts and ids come back as they were", () => {
  const property = fc.property(outcomes, (all) => {
    const receipts = all.map((one) => (one instanceof GantryError ? undefined : one));
    expect(decodeReceipts(encodeReceipts(all), SHARD)).toEqual(receipts);
    for (const one of receipts) if (one) expect(one).toMatchObject(parseMessageId(formatMessageId(one))!);
  });
  fc.assert(property, SEEDED);
});

test.each([
  { queues: [0, 1, 2], bytesMax: 320 },
  { queues: [5, 1029, 2053], bytesMax: 2400 },
])("stored receipts of queues $queues in turns come back as they were", ({ queues, bytesMax }) => {
  const all = Array.from({ length: 300 }, (_, index) => {
    const [turn, offset] = [index % 3, Math.floor(index / 3)];
    return { shard: SHARD, epoch: 1, serial: 100 * turn + offset, queue: queues[turn]!, offset, duplicate: false };
  });
  expect(decodeReceipts(encodeReceipts(all), SHARD)).toEqual(all);
  expect(encodeReceipts(all).length).toBeLessThanOrEqual(bytesMax);
});

test("a run gives its messages back, and they are handed out as protobuf-es would have built them", () => {
  const header = fc.record({
    topicId: fc.stringMatching(/^[0-9a-f]{16}$/),
    queue: fc.nat(16_383),
    firstOffset: u48,
    storedAtMs: u48,
    epoch: upTo(2 ** 32 - 1),
    firstSerial: u48,
    hasKeys: fc.boolean(),
  });
  const property = fc.property(
    header,
    fc.array(encodedMessage, { minLength: 1, maxLength: 4 }),
    fc.nat(3),
    (fields, all, skipped) => {
      const messages = all.map(scan);
      const record = Buffer.alloc(messages.reduce((sum, one) => sum + framedBytes(one), RUN_HEADER_BYTES));
      expect(writeRun(record, 0, { ...fields, count: all.length }, messages, 0)).toBe(record.length);
      const run = readRun(record);
      expect(run).toMatchObject({ ...fields, count: all.length });
      const batch = new MessageBatch();
      for (const message of messagesOf(run, fields.firstOffset + skipped)) batch.add(message);
      const expected = all.map((encoded, index) => ({
        ...fromBinary(MessageSchema, encoded),
        $typeName: "gantry.v1.ReceivedMessage",
        id: formatMessageId({ shard: SHARD, epoch: fields.epoch, serial: fields.firstSerial + index }),
        queue: fields.queue,
        offset: BigInt(fields.firstOffset + index),
        storedAtMs: BigInt(fields.storedAtMs),
      }));
      expect(fromBinary(ReadResponseSchema, batch.take(SHARD)).messages).toMatchObject(expected.slice(skipped));
    },
  );
  fc.assert(property, SEEDED);
});

test("varints are those of protobuf-es", () => {
  const edge = fc.tuple(fc.nat(52), fc.nat(1)).map(([bits, less]) => 2 ** bits - less);
  const property = fc.property(fc.oneof(edge, fc.maxSafeNat()), (value) => {
    const target = Buffer.alloc(10);
    const written = target.subarray(0, writeVarint(target, 0, value));
    expect(written).toEqual(Buffer.from(new BinaryWriter().uint64(BigInt(value)).finish()));
    expect([varintBytes(value), new WireReader(written).varint()]).toEqual([written.length, value]);
  });
  fc.assert(property, SEEDED);
});

test("crc32 is zlib's, whole or in pieces", () => {
  const property = fc.property(fc.uint8Array({ maxLength: 300, size: "max" }), fc.nat(), (bytes, place) => {
    const cut = place % (bytes.length + 1);
    expect(crc32(bytes, cut, bytes.length, crc32(bytes, 0, cut))).toBe(zlibCrc32(bytes));
  });
  fc.assert(property, SEEDED);
});

test("terms follow the documented hash, which index files on disk rely on", () => {
  const wrap = (value: bigint) => BigInt.asUintN(32, value);
  const mix = (value: bigint) => {
    const first = wrap((value ^ (value >> 16n)) * 0x85ebca6bn);
    const second = wrap((first ^ (first >> 13n)) * 0xc2b2ae35n);
    return second ^ (second >> 16n);
  };
  const documented = (kind: bigint, id: string, value: number, bytes: Buffer = Buffer.alloc(0)) => {
    let high = BigInt(`0x${id.slice(0, 8)}`);
    let low = wrap(BigInt(`0x${id.slice(8)}`) + BigInt(value));
    for (const byte of bytes) {
      high = wrap((high ^ BigInt(byte)) * 0x01000193n);
      low = wrap((wrap((low << 13n) | (low >> 19n)) ^ BigInt(byte)) * 0x9e3779b1n);
    }
    const b = mix(low ^ mix(high));
    return { high: Number((kind << 28n) | (mix(wrap(mix(high) + b)) >> 4n)), low: Number(b) };
  };
  const property = fc.property(fc.stringMatching(/^[0-9a-f]{16}$/), fc.nat(), key, (id, queue, name) => {
    expect(terms.deadLetterAt(id, queue)).toEqual(documented(10n, id, queue));
    expect(terms.lookupKey(id, name)).toEqual(documented(5n, id, Buffer.byteLength(name), Buffer.from(name)));
  });
  fc.assert(property, SEEDED);
});
