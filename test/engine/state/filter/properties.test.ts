import fc from "fast-check";
import { expect, it } from "vitest";
import { compileFilter, sameFilter } from "../../../../src/engine/state/filter/compile-filter.js";
import { passes, refusal, sql, subject, truthOf } from "./helpers.js";

const SEEDED = { seed: 20_240_611, numRuns: 1500 };

type Properties = Record<string, string | undefined>;
/** Kleene's logic as numbers: AND is the minimum and OR the maximum. */
type Truth = 0 | 0.5 | 1;
/** A condition as tokens, with its meaning worked out apart from the parser. A higher rank binds tighter. */
interface Condition {
  tokens: string[];
  rank: number;
  meaning: (properties: Properties) => number;
}

const TEXTS = ["", "x", "xy", "it's", "AND", "1", "2", "-3", "2.0"];
const NUMBERS = new Map([
  ["1", 1],
  ["2", 2],
  ["-3", -3],
  ["2.0", 2],
]);
const name = fc.constantFrom("a", "b", "c");
const text = fc.constantFrom(...TEXTS);
const number = fc.integer({ min: -4, max: 4 });
const properties = fc.record({ a: text, b: text, c: text }, { requiredKeys: [] });

const literal = (value: string) => `'${value.replaceAll("'", "''")}'`;
const notIf = (negated: boolean) => (negated ? ["NOT"] : []);

function leaf(property: string, tokens: string[], test: (value: string) => boolean | undefined, missing: Truth = 0.5) {
  const meaning = (all: Properties) => (all[property] === undefined ? missing : Number(test(all[property]) ?? 0.5));
  return { tokens: [property, ...tokens], rank: 3, meaning };
}
const numeric = (test: (value: number) => boolean) => (value: string) =>
  NUMBERS.has(value) ? test(NUMBERS.get(value)!) : undefined;
const SIGNS = { "=": [0], "<>": [-1, 1], "!=": [-1, 1], "<": [-1], "<=": [-1, 0], ">": [1], ">=": [0, 1] };
const SUBSTRINGS = { CONTAINS: "includes", STARTSWITH: "startsWith", ENDSWITH: "endsWith" } as const;

const leaves: fc.Arbitrary<Condition> = fc.oneof(
  fc
    .tuple(name, text, fc.boolean())
    .map(([p, t, not]) => leaf(p, [not ? "<>" : "=", literal(t)], (v) => (v === t) !== not)),
  fc.tuple(name, fc.constantFrom(...Object.entries(SIGNS)), number).map(([p, [operator, signs], n]) =>
    leaf(
      p,
      [operator, String(n)],
      numeric((v) => signs.includes(Math.sign(v - n))),
    ),
  ),
  fc.tuple(name, number, fc.nat(4), fc.boolean()).map(([p, low, span, not]) =>
    leaf(
      p,
      [...notIf(not), "BETWEEN", String(low), "AND", String(low + span)],
      numeric((v) => (v >= low && v <= low + span) !== not),
    ),
  ),
  fc
    .tuple(name, text, text, fc.boolean())
    .map(([p, t, u, not]) =>
      leaf(p, [...notIf(not), "IN", "(", literal(t), ",", literal(u), ")"], (v) => (v === t || v === u) !== not),
    ),
  fc.tuple(name, fc.boolean()).map(([p, not]) => leaf(p, ["IS", ...notIf(not), "NULL"], () => not, not ? 0 : 1)),
  fc
    .tuple(name, fc.constantFrom(...Object.entries(SUBSTRINGS)), text, fc.boolean())
    .map(([p, [word, method], t, not]) => leaf(p, [...notIf(not), word, literal(t)], (v) => v[method](t) !== not, 0)),
);

/** Adds only the parentheses that precedence calls for. */
const inside = (inner: Condition, rank: number) => (inner.rank < rank ? ["(", ...inner.tokens, ")"] : inner.tokens);

const { condition } = fc.letrec<{ condition: Condition }>((tie) => ({
  condition: fc.oneof(
    { maxDepth: 5 },
    leaves,
    tie("condition").map((inner) => ({
      tokens: ["NOT", ...inside(inner, 2)],
      rank: 2,
      meaning: (all: Properties) => 1 - inner.meaning(all),
    })),
    fc.tuple(tie("condition"), tie("condition"), fc.constantFrom(0, 1)).map(([left, right, rank]) => ({
      tokens: [...inside(left, rank), rank ? "AND" : "OR", ...inside(right, rank)],
      rank,
      meaning: (all: Properties) => (rank ? Math.min : Math.max)(left.meaning(all), right.meaning(all)),
    })),
  ),
}));

it("gives a random condition the meaning of three-valued logic", () => {
  fc.assert(
    fc.property(condition, properties, ({ tokens, meaning }, all) => {
      expect(Number(truthOf(tokens.join(" "), subject(all)) ?? 0.5)).toBe(meaning(all));
    }),
    SEEDED,
  );
});

it("takes any spacing and keyword case as the same filter", () => {
  const spacing = fc.array(fc.constantFrom(" ", "\t", "\r\n", "   ", " /* note */ "), { minLength: 1 });
  fc.assert(
    fc.property(condition, spacing, ({ tokens }, spaces) => {
      const respelt = tokens.map((token, index) => {
        return (/^[A-Z]+$/.test(token) ? token.toLowerCase() : token) + spaces[index % spaces.length];
      });
      expect(sameFilter(sql(tokens.join(" ")), sql(respelt.join("")))).toBe(true);
    }),
    SEEDED,
  );
});

it("never calls two filters the same when a message tells them apart", () => {
  fc.assert(
    fc.property(leaves, leaves, properties, (a, b, all) => {
      if (a.meaning(all) === b.meaning(all)) return;
      expect(sameFilter(sql(a.tokens.join(" ")), sql(b.tokens.join(" ")))).toBe(false);
    }),
    SEEDED,
  );
});

it("either refuses damaged input at a column inside it, or evaluates it without throwing", () => {
  const noise = fc.oneof(
    fc.constantFrom("(", ")", "'", '"', "`", "-", "NOT", "NULL", "TRUE", "LIKE", "1e999", "9".repeat(40), "TAGS", "="),
    fc.string({ unit: "binary", maxLength: 3 }).filter((part) => !part.includes("\n")),
  );
  const wild = fc.dictionary(name, fc.oneof(text, fc.string({ unit: "binary" })));
  const outcomes = { accepted: 0, refused: 0 };
  fc.assert(
    fc.property(condition, fc.nat(), fc.nat(1), noise, wild, ({ tokens }, place, removed, extra, all) => {
      const source = tokens.toSpliced(place % tokens.length, removed, extra).join(" ");
      let test;
      try {
        test = compileFilter(sql(source));
      } catch {
        const column = Number(/is not valid at column (\d+):/.exec(refusal(sql(source)).message)?.[1]);
        expect(column).toBeGreaterThanOrEqual(1);
        expect(column).toBeLessThanOrEqual([...source].length + 1);
        return void outcomes.refused++;
      }
      expect(test?.(subject(all))).toBeTypeOf("boolean");
      outcomes.accepted++;
    }),
    { ...SEEDED, numRuns: 4000 },
  );
  expect(Math.min(outcomes.accepted, outcomes.refused)).toBeGreaterThan(50);
});

/** The textbook table of which prefixes match. */
function likeByTable(pattern: string[], characters: string[]): boolean {
  let row = [true, ...characters.map(() => false)];
  for (const part of pattern) {
    const next = [part === "%" && row[0]!];
    for (const [index, character] of characters.entries()) {
      const fits = part === "_" || part.replace("!", "") === character;
      next.push(part === "%" ? row[index + 1]! || next[index]! : row[index]! && fits);
    }
    row = next;
  }
  return row.at(-1)!;
}

it("matches LIKE and CONTAINS as the textbook does, also with pieces longer than a machine word", () => {
  const characters = fc.array(fc.constantFrom("a", "a", "a", "b", "😀", "%", "_", "!"), {
    maxLength: 120,
    size: "max",
  });
  const edits = fc.array(fc.tuple(fc.nat(), fc.nat(3), fc.constantFrom("%", "%", "_", "b")), { maxLength: 5 });
  const outcomes = { true: 0, false: 0 };
  fc.assert(
    fc.property(characters, edits, (value, changes) => {
      // Patterns are made from the text, since a random one would hardly ever match.
      const pattern = value.map((character): string => ("%_!".includes(character) ? `!${character}` : character));
      for (const [place, removed, part] of changes) pattern.splice(place % (pattern.length + 1), removed, part);
      const message = subject({ a: value.join("") });
      const expected = likeByTable(pattern, value);
      expect(passes(`a LIKE '${pattern.join("")}' ESCAPE '!'`, message)).toBe(expected);
      outcomes[`${expected}`]++;

      const [place = 0, removed = 0] = changes[0] ?? [];
      const needle = value
        .slice(place % 60, 90)
        .toSpliced(40, removed)
        .join("");
      expect(passes(`a CONTAINS '${needle}'`, message)).toBe(value.join("").includes(needle));
    }),
    SEEDED,
  );
  expect(Math.min(outcomes.true, outcomes.false)).toBeGreaterThan(300);
});
