/** Compiles a parsed SQL expression into closures, which never throw. */
import { type Comparison, type Expression, type Numeric, type Substring, toNumeric, type Value } from "./expression.js";
import { compileContains, compileLike } from "./like.js";

/** What a filter can see of a message. An empty tag or order key is absent. */
export interface FilterSubject {
  readonly tag: string;
  readonly orderKey: string;
  property(name: string): string | undefined;
}

type Truth = boolean | undefined;
type Evaluate = (subject: FilterSubject) => Value;

/** The tree is walked once, so that a message costs no dispatch on kinds. */
export function compileExpression(expression: Expression): Evaluate {
  switch (expression.kind) {
    case "literal":
      return (): Value => expression.value;
    case "property":
      return (subject: FilterSubject): Value => subject.property(expression.name);
    case "tag":
      return (subject: FilterSubject): Value => subject.tag || undefined;
    case "orderKey":
      return (subject: FilterSubject): Value => subject.orderKey || undefined;
    case "sign":
      return apply(expression.operand, (value: Value): Value => {
        const number = toNumeric(value);
        return number !== undefined && expression.negative ? -number : number;
      });
    case "and":
    case "or":
      return compileChain(expression.kind === "or", expression.operands.map(compileExpression));
    case "not":
      return apply(expression.operand, not);
    case "isNull":
      return apply(expression.operand, (value: Value): Truth => value === undefined);
    case "compare": {
      const compare = COMPARE[expression.operator];
      const left = compileExpression(expression.left);
      const right = compileExpression(expression.right);
      return (subject: FilterSubject): Truth => compare(left(subject), right(subject));
    }
    case "between": {
      const { operand, low, high } = expression;
      return compileChain(false, [
        compileExpression({ kind: "compare", operator: ">=", left: operand, right: low }),
        compileExpression({ kind: "compare", operator: "<=", left: operand, right: high }),
      ]);
    }
    case "in":
      return apply(expression.operand, compileList(expression.values));
    case "like": {
      const matches = compileLike(expression.pattern);
      return apply(expression.operand, (value: Value): Truth =>
        typeof value === "string" ? matches(value) : undefined,
      );
    }
    case "substring": {
      const matches = compileSubstring(expression.operator, expression.text);
      // RocketMQ's rule: false on a missing property, negated or not.
      return apply(
        expression.operand,
        (value: Value): Truth => typeof value === "string" && matches(value) !== expression.negated,
      );
    }
  }
}

function apply(operand: Expression, operation: (value: Value) => Value): Evaluate {
  const evaluate = compileExpression(operand);
  return (subject: FilterSubject): Value => operation(evaluate(subject));
}

function not(value: Value): Truth {
  return value === undefined ? undefined : !value;
}

/** `decisive` is the value that settles the chain: true for OR, false for AND. */
function compileChain(decisive: boolean, operands: readonly Evaluate[]): Evaluate {
  return (subject: FilterSubject): Truth => {
    let result: Truth = !decisive;
    for (const operand of operands) {
      const value = operand(subject);
      if (value === decisive) return decisive;
      if (value === undefined) result = undefined;
    }
    return result;
  };
}

function toBoolean(value: Value): Truth {
  if (typeof value === "boolean") return value;
  return typeof value === "string" && /^(?:true|false)$/i.test(value) ? value.length === "true".length : undefined;
}

function numerically(test: (left: Numeric, right: Numeric) => boolean): (left: Value, right: Value) => Truth {
  return (left: Value, right: Value): Truth => {
    const leftNumber = toNumeric(left);
    const rightNumber = toNumeric(right);
    return leftNumber === undefined || rightNumber === undefined ? undefined : test(leftNumber, rightNumber);
  };
}

/** Unlike `===`, this holds between a number and a bigint. */
const equalNumbers: (left: Value, right: Value) => Truth = numerically(
  (left: Numeric, right: Numeric): boolean => left <= right && left >= right,
);

function equal(left: Value, right: Value): Truth {
  if (typeof left === "string" && typeof right === "string") return left === right;
  if (typeof left !== "boolean" && typeof right !== "boolean") return equalNumbers(left, right);
  const leftTruth = toBoolean(left);
  const rightTruth = toBoolean(right);
  return leftTruth === undefined || rightTruth === undefined ? undefined : leftTruth === rightTruth;
}

const COMPARE: Readonly<Record<Comparison, (left: Value, right: Value) => Truth>> = {
  "=": equal,
  "<>": (left: Value, right: Value): Truth => not(equal(left, right)),
  "<": numerically((left: Numeric, right: Numeric): boolean => left < right),
  "<=": numerically((left: Numeric, right: Numeric): boolean => left <= right),
  ">": numerically((left: Numeric, right: Numeric): boolean => left > right),
  ">=": numerically((left: Numeric, right: Numeric): boolean => left >= right),
};

function compileList(values: readonly (string | Numeric)[]): (value: Value) => Truth {
  const texts = new Set<Value>(values.filter((value: Value): boolean => typeof value === "string"));
  const numbers = values.filter((value: Value): boolean => typeof value !== "string");
  return (value: Value): Truth => {
    if (value === undefined) return undefined;
    if (texts.has(value)) return true;
    // Text is converted once, however long the list is.
    const isText = typeof value === "string";
    const converted = isText && numbers.length > 0 ? toNumeric(value) : value;
    let result: Truth = false;
    for (const candidate of isText ? numbers : values) {
      const same = equal(converted, candidate);
      if (same) return true;
      if (same === undefined) result = undefined;
    }
    return result;
  };
}

function compileSubstring(operator: Substring, part: string): (text: string) => boolean {
  if (operator === "STARTSWITH") return (text: string): boolean => text.startsWith(part);
  if (operator === "ENDSWITH") return (text: string): boolean => text.endsWith(part);
  return compileContains(part);
}
