/**
 * Turns a group's tags and SQL into one test for messages. Errors come only from compiling: the test itself never
 * throws.
 */
import type { Filter } from "../../../../gen/gantry/v1/message_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { compileExpression, type FilterSubject } from "./evaluate.js";
import { parseSql } from "./parse.js";

export type { FilterSubject };

/** A `Filter`, or a plain object with its fields. */
type FilterFields = Pick<Filter, "tags" | "sql">;

/** As in RocketMQ. */
const EVERY_TAG = "*";
/** Leaves an error room to name two filters. The longest quoted tag fits. */
const SHOWN_TAGS_CHARACTERS_MAX = 160;

/**
 * The test that a message must pass, or undefined if every message passes. The test never throws.
 * @throws INVALID_FILTER, which names the column of a syntax error.
 */
export function compileFilter(filter: FilterFields | undefined): ((subject: FilterSubject) => boolean) | undefined {
  if (!filter) return undefined;
  checkTags(filter.tags);
  const tags = new Set(distinctTags(filter));
  const expression = parseSql(filter.sql);
  if (!expression) return tags.size === 0 ? undefined : (subject: FilterSubject): boolean => tags.has(subject.tag);
  const evaluate = compileExpression(expression);
  return (subject: FilterSubject): boolean => (tags.size === 0 || tags.has(subject.tag)) && evaluate(subject) === true;
}

/** Whether two filters differ only in the order of tags, in spacing or in the case of keywords. Never throws. */
export function sameFilter(a: FilterFields | undefined, b: FilterFields | undefined): boolean {
  if (JSON.stringify(distinctTags(a)) !== JSON.stringify(distinctTags(b))) return false;
  return a?.sql === b?.sql || canonicalSql(a?.sql ?? "") === canonicalSql(b?.sql ?? "");
}

/** One short line that is safe in an error, a log or a terminal, such as `tags "a", "b" and SQL "amount > 1"`. */
export function describeFilter(filter: FilterFields | undefined): string {
  const tags = distinctTags(filter);
  const sql = filter?.sql.trim() ?? "";
  const parts: string[] = [];
  if (tags.length > 0) parts.push(describeTags(tags));
  if (sql !== "") parts.push(`SQL ${quote(sql)}`);
  return parts.join(" and ") || "no filter";
}

function describeTags(tags: readonly string[]): string {
  const shown: string[] = [];
  for (const tag of tags) {
    if ([...shown, quote(tag)].join(", ").length > SHOWN_TAGS_CHARACTERS_MAX) break;
    shown.push(quote(tag));
  }
  const more = shown.length < tags.length ? ` (and ${tags.length - shown.length} more)` : "";
  return `${tags.length === 1 ? "tag" : "tags"} ${shown.join(", ")}${more}`;
}

/** Sorted. Empty when any tag will do. */
function distinctTags(filter: FilterFields | undefined): string[] {
  return !filter || filter.tags.includes(EVERY_TAG) ? [] : [...new Set(filter.tags)].sort();
}

function checkTags(tags: readonly string[]): void {
  const refuse = (reason: string, hint: string): GantryError => new GantryError("INVALID_FILTER", reason, { hint });
  if (tags.length > LIMITS.filterTags) {
    const reason = `The filter has ${tags.length} tags; the limit is ${LIMITS.filterTags}.`;
    throw refuse(reason, "Use fewer, or an SQL filter such as: TAGS LIKE 'order-%'");
  }
  for (const tag of tags) {
    if (tag === "") {
      throw refuse("The filter has an empty tag.", "Remove it. The SQL filter TAGS IS NULL passes untagged messages.");
    }
    if (Buffer.byteLength(tag) > LIMITS.tagBytes) {
      const reason = `The filter's tag ${quote(tag)} is longer than the limit of ${LIMITS.tagBytes} bytes.`;
      throw refuse(reason, "No message can have it: shorten it.");
    }
    if (tag.includes("||")) {
      const hint = "Give several tags as a list. For one tag with these characters, use the SQL filter TAGS = '…'.";
      throw refuse(`The filter's tag ${quote(tag)} holds "||".`, hint);
    }
  }
}

function canonicalSql(sql: string): string {
  try {
    return JSON.stringify(parseSql(sql) ?? null, (_key: string, value: unknown): unknown =>
      typeof value === "bigint" || typeof value === "number" ? [String(value)] : value,
    );
  } catch (error) {
    if (error instanceof GantryError) return `invalid ${sql}`;
    throw error;
  }
}
