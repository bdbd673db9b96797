/** A batch's entry that is a patched copy of its neighbour must equal the one that is encoded from scratch. */
import fc from "fast-check";
import { expect, it } from "vitest";
import { GantryError } from "../../../../src/common/model/errors.js";
import { LIMITS } from "../../../../src/common/model/limits.js";
import { hostOf } from "../../../../src/server/rocketmq/remoting/messages/hosts.js";
import { toIncoming } from "../../../../src/server/rocketmq/remoting/producer/incoming.js";
import type { Entry, SendRequest } from "../../../../src/server/rocketmq/remoting/producer/send-request.js";

interface Draft {
  flag: number;
  bodyBytes: number;
  /** The properties, a character for each byte. */
  text: string;
}

const ID = "UNIQ_KEY\x01";
const SENDER = hostOf("10.0.0.1", 5000);

function batchOf(drafts: Draft[], queue: number): SendRequest {
  const parts: Buffer[] = [];
  let at = 0;
  const add = (part: Buffer) => (parts.push(part), (at += part.length));
  const entries = drafts.map(({ flag, bodyBytes, text }, index): Entry => {
    const [bodyStart, bodyEnd] = [at, add(Buffer.alloc(bodyBytes, `${index}\x02`))];
    const textStart = add(Buffer.alloc(2));
    return { flag, bodyStart, bodyEnd, textStart, textEnd: add(Buffer.from(text, "latin1")) };
  });
  const body = Buffer.concat(parts);
  return {
    ...{ group: "producers", topic: "t", queue, isHalf: false, isBatch: true, bornAtMs: 1_700_000_000_001 },
    ...{ reconsumeTimes: 0, maxReconsumeTimes: undefined, body, text: body, entries },
  };
}

/** The messages of these requests, or the first refusal. */
function outcomeOf(sends: SendRequest[]) {
  try {
    return sends
      .flatMap((send) => toIncoming(send, SENDER))
      .map(({ bytes, start, end, ...fields }) => ({ ...fields, bytes: bytes.toString("latin1", start, end) }));
  } catch (caught) {
    if (caught instanceof GantryError) return caught.message;
    throw caught;
  }
}

function expectSameAsAlone(drafts: Draft[], queue: number) {
  const batch = batchOf(drafts, queue);
  const outcome = outcomeOf([batch]);
  expect(outcome).toEqual(outcomeOf(batch.entries.map((entry) => ({ ...batch, entries: [entry] }))));
  return outcome;
}

const PROPERTIES = [
  ...["TAGS\x01paid", "KEYS\x01a b", "WAIT\x01true", "currency\x01EUR", "DELAY\x012", "_SYS_MSG_PRIORITY_\x013"],
  ...[`${ID}other`, "empty\x01"],
];
const bodyBytes = fc.oneof(fc.nat(140), fc.constantFrom(0, 127, 128, 16_383, 16_384));
const first: fc.Arbitrary<Draft> = fc.record({
  flag: fc.constantFrom(0, -1),
  bodyBytes,
  text: fc
    .tuple(
      fc.shuffledSubarray(PROPERTIES),
      fc.nat(8),
      fc.constantFrom(32, 32, 0, 1, 3, 127),
      fc.constantFrom("\x02", ""),
    )
    .map(([others, at, idBytes, end]) => {
      const id = ID + "7".repeat(idBytes);
      return [...others.slice(0, at), id, ...others.slice(at)].join("\x02") + end;
    }),
});

type Change = (draft: Draft) => Draft;

const replaced = (draft: Draft, at: number, character: string): Draft => ({
  ...draft,
  text: draft.text.slice(0, at) + character + draft.text.slice(at + 1),
});
const inId = (characters: string) =>
  fc.tuple(fc.nat(126), fc.constantFrom(...characters)).map(([place, character]): Change => (draft) => {
    const start = draft.text.lastIndexOf(ID) + ID.length;
    const length = `${draft.text}\x02`.indexOf("\x02", start) - start;
    return length > 0 ? replaced(draft, start + (place % length), character) : draft;
  });
const anywhere = fc.tuple(fc.nat(300), fc.constantFrom(..."15 \x01\x02")).map(
  ([place, character]): Change =>
    (draft) =>
      replaced(draft, place % draft.text.length, character),
);
const change = fc.oneof(
  { weight: 12, arbitrary: inId("0123ABCD") },
  { weight: 4, arbitrary: bodyBytes.map((bytes): Change => (draft) => ({ ...draft, bodyBytes: bytes })) },
  { weight: 1, arbitrary: inId("\x00\x01\x02\xff") },
  { weight: 1, arbitrary: anywhere },
  { weight: 1, arbitrary: fc.nat(2).map((flag): Change => (draft) => ({ ...draft, flag })) },
  { weight: 1, arbitrary: fc.constant<Change>((draft) => ({ ...draft, text: `${draft.text}1` })) },
);
/** Each entry is its predecessor with at most a few changes. */
const neighbours = fc
  .tuple(first, fc.array(fc.array(change, { maxLength: 3 }), { maxLength: 20, size: "max" }))
  .map(([draft, steps]) => {
    const drafts = [draft];
    for (const changes of steps) drafts.push(changes.reduce((last, apply) => apply(last), drafts.at(-1)!));
    return drafts;
  });

it("a batch gives the messages that its entries give alone", () => {
  const property = fc.property(neighbours, fc.constantFrom(-1, 0, 300), (drafts, queue) => {
    expectSameAsAlone(drafts, queue);
  });
  fc.assert(property, { seed: 320, numRuns: 800 });
});

it("a batch is refused for a body that is too large, also behind an entry that is otherwise alike", () => {
  const drafts = [1, LIMITS.bodyBytes + 1].map((bytes, index) => ({ flag: 0, bodyBytes: bytes, text: ID + index }));
  expect(expectSameAsAlone(drafts, 0)).toMatch(/body/i);
});
