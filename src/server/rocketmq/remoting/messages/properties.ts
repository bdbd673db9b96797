/** A message's properties travel as `name 0x01 value 0x02`, repeated. Some of them are RocketMQ's own. */
import { Backing } from "../../../../common/model/encoding/wire.js";
import type { OutputBuffer } from "../wire/output-buffer.js";

export const NAME_END = "\x01";
export const VALUE_END = "\x02";
export const NAME_END_BYTE: number = NAME_END.charCodeAt(0);
export const VALUE_END_BYTE: number = VALUE_END.charCodeAt(0);

export const PROPERTY = {
  tag: "TAGS",
  keys: "KEYS",
  id: "UNIQ_KEY",
  orderKey: "__SHARDINGKEY",
  delayLevel: "DELAY",
  delaySeconds: "TIMER_DELAY_SEC",
  delayMs: "TIMER_DELAY_MS",
  deliverAtMs: "TIMER_DELIVER_MS",
  half: "TRAN_MSG",
  producerGroup: "PGROUP",
  transactionId: "__transactionId__",
  firstCheckSeconds: "CHECK_IMMUNITY_TIME_IN_SECONDS",
  checks: "TRANSACTION_CHECK_TIMES",
  priority: "_SYS_MSG_PRIORITY_",
  liteTopic: "__LITE_TOPIC",
  cluster: "CLUSTER",
  retryTopic: "RETRY_TOPIC",
  firstOffsetId: "ORIGIN_MESSAGE_ID",
  replyTo: "REPLY_TO_CLIENT",
  correlationId: "CORRELATION_ID",
  replyWithinMs: "TTL",
  /** Gantry's own: "QUEUE:OFFSET" of a delivered message. It comes back in a copy that is sent to the retry topic. */
  original: "GANTRY_AT",
  /** Gantry's own: how many properties a delivered message lacks, because the protocol cannot carry them. */
  omitted: "GANTRY_OMITTED_PROPERTIES",
} as const;

const SECOND_MS = 1000;
const MINUTE_MS = 60 * SECOND_MS;
const DELAY_LEVELS_MS: readonly number[] = [
  ...[1, 5, 10, 30].map((seconds) => seconds * SECOND_MS),
  ...[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 20, 30, 60, 120].map((minutes) => minutes * MINUTE_MS),
];

/** Levels count from 1, and one past the last means the last. */
export function delayOfLevel(level: number): number {
  return DELAY_LEVELS_MS[Math.min(level, DELAY_LEVELS_MS.length) - 1] ?? 0;
}

/** The last 0x02 may be missing. As in RocketMQ, a part without a name or a value is passed over. */
export function parseProperties(text: string): Map<string, string> {
  const properties = new Map<string, string>();
  for (let start = 0, nameEnd = -1; start < text.length;) {
    const found = text.indexOf(VALUE_END, start);
    const end = found < 0 ? text.length : found;
    if (nameEnd < start) nameEnd = text.indexOf(NAME_END, start);
    if (nameEnd < 0) break;
    if (nameEnd > start && nameEnd + 1 < end) properties.set(text.slice(start, nameEnd), text.slice(nameEnd + 1, end));
    start = end + 1;
  }
  return properties;
}

/** Whether one of these four bytes is below 3. */
export function mayHoldSeparator(word: number): boolean {
  return ((word - 0x03030303) & ~word & 0x80808080) !== 0;
}

const sources = new Backing();

/** Copies a name or a value, a word at a time. False if it holds a separator. */
export function copyText(out: OutputBuffer, source: Buffer, start: number, end: number, separator: number): boolean {
  const { bytes, words } = out;
  const from = sources.wordsOf(source);
  let { at } = out;
  let index = start;
  for (; index + 4 <= end; index += 4, at += 4) {
    const word = from.getInt32(index, true);
    if (mayHoldSeparator(word)) break;
    words.setInt32(at, word, true);
  }
  for (; index < end; index++) {
    const byte = source[index]!;
    if (byte === NAME_END_BYTE || byte === VALUE_END_BYTE) return false;
    bytes[at++] = byte;
  }
  bytes[at] = separator;
  out.at = at + 1;
  return true;
}

export function hasSeparator(text: string): boolean {
  return text.includes(NAME_END) || text.includes(VALUE_END);
}

/** A delivered request's `PROPERTY.replyTo`: Gantry's id for it, and its topic as the client names it. */
export function formatReplyAddress(id: string, topic: string): string {
  return `gantry:${id}:${topic}`;
}

export function parseReplyAddress(text: string): { id: string; topic: string } | undefined {
  const [, id, topic] = /^gantry:([0-9a-f]{24}):(.+)$/.exec(text) ?? [];
  return id && topic ? { id, topic } : undefined;
}

/** Names and values must hold neither separator. */
export function formatProperties(properties: Iterable<readonly [string, string]>): string {
  let text = "";
  for (const [name, value] of properties) text += name + NAME_END + value + VALUE_END;
  return text;
}
