import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { formatDuration, parseDuration, parseSize } from "../../src/common/model/quantities.js";
import { checkedAddress } from "../../src/common/rpc/address.js";
import { printable } from "../../src/common/util/printable.js";
import { fields, table } from "../../src/cli/output/output.js";
import { printableBytes } from "../../src/cli/output/text.js";
import { parseStart, parseTime } from "../../src/cli/time.js";
import { GantryError } from "../../src/common/model/errors.js";

const seeded = { seed: 1, numRuns: 500 };

describe("durations", () => {
  it("reads back whatever it formats", () => {
    fc.assert(
      fc.property(fc.maxSafeNat(), (ms) => parseDuration(formatDuration(ms)) === ms),
      seeded,
    );
  });

  it("reads decimals without rounding", () => {
    fc.assert(
      fc.property(fc.nat(), (ms) => parseDuration(`${(ms / 1000).toFixed(3)}s`) === ms),
      seeded,
    );
  });

  it.each([
    ["0", 0],
    ["1.5h", 5_400_000],
    ["72H", 259_200_000],
    [" 1h 30 min ", 5_400_000],
    ["2 days", 172_800_000],
  ])("reads %j", (text, ms) => expect(parseDuration(text)).toBe(ms));

  it.each([
    ["30", /no unit.*30s or 30ms/],
    ["1M", /minutes or months/],
    ["1,5h", /ambiguous/],
    ["-1s", /not a duration/],
    ["1s1h", /not a duration/],
    ["1e3s", /not a duration/],
    ["", /not a duration/],
    ["0.5ms", /finer than a millisecond/],
    ["99999999999999d", /too long/],
  ])("refuses %j", (text, message) => expect(() => parseDuration(text)).toThrow(message));
});

describe("sizes", () => {
  it("multiplies by the unit, in any letter case", () => {
    const units = fc.constantFrom(
      ...Object.entries({ B: 1, KiB: 1024, MiB: 2 ** 20, GiB: 2 ** 30, kB: 1e3, MB: 1e6, GB: 1e9 }),
    );
    const spelt = units.chain(([unit, bytes]) => fc.tuple(fc.mixedCase(fc.constant(unit)), fc.constant(bytes)));
    fc.assert(
      fc.property(fc.nat(1e6), spelt, (count, [unit, bytes]) => parseSize(count + unit) === count * bytes),
      seeded,
    );
  });

  it.each([
    ["16M", /16MiB.*16MB/],
    ["1,024", /ambiguous/],
    ["1.5", /whole number/],
    ["16 megs", /not a size/],
  ])("refuses %j", (text, message) => expect(() => parseSize(text)).toThrow(message));
});

describe("times", () => {
  it("reads an instant written in any zone", () => {
    const two = (value: number) => String(Math.floor(value)).padStart(2, "0");
    fc.assert(
      fc.property(fc.integer({ min: 1e9, max: 4e12 }), fc.integer({ min: -720, max: 840 }), (ms, minutes) => {
        const zone = `${minutes < 0 ? "-" : "+"}${two(Math.abs(minutes) / 60)}:${two(Math.abs(minutes) % 60)}`;
        return parseTime(new Date(ms + minutes * 60_000).toISOString().replace("Z", zone)).getTime() === ms;
      }),
      seeded,
    );
  });

  it.each(["5m ago", "-5m", "1970-01-01 00:11:40 UTC"])("reads %j", (text) => {
    expect(parseTime(text, 1_000_000).getTime()).toBe(700_000);
  });

  it.each([
    ["2026-03-01T09:30", /no time zone.*2026-03-01T09:30:00Z/],
    ["2026-03-01", /no time zone/],
    ["01/03/2026", /day or the month/],
    ["2026-02-30T00:00Z", /not on the calendar/],
    ["1969-12-31T00:00Z", /before 1970/],
    ["1700000000", /not a time/],
  ])("refuses %j", (text, message) => expect(() => parseTime(text)).toThrow(message));

  it("tells the kinds of start apart", () => {
    expect(["Earliest", "end", "12", "1970-01-01T00:00:01Z"].map(parseStart)).toEqual([
      "earliest",
      "latest",
      12,
      new Date(1000),
    ]);
  });
});

it.each([parseDuration, parseSize, parseTime, parseStart, checkedAddress])(
  "%o gives a sound value or a next step",
  (parse) => {
    const pieces = fc.constantFrom(..."0 1 99 . , - : e s ms M iB T Z ago 2026-01-01 \u001b".split(" "), " ");
    fc.assert(
      fc.property(fc.string({ unit: pieces }), (text) => {
        let value;
        try {
          value = parse(text);
        } catch (error) {
          return error instanceof GantryError && error.hint !== "" && !error.message.includes("\u001b");
        }
        return typeof value === "string" || (Number.isSafeInteger(Number(value)) && Number(value) >= 0);
      }),
      seeded,
    );
  },
);

it("leaves no control character in text or bytes, and keeps the meaning of JSON", () => {
  fc.assert(
    fc.property(fc.string({ unit: fc.nat(0xff).map(String.fromCharCode) }), fc.uint8Array(), (text, bytes) => {
      expect(printable(text) + printableBytes(bytes)).not.toMatch(/\p{Cc}/u);
      expect(JSON.parse(printable(JSON.stringify(text)))).toBe(text);
    }),
    seeded,
  );
});

it("aligns tables by the columns that text takes on a terminal", () => {
  const names = ["注文書", "e\u0301te\u0301", "👩‍💻", "plain"];
  expect(
    table(
      ["NAME", "N"],
      names.map((name) => [name, 1]),
    ),
  ).toEqual(["NAME    N", "注文書  1", "e\u0301te\u0301     1", "👩‍💻      1", "plain   1"]);
  expect(fields({ 名前: "a", Key: "b" })).toEqual(["名前: a", "Key:  b"]);
});
