import type { LikePattern } from "./like.js";

/** A bigint only where a double would round, so that 64-bit ids compare exactly. */
export type Numeric = number | bigint;

/** `undefined` is SQL's NULL, and as a truth value its "unknown". */
export type Value = string | Numeric | boolean | undefined;

export type Comparison = "=" | "<>" | "<" | "<=" | ">" | ">=";
export type Substring = "CONTAINS" | "STARTSWITH" | "ENDSWITH";

/** A parsed filter. It holds no positions, so two spellings of one filter give equal trees. */
export type Expression =
  | { readonly kind: "literal"; readonly value: Value }
  | { readonly kind: "property"; readonly name: string }
  | { readonly kind: "tag" | "orderKey" }
  | { readonly kind: "sign"; readonly negative: boolean; readonly operand: Expression }
  | { readonly kind: "and" | "or"; readonly operands: readonly Expression[] }
  | { readonly kind: "not" | "isNull"; readonly operand: Expression }
  | { readonly kind: "compare"; readonly operator: Comparison; readonly left: Expression; readonly right: Expression }
  | { readonly kind: "between"; readonly operand: Expression; readonly low: Expression; readonly high: Expression }
  | { readonly kind: "in"; readonly operand: Expression; readonly values: readonly (string | Numeric)[] }
  | { readonly kind: "like"; readonly operand: Expression; readonly pattern: LikePattern }
  | {
      readonly kind: "substring";
      readonly operator: Substring;
      readonly negated: boolean;
      readonly operand: Expression;
      readonly text: string;
    };

const DECIMAL = /^[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?$/;
const INTEGER = /^[+-]?\d+$/;
/** Longer text is not a number. Each comparison converts it again, and making a bigint takes more than linear time. */
export const NUMBER_CHARACTERS_MAX = 64;

/** The number that a value stands for, if any. */
export function toNumeric(value: Value): Numeric | undefined {
  if (typeof value === "number" || typeof value === "bigint") return value;
  if (typeof value !== "string" || value.length > NUMBER_CHARACTERS_MAX) return undefined;
  const text = value.trim();
  if (!DECIMAL.test(text)) return undefined;
  const number = Number(text);
  return !Number.isSafeInteger(number) && INTEGER.test(text) ? BigInt(text) : number;
}
