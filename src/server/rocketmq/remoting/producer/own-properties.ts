/** The properties of a send that are RocketMQ's own, and not the application's. */
import { quote } from "../../../../common/model/errors.js";
import { invalidField } from "../../../api/checks.js";
import { PROPERTY } from "../messages/properties.js";

/** What becomes of each. None is stored as a property. */
const USES = {
  id: [PROPERTY.id],
  tag: [PROPERTY.tag],
  keys: [PROPERTY.keys],
  number: [PROPERTY.delayLevel, PROPERTY.delaySeconds, PROPERTY.delayMs, PROPERTY.deliverAtMs, PROPERTY.priority],
  "lite topic": [PROPERTY.liteTopic],
  /** Notes of clients and brokers. A consumer that sends a received message on brings those of its delivery back. */
  none: [
    ...["WAIT", "MIN_OFFSET", "MAX_OFFSET", "CONSUME_START_TIME", "POP_CK", "1ST_POP_TIME"],
    ...[PROPERTY.half, PROPERTY.producerGroup, PROPERTY.transactionId, PROPERTY.firstCheckSeconds, PROPERTY.checks],
    ...[PROPERTY.cluster, PROPERTY.retryTopic, PROPERTY.firstOffsetId, PROPERTY.original, PROPERTY.omitted],
  ],
} as const;

interface OwnName {
  readonly name: string;
  readonly bytes: Buffer;
  readonly use: keyof typeof USES;
}

const BY_LENGTH: OwnName[][] = [];
for (const [use, names] of Object.entries(USES) as [OwnName["use"], readonly string[]][]) {
  for (const name of names) (BY_LENGTH[name.length] ??= []).push({ name, bytes: Buffer.from(name), use });
}

/** Undefined if `text[start, end)` is a name of the application's. */
export function ownNameAt(text: Buffer, start: number, end: number): OwnName | undefined {
  const candidates = BY_LENGTH[end - start];
  if (!candidates) return undefined;
  for (const candidate of candidates) {
    let at = start;
    while (at < end && text[at] === candidate.bytes[at - start]) at++;
    if (at === end) return candidate;
  }
  return undefined;
}

/** A property's value. 0 if it is missing or negative. */
export function wholeNumber(name: string, text: string | undefined): number {
  if (text === undefined) return 0;
  if (!/^-?\d{1,19}$/.test(text)) throw invalidField(name, `${quote(text)} is not a whole number`, "Correct it.");
  return Math.min(Math.max(0, Number(text)), Number.MAX_SAFE_INTEGER);
}
