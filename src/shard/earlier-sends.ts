/** Finds the first answer to a send that has been made before. */
import type { BatchSequence } from "../../gen/gantry/v1/producer_pb.js";
import { Outcome } from "../../gen/gantry/v1/transaction_pb.js";
import { decodeReceipts } from "../messaging/receipts.js";
import { decodeEvent } from "../messaging/records.js";
import { terms } from "../messaging/terms.js";
import type { TopicState } from "../messaging/topics.js";
import { GantryError, quote } from "../model/errors.js";
import type { Receipt, SendOutcome } from "../model/send-results.js";
import type { SendBatch } from "../model/shard-api.js";
import { asBuffer } from "../model/wire.js";
import type { Rank } from "../storage/log-store.js";
import { type Hit, rankAfter } from "./log-reader.js";
import type { Needs } from "./parts.js";

type Deps = Needs<"state" | "journal" | "reader" | "clock">;

const LOOKUPS_AT_ONCE = 16;
const USES_LISTED = 16;
const USES_PER_SCAN = 1024;
/** More than one, since a clock that steps back can rank the latest use below an earlier one. */
const LAST_USES_READ = 4;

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

function* keysIn(hits: readonly Hit[], topic: TopicState, shard: number): Generator<[string, Receipt]> {
  for (const event of hits.flatMap(({ records }) => records.map(decodeEvent))) {
    if (event.case !== "idempotencyKeys" || event.value.topicId !== topic.id) continue;
    const receipts = decodeReceipts(event.value.receipts, shard) as Receipt[];
    for (const [index, key] of event.value.keys.entries()) yield [key, { ...receipts[index]!, duplicate: true }];
  }
}

/** The messages that were stored under an idempotency key, inside the window or before it. */
export async function receiptsOfKey(
  { state, reader }: Needs<"state" | "reader">,
  topic: TopicState,
  key: string,
): Promise<Receipt[]> {
  const term = terms.idempotencyKey(topic.id, key);
  const hits = await reader.search({ term, from: { major: 0, minor: 0 }, limit: USES_LISTED });
  const uses = [...keysIn(hits, topic, state.shard)].filter(([stored]) => stored === key);
  return [...new Map(uses.map(([, receipt]) => [`${receipt.epoch}.${receipt.serial}`, receipt])).values()];
}

/** A key has one use, and one more after each rollback. */
async function latestUse(deps: Deps, topic: TopicState, key: string, from: Rank, known: Receipt): Promise<Receipt> {
  const term = terms.idempotencyKey(topic.id, key);
  let last: Rank[] = [];
  for (let next = from; ; next = rankAfter(last.at(-1)!)) {
    const entries = await deps.reader.scan(term, next, USES_PER_SCAN);
    last = [...last, ...entries].slice(-LAST_USES_READ);
    if (entries.length < USES_PER_SCAN) break;
  }
  if (last.length <= 1) return known;
  let latest = known;
  const hits = await deps.reader.search({ term, from: last[0]!, limit: LAST_USES_READ });
  for (const [stored, receipt] of keysIn(hits, topic, deps.state.shard)) {
    if (stored === key && (receipt.epoch - latest.epoch || receipt.serial - latest.serial) > 0) latest = receipt;
  }
  return latest;
}

async function isRolledBack({ state, reader }: Deps, receipt: Receipt): Promise<boolean> {
  if (receipt.offset >= 0 || state.transactions.get(receipt)) return false;
  const { events } = await reader.byId(receipt);
  return events.some((event) => event.case === "transactionStep" && event.value.outcome === Outcome.ROLLBACK);
}

/**
 * The first receipt of each of these idempotency keys that was used inside the topic's window. A rollback frees its
 * key: a retry would otherwise be answered with the receipt of a message that nobody will ever get.
 */
export async function firstReceipts(
  deps: Deps,
  topic: TopicState,
  keys: readonly string[],
): Promise<Map<string, SendOutcome>> {
  const { state, reader, clock } = deps;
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
    for (const [stored, receipt] of keysIn(hits, topic, state.shard)) {
      if (wanted.has(stored) && !found.has(stored)) found.set(stored, receipt);
    }
    if (found.has(key) || hits.every(({ records }) => records.length > 0)) continue;
    const reason = `Idempotency key ${quote(key)} was used before, but its receipt is damaged.`;
    found.set(key, new GantryError("DATA_DAMAGED", reason, { hint: "Look the first message up, or use a new key." }));
  }
  const freeIfRolledBack = async (key: string): Promise<void> => {
    const first = found.get(key);
    if (!first || first instanceof GantryError || first.offset >= 0) return;
    const latest = await latestUse(deps, topic, key, from, first);
    if (await isRolledBack(deps, latest)) found.delete(key);
    else found.set(key, latest);
  };
  for (let at = 0; at < usedKeys.length; at += LOOKUPS_AT_ONCE) {
    await Promise.all(usedKeys.slice(at, at + LOOKUPS_AT_ONCE).map(freeIfRolledBack));
  }
  return found;
}
