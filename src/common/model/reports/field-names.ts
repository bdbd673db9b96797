// An error of the SDK or the server names a field as the API does, such as `orderKey` or `ack_timeout_ms`, and gives
// durations in milliseconds. The command and the console show the name and the durations that their user typed.
import { formatDuration } from "../quantities.js";

/** The fields in milliseconds that hold a point in time. All others hold a duration. */
const TIME_FIELD = /^(since|until|deliver-at)-ms$/;

/** Quoted text and a suggested command hold the user's own words, and stay as they are. */
const KEPT = /"(?:[^"\\]|\\.)*"|\bgantry .*/;
/** A name that opens the text or an item of a list of differences, or any name in snake_case or camelCase. */
const FIELD = /^[a-z][\w.]*(?=:| must )|(?<=[:;] )[a-z]+(?= is \S+, not )|(?<= )[a-z]+(?:_[a-z]+|[A-Z][a-z]+)+\b/;
/** A number with no unit of its own. */
const NUMBER = /(?<= )\d+(?:,\d{3})*(?=[,;.](?: |$)| is | to )/;
const PARTS = new RegExp(`${KEPT.source}|(${FIELD.source})|(${NUMBER.source})`, "g");

/** Such as "ack-timeout-ms" for `ackTimeoutMs` or `group.ack_timeout_ms`. */
function hyphenated(field: string): string {
  return field
    .replace(/.*\./, "")
    .replace(/_|(?=[A-Z])/g, "-")
    .toLowerCase();
}

/** `nameOf` gets each field in the form of a flag, such as "--ack-timeout". Undefined leaves the field as it is. */
export function renameFields(text: string, nameOf: (flag: string) => string | undefined): string {
  let isDuration = false;
  return text.replace(PARTS, (part, field?: string, number?: string): string => {
    if (number) return isDuration ? formatDuration(Number(number.replaceAll(",", ""))) : part;
    if (!field) return part;
    const words = hyphenated(field);
    const name = nameOf(`--${words.replace(/-ms$/, "")}`);
    isDuration = name !== undefined && words.endsWith("-ms") && !TIME_FIELD.test(words);
    return name ?? part;
  });
}
