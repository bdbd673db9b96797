import { readFileSync } from "node:fs";
import { describe, expect, it } from "vitest";
import { compileFilter, describeFilter, sameFilter } from "../../../../src/engine/state/filter/compile-filter.js";
import { LIMITS } from "../../../../src/common/model/limits.js";
import { passes, refusal, sql, subject, truthOf } from "./helpers.js";

const order = subject(
  {
    region: "eu",
    amount: "150",
    rate: "0.5",
    urgent: "True",
    note: "it's 100%",
    "content-type": "application/json",
    id: "9007199254740993",
    empty: "",
    tags: "mine",
    like: "yes",
    größe: "😀b",
    $x_1: "1",
  },
  "paid",
  "order-17",
);

describe("SQL conditions", () => {
  it.each([
    "region = 'eu'",
    "'eu' = region",
    "region <> 'us' and region != 'EU'",
    "amount > 100 AND amount >= 150 AND amount < 151 AND amount <= 1.5e2",
    "amount = 150.0 AND amount = 150L AND amount <> '150.0'",
    "amount > '99'",
    "amount > rate AND -amount < -149 AND +rate = .5",
    "amount BETWEEN 150 AND 150 AND amount NOT BETWEEN -5 AND 149",
    "region IN ('us', 'eu') AND region NOT IN ('us') AND amount IN (1, 150)",
    "missing IS NULL AND empty IS NOT NULL AND empty = ''",
    "region CONTAINS 'u' AND region STARTSWITH 'e' AND region ENDSWITH 'u' AND region NOT CONTAINS 'x'",
    "note = 'it''s 100%'",
    "note LIKE 'it_s%!%' ESCAPE '!' AND region NOT LIKE 'e'",
    "größe LIKE '_b' AND größe LIKE '%__' AND größe NOT LIKE '%___'",
    "urgent = TRUE AND urgent <> false AND (amount > 1) = TRUE",
    "TAGS = 'paid' AND ORDER_KEY = 'order-17' AND tags = 'paid' AND \"tags\" = 'mine'",
    "\"content-type\" LIKE '%/json' AND `content-type` IS NOT NULL",
    "region = `region`",
    "id = 9007199254740993 AND id <> 9007199254740992 AND id > 9007199254740992",
    "like LIKE 'yes' AND $x_1 = 1",
    "region = 'eu' OR region = 'us' AND amount < 0",
    "NOT region = 'us' AND NOT (amount < 0)",
    "missing = 1 OR region = 'eu'",
    "region > 1 OR region = 'eu'",
    "\uFEFFregion = 'eu' -- Europe\r\n\tAND /* large */ amount>100\r\n",
    "TRUE",
  ])("passes on %s", (text) => {
    expect(truthOf(text, order)).toBe(true);
  });

  it.each([
    "REGION IS NOT NULL",
    "(region = 'eu' OR region = 'us') AND amount < 0",
    "missing = 1 AND region = 'us'",
    "missing CONTAINS 'x'",
    "missing NOT CONTAINS 'x'",
    "missing NOT STARTSWITH 'x'",
    "missing NOT ENDSWITH 'x'",
    "region LIKE 'E%'",
    "region LIKE 'eu%u'",
    "region LIKE '.*'",
  ])("is false on %s", (text) => {
    expect(truthOf(text, order)).toBe(false);
  });

  it.each([
    "missing = 'x'",
    "missing <> 'x'",
    "missing > 1",
    "missing NOT BETWEEN 1 AND 2",
    "missing NOT IN ('x')",
    "missing NOT LIKE 'x'",
    "region > 1",
    "region <> 1",
    "empty = 0",
    "region = TRUE",
    "missing = 1 OR region = 'us'",
    "missing = 1 AND region = 'eu'",
    "NULL",
  ])("is unknown on %s", (text) => {
    expect(truthOf(text, order)).toBeUndefined();
  });

  it("takes an empty tag or order key as absent", () => {
    expect(passes("TAGS IS NULL AND ORDER_KEY IS NULL", subject({}))).toBe(true);
    expect(passes("TAGS <> 'a' OR ORDER_KEY = ''", subject({}))).toBe(false);
  });

  it("does not backtrack on a pattern that would take a naive matcher for ever", () => {
    const long = subject({ a: "a".repeat(LIMITS.propertyBytes) });
    expect(passes(`a LIKE '${"%a".repeat(1000)}%b%'`, long)).toBe(false);
    expect(passes(`a LIKE '%${"a_".repeat(2000)}b%'`, long)).toBe(false);
    expect(passes(`a CONTAINS 'b${"a".repeat(4000)}'`, long)).toBe(false);
    expect(passes(`a LIKE '%${"a_".repeat(2000)}a%'`, long)).toBe(true);
  });
});

describe("a syntax error", () => {
  it.each([
    ["paid", "column 1", "TAGS = 'paid'"],
    ["a = 1 AND paid", "column 11", "alone is not a condition"],
    ["NOT (paid)", "column 6", "alone is not a condition"],
    ["'paid'", "column 1", "alone is not a condition"],
    ["region = eu", "column 10", "single quotes"],
    ['region = "eu"', "column 10", "single quotes"],
    ["region IN (eu)", "column 12", "single quotes"],
    ["region 'eu'", "column 8", "expected an operator"],
    ["region =", "column 9", "found the end"],
    ["region = 'eu", "column 10", "never closed"],
    ["region == 'eu'", "column 8", "single ="],
    ["a = 1 && b = 2", "column 7", "AND"],
    ["a = 1 b = 2", "column 7", "expected AND, OR or the end"],
    ["(a = 1", "column 7", 'expected ")"'],
    ["content-type = 'a'", "column 8", "double quotes"],
    ["user.id = 1", "column 5", "double quotes"],
    ["a = NULL", "column 5", "IS NULL"],
    ["a > 'x'", "column 5", "a number is needed"],
    ["a = 12abc", "column 5", "not a number"],
    ["a BETWEEN 2 AND 1", "column 11", "lower bound first"],
    ["a IN ()", "column 7", "expected a property or a value"],
    ["a NOT = 1", "column 7", "expected BETWEEN"],
    ["a CONTAINS 1", "column 12", "text in single quotes"],
    ["a LIKE 'x!' ESCAPE '!'", "column 8", "escapes nothing"],
    ["a LIKE 'x' ESCAPE 'ab'", "column 19", "one character"],
    ["a = '😀' AND ?", "column 13", "not expected"],
    ["a = 1 AND\r\n  b", "line 2, column 3", "alone is not a condition"],
  ])("in %j is at %s", (text, place, words) => {
    const error = refusal(sql(text));
    expect(error.message).toContain(`at ${place}:`);
    expect(error.message).toContain(words);
  });

  it("shows no control character of the filter", () => {
    expect(refusal(sql("a \u001b[2J")).message).not.toContain("\u001b");
  });
});

describe("limits", () => {
  it.each([
    ["parentheses", (depth: number) => `${"(".repeat(depth)}amount > 1${")".repeat(depth)}`],
    ["NOT", (depth: number) => `${"NOT ".repeat(depth)}amount > 1`],
    ["signs", (depth: number) => `${"- ".repeat(depth)}amount > 1`],
  ])("bound the depth of %s", (_, nest) => {
    expect(passes(nest(LIMITS.filterDepth), order)).toBe(true);
    expect(refusal(sql(nest(LIMITS.filterDepth + 1))).message).toContain(`limit of ${LIMITS.filterDepth}`);
  });

  it("bound the length, and a flat chain may fill it", () => {
    const longest = `${"a=1 OR ".repeat(580)}amount=150`.padEnd(LIMITS.filterCharacters);
    expect(passes(longest, order)).toBe(true);
    expect(refusal(sql(`${longest} `)).message).toContain(`limit of ${LIMITS.filterCharacters}`);
  });

  it("bound the length of a number", () => {
    const longest = "9".repeat(64);
    expect(passes(`a = ${longest} AND a > ${longest.slice(1)}8`, subject({ a: longest }))).toBe(true);
    expect(truthOf("a > 1", subject({ a: `${longest}9` }))).toBeUndefined();
    expect(refusal(sql(`a = ${longest}9`)).message).toContain("limit of 64");
  });

  it("bound the tags", () => {
    const tags = Array.from({ length: LIMITS.filterTags }, (_, index) => `t${index}`);
    expect(compileFilter({ tags, sql: "" })?.(subject({}, "t127"))).toBe(true);
    expect(refusal({ tags: [...tags, "more"], sql: "" }).message).toContain(`limit is ${LIMITS.filterTags}`);
    expect(refusal({ tags: ["é".repeat(128)], sql: "" }).message).toContain(`${LIMITS.tagBytes} bytes`);
  });
});

describe("tags", () => {
  it("match exactly, and together with the SQL", () => {
    const test = compileFilter({ tags: ["paid", "sent"], sql: "n = 1" })!;
    expect(["paid", "sent", "Paid", ""].map((tag) => test(subject({ n: "1" }, tag)))).toEqual([
      true,
      true,
      false,
      false,
    ]);
    expect(test(subject({ n: "2" }, "paid"))).toBe(false);
  });

  it("need no test when everything passes", () => {
    for (const filter of [undefined, sql(""), sql(" \n"), { tags: ["*"], sql: "" }]) {
      expect(compileFilter(filter)).toBeUndefined();
    }
  });

  it("are refused where they would pass nothing by mistake", () => {
    expect(refusal({ tags: ["a || b"], sql: "" }).message).toContain("as a list");
    expect(refusal({ tags: [""], sql: "" }).message).toContain("empty tag");
  });
});

describe("sameFilter", () => {
  it.each([
    [undefined, sql(" ")],
    [undefined, { tags: ["*"], sql: "" }],
    [
      { tags: ["a", "b"], sql: "" },
      { tags: ["b", "a", "a"], sql: "" },
    ],
    [sql("a=1 and b!='x'"), sql(" (a = 1)\nAND \"b\" <> 'x'")],
  ])("holds for %j and %j", (a, b) => {
    expect(sameFilter(a, b)).toBe(true);
  });

  it.each([
    [undefined, sql("a = 1")],
    [sql("a = 1"), sql("A = 1")],
    [sql("a = 1"), sql("a = '1'")],
    [sql("a = 'x y'"), sql("a = 'x  y'")],
    [sql("a = 'and'"), sql("a = 'AND'")],
    [sql("a = 9007199254740993"), sql("a = 9007199254740992")],
    [sql("a LIKE '_'"), sql("a LIKE '!_' ESCAPE '!'")],
    [sql("broken"), sql("also broken")],
    [
      { tags: ["a,b"], sql: "" },
      { tags: ["a", "b"], sql: "" },
    ],
  ])("tells %j from %j", (a, b) => {
    expect(sameFilter(a, b)).toBe(false);
  });
});

it("describes a filter in one safe line", () => {
  expect(describeFilter(undefined)).toBe("no filter");
  expect(describeFilter({ tags: ["a"], sql: "" })).toBe('tag "a"');
  expect(describeFilter({ tags: ["b", "a"], sql: "x = 1\nOR y = 2" })).toBe('tags "a", "b" and SQL "x = 1\\nOR y = 2"');
  const tags = Array.from({ length: LIMITS.filterTags }, (_, index) => `${index}`.padEnd(LIMITS.tagBytes, "\0"));
  const longest = describeFilter({ tags, sql: "\0".repeat(LIMITS.filterCharacters) });
  expect(longest).toMatch(/^tags "0.{130,140}…" \(and 127 more\) and SQL ".{130,140}…"$/);
});

it("accepts every example in the manual's table of conditions", () => {
  const manual = readFileSync(new URL("../../../../docs/filters.md", import.meta.url), "utf8");
  const table = manual.slice(manual.indexOf("## Conditions"), manual.indexOf("## Names"));
  const examples = [...table.matchAll(/^\|[^|]+\| `([^`]+)`/gm)].map((match) => match[1]!);
  expect(examples.length).toBeGreaterThan(5);
  for (const example of examples) expect(compileFilter(sql(example))).toBeTypeOf("function");
});
