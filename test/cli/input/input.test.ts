import { Readable } from "node:stream";
import { gzipSync } from "node:zlib";
import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { checkMessage } from "../../../src/common/model/encoding/message-encoder.js";
import { jsonMembers } from "../../../src/cli/input/json-members.js";
import { parseJsonMessage } from "../../../src/cli/input/json-message.js";
import { LineReader } from "../../../src/cli/input/line-reader.js";

const seeded = { seed: 2, numRuns: 200 };

async function readLines(bytes: Buffer, { chunkBytes = 65_536, exact = false, lineBytesMax = 10_000 } = {}) {
  const chunks = [];
  for (let at = 0; at < bytes.length; at += chunkBytes) chunks.push(bytes.subarray(at, at + chunkBytes));
  const reader = new LineReader({ exact, lineBytesMax });
  const lines: Buffer[] = [];
  let error: string | undefined;
  try {
    for await (const some of reader.read(Readable.from(chunks))) for (const line of some) lines.push(line.bytes);
  } catch (caught) {
    error = `${reader.lineNumber}: ${(caught as Error).message}`;
  }
  return { lines, texts: lines.map(String), notes: reader.notes().join(" "), error };
}

describe("lines", () => {
  const encodings = [
    (text: string) => Buffer.from(text),
    (text: string) => Buffer.from(`\ufeff${text}`),
    (text: string) => Buffer.from(`\ufeff${text}`, "utf16le"),
    (text: string) => Buffer.from(`\ufeff${text}`, "utf16le").swap16(),
  ];

  it("are the same in any encoding, with any line end, however the stream is cut", async () => {
    const line = fc.string({ unit: fc.constantFrom(..."aé 注上😀\t{") }).map((text) => `x${text}`);
    await fc.assert(
      fc.asyncProperty(
        fc.array(line, { minLength: 1 }),
        fc.constantFrom(...encodings),
        fc.constantFrom("\n", "\r\n", "\r", "\n\n", "\r\n \r\n"),
        fc.boolean(),
        fc.integer({ min: 1, max: 40 }),
        async (texts, encode, end, endsLast, chunkBytes) => {
          const bytes = encode(texts.join(end) + (endsLast ? end : ""));
          expect(await readLines(bytes, { chunkBytes })).toMatchObject({ texts, error: undefined });
        },
      ),
      seeded,
    );
  });

  it("keep every byte when exact", async () => {
    await fc.assert(
      fc.asyncProperty(
        fc.uint8Array({ maxLength: 600, size: "max" }),
        fc.integer({ min: 1, max: 99 }),
        async (some, chunkBytes) => {
          const bytes = Buffer.concat([some, Buffer.from("\n")]);
          const { lines } = await readLines(bytes, { chunkBytes, exact: true });
          expect(Buffer.concat(lines.flatMap((line) => [line, Buffer.from("\n")]))).toEqual(bytes);
        },
      ),
      seeded,
    );
  });

  it.each([
    ["a PNG", Buffer.from("89504e470d0a1a0a0000000d", "hex"), 1],
    ["a PDF", Buffer.from("%PDF-1.7\n%\xe2\xe3\xcf\xd3\n", "latin1"), 2],
    ["Latin-1", Buffer.from("a\n\ncaf\xe9\nb\n", "latin1"), 3],
    ["a tar file", Buffer.from("a.txt\0\0\0\n"), 1],
    ["gzip", gzipSync("a\n"), 1],
    ["UTF-16 with no mark", Buffer.from("one\ntwo\n", "utf16le"), 1],
    ["UTF-16 with half a pair", Buffer.from("\ufeff上\n\ud800b\n", "utf16le"), 2],
    ["UTF-32", Buffer.from("fffe0000610000000a000000", "hex"), 1],
  ])("are not taken from %s", async (_, bytes, line) => {
    const error = expect.stringMatching(`^1: line ${line} is not UTF-8 text.*--format raw`);
    expect(await readLines(bytes)).toMatchObject({ texts: [], error });
  });

  it("say what was changed, and keep a replacement character that is really there", async () => {
    expect(await readLines(Buffer.from("\ufeffone\r\n\r\n\ufffd\r\n", "utf16le"))).toMatchObject({
      texts: ["one", "\ufffd"],
      notes: expect.stringMatching(/UTF-16.*3 CRLF.*1 blank line/),
    });
  });

  it.each([
    ["too long", Buffer.from("12345\r\n\n123456\nc"), ["12345"], /^3: .*limit of 5 bytes/],
    ["endless", Buffer.from(`a\n${"b".repeat(99)}`), ["a"], /^2: .*limit/],
    [
      "cut inside a character",
      Buffer.from("\ufeffa\nb\nc", "utf16le").subarray(0, -1),
      ["a", "b"],
      /^3: line 3 is not UTF-8/,
    ],
  ])("stop at the one that is %s", async (_, bytes, texts, error) => {
    expect(await readLines(bytes, { lineBytesMax: 5 })).toMatchObject({ texts, error: expect.stringMatching(error) });
  });
});

describe("jsonl", () => {
  const parse = (line: string, defaults = {}) => {
    const message = parseJsonMessage(Buffer.from(line), defaults);
    checkMessage(message);
    return message;
  };

  it("finds the members of any object", () => {
    fc.assert(
      fc.property(fc.dictionary(fc.string(), fc.jsonValue()), fc.nat(2), (object, indent) => {
        const text = JSON.stringify(object, null, indent);
        const members = jsonMembers(text).map(([name, source]) => [name, JSON.parse(source)]);
        expect(members).toEqual(Object.entries(JSON.parse(text)));
      }),
      seeded,
    );
  });

  it("keeps numbers as they were written", () => {
    expect(
      parse(
        '{"Body": {"n": 12345678901234567890}, "order_key": 9007199254740993, "properties": {"price": 1.50}, "tag": null}',
      ),
    ).toEqual({
      body: '{"n": 12345678901234567890}',
      orderKey: "9007199254740993",
      properties: { price: "1.50" },
    });
  });

  it("lets a line's fields win over the flags", () => {
    const defaults = { tag: "flag", orderKey: "k", properties: { a: "1", b: "1" }, delayMs: 5 };
    expect(parse('{"body":"","tag":"own","properties":{"b":"2"},"deliverAt":"2020-01-01T00:00Z"}', defaults)).toEqual({
      body: "",
      tag: "own",
      orderKey: "k",
      properties: { a: "1", b: "2" },
      deliverAt: new Date("2020-01-01T00:00Z"),
    });
  });

  it("takes the queue and delay of a stored message for history", () => {
    expect(parse('{"body":"a","queue":7,"delayMs":9}')).toEqual({ body: "a", queue: 7, delayMs: 9 });
    expect(parse('{"body":"a","queue":7,"delayMs":9,"storedAt":"2020-01-01T00:00:00Z","error":"x"}')).toEqual({
      body: "a",
    });
  });

  it("keeps the delay of a line that only has an offset, and the due time of a message that is still delayed", () => {
    expect(parse('{"body":"a","offset":5,"delayMs":9}')).toEqual({ body: "a", delayMs: 9 });
    const dueAt = new Date(Date.now() + 3_600_000);
    const pending = JSON.stringify({ body: "a", storedAt: new Date(), delayMs: 7_200_000, dueAt });
    expect(parse(pending)).toEqual({ body: "a", deliverAt: dueAt });
  });

  it.each([
    ["{body}", /not valid JSON/],
    ["1", /not a JSON object/],
    ["[", /JSON array.*jq/],
    ["{", /several lines/],
    ['{"id":1}', /no "body"/],
    ['{"body":"a","orderKye":"k"}', /Did you mean "orderKey"/],
    ['{"body":"a","state":"paid"}', /no field "state"/],
    ['{"body":"a","body":"b"}', /twice/],
    ['{"bodyBase64":"a!b"}', /not valid base64/],
    ['{"body":"\\ud800"}', /surrogate/],
    ['{"body":"a","deliverAt":"2026-01-01 10:00"}', /"deliverAt".*no time zone/],
    ['{"body":"a","delayMs":-1}', /"delayMs"/],
    ['{"body":"a","delayMs":99999999999}', /delay.*limit/],
    ['{"body":"a","orderKey":""}', /orderKey is empty/],
    ['{"body":"a","idempotencyKey":""}', /idempotencyKey is empty/],
    ['{"body":"a","lookupKeys":[""]}', /lookupKeys is empty/],
    ['{"body":"a","queue":1,"orderKey":"k"}', /both queue and orderKey/],
    [`{"body":"a","tag":"${"é".repeat(128)}"}`, /tag: 256 bytes/],
  ])("refuses %s", (line, message) => expect(() => parse(line)).toThrow(message));
});
