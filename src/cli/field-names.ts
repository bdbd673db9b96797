// An error of the SDK or the server names a field as the API does, such as `orderKey` or `ack_timeout_ms`, and gives
// durations in milliseconds. The user typed a flag or a file's key, and a duration such as 30s, so this says it their way.
import type { Command } from "commander";
import type { GantryError } from "../common/model/errors.js";
import { formatDuration } from "../common/model/quantities.js";

/** The fields whose flags have other words than they do. */
const OTHER_NAMES: ReadonlyMap<string, string> = new Map([
  ["lookup-keys", "lookup-key"],
  ["properties", "property"],
  ["queues", "queue"],
  ["messages-per-second", "messages"],
  ["bytes-per-second", "bytes"],
  ["copy-bytes-per-second", "copy-rate"],
]);
/** The fields in milliseconds that hold a point in time. All others hold a duration. */
const TIME_FIELD = /^(since|until|deliver-at)-ms$/;

/** Quoted text and a suggested command hold the user's own words, and stay as they are. */
const KEPT = /"(?:[^"\\]|\\.)*"|\bgantry .*/;
/** A name that opens the text or an item of a list of differences, or any name in snake_case or camelCase. */
const FIELD = /^[a-z][\w.]*(?=:| must )|(?<=[:;] )[a-z]+(?= is \S+, not )|(?<= )[a-z]+(?:_[a-z]+|[A-Z][a-z]+)+\b/;
/** A number with no unit of its own. */
const NUMBER = /(?<= )\d+(?:,\d{3})*(?=[,;.](?: |$)| is | to )/;
const PARTS = new RegExp(`${KEPT.source}|(${FIELD.source})|(${NUMBER.source})`, "g");

function wordsOf(field: string): string {
  return field
    .replace(/.*\./, "")
    .replace(/_|(?=[A-Z])/g, "-")
    .toLowerCase();
}

function flagFor(words: string, { options }: Command): string | undefined {
  const flags = [words.replace(/-ms$/, ""), OTHER_NAMES.get(words) ?? []].flat().map((name) => `--${name}`);
  return flags.find((flag) => options.some(({ long }) => long === flag));
}

/** `nameOf` gets a field as words with hyphens, such as "ack-timeout-ms". Undefined leaves the field as it is. */
function reword({ code, message }: GantryError, nameOf: (words: string) => string | undefined): string {
  // Such an error repeats the filter, whose names are the user's.
  if (code === "INVALID_FILTER") return message;
  let isDuration = false;
  return message.replace(PARTS, (text, field?: string, number?: string): string => {
    if (number) return isDuration ? formatDuration(Number(number.replaceAll(",", ""))) : text;
    if (!field) return text;
    const words = wordsOf(field);
    const name = nameOf(words);
    isDuration = name !== undefined && words.endsWith("-ms") && !TIME_FIELD.test(words);
    return name ?? text;
  });
}

/** The error's message, with each field that `command` has a flag for named as that flag. */
export function withFlagNames(error: GantryError, command: Command): string {
  return reword(error, (words) => flagFor(words, command));
}

/** The error's message, with each field that is among a file's `keys` named as that key. */
export function withKeyNames(error: GantryError, keys: readonly string[]): string {
  return reword(error, (words) => keys.find((key) => wordsOf(key) === words.replace(/-ms$/, "")));
}
