/** Holds both forms of a PullResponse, and the SDK's reading of them, to protobuf-es. */
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { BinaryWriter } from "@bufbuild/protobuf/wire";
import fc from "fast-check";
import { expect, test } from "vitest";
import { PullResponseSchema } from "../../../../gen/gantry/v1/consumer_pb.js";
import { Order } from "../../../../gen/gantry/v1/group_pb.js";
import { MessageSchema, ReceivedMessageSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { DeliveredMessage, leasedRuns, type ShardMember } from "../../../../src/client/consumer/leased-run.js";
import { messageFromProto } from "../../../../src/client/messages/message-decoder.js";
import { splitPullResponse } from "../../../../src/client/messages/pull-response.js";
import { encodeDelivery, encodeDeliveryAsRuns } from "../../../../src/common/model/encoding/pull-responses.js";
import { joinParts } from "../../../../src/common/model/encoding/wire.js";
import { formatMessageId } from "../../../../src/common/model/ids.js";
import { LIMITS } from "../../../../src/common/model/limits.js";

const SEEDED = { seed: 18, numRuns: 100 };

const upTo = (bits: number) =>
  fc.oneof(fc.nat(200), fc.constantFrom(0xffe, 0xfffe, 2 ** bits - 9), fc.integer({ min: 0, max: 2 ** bits - 9 }));
const text = fc.string({ unit: "grapheme", maxLength: 4 });
const fields = fc.record({
  body: fc.oneof(
    { arbitrary: fc.uint8Array({ maxLength: 200, size: "max" }), weight: 9 },
    { arbitrary: fc.constant(new Uint8Array(9000)), weight: 1 },
  ),
  tag: text,
  orderKey: text,
  lookupKeys: fc.array(text, { maxLength: 2 }),
  queue: fc.option(fc.nat(5), { nil: undefined }),
});
const run = fc.record({
  messages: fc.array(fields, { minLength: 1, maxLength: 4 }),
  header: fc.record({
    queue: fc.nat(16_383),
    firstOffset: upTo(48),
    storedAtMs: upTo(48),
    epoch: upTo(32),
    firstSerial: upTo(48),
    leaseEndsAtMs: upTo(48),
    // The SDK joins neighbours with the same attempt.
    attempt: fc.oneof(fc.constant(1), fc.integer({ min: 1, max: 10_000 })),
  }),
});

function sliceOf(messages: object[]) {
  const writer = new BinaryWriter().raw(Buffer.from("<"));
  for (const message of messages) writer.bytes(toBinary(MessageSchema, create(MessageSchema, message)));
  const bytes = Buffer.from(writer.raw(Buffer.from(">")).finish());
  return { bytes, start: 1, end: bytes.length - 1, count: messages.length };
}

const deliveries = fc
  .tuple(fc.array(run, { minLength: 1, maxLength: 4 }), fc.nat(0xffff), fc.constantFrom(1, 8, 97, 999_999_999_999_970))
  .map(([runs, shard, first]) => {
    const member = `${shard}.0123456789abcdef`;
    let lease = first;
    const slices = runs.map(({ messages, header }) => {
      lease += messages.length;
      return { ...sliceOf(messages), ...header, firstLease: lease - messages.length };
    });
    const expected = slices.flatMap(({ queue, firstOffset, storedAtMs, epoch, firstSerial, firstLease, attempt }, at) =>
      runs[at]!.messages.map((message, index) =>
        create(ReceivedMessageSchema, {
          ...message,
          id: formatMessageId({ shard, epoch, serial: firstSerial + index }),
          queue,
          offset: BigInt(firstOffset + index),
          storedAtMs: BigInt(storedAtMs),
          lease: `${member}:${firstLease + index}`,
          attempt,
          leaseEndsAtMs: BigInt(slices[at]!.leaseEndsAtMs),
        }),
      ),
    );
    return { shard, delivery: { member, withdrawn: [], slices }, expected };
  });

const canonical = (init: object) => Buffer.from(toBinary(PullResponseSchema, create(PullResponseSchema, init)));
const reencoded = (responses: (Buffer | Buffer[])[]) =>
  canonical(fromBinary(PullResponseSchema, Buffer.concat(responses.map(joinParts))));

test("a delivery decodes in protobuf-es to what went in, as messages and as runs", () => {
  const property = fc.property(deliveries, ({ shard, delivery, expected }) => {
    expect(reencoded(encodeDelivery(delivery)).equals(canonical({ messages: expected }))).toBe(true);
    const runs = delivery.slices.map(({ bytes, start, end, queue, count, epoch, attempt, ...large }) => ({
      ...Object.fromEntries(Object.entries(large).map(([name, value]) => [name, BigInt(value)])),
      queue,
      count,
      epoch,
      attempt,
      messages: bytes.subarray(start, end),
    }));
    const asRuns = canonical({ member: delivery.member, shard, runs });
    expect(reencoded(encodeDeliveryAsRuns(delivery)).equals(asRuns)).toBe(true);
  });
  fc.assert(property, SEEDED);
});

test("the SDK reads the same messages from either form, whoever encoded it and in whatever order it looks", () => {
  const form = fc.constantFrom(encodeDelivery, encodeDeliveryAsRuns);
  const property = fc.property(deliveries, form, fc.boolean(), fc.boolean(), (sent, encode, again, backwards) => {
    const responses = encode(sent.delivery);
    const { member, slices, rest } = splitPullResponse(again ? reencoded(responses) : joinParts(responses[0]!));
    const owner = { handle: member, shard: sent.shard, topic: "t", keyPrefix: "" } as ShardMember;
    const places = leasedRuns(owner, slices, Order.KEY, 0)
      .flatMap((run) => Array.from({ length: run.count }, (_, index) => ({ run, index })))
      .map((place, at) => ({ ...place, wanted: sent.expected[at]! }));
    expect([rest, places.length]).toEqual([undefined, sent.expected.length]);
    for (const { run, index, wanted } of backwards ? places.reverse() : places) {
      if (again) expect(run.keyOf(index)).toBe(wanted.orderKey || undefined);
      expect(run.offsetOf(index)).toBe(Number(wanted.offset));
      const { body, ...message } = new DeliveredMessage(run, index);
      expect(message).toEqual({ ...messageFromProto("t", wanted), body: undefined, attempt: wanted.attempt });
      expect([Buffer.compare(body, wanted.body), `${member}:${run.firstLease + index}`]).toEqual([0, wanted.lease]);
    }
  });
  fc.assert(property, SEEDED);
});

test.each([encodeDelivery, encodeDeliveryAsRuns])(
  "%o divides any delivery into responses that a client accepts",
  (encode) => {
    const member = `65535.${"f".repeat(32)}`;
    const header = {
      queue: 16_383,
      firstOffset: 2 ** 47,
      storedAtMs: 2 ** 47,
      epoch: 2 ** 31,
      firstSerial: 2 ** 47,
      attempt: 9999,
      leaseEndsAtMs: 2 ** 47,
    };
    const empty = { bytes: Buffer.alloc(65_000), start: 0, end: 65_000, count: 65_000 };
    const largest = sliceOf([{ body: new Uint8Array(LIMITS.bodyBytes) }]);
    const slices = [empty, largest, largest].map((slice) => ({ ...slice, ...header, firstLease: 9e14 }));
    const withdrawn = Array.from({ length: 70_000 }, () => ({
      member,
      first: 9e14,
      count: encode === encodeDelivery ? 2 : 1_000_000,
    }));
    const responses = encode({ member, withdrawn, slices }).map(joinParts);
    expect(Math.max(...responses.map(({ length }) => length))).toBeLessThanOrEqual(LIMITS.responseBytes);
    const { messages, runs, ...rest } = fromBinary(PullResponseSchema, Buffer.concat(responses));
    expect([runs.reduce((sum, { count }) => sum + count, messages.length), rest.withdrawn.length]).toEqual([
      65_002, 70_000,
    ]);
  },
);
