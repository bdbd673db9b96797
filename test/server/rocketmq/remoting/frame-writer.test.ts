import fc from "fast-check";
import { expect, it } from "vitest";
import { hostOf, writeOffsetIds } from "../../../../src/server/rocketmq/remoting/messages/hosts.js";
import type { FieldValue } from "../../../../src/server/rocketmq/remoting/wire/command.js";
import { FrameWriter } from "../../../../src/server/rocketmq/remoting/wire/frame-writer.js";

/** A field's value, and the text that a client must read. */
type Value = [FieldValue | undefined, string | undefined];

function decodeFrames(bytes: Buffer) {
  const frames = [];
  let at = 0;
  while (at < bytes.length) {
    const [end, bodyStart] = [at + 4 + bytes.readInt32BE(at), at + 8 + bytes.readInt32BE(at + 4)];
    const header = JSON.parse(bytes.toString("utf8", at + 8, bodyStart)) as object;
    frames.push({ ...header, body: bytes.toString("latin1", bodyStart, end) });
    at = end;
  }
  expect(at).toBe(bytes.length);
  return frames;
}

const hex = (value: number, digits: number) => value.toString(16).padStart(digits, "0").toUpperCase();
const text = fc.oneof(
  fc.string({ unit: "binary" }),
  fc.string({ unit: fc.constantFrom(...'",\\{}\n\x01é', "\ud800") }),
  fc.tuple(fc.constantFrom(..."a€\x02"), fc.nat(700)).map(([character, count]) => character.repeat(count)),
);
const number = fc.oneof(
  fc.maxSafeInteger(),
  fc.tuple(fc.constantFrom(0, 10, 100, 1e9, 2 ** 31, 2 ** 32), fc.nat(1)).map(([edge, less]) => edge - less),
);
const offsetIds = fc
  .tuple(
    fc.constantFrom(hostOf("10.0.0.9", 10_911), hostOf("2001:db8::9", 10_911)),
    fc.array(fc.record({ queue: fc.nat(0xffff), offset: fc.integer({ min: 0, max: 2 ** 48 - 1 }) }), {
      minLength: 1,
      maxLength: 30,
      size: "max",
    }),
  )
  .map(([host, places]): Value => {
    const start = Buffer.from(host.bytes).toString("hex").toUpperCase();
    const ids = places.map(({ queue, offset }) => start + hex(queue, 4) + hex(offset, 12));
    return [(out) => writeOffsetIds(out, host, places), ids.join()];
  });
const value = fc.oneof(
  { weight: 6, arbitrary: fc.oneof(text, number, fc.bigInt(), fc.boolean()).map((one): Value => [one, String(one)]) },
  { weight: 1, arbitrary: fc.constant<Value>([undefined, undefined]) },
  { weight: 1, arbitrary: offsetIds },
);
const name = fc.constantFrom("a", "msgId", "queueId", "queueOffset", "nextBeginOffset", "suggestWhichBrokerId");
const frame = fc.record({
  code: fc.constantFrom(0, 19, 200_050),
  opaque: fc.integer(),
  flag: fc.nat(2),
  remark: fc.option(text, { nil: undefined, freq: 2 }),
  values: fc.option(fc.dictionary(name, value), { nil: undefined }),
  bodyBytes: fc.option(fc.oneof(fc.nat(600), fc.constantFrom(0, 16_384, 16_385, 70_000)), { nil: undefined }),
});

const pick = <Index extends 0 | 1>(values: Record<string, Value>, index: Index) =>
  Object.fromEntries(Object.entries(values).map(([key, pair]) => [key, pair[index]]));

it("the frames of each write decode to what was added, whatever is written later", () => {
  const property = fc.property(fc.array(fc.array(frame, { maxLength: 6 }), { maxLength: 3 }), (writes) => {
    const writer = new FrameWriter();
    const written = writes.map((frames) => {
      const expected = frames.map(({ code, opaque, flag, remark, values, bodyBytes }) => {
        const body = bodyBytes === undefined ? undefined : Buffer.alloc(bodyBytes, `${opaque},`);
        writer.add(code, opaque, flag, { remark, fields: values && pick(values, 0), body });
        return {
          ...{ language: "JAVA", version: 479, code, opaque, flag, remark: remark || undefined },
          ...{ extFields: pick(values ?? {}, 1), body: body?.toString("latin1") ?? "" },
        };
      });
      return { expected, bytes: writer.bytes, parts: writer.take() };
    });
    for (const { expected, bytes, parts } of written) {
      expect(Buffer.concat(parts).length).toBe(bytes);
      expect(decodeFrames(Buffer.concat(parts))).toEqual(expected);
    }
  });
  fc.assert(property, { seed: 479, numRuns: 400 });
});
