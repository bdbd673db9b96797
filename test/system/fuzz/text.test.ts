import { expect } from "vitest";
import { formatDuration, parseDuration, parseSize } from "../../../src/common/model/quantities.js";
import { compileFilter } from "../../../src/engine/state/filter/compile-filter.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { sql, subject } from "../../engine/state/filter/helpers.js";
import { checkErrorText, type Dice, fuzz, mutate } from "./fuzz.js";

/** One of the samples, with words put in, taken out or repeated, or with its bytes changed. */
function garble(dice: Dice, samples: readonly string[], words: readonly string[]): string {
  let text = dice.pick(samples);
  for (let count = dice.below(3); count > 0; count--) {
    const at = dice.below(text.length + 1);
    const word = dice.pick(words).repeat(dice.pick([1, 1, 1, 2, 40, 400, 20_000]));
    text = text.slice(0, at) + word + text.slice(at + dice.below(4));
  }
  return dice.below(4) === 0 ? mutate(dice, Buffer.from(text)).toString() : text;
}

/** Undefined after a refusal, which must be short and name a next step. */
function accepted<Result>(parse: () => Result): Result | undefined {
  try {
    return parse();
  } catch (error) {
    if (!(error instanceof GantryError) || !error.code.startsWith("INVALID") || error.hint === "") throw error;
    checkErrorText(error.message);
    return undefined;
  }
}

const FILTERS = [
  "region = 'eu' AND (total > 10.5 OR NOT vip = TRUE)",
  "a IN ('x', 'y''z') OR b NOT BETWEEN -1 AND 1e3",
  "a LIKE '%a_a%b' AND b IS NOT NULL",
];
const FILTER_WORDS = [
  "(",
  ")",
  "NOT ",
  " AND a = 1",
  " OR ",
  "'",
  '"',
  "%a",
  "_",
  "\\",
  ",'x'",
  "-",
  "9",
  "e",
  ".",
  " ESCAPE '",
  "\0",
  "\ud800",
  "😀",
  "__proto__",
];

fuzz("a filter is refused, or answers yes or no", 3000, (dice) => {
  const passes = accepted(() => compileFilter(sql(garble(dice, FILTERS, FILTER_WORDS))));
  const value = () => dice.pick([undefined, "", "eu", "1e999", "-0", "true", "a".repeat(5000)]);
  if (passes)
    expect(passes(subject({ a: value(), b: value(), region: value(), total: value() }))).toBeTypeOf("boolean");
});

const AMOUNT_WORDS = [
  "0",
  "9",
  ".",
  "-",
  "e",
  " ",
  "ms",
  "1h",
  "d",
  "iB",
  "k",
  ",",
  "٣",
  "\n",
  "Infinity",
  "constructor",
];

fuzz("a duration is refused, or is whole milliseconds that read back the same", 3000, (dice) => {
  const ms = accepted(() => parseDuration(garble(dice, ["500ms", "1.5s", "1h30m", "72h", "0"], AMOUNT_WORDS)));
  if (ms !== undefined)
    expect([Number.isSafeInteger(ms) && ms >= 0, parseDuration(formatDuration(ms))]).toEqual([true, ms]);
});

fuzz("a size is refused, or is whole bytes", 3000, (dice) => {
  const bytes = accepted(() => parseSize(garble(dice, ["16MiB", "1.5 GB", "4096", "8kib"], AMOUNT_WORDS)));
  if (bytes !== undefined) expect(Number.isSafeInteger(bytes) && bytes >= 0).toBe(true);
});
