/** `message.json(schema)`. A body that fails once fails on every attempt, so its message is not retried. */
import { invalid, wrongType } from "../../common/model/check.js";
import { printable } from "../../common/util/printable.js";
import { GiveUpError } from "../consumer/handler-errors.js";
import type { SchemaIssue, SchemaResult, StandardSchema } from "./standard-schema.js";
import type { Message } from "./types.js";

const ISSUES_SHOWN = 5;
const ISSUE_CHARACTERS_MAX = 150;

/** From `message.json(schema)`. If it leaves a handler, that message becomes a dead letter at once. */
export class InvalidBodyError extends GiveUpError {
  override readonly name: string = "InvalidBodyError";

  constructor(
    message: string,
    /** The id of the message with this body. */
    readonly messageId: string,
    /** What the schema found. Empty if the body is not JSON. */
    readonly issues: readonly SchemaIssue[],
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

const refusals: WeakMap<object, InvalidBodyError> = new WeakMap();

/** The error of the message's latest check, if that failed. */
export function refusalOf(message: object): InvalidBodyError | undefined {
  return refusals.get(message);
}

function refuse(message: Message, reason: string, issues: readonly SchemaIssue[], options?: ErrorOptions): never {
  const error = new InvalidBodyError(reason, message.id, issues, options);
  refusals.set(message, error);
  throw error;
}

function describe({ message, path = [] }: SchemaIssue): string {
  const place = Array.from(path, (step) => String(typeof step === "object" ? step.key : step)).join(".");
  return printable((place ? `${place}: ${message}` : message).slice(0, ISSUE_CHARACTERS_MAX));
}

function outputOf<Output>(message: Message, result: SchemaResult<Output>): Output {
  if (!result.issues) return result.value;
  const issues = Array.from(result.issues);
  const shown = issues.slice(0, ISSUES_SHOWN).map(describe);
  if (issues.length > shown.length) shown.push(`and ${issues.length - shown.length} more`);
  return refuse(message, `The body does not fit the schema: ${shown.join("; ")}.`, issues);
}

/**
 * A schema's type does not say whether it is async, so no compiler asks for the `await`. Without one, a plain promise
 * would pass for a body with no fields, and its message would be acknowledged. This one can only be awaited.
 */
function awaitOnly<Output>(output: Promise<Output>): Output {
  const misuse = (): Error => invalid("This schema checks asynchronously.", "Write: await message.json(schema)");
  const fail = (): never => {
    throw misuse();
  };
  let isAwaited = false;
  output.catch((error: Error): void => {
    if (!isAwaited) process.emitWarning(`${error.message} ${misuse().message}`, "GantryWarning");
  });
  const get = (_: object, name: string | symbol): unknown => {
    if (name !== "then" && name !== "catch" && name !== "finally") fail();
    isAwaited = true;
    return (output[name as "then"] as Promise<Output>["then"]).bind(output);
  };
  return new Proxy({}, { get, has: fail, ownKeys: fail }) as Output;
}

export function checkedJson<Output>(message: Message, schema: StandardSchema<Output>): Output {
  if (typeof (schema as Partial<StandardSchema> | null)?.["~standard"]?.validate !== "function") {
    throw wrongType("The schema", "a Standard Schema", schema, "Give one of zod 3.24 or later, Valibot or ArkType.");
  }
  refusals.delete(message);
  let value: unknown;
  try {
    value = message.json();
  } catch (cause) {
    // The parser's own words quote the body, which does not belong in a log.
    refuse(message, "The body is not JSON.", [], { cause });
  }
  const result = schema["~standard"].validate(value);
  if (!("then" in result)) return outputOf(message, result);
  return awaitOnly(result.then((settled: SchemaResult<Output>): Output => outputOf(message, settled)));
}
