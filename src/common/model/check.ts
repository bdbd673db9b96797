/**
 * The one checker of options that a program hands in: to the SDK, to `startServer` or as a message. JavaScript callers
 * have no compiler to catch a misspelt field or a wrong type. An object's rules are a table with one rule for each field.
 */
import { GantryError, quote } from "./errors.js";
import { checkName, type NameKind } from "./names.js";
import { foldName, nearName } from "./suggest.js";
import { fieldName, fieldValue, type Words, words } from "./wording.js";

/** Throws unless `value` suits the field. It is not called for an optional field that is undefined. */
export type FieldRule = (value: unknown, field: string) => void;
export type Rules<Shape> = { readonly [Field in keyof Shape]-?: FieldRule };

/** What other brokers' clients call these things. */
const SYNONYMS: Readonly<Record<string, readonly string[]>> = {
  key: ["orderKey"],
  keys: ["lookupKeys"],
  messagegroup: ["orderKey"],
  headers: ["properties"],
  value: ["body"],
  data: ["body"],
  payload: ["body"],
  partition: ["queue"],
  partitions: ["queues"],
  groupid: ["group"],
  group: ["name", "transactionGroup"],
  topic: ["name"],
  name: ["group"],
  sql: ["filter"],
  count: ["limit"],
  ttl: ["ttlMs"],
  expiration: ["ttlMs"],
};

export function invalid(reason: Words, hint: Words): GantryError {
  return new GantryError("INVALID_ARGUMENT", reason, { hint });
}

function describe(value: unknown): string {
  if (typeof value === "string") return quote(value);
  if (typeof value === "function") return "a function";
  if (typeof value === "bigint") return "a bigint";
  if (typeof value !== "object" || value === null) return String(value);
  if (value instanceof Date) return Number.isNaN(value.getTime()) ? "an invalid Date" : "a Date";
  return Array.isArray(value) ? "an array" : "an object";
}

export function wrongType(field: string, expected: Words, value: unknown, hint: string = ""): GantryError {
  const isWhole = Number.isSafeInteger(value) && (value as number) >= 0;
  const given = isWhole ? fieldValue(field, value as number) : describe(value);
  return invalid(words`${fieldName(field)} must be ${expected}, but it is ${given}.`, hint);
}

function suggestion(word: string, known: readonly string[]): string | undefined {
  const folded = foldName(word);
  const synonyms = Object.hasOwn(SYNONYMS, folded) ? SYNONYMS[folded]! : [];
  return synonyms.find((name) => known.includes(name)) ?? nearName(word, known);
}

export function unknownField(owner: string, field: string, known: readonly string[]): GantryError {
  const meant = suggestion(field, known);
  const hint = meant ? `Did you mean "${meant}"?` : `The fields are: ${known.join(", ")}.`;
  return invalid(`Unknown field ${quote(field)} in ${owner}.`, hint);
}

/** True for `{}` and class instances; false for an array, a Map, a Date and the like. Holds across realms. */
export function isRecord(value: unknown): value is Record<string, unknown> {
  if (typeof value !== "object" || value === null) return false;
  return value.constructor === Object || Object.prototype.toString.call(value) === "[object Object]";
}

export function isDate(value: unknown): value is Date {
  return Object.prototype.toString.call(value) === "[object Date]" && !Number.isNaN((value as Date).getTime());
}

/** `owner` completes "Unknown field … in". */
export function checkFields<Shape>(
  owner: string,
  value: Shape,
  rules: Rules<NoInfer<Shape>>,
  required: readonly (keyof Shape & string)[] = [],
): void {
  if (!isRecord(value)) throw wrongType(owner[0]!.toUpperCase() + owner.slice(1), "an object", value);
  const table = rules as Readonly<Record<string, FieldRule>>;
  for (const field in value) {
    if (!Object.hasOwn(table, field)) throw unknownField(owner, field, Object.keys(table));
    if (value[field] !== undefined) table[field]!(value[field], field);
  }
  for (const field of required) {
    if (value[field] === undefined) throw invalid(`The field "${field}" is missing from ${owner}.`, "Add it.");
  }
}

/** Encoding would turn half of a surrogate pair into U+FFFD silently. */
export function checkWellFormed(value: string, field: string): void {
  if ((value as string & { isWellFormed(): boolean }).isWellFormed()) return;
  throw invalid(
    words`${fieldName(field)}: the text holds half of a surrogate pair, which UTF-8 cannot carry.`,
    "Cut text between characters, or send bytes in the body.",
  );
}

/** `expected` completes "FIELD must be …". */
export function rule(expected: string, holds: (value: unknown) => boolean): FieldRule {
  return (value: unknown, field: string): void => {
    if (!holds(value)) throw wrongType(field, expected, value);
  };
}

export function text(value: unknown, field: string): asserts value is string {
  if (typeof value !== "string") throw wrongType(field, "a string", value);
  checkWellFormed(value, field);
}

export const flag: FieldRule = rule("true or false", (value: unknown) => typeof value === "boolean");
export const callback: FieldRule = rule("a function", (value: unknown) => typeof value === "function");
export const date: FieldRule = rule("a Date", isDate);
export const signal: FieldRule = rule(
  "an AbortSignal",
  (value: unknown) => typeof (value as AbortSignal | null)?.addEventListener === "function",
);

export function integer(min: number, max: number = Number.MAX_SAFE_INTEGER): FieldRule {
  return (value: unknown, field: string): void => {
    if (Number.isInteger(value) && (value as number) >= min && (value as number) <= max) return;
    // The text is built only on failure, since a process's first use of a locale is slow.
    const top =
      max === Number.MAX_SAFE_INTEGER ? "" : words` to ${fieldValue(field, max, max.toLocaleString("en-US"))}`;
    throw wrongType(field, words`a whole number from ${fieldValue(field, min)}${top}`, value);
  };
}

export const uint32: FieldRule = integer(0, 0xffff_ffff);
export const uint64: FieldRule = integer(0);
/** A wait of the client's own: fractions and Infinity are fine. */
export const waitMs: FieldRule = rule("a number from 0", (value: unknown) => typeof value === "number" && value >= 0);

export function named(kind: NameKind): FieldRule {
  return (value: unknown, field: string): void => {
    text(value, field);
    checkName(kind, value);
  };
}

export function oneOf(...choices: string[]): FieldRule {
  return rule(`one of ${choices.map(quote).join(", ")}`, (value: unknown) => choices.includes(value as string));
}

export function listOf(item: FieldRule): FieldRule {
  return (value: unknown, field: string): void => {
    if (!Array.isArray(value)) throw wrongType(field, "an array", value);
    for (const each of value) item(each, `Each of ${field}`);
  };
}

export function oneOrMore(item: FieldRule): FieldRule {
  return (value: unknown, field: string): void => {
    if (!Array.isArray(value)) return item(value, field);
    if (value.length === 0) throw invalid(`${field} is an empty array.`, "Name at least one.");
    listOf(item)(value, field);
  };
}
