// Reads one line of `send --format jsonl` or of `transaction prepare`.
import { isUtf8 } from "node:buffer";
import { matchName, suggestName } from "../../common/model/suggest.js";
import { parseInteger } from "../../common/model/quantities.js";
import type { OutgoingMessage, TopicMessage } from "../../client/index.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { LIMITS } from "../../common/model/limits.js";
import { OUTGOING_FIELDS } from "../../common/model/messages/outgoing-message.js";
import { parseTime } from "../time.js";
import { jsonMembers, parseString } from "./json-members.js";
import { invalid } from "../../common/model/check.js";

/** JSON may spell one byte as six. */
export const JSON_LINE_BYTES_MAX: number = 6 * LIMITS.requestBytes;

const SENT_FIELDS = ["body", "bodyBase64", ...OUTGOING_FIELDS] as const;

/** The fields that the broker sets. They are ignored, since the new message gets its own. */
const STORED_FIELDS = ["id", "topic", "offset", "storedAt", "replyBy", "attempt"] as const;

/** What `find` and `dead-letter list` add. */
const REPORT_FIELDS = [
  "state",
  "standings",
  "standingsCut",
  "dueAt",
  "attempts",
  "error",
  "diedAt",
  "member",
  "blocking",
] as const;

const FIELDS = [...SENT_FIELDS, ...STORED_FIELDS, ...REPORT_FIELDS] as const;
const EXACT_NAMES = new Set<string>(FIELDS);

type Field = (typeof FIELDS)[number];
type Sources = Partial<Record<Field, string>>;

const AS_LINES = "To send each line as it is, use --format lines.";

function unknownField(name: string, otherWay: string): GantryError {
  return invalid(`a message has no field ${quote(name)}.`, `${suggestName(name, SENT_FIELDS)} ${otherWay}`.trim());
}

/** `otherWay` ends the hint for a line that may not be meant as a message in JSON. */
function readSources(line: Buffer, otherWay: string): Sources {
  if (!isUtf8(line)) throw invalid("it is not valid UTF-8.", 'Save the file as UTF-8, and put binary in "bodyBase64".');
  // `trim` also drops a byte-order mark, which files that were joined with `cat` have in the middle.
  const text = line.toString().trim();
  const shape = `Write one object a line, such as {"body":"paid"}. ${otherWay}`.trim();
  if (text.startsWith("[")) throw invalid("it starts a JSON array.", `${shape} jq -c '.[]' turns an array into lines.`);
  if (text === "{") throw invalid("its object is spread over several lines.", `${shape} jq -c . does that.`);
  try {
    JSON.parse(text);
  } catch (error) {
    throw invalid(`it is not valid JSON (${(error as Error).message}).`, shape);
  }
  if (!text.startsWith("{")) throw invalid("it is not a JSON object.", shape);
  const sources: Sources = {};
  for (const [name, source] of jsonMembers(text)) {
    const field = EXACT_NAMES.has(name) ? (name as Field) : matchName(name, FIELDS);
    if (!field) throw unknownField(name, otherWay);
    if (sources[field] !== undefined) throw invalid(`"${field}" is given twice.`, "Keep one of them.");
    if (source !== "null") sources[field] = source;
  }
  const stray = sources.storedAt === undefined && REPORT_FIELDS.find((field) => sources[field] !== undefined);
  if (stray) throw unknownField(stray, otherWay);
  return sources;
}

/** A string's value, or a number or a boolean just as it was written. */
function readText(field: string, source: string): string {
  if (source[0] === "{" || source[0] === "[") throw invalid(`${quote(field)} is not text.`, "Give it a string.");
  return source[0] === '"' ? wellFormed(field, parseString(source)) : source;
}

function wellFormed(field: string, text: string): string {
  if (!/\p{Cs}/u.test(text)) return text;
  throw invalid(`${quote(field)} has half of a surrogate pair.`, "UTF-8 cannot hold it: complete or remove it.");
}

function readBody({ body, bodyBase64 }: Sources, otherWay: string): string | Buffer {
  if (body !== undefined && bodyBase64 !== undefined) {
    throw invalid('it has both "body" and "bodyBase64".', "Keep one of them.");
  }
  if (body !== undefined) return body[0] === '"' ? readText("body", body) : body;
  if (bodyBase64 === undefined)
    throw invalid('it has no "body".', `Write "body":"" for an empty one. ${otherWay}`.trim());
  // Node's decoder skips what it does not understand, so the result is checked by encoding it again.
  const encoded = readText("bodyBase64", bodyBase64).replace(/\s/g, "").replace(/==?$/, "");
  const bytes = Buffer.from(encoded, "base64");
  if (bytes.toString("base64url") === encoded.replaceAll("+", "-").replaceAll("/", "_")) return bytes;
  throw invalid('"bodyBase64" is not valid base64.', 'Put plain text in "body".');
}

function readLookupKeys(source: string): string[] {
  if (source[0] !== "[") return [readText("lookupKeys", source)];
  return (JSON.parse(source) as unknown[]).map((key) => {
    if (typeof key === "string" || Number.isSafeInteger(key)) return wellFormed("lookupKeys", String(key));
    throw invalid('"lookupKeys" holds something other than text.', "Put each key in quotes.");
  });
}

function readProperties(source: string): Record<string, string> {
  if (source[0] !== "{") throw invalid('"properties" is not an object.', 'Write it as {"region":"eu"}.');
  const properties = new Map<string, string>();
  for (const [name, value] of jsonMembers(source)) {
    if (properties.has(name)) throw invalid(`the property ${quote(name)} is given twice.`, "Keep one of them.");
    if (value !== "null") properties.set(wellFormed("properties", name), readText(name, value));
  }
  return Object.fromEntries(properties);
}

function readValue<Value>(field: Field, source: string, parse: (text: string) => Value): Value {
  const text = readText(field, source);
  try {
    return parse(text);
  } catch (error) {
    throw error instanceof GantryError ? invalid(`in "${field}", ${error.reason}`, error.hint) : error;
  }
}

/** A line that names its own topic. */
export function parseTopicMessage(line: Buffer): TopicMessage {
  const sources = readSources(line, "");
  const { topic } = sources;
  if (topic === undefined) throw invalid('it has no "topic".', 'Write it as {"topic":"orders","body":"placed"}.');
  return { ...messageOf(sources, { body: readBody(sources, "") }), topic: readText("topic", topic) };
}

/** `defaults` come from the flags. The line's own fields win, and properties are merged. */
export function parseJsonMessage(line: Buffer, defaults: OutgoingMessage): OutgoingMessage {
  const sources = readSources(line, AS_LINES);
  return messageOf(sources, { ...defaults, body: readBody(sources, AS_LINES) });
}

function messageOf(sources: Sources, defaults: OutgoingMessage): OutgoingMessage {
  const message = { ...defaults };
  for (const field of ["tag", "orderKey", "idempotencyKey"] as const) {
    if (sources[field] !== undefined) message[field] = readText(field, sources[field]);
  }
  if (sources.lookupKeys) message.lookupKeys = readLookupKeys(sources.lookupKeys);
  if (sources.properties) message.properties = { ...defaults.properties, ...readProperties(sources.properties) };
  for (const field of ["priority", "ttlMs"] as const) {
    if (sources[field] !== undefined) message[field] = readValue(field, sources[field], parseInteger);
  }

  // In a message that was stored before, the queue and the delay describe the past. They do not apply to the new one.
  if (sources.storedAt !== undefined) {
    // A delay that has not ended still applies, so that the new message does not arrive early.
    const due = sources.dueAt ?? sources.deliverAt;
    const deliverAt = due ? readValue(sources.dueAt ? "dueAt" : "deliverAt", due, parseTime) : undefined;
    return deliverAt && deliverAt.getTime() > Date.now() ? { ...message, delayMs: undefined, deliverAt } : message;
  }
  if (sources.queue) message.queue = readValue("queue", sources.queue, parseInteger);
  if (sources.delayMs || sources.deliverAt) {
    message.delayMs = sources.delayMs ? readValue("delayMs", sources.delayMs, parseInteger) : undefined;
    message.deliverAt = sources.deliverAt ? readValue("deliverAt", sources.deliverAt, parseTime) : undefined;
  }
  return message;
}
