/** Splits a filter's SQL into tokens. */
import { GantryError, quote } from "../../../common/model/errors.js";
import { NUMBER_CHARACTERS_MAX } from "./expression.js";

export interface Token {
  /** A `word` is a keyword or a plain name; a `name` was written in double quotes or backticks. */
  readonly kind: "word" | "name" | "string" | "number" | "symbol" | "end";
  /** Without its quotes. */
  readonly text: string;
  /** Where it stands in the source, in UTF-16 units. */
  readonly start: number;
  readonly end: number;
}

const SPACE = /\s+|--[^\n]*/y;
const WORD = /[\p{L}_$][\p{L}\p{M}\p{Nd}_$]*/uy;
const NUMBER = /\d+[lL]|(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?/y;
const SYMBOL = /==|<>|!=|<=|>=|[=<>(),+-]/y;

export const NAME_HINT: string = `Write a property name with other characters in double quotes, such as "content-type".`;

const CHARACTER_HINTS: Readonly<Record<string, string>> = {
  "&": "Join conditions with AND.",
  "|": "Join conditions with OR.",
  "!": "Negate a condition with NOT.",
  "*": "Leave the filter out to pass everything. There is no arithmetic.",
  "‘": "Write text in straight single quotes, such as 'eu'.",
  "“": "Write text in straight single quotes, such as 'eu'.",
};

/** An INVALID_FILTER error that points at `source[index]`. Columns count characters, from 1. */
export function syntaxError(source: string, index: number, problem: string, hint: string): GantryError {
  const lines = source.slice(0, index).split("\n");
  const column = [...(lines.at(-1) ?? "")].length + 1;
  const place = lines.length > 1 ? `line ${lines.length}, column ${column}` : `column ${column}`;
  return new GantryError("INVALID_FILTER", `The filter ${quote(source)} is not valid at ${place}: ${problem}.`, {
    hint,
  });
}

export function tokenize(source: string): Token[] {
  const tokens: Token[] = [];
  let index = skipSpace(source, 0);
  while (index < source.length) {
    const token = readToken(source, index);
    tokens.push(token);
    index = skipSpace(source, token.end);
  }
  return tokens;
}

function matchAt(pattern: RegExp, source: string, index: number): string {
  pattern.lastIndex = index;
  return pattern.exec(source)?.[0] ?? "";
}

function skipSpace(source: string, start: number): number {
  for (let index = start; ;) {
    if (source.startsWith("/*", index)) {
      const close = source.indexOf("*/", index + 2);
      if (close < 0) throw syntaxError(source, index, "this comment is never closed", "End it with */.");
      index = close + 2;
      continue;
    }
    const space = matchAt(SPACE, source, index);
    if (space === "") return index;
    index += space.length;
  }
}

function readToken(source: string, start: number): Token {
  const first = String.fromCodePoint(source.codePointAt(start) ?? 0);
  if (first === "'") return readQuoted("string", source, start);
  if (first === '"' || first === "`") return readQuoted("name", source, start);

  const word = matchAt(WORD, source, start);
  if (word !== "") {
    const end = start + word.length;
    // Caught here because "a--b" would otherwise begin a comment, and "a.1" a number.
    if (/^[-.]+[\p{L}_$]/u.test(source.slice(end, end + 3))) {
      throw syntaxError(source, end, `a plain name cannot hold ${quote(source.charAt(end))}`, NAME_HINT);
    }
    return { kind: "word", text: word, start, end };
  }
  const number = matchAt(NUMBER, source, start);
  if (number !== "") {
    const end = start + number.length;
    const rest = matchAt(WORD, source, end);
    if (rest !== "") {
      throw syntaxError(source, start, `${quote(number + rest)} is not a number`, "Write text in single quotes.");
    }
    if (number.length > NUMBER_CHARACTERS_MAX) {
      const problem = `this number is longer than the limit of ${NUMBER_CHARACTERS_MAX} characters`;
      throw syntaxError(source, start, problem, "Put it in single quotes to compare it as text.");
    }
    return { kind: "number", text: number.replace(/l$/i, ""), start, end };
  }
  const symbol = matchAt(SYMBOL, source, start);
  if (symbol === "==") throw syntaxError(source, start, `there is no "==" operator`, "Compare with a single =.");
  if (symbol !== "")
    return { kind: "symbol", text: symbol === "!=" ? "<>" : symbol, start, end: start + symbol.length };
  throw syntaxError(source, start, `${quote(first)} is not expected`, CHARACTER_HINTS[first] ?? NAME_HINT);
}

function readQuoted(kind: "string" | "name", source: string, start: number): Token {
  const mark = source.charAt(start);
  let close = source.indexOf(mark, start + 1);
  while (close >= 0 && source[close + 1] === mark) close = source.indexOf(mark, close + 2);
  if (close < 0) {
    throw syntaxError(
      source,
      start,
      "this quote is never closed",
      `End it with ${mark}, and double any ${mark} inside.`,
    );
  }
  const text = source.slice(start + 1, close).replaceAll(mark + mark, mark);
  if (kind === "name" && text === "") {
    throw syntaxError(source, start, "a property name cannot be empty", "Empty text is written ''.");
  }
  return { kind, text, start, end: close + 1 };
}
