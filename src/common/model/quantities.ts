// Durations, sizes and counts as people write them: in settings, in flags and in the console's forms.
import { GantryError, quote } from "./errors.js";

type Units = readonly (readonly [name: string, size: number, ...otherSpellings: string[]])[];

const DURATION_UNITS: Units = [
  ["d", 86_400_000, "day", "days"],
  ["h", 3_600_000, "hr", "hrs", "hour", "hours"],
  ["m", 60_000, "min", "mins", "minute", "minutes"],
  ["s", 1000, "sec", "secs", "second", "seconds"],
  ["ms", 1, "millisecond", "milliseconds"],
];

const BINARY_UNITS: Units = [
  ["TiB", 2 ** 40, "ti"],
  ["GiB", 2 ** 30, "gi"],
  ["MiB", 2 ** 20, "mi"],
  ["KiB", 2 ** 10, "ki"],
  ["B", 1, "byte", "bytes", ""],
];

const SIZE_UNITS: Units = [...BINARY_UNITS, ["TB", 1e12], ["GB", 1e9], ["MB", 1e6], ["kB", 1e3]];

const VALUE_CHARACTERS_MAX = 100;

export function badValue(text: string, problem: string, hint: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", `${quote(text)} ${problem}.`, { hint });
}

function unitSize(units: Units, spelling: string): number | undefined {
  const lower = spelling.toLowerCase();
  return units.find(([name, , ...others]) => name.toLowerCase() === lower || others.includes(lower))?.[1];
}

/** A decimal number times a unit, without rounding. Undefined unless the product is a safe integer. */
function multiply(decimal: string, size: number): number | undefined {
  const [whole = "", fraction = ""] = decimal.split(".");
  const scaled = BigInt(whole + fraction) * BigInt(size);
  const divisor = 10n ** BigInt(fraction.length);
  const product = Number(scaled / divisor);
  return scaled % divisor === 0n && Number.isSafeInteger(product) ? product : undefined;
}

function refuseComma(text: string): void {
  if (!/\d,\d/.test(text)) return;
  throw badValue(text, "is ambiguous", "Write decimals with a point, and thousands with no separator.");
}

/** `500ms`, `1.5h` or `1h30m`, in milliseconds. */
export function parseDuration(text: string): number {
  const value = text.trim();
  const hint = "Write a number and a unit (ms, s, m, h or d), such as 500ms, 30s or 1h30m.";
  if (value === "0") return 0;
  refuseComma(text);
  if (value.length > VALUE_CHARACTERS_MAX) throw badValue(text, "is not a duration", hint);
  if (/^\d+(\.\d+)?$/.test(value)) throw badValue(text, "has no unit", `Write ${value}s or ${value}ms, for example.`);
  if (!/^(\d+(\.\d+)?\s*[a-z]+\s*)+$/i.test(value)) {
    throw badValue(text, "is not a duration", hint);
  }
  let totalMs = 0;
  let previousSize = Infinity;
  for (const [, number = "", unit = ""] of value.matchAll(/([\d.]+)\s*([a-z]+)/gi)) {
    // After a larger unit, as in 1H30M, it can only mean minutes.
    if (unit === "M" && previousSize === Infinity)
      throw badValue(text, "could mean minutes or months", `Write ${number}m, or give days, as in 30d.`);
    const size = unitSize(DURATION_UNITS, unit);
    if (size === undefined || size >= previousSize) throw badValue(text, "is not a duration", hint);
    previousSize = size;
    totalMs += multiply(number, size) ?? NaN;
  }
  if (!Number.isSafeInteger(totalMs)) throw badValue(text, "is too long, or finer than a millisecond", hint);
  return totalMs;
}

/** Exact, so that `parseDuration` reads it back. */
export function formatDuration(durationMs: number): string {
  let leftMs = durationMs;
  let text = "";
  for (const [name, size] of DURATION_UNITS) {
    if (leftMs >= size) text += `${(leftMs - (leftMs % size)) / size}${name}`;
    leftMs %= size;
  }
  return text || "0s";
}

/** `16MiB`, `1.5GB` or a plain count, in bytes. */
export function parseSize(text: string): number {
  const hint = "Write a number and a unit, such as 512KiB, 16MiB or 10GB.";
  refuseComma(text);
  const match = text.length <= VALUE_CHARACTERS_MAX ? /^(\d+(?:\.\d+)?)\s*([a-z]*)$/i.exec(text.trim()) : null;
  if (!match) throw badValue(text, "is not a size", hint);
  const [, number = "", unit = ""] = match;
  if (/^[kmgt]$/i.test(unit)) {
    const start = number + unit.toUpperCase();
    throw badValue(text, "is ambiguous", `Write ${start}iB for powers of 1024, or ${start}B for powers of 1000.`);
  }
  const size = unitSize(SIZE_UNITS, unit);
  if (size === undefined) throw badValue(text, "is not a size", hint);
  const bytes = multiply(number, size);
  if (bytes === undefined) throw badValue(text, "is too large, or not a whole number of bytes", hint);
  return bytes;
}

/** Rounded to one decimal, for people. */
export function formatSize(bytes: number): string {
  const [name, size] = BINARY_UNITS.find(([, unitBytes]) => bytes >= unitBytes) ?? ["B", 1];
  return `${Number((bytes / size).toFixed(1))}${name}`;
}

/** Exact, so that `parseSize` reads it back. */
export function formatExactSize(bytes: number): string {
  const [name, size] = SIZE_UNITS.filter(([, unitBytes]) => bytes % unitBytes === 0).sort((a, b) => b[1] - a[1])[0]!;
  return bytes === 0 ? "0B" : `${bytes / size}${name}`;
}

export function parseInteger(text: string, min: number = 0, max: number = Number.MAX_SAFE_INTEGER): number {
  // Spreadsheets and data frames write whole numbers as `3.0`.
  const value = /^\d+(\.0)?$/.test(text.trim()) ? Number(text) : NaN;
  if (value >= min && value <= max) return value;
  const range = max === Number.MAX_SAFE_INTEGER ? `of ${min} or more` : `from ${min} to ${max}`;
  throw badValue(text, `is not a whole number ${range}`, Number.isNaN(value) ? "Write digits only." : "");
}

export interface Range {
  readonly unit: "count" | "duration" | "size";
  readonly min?: number;
  readonly max?: number;
}

/** A count, a duration or a size. A refusal gives the range in the units that a person would type. */
export function parseInRange(text: string, { unit, min = 0, max = Number.MAX_SAFE_INTEGER }: Range): number {
  if (unit === "count") return parseInteger(text, min, max);
  const [value, format] =
    unit === "duration" ? [parseDuration(text), formatDuration] : [parseSize(text), formatExactSize];
  if (value < min) throw badValue(text, "is too small", `Give at least ${format(min)}.`);
  if (value > max) throw badValue(text, "is too large", `Give at most ${format(max)}.`);
  return value;
}

export function parseBoolean(text: string): boolean {
  if (/^(true|yes|on|1)$/i.test(text.trim())) return true;
  if (/^(false|no|off|0)$/i.test(text.trim())) return false;
  throw badValue(text, "is neither true nor false", "Write true or false.");
}

/** One of a few words, in any letter case. */
export function parseChoice<Choice extends string>(text: string, choices: readonly Choice[]): Choice {
  const choice = choices.find((candidate) => candidate === text.trim().toLowerCase());
  if (choice === undefined) throw badValue(text, "is not a choice here", `Use one of: ${choices.join(", ")}.`);
  return choice;
}

/** Whether the text is one of the words for "no limit". */
export function isUnlimited(text: string): boolean {
  return /^(forever|never|none|unlimited)$/i.test(text.trim());
}
