// Flags that several commands share, and the parsers of their values.
import { type Command, InvalidArgumentError, Option } from "commander";
import {
  badValue,
  isUnlimited,
  parseChoice,
  parseDuration,
  parseInRange,
  parseInteger,
  parseSize,
  type Range,
} from "../common/model/quantities.js";
import { GantryError } from "../common/model/errors.js";
import { UsageError } from "./errors.js";
import { type Start, parseStart, parseTime } from "./time.js";

export type Parser<Value> = (text: string) => Value;

/** Adapts a parser to commander, which then names the flag and exits with a usage error. */
export function argument<Value>(parse: Parser<Value>): Parser<Value> {
  return (text) => {
    try {
      return parse(text);
    } catch (error) {
      throw error instanceof GantryError ? new InvalidArgumentError(error.message) : error;
    }
  };
}

export const duration: Parser<number> = argument(parseDuration);
export const size: Parser<number> = argument(parseSize);
export const integer: Parser<number> = argument(parseInteger);
export const positiveInteger: Parser<number> = argument((text) => parseInteger(text, 1));
export const time: Parser<Date> = argument(parseTime);
export const start: Parser<Start> = argument(parseStart);

export function inRange(range: Range): Parser<number> {
  return argument((text) => parseInRange(text, range));
}

/** An unset shell variable must not widen a selection to everything. */
export const nonEmpty: Parser<string> = argument((text) => {
  if (text === "") throw badValue(text, "is empty", "Give it a value, or leave it out.");
  return text;
});

export function choice<Choice extends string>(...choices: Choice[]): Parser<Choice> {
  return argument((text) => parseChoice(text, choices));
}

/** For a limit where 0 means no limit. It also takes words such as "none". */
export function orUnlimited(parse: Parser<number>): Parser<number> {
  return (text) => (isUnlimited(text) ? 0 : parse(text));
}

/** Values with commas between them. The flag may also be repeated. */
export function listOf<Value>(parse: Parser<Value>): (text: string, earlier?: Value[]) => Value[] {
  return (text, earlier) => [
    ...(earlier ?? []),
    ...(text === "" ? [] : text.split(",").map((part) => parse(part.trim()))),
  ];
}

/** Unlike `listOf`, it refuses an empty list: an unset shell variable must not widen a selection or a rule. */
export function nonEmptyList(text: string, earlier?: string[]): string[] {
  return listOf(nonEmpty)(nonEmpty(text), earlier);
}

export interface FilterOptions {
  tags?: string[];
  filter?: string;
}

/** With `clears`, an empty value removes the filter. Otherwise it is refused, as a likely unset shell variable. */
export function addFilterOptions(command: Command, { clears = false }: { clears?: boolean } = {}): Command {
  return command
    .option("--tags <a,b>", "only messages with one of these tags", clears ? listOf(nonEmpty) : nonEmptyList)
    .option(
      "--filter <sql>",
      "only messages that meet a condition over properties, TAGS and ORDER_KEY",
      clears ? (text: string) => text : nonEmpty,
    );
}

/** Scripts pass `--yes` to whatever changes something, so a command that does not ask takes it too. */
export function yesOption({ asks }: { asks: boolean }): Option {
  return new Option("-y, --yes", "do not ask first").hideHelp(!asks);
}

export function addExamples(command: Command, ...examples: string[]): Command {
  return command.addHelpText("after", `\nExamples:\n${examples.map((example) => `  ${example}`).join("\n")}`);
}

/** A subcommand. Its examples start at its own name. */
export function addVerb(parent: Command, usage: string, description: string, ...examples: string[]): Command {
  const lines = examples.map((words) => `gantry ${parent.name()} ${words}`);
  return addExamples(parent.command(usage).description(description), ...lines);
}

/** An offset means something only in one queue. */
export function refuseOffset(flag: string, place: Start | undefined): Exclude<Start, number> | undefined {
  if (typeof place !== "number") return place;
  throw new UsageError(
    `${flag} ${place} is an offset, which needs --queue. For a time, write one such as 2026-03-01T09:30:00Z.`,
  );
}
