/** A record that is a patched copy of its neighbour must equal the one that is written from scratch. */
import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { type FetchedRun, FetchedRunSchema } from "../../../../gen/gantry/peer/v1/offsets_pb.js";
import { FieldWriter } from "../../../../src/common/model/encoding/field-writer.js";
import { MESSAGE_TAGS } from "../../../../src/common/model/encoding/message-scan.js";
import { writeVarint } from "../../../../src/common/model/encoding/wire.js";
import { writeOrigin } from "../../../../src/server/rocketmq/origin.js";
import { hostOf } from "../../../../src/server/rocketmq/remoting/messages/hosts.js";
import { RecordWriter } from "../../../../src/server/rocketmq/remoting/messages/record-writer.js";
import { decodeRecords } from "../../../support/remoting-client.js";

const TEXTS = ["id", "tag", "orderKey", "key", "otherKey", "name", "value", "idempotencyKey"] as const;

/** Empty texts and zeros are left out of the message. */
interface Draft extends Record<(typeof TEXTS)[number], string> {
  bodyBytes: number;
  isBodyLast: boolean;
  /** Some encoders write the field of an empty body too. */
  spellsEmptyBody: boolean;
  origin: "none" | "classic" | "grpc";
  bornHost: string;
  bornAtMs: number;
  flag: number;
  priority: number;
  deliverAtMs: number;
  replyByMs: number;
}

interface Place {
  firstOffset: number;
  firstSerial: number;
  queue: number;
  storeIp: string;
  topic: string;
  namesOriginal: boolean;
}

const BARE: Draft = {
  ...{ id: "", tag: "", orderKey: "", key: "", otherKey: "", name: "", value: "", idempotencyKey: "" },
  ...{ bodyBytes: 10, isBodyLast: false, origin: "none", bornHost: "10.0.0.1:5000", bornAtMs: 0, flag: 0 },
  ...{ spellsEmptyBody: false, priority: 0, deliverAtMs: 0, replyByMs: 0 },
};
const PLACE: Place = { firstOffset: 0, firstSerial: 0, queue: 0, storeIp: "10.0.0.9", topic: "t", namesOriginal: true };

function varint(value: number): Buffer {
  const bytes = Buffer.alloc(10);
  return bytes.subarray(0, writeVarint(bytes, 0, value));
}

const sized = (value: Buffer) => Buffer.concat([varint(value.length), value]);
const number = (tag: number, value: number) => Buffer.concat(value > 0 ? [varint(tag), varint(value)] : []);
const field = (tag: number, value: string | Buffer) =>
  Buffer.concat(value.length > 0 ? [varint(tag), sized(Buffer.from(value))] : []);
const bodyOf = ({ bodyBytes }: Draft, index: number) => Buffer.alloc(bodyBytes, `${index}\x01\n`);

const originWriter = new FieldWriter();

function originOf({ origin, id, bornAtMs, bornHost, flag }: Draft): Buffer | string {
  if (origin === "none") return "";
  const [messageId, digest] = origin === "classic" ? [id, undefined] : ["", Buffer.alloc(16, 7)];
  originWriter.start(0);
  writeOrigin(originWriter, { messageId, bornAtMs, bornHost, traceContext: undefined, flag }, digest);
  return originWriter.finish().subarray(1);
}

/** With its length first, as it lies in a run. */
function encode(draft: Draft, index: number): Buffer {
  const hasBody = draft.bodyBytes > 0 || draft.spellsEmptyBody;
  const body = Buffer.concat(hasBody ? [varint(MESSAGE_TAGS.body), sized(bodyOf(draft, index))] : []);
  const rest = [
    field(MESSAGE_TAGS.tag, draft.tag),
    field(MESSAGE_TAGS.orderKey, draft.orderKey),
    field(MESSAGE_TAGS.lookupKey, draft.key),
    field(MESSAGE_TAGS.lookupKey, draft.otherKey),
    field(MESSAGE_TAGS.property, draft.name && Buffer.concat([field(0x0a, draft.name), field(0x12, draft.value)])),
    number(MESSAGE_TAGS.deliverAtMs, draft.deliverAtMs),
    field(MESSAGE_TAGS.idempotencyKey, draft.idempotencyKey),
    field(MESSAGE_TAGS.origin, originOf(draft)),
    number(MESSAGE_TAGS.priority, draft.priority),
    number(MESSAGE_TAGS.replyByMs, draft.replyByMs),
  ];
  return sized(Buffer.concat(draft.isBodyLast ? [...rest, body] : [body, ...rest]));
}

function expectSameAsAlone(drafts: Draft[], place: Place): void {
  const { firstOffset, firstSerial, queue, storeIp, topic, namesOriginal } = place;
  const runOf = (messages: Buffer[], index: number): FetchedRun => ({
    $typeName: FetchedRunSchema.typeName,
    firstOffset: firstOffset + index,
    firstSerial: firstSerial + index,
    storedAtMs: 1_700_000_000_000,
    epoch: 3,
    messages: Buffer.concat(messages),
    count: messages.length,
  });
  const storeHost = hostOf(storeIp, 10_911);
  const write = (runs: FetchedRun[]) => {
    const writer = new RecordWriter(storeHost);
    writer.addRuns(1, queue, runs, { topic, namesOriginal });
    expect(writer.count).toBe(drafts.length);
    return writer.finish();
  };
  const messages = drafts.map(encode);
  const together = write([runOf(messages, 0)]);
  const alone = write(messages.map((message, index) => runOf([message], index)));
  expect(together.toString("latin1")).toBe(alone.toString("latin1"));
  expect(decodeRecords(together).map(({ queueOffset, body }) => `${queueOffset} ${body.toString()}`)).toEqual(
    drafts.map((draft, index) => `${firstOffset + index} ${bodyOf(draft, index).toString()}`),
  );
}

const mostly = <Value>(usual: Value, ...others: Value[]) =>
  fc.oneof({ weight: 5, arbitrary: fc.constant(usual) }, { weight: 1, arbitrary: fc.constantFrom(...others) });
const text = fc.oneof(fc.constant(""), fc.string({ unit: fc.constantFrom(..."09afAZ:"), minLength: 1, maxLength: 12 }));
const fields = {
  ...(Object.fromEntries(TEXTS.map((name) => [name, text])) as Record<(typeof TEXTS)[number], typeof text>),
  bodyBytes: fc.oneof(fc.integer({ min: 1, max: 140 }), fc.constantFrom(0, 8, 127, 128), mostly(1, 16_383, 16_384)),
  isBodyLast: mostly(false, true),
  spellsEmptyBody: fc.boolean(),
  origin: fc.constantFrom<Draft["origin"]>("none", "classic", "grpc"),
  bornHost: fc.constantFrom("10.0.0.1:5000", "10.0.0.2:5000", "[2001:db8::1]:5000", "[2001:db8::2]:5000", ""),
  bornAtMs: fc.constantFrom(0, 1_700_000_000_001, 1_700_000_000_002),
  flag: fc.constantFrom(0, 1, 2, -1),
  priority: mostly(0, 1, 2),
  deliverAtMs: mostly(0, 1_700_000_000_001, 1_700_000_000_002),
  replyByMs: mostly(0, 1_700_000_000_001),
};

type Change = (draft: Draft) => Draft;

const newCharacter: fc.Arbitrary<Change> = fc
  .tuple(
    fc.constantFrom(...TEXTS),
    fc.nat(11),
    mostly("7", "\x00", "\x01", "\x02", "\x03", " "),
    fc.constantFrom(..."bcd"),
  )
  .map(([name, place, character, letter]) => (draft) => {
    const old = draft[name];
    const at = place % old.length;
    return old
      ? { ...draft, [name]: old.slice(0, at) + (character === "7" ? letter : character) + old.slice(at + 1) }
      : draft;
  });
const newFields = (values: fc.Arbitrary<Partial<Draft>>): fc.Arbitrary<Change> =>
  values.map((changed) => (draft) => ({ ...draft, ...changed }));
const change = fc.oneof(
  { weight: 6, arbitrary: newCharacter },
  { weight: 3, arbitrary: newFields(fc.record({ bodyBytes: fields.bodyBytes })) },
  {
    weight: 2,
    arbitrary: newFields(fc.oneof(...Object.entries(fields).map(([name, one]) => fc.record({ [name]: one })))),
  },
);
/** Each message is its predecessor with at most a few changes. */
const neighbours = fc
  .tuple(fc.record(fields), fc.array(fc.array(change, { maxLength: 3 }), { maxLength: 40, size: "max" }))
  .map(([first, steps]) => {
    const drafts: Draft[] = [first];
    for (const changes of steps) drafts.push(changes.reduce((draft, apply) => apply(draft), drafts.at(-1)!));
    return drafts;
  });
const justBelow = (...edges: number[]) =>
  fc.tuple(fc.constantFrom(...edges), fc.nat(10)).map(([edge, distance]) => edge - distance);
const places: fc.Arbitrary<Place> = fc.record({
  firstOffset: justBelow(10, 100, 200, 1000, 1e9, 2 ** 31, 2 ** 32, 1e10, 2 ** 40),
  firstSerial: justBelow(10, 0x10, 0xa0, 0x100, 0xa000, 2 ** 32, 2 ** 44),
  queue: fc.constantFrom(0, 9, 1023),
  storeIp: fc.constantFrom("10.0.0.9", "2001:db8::9"),
  topic: fc.constantFrom("t", "payments", "p".repeat(127)),
  namesOriginal: mostly(true, false),
});

describe("the records of a run", () => {
  it("are those that its messages give alone", () => {
    fc.assert(fc.property(neighbours, places, expectSameAsAlone), { seed: 4109, numRuns: 300 });
  });

  it("stay whole when they outgrow the room that was made for them", () => {
    const draft = { ...BARE, tag: "paid", orderKey: "account", key: "order", name: "currency", value: "EUR" };
    for (const count of [32, 100, 340, 1024])
      expectSameAsAlone(new Array<Draft>(count).fill(draft), { ...PLACE, firstOffset: 1_000_000 });
  });

  it("take nothing from behind a message of no bytes", () => {
    // The third message's length is 10, which is also the tag of a body.
    const drafts = [1, 0, 8].map((bodyBytes) => ({ ...BARE, bodyBytes }));
    expectSameAsAlone(drafts, PLACE);
  });
});
