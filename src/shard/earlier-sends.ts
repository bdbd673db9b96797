/** Finds the first answer to a send that has been made before. */
import type { BatchSequence } from "../../gen/gantry/v1/producer_pb.js";
import { decodeReceipts } from "../messaging/receipts.js";
import { asBuffer, decodeEvent } from "../messaging/records.js";
import { terms } from "../messaging/terms.js";
import type { TopicState } from "../messaging/topics.js";
import { GantryError, quote } from "../model/errors.js";
import type { Receipt, SendOutcome } from "../model/send-results.js";
import type { SendBatch } from "../model/shard-api.js";
import type { Needs } from "./parts.js";

type Deps = Needs<"state" | "journal" | "reader" | "clock">;

const LOOKUPS_AT_ONCE = 16;

export function forgottenBatch({ number }: BatchSequence): GantryError {
  return new GantryError("OUTCOME_UNKNOWN", `The broker no longer remembers whether batch ${number} was stored.`, {
    hint: "Look the messages up, or send them again with idempotency keys.",
    outcomeUnknown: true,
  });
}

export async function firstOutcomes({ state, journal, reader }: Deps, batch: SendBatch): Promise<SendOutcome[]> {
  const sequence = batch.sequence!;
  const number = Number(sequence.number);
  const term = terms.batch(sequence.producer);
  const search = { term, from: { major: number, minor: 0 }, limit: 1, throughMajor: number };
  const [hit] = await reader.search(search).catch((caught: unknown) => {
    // The batch is stored, so this must not read as a refusal.
    const { code, reason, hint } = journal.stopped ?? GantryError.from(caught);
    throw new GantryError(code, reason, { hint, retryable: true, outcomeUnknown: true, cause: caught });
  });
  const stored = hit?.records
    .map(decodeEvent)
    .flatMap((event) => (event.case === "batchStored" ? [event.value] : []))
    .find(({ producer }) => asBuffer(producer).equals(sequence.producer));
  if (!stored) throw forgottenBatch(sequence);
  const receipts = decodeReceipts(stored.receipts, state.shard);
  if (receipts.length !== batch.messages.length) {
    throw new GantryError("INVALID_ARGUMENT", `Batch ${number} was first sent with ${receipts.length} messages.`, {
      hint: "Resend a batch unchanged, and give a new batch a new number.",
    });
  }
  return receipts.map((receipt, index) => {
    const resent = batch.messages[index];
    if (receipt) return receipt;
    if (resent instanceof GantryError) return resent;
    return new GantryError("INVALID_ARGUMENT", "The message was refused when its batch was first sent.", {
      hint: "Send it again in a new batch.",
    });
  });
}

/** The first receipt of each of these idempotency keys that was used inside the topic's window. */
export async function firstReceipts(
  { state, reader, clock }: Deps,
  topic: TopicState,
  keys: readonly string[],
): Promise<Map<string, SendOutcome>> {
  const windowMs = Number(topic.definition.settings!.idempotencyWindowMs);
  const from = { major: Math.max(0, Math.floor(clock.wallMs()) - windowMs + 1), minor: 0 };
  const wanted = new Set(keys);
  const found = new Map<string, SendOutcome>();
  const usedKeys: string[] = [];
  for (let at = 0; at < keys.length; at += LOOKUPS_AT_ONCE) {
    const some = keys.slice(at, at + LOOKUPS_AT_ONCE);
    const entries = await Promise.all(some.map((key) => reader.scan(terms.idempotencyKey(topic.id, key), from, 1)));
    usedKeys.push(...some.filter((_, index) => entries[index]!.length > 0));
  }
  // One record holds a whole batch's keys, so a repeated batch needs one read.
  for (const key of usedKeys) {
    if (found.has(key)) continue;
    const hits = await reader.search({ term: terms.idempotencyKey(topic.id, key), from, limit: 4 });
    for (const event of hits.flatMap(({ records }) => records.map(decodeEvent))) {
      if (event.case !== "idempotencyKeys" || event.value.topicId !== topic.id) continue;
      const receipts = decodeReceipts(event.value.receipts, state.shard) as Receipt[];
      for (const [index, stored] of event.value.keys.entries()) {
        if (wanted.has(stored) && !found.has(stored)) found.set(stored, { ...receipts[index]!, duplicate: true });
      }
    }
    if (found.has(key) || hits.every(({ records }) => records.length > 0)) continue;
    const reason = `Idempotency key ${quote(key)} was used before, but its receipt is damaged.`;
    found.set(key, new GantryError("DATA_DAMAGED", reason, { hint: "Look the first message up, or use a new key." }));
  }
  return found;
}
