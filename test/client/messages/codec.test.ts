import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { ReceivedMessageSchema } from "../../../gen/gantry/v1/message_pb.js";
import { SendStreamRequestSchema, SendStreamResponseSchema } from "../../../gen/gantry/v1/producer_pb.js";
import { GantryError, type OutgoingMessage } from "../../../src/client/index.js";
import { DecodedMessage, readOrderKey } from "../../../src/client/messages/message-decoder.js";
import { MessageEncoder } from "../../../src/common/model/encoding/message-encoder.js";
import { decodeResults, encodeFrame, frameBytesMax } from "../../../src/client/producer/send-frames.js";
import { queueOfKey } from "../../../src/common/model/messages/key-hash.js";
import { LIMITS } from "../../../src/common/model/limits.js";
import { scanMessage } from "../../../src/common/model/encoding/message-scan.js";
import { WireReader } from "../../../src/common/model/encoding/wire.js";
import { encode } from "../../../src/common/rpc/codec.js";

const SEEDED = { seed: 20_240, numRuns: 300 };
const text = (minLength = 0) =>
  fc.oneof(
    ...(["binary", "binary-ascii"] as const).map((unit) => fc.string({ unit, minLength, maxLength: 60, size: "max" })),
  );
const big = fc.maxSafeNat();
const optional = { requiredKeys: [] };

const outgoing: fc.Arbitrary<OutgoingMessage> = fc
  .tuple(
    fc.record(
      {
        body: fc.oneof(text(), fc.uint8Array({ maxLength: 20_000, size: "medium" })),
        tag: text(),
        lookupKeys: fc.array(text(1), { maxLength: 4 }),
        properties: fc.dictionary(fc.oneof(text(1), fc.constantFrom("__proto__", "constructor", "7")), text(), {
          maxKeys: 4,
        }),
      },
      optional,
    ),
    fc.oneof(fc.record({ orderKey: text(1), idempotencyKey: text(1) }, optional), fc.record({ queue: fc.nat(20_000) })),
    fc.record({ priority: fc.nat(9), ttlMs: fc.integer({ min: 1, max: 2 ** 34 }) }, optional),
    fc.oneof(
      fc.record({ delayMs: fc.nat() }, optional),
      fc.record({ deliverAt: fc.date({ min: new Date(1), noInvalidDate: true }) }),
    ),
  )
  .map((parts) => Object.assign({}, ...parts));

function toProto({ body = "", delayMs = 0, deliverAt, ttlMs = 0, lookupKeys = [], ...rest }: OutgoingMessage) {
  const bytes = new Uint8Array(typeof body === "string" ? Buffer.from(body) : body);
  return {
    ...rest,
    body: bytes,
    lookupKeys: [...lookupKeys],
    delayMs: BigInt(delayMs),
    ttlMs: BigInt(ttlMs),
    deliverAtMs: BigInt(deliverAt?.getTime() ?? 0),
  };
}

function topicOf(name: string) {
  return { head: encode(SendStreamRequestSchema, { topic: name }) };
}

function entryOf(message: OutgoingMessage, topic = topicOf("t")) {
  const encoder = new MessageEncoder();
  encoder.load(message);
  const bytes = Buffer.alloc(encoder.entryBytes + 3);
  encoder.write(bytes, 3);
  return { topic, slab: { bytes }, start: 3, end: bytes.length, keyHash: encoder.keyHash };
}

describe("the hand-written codec", () => {
  it("writes the frames that protobuf-es writes", () => {
    const sequence = fc.record({
      producer: fc.uint8Array({ minLength: 16, maxLength: 16 }),
      shard: fc.nat(65_535),
      number: big,
      firstPending: big,
      resendAgeMs: big,
    });
    fc.assert(
      fc.property(
        fc.array(fc.array(outgoing, { minLength: 1, maxLength: 4 }), { minLength: 1, maxLength: 3 }),
        sequence,
        (parts, numbers) => {
          const entries = parts.flatMap((messages, place) => {
            const topic = topicOf(`t${place}`);
            return messages.map((message) => entryOf(message, topic));
          });
          const frame = encodeFrame(entries, numbers, Buffer.alloc(frameBytesMax(entries)));
          const topics = parts.map((messages, place) => ({ topic: `t${place}`, messages: messages.map(toProto) }));
          const { number, firstPending, resendAgeMs } = numbers;
          const expected = encode(SendStreamRequestSchema, {
            ...(topics.length === 1 ? topics[0] : { topics }),
            packReceipts: true,
            sequence: {
              ...numbers,
              number: BigInt(number),
              firstPending: BigInt(firstPending),
              resendAgeMs: BigInt(resendAgeMs),
            },
          });
          expect(frame.toString("hex")).toBe(expected.toString("hex"));
        },
      ),
      SEEDED,
    );
  });

  it("picks the queue that the broker picks", () => {
    fc.assert(
      fc.property(outgoing, (message) => {
        const key = message.orderKey || message.idempotencyKey;
        expect(entryOf(message).keyHash % 1000).toBe(key ? queueOfKey(key, 1000) : -1);
      }),
      SEEDED,
    );
  });

  it("reads the messages that protobuf-es writes, past fields that it does not know", () => {
    fc.assert(
      fc.property(outgoing, big, fc.nat(), (message, offset, attempt) => {
        const proto = toProto(message);
        const received = { ...proto, id: "id", offset: BigInt(offset), storedAtMs: 1234n, lease: "0.ab:7", attempt };
        const bytes = Buffer.concat([encode(ReceivedMessageSchema, received), Buffer.from([0xa2, 0x06, 1, 9])]);
        const { properties, ...decoded } = new DecodedMessage("t", bytes, 0, bytes.length);
        expect(Object.entries(properties)).toEqual(Object.entries(message.properties ?? {}));
        expect(decoded).toEqual({
          id: "id",
          topic: "t",
          queue: message.queue ?? 0,
          offset,
          storedAt: new Date(1234),
          body: proto.body,
          tag: message.tag || undefined,
          orderKey: message.orderKey || undefined,
          lookupKeys: proto.lookupKeys,
          idempotencyKey: message.idempotencyKey || undefined,
          delayMs: message.delayMs || undefined,
          priority: message.priority ?? 0,
          ttlMs: message.ttlMs,
          deliverAt: message.deliverAt,
        });
        expect(readOrderKey(bytes, 0, bytes.length)).toBe(decoded.orderKey ?? "");
      }),
      SEEDED,
    );
  });

  it("reads the results that protobuf-es writes", () => {
    const receipt = fc.record({
      id: text(),
      queue: fc.nat(),
      offset: fc.option(big, { nil: undefined }),
      duplicate: fc.boolean(),
    });
    fc.assert(
      fc.property(fc.array(receipt), (receipts) => {
        const results = receipts.map((each) => ({
          ...each,
          offset: each.offset === undefined ? undefined : BigInt(each.offset),
        }));
        const refusal = { error: { code: "DISK_FULL", reason: "Full." } };
        const bytes = toBinary(
          SendStreamResponseSchema,
          create(SendStreamResponseSchema, { results: [...results, refusal] }),
        );
        expect(decodeResults(Buffer.from(bytes), 0)).toEqual([...receipts, new GantryError("DISK_FULL", "Full.")]);
      }),
      SEEDED,
    );
  });

  it("takes a message with every field at its limit, as the broker does", () => {
    const key = (index: number) => String(index).padEnd(LIMITS.keyBytes, "k");
    const {
      slab: { bytes },
      start,
    } = entryOf({
      body: new Uint8Array(LIMITS.bodyBytes),
      tag: key(0),
      orderKey: key(0),
      idempotencyKey: key(0),
      delayMs: LIMITS.delayMs,
      lookupKeys: Array.from({ length: LIMITS.lookupKeys }, (_, index) => key(index)),
      properties: Object.fromEntries(Array.from({ length: LIMITS.properties }, (_, index) => [key(index), "v"])),
    });
    const reader = new WireReader(bytes, start + 1);
    expect(scanMessage(bytes, reader.delimited(), reader.at).idempotencyKey).toBe(key(0));
    expect(fromBinary(SendStreamRequestSchema, bytes.subarray(start)).messages[0]!.lookupKeys).toHaveLength(32);
  });

  it.each([
    [{ body: new Uint8Array(4_000_001) }, "LIMIT_EXCEEDED", /body.*4,000,000/],
    [{ body: "é".repeat(2_000_001) }, "LIMIT_EXCEEDED", /body.*4,000,000/],
    [{ tag: "é".repeat(128) }, "LIMIT_EXCEEDED", /tag.*255/],
    [{ orderKey: "k".repeat(256) }, "LIMIT_EXCEEDED", /orderKey.*255/],
    [{ lookupKeys: Array(33).fill("k") }, "LIMIT_EXCEEDED", /lookupKeys.*32/],
    [{ properties: { a: "v".repeat(200_000) } }, "LIMIT_EXCEEDED", /properties.*32,768/],
    [{ delayMs: LIMITS.delayMs + 1 }, "LIMIT_EXCEEDED", /delayMs/],
    [{ lookupKeys: [""] }, "INVALID_ARGUMENT", /lookupKeys is empty/],
    [{ lookupKeys: "k" }, "INVALID_ARGUMENT", /lookupKeys must be an array/],
    [{ body: "a\ud800" }, "INVALID_ARGUMENT", /body.*surrogate/],
    [{ orderKey: "\udc00" }, "INVALID_ARGUMENT", /orderKey.*surrogate/],
    [{ properties: { a: "\udc00" } }, "INVALID_ARGUMENT", /properties.*surrogate/],
    [{ properties: { amount: 7 } }, "INVALID_ARGUMENT", /properties\["amount"\] must be a string/],
    [{ properties: new Map([["a", "b"]]) }, "INVALID_ARGUMENT", /properties must be a plain object/],
    [{ body: { id: 7 } }, "INVALID_ARGUMENT", /JSON\.stringify/],
    [{ delayMs: -1 }, "INVALID_ARGUMENT", /delayMs/],
    [{ delayMs: NaN }, "INVALID_ARGUMENT", /delayMs/],
    [{ deliverAt: new Date(NaN) }, "INVALID_ARGUMENT", /invalid Date/],
    [{ delayMs: 1, deliverAt: new Date() }, "INVALID_ARGUMENT", /both delayMs and deliverAt/],
    [{ queue: 1, orderKey: "k" }, "INVALID_ARGUMENT", /both queue and orderKey/],
    [{ order_key: "k" }, "INVALID_ARGUMENT", /Did you mean "orderKey"/],
    [{ ttl: 5 }, "INVALID_ARGUMENT", /Did you mean "ttlMs"/],
    [{ headers: {} }, "INVALID_ARGUMENT", /Did you mean "properties"/],
    ["paid", "INVALID_ARGUMENT", /body/],
    [Buffer.from("paid"), "INVALID_ARGUMENT", /must be an object/],
  ])("refuses bad message %#", (message, code, text) => {
    expect(() => entryOf(message as OutgoingMessage)).toThrow(
      expect.objectContaining({ code, message: expect.stringMatching(text) }),
    );
  });
});
