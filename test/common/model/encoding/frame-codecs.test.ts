/** Holds the hand-written codecs that every frame passes through to protobuf-es. */
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import fc from "fast-check";
import { expect, test } from "vitest";
import { FollowResponseSchema } from "../../../../gen/gantry/peer/v1/replication_pb.js";
import { RecordSchema } from "../../../../gen/gantry/store/v1/records_pb.js";
import { SendRequestSchema } from "../../../../gen/gantry/v1/producer_pb.js";
import { scanSend } from "../../../../src/server/grpc/scan-send.js";
import { forEachPassed, PassedRanges } from "../../../../src/engine/state/records/passed-ranges.js";
import { decodeEvent, encodeEvent } from "../../../../src/engine/state/records/records.js";
import { encodeForLink } from "../../../../src/cluster/peers/link-codec.js";
import { encode } from "../../../../src/common/rpc/codec.js";

const SEEDED = { seed: 9, numRuns: 200 };
const natural = fc.oneof(fc.nat(3), fc.nat(100_000), fc.maxSafeNat());
const bytes = fc.oneof(fc.constant(16), fc.nat(300), fc.nat(20_000)).map((size) => Buffer.alloc(size, size));

test("a batch's record decodes to the event that was applied", () => {
  const fields = fc.record({
    producer: bytes,
    number: natural,
    firstPending: natural,
    timeMs: natural,
    receipts: bytes,
  });
  const canonical = (event: ReturnType<typeof decodeEvent>) => encode(RecordSchema, { event }).toString("hex");
  fc.assert(
    fc.property(fields, (value) => {
      const { event, record } = encodeEvent({ case: "batchStored", value });
      const expected = canonical(create(RecordSchema, { event: { case: "batchStored", value } }).event);
      expect([canonical(event), canonical(decodeEvent(record))]).toEqual([expected, expected]);
    }),
    SEEDED,
  );
});

test("progress that only passes ranges is stored as protobuf-es would store it", () => {
  const text = fc.string({ unit: "grapheme" });
  fc.assert(
    fc.property(fc.record({ groupId: text, member: text, passed: bytes }), (value) => {
      const { event, record } = encodeEvent({ case: "progress", value });
      const expected = create(RecordSchema, { event: { case: "progress", value } });
      expect([event, record.toString("hex", 1)]).toEqual([
        expected.event,
        encode(RecordSchema, expected).toString("hex"),
      ]);
    }),
    SEEDED,
  );
});

test("a frame's sequence is read as protobuf-es reads it", () => {
  const big = fc.oneof(natural.map(BigInt), fc.bigInt(0n, 2n ** 64n - 1n));
  const fields = fc.record({ producer: bytes, shard: fc.nat(), number: big, firstPending: big, resendAgeMs: big });
  fc.assert(
    fc.property(fields, (sequence) => {
      const request = encode(SendRequestSchema, { sequence });
      const scanned = scanSend(request).sequence!;
      expect({ ...scanned, producer: Buffer.from(scanned.producer) }).toMatchObject(sequence);
    }),
    {
      ...SEEDED,
      examples: [[{ producer: Buffer.alloc(16, 1), shard: 2, number: 3n, firstPending: 4n, resendAgeMs: 5n }]],
    },
  );
});

test("log bytes reach a follower as protobuf-es would have sent them", () => {
  fc.assert(
    fc.property(fc.record({ position: natural, committed: natural, bytes }), (value) => {
      const message = { step: { case: "bytes" as const, value } };
      const decoded = fromBinary(FollowResponseSchema, encodeForLink(FollowResponseSchema, message));
      expect(encode(FollowResponseSchema, message).equals(toBinary(FollowResponseSchema, decoded))).toBe(true);
    }),
    SEEDED,
  );
});

test("passed ranges come back, with neighbours of one queue joined", () => {
  const ranges = new PassedRanges();
  ranges.add(9999, 2 ** 47, 2 ** 47 + 1);
  ranges.add(9999, 2 ** 47 + 1, 2 ** 47 + 3);
  ranges.add(0, 2 ** 47 + 3, 2 ** 47 + 4);
  ranges.add(0, 0, 1);
  const seen: number[][] = [];
  forEachPassed(ranges.take(), (...range) => seen.push(range));
  expect(seen).toEqual([
    [9999, 2 ** 47, 2 ** 47 + 3],
    [0, 2 ** 47 + 3, 2 ** 47 + 4],
    [0, 0, 1],
  ]);
  expect(ranges.isEmpty).toBe(true);
});

test("a record of idempotency keys decodes to the event that was applied", () => {
  const texts = fc.array(fc.string({ unit: "grapheme", maxLength: 60 }), { maxLength: 5 });
  const fields = fc.record({ topicId: fc.string(), timeMs: natural, keys: texts, scopes: texts, receipts: bytes });
  fc.assert(
    fc.property(fields, (value) => {
      const { event, record } = encodeEvent({ case: "idempotencyKeys", value });
      const expected = encode(RecordSchema, { event: { case: "idempotencyKeys", value } });
      for (const one of [event, decodeEvent(record)])
        expect(encode(RecordSchema, { event: one }).equals(expected)).toBe(true);
    }),
    SEEDED,
  );
});
