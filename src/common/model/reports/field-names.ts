// An error of the SDK or the server names a field as the API does, such as `orderKey` or `ack_timeout_ms`, and gives
// durations in milliseconds. The command and the console show the name and the durations that their user typed.
import { formatDuration } from "../quantities.js";
import type { Mention, Wording } from "../wording.js";

/** Gets a field in the form of a flag, such as "--ack-timeout". Undefined leaves the field and its values as they are. */
export type FieldNamer = (flag: string) => string | undefined;

/** The fields in milliseconds that hold a point in time. All others hold a duration. */
const TIME_FIELDS: readonly string[] = ["since-ms", "until-ms", "deliver-at-ms"];

/** Such as "ack-timeout-ms" for `ackTimeoutMs` or `group.ack_timeout_ms`. */
function hyphenated(field: string): string {
  return field
    .replace(/.*\./, "")
    .replace(/_|(?=[A-Z])/g, "-")
    .toLowerCase();
}

function replacementOf({ field, value }: Mention, nameOf: FieldNamer): string | undefined {
  const key = hyphenated(field);
  const name = nameOf(`--${key.replace(/-ms$/, "")}`);
  if (name === undefined || value === undefined) return name;
  return key.endsWith("-ms") && !TIME_FIELDS.includes(key) ? formatDuration(value) : undefined;
}

export function renameFields({ text, mentions }: Wording, nameOf: FieldNamer): string {
  let renamed = "";
  let at = 0;
  for (const mention of mentions) {
    // A long text is cut on its way from the server, and may have lost its last mentions.
    const replacement = mention.end <= text.length ? replacementOf(mention, nameOf) : undefined;
    if (replacement === undefined) continue;
    renamed += text.slice(at, mention.start) + replacement;
    at = mention.end;
  }
  return renamed + text.slice(at);
}
