/** What became of the messages that were sent under idempotency keys. */
import { Outcome } from "../../../../gen/gantry/v1/transaction_pb.js";
import { identityOf, identityText, type SendIdentity } from "../../state/records/idempotency.js";
import { decodeReceipts } from "../../../common/model/encoding/receipts.js";
import { decodeEvent, heldMessage } from "../../state/records/records.js";
import type { StoredMessage } from "../../state/records/run.js";
import { HELD_MAJOR, terms } from "../../state/records/terms.js";
import type { TopicState } from "../../state/topics.js";
import { type SerialId, serialKey } from "../../state/transactions.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { formatMessageId } from "../../../common/model/ids.js";
import type { Receipt, SendOutcome } from "../../../common/model/encoding/send-results.js";
import type { IndexEntry, Rank, Term } from "../../log/log-store.js";
import { halfIn, type Hit, rankAfter } from "../record-hits.js";
import type { Needs } from "../parts.js";

type Deps = Needs<"state" | "reader" | "clock">;

const LOOKUPS_AT_ONCE = 16;
const USES_LISTED = 16;
const USES_PER_SCAN = 1024;
/** More than one, since a clock that steps back can rank the latest use below an earlier one. */
const LAST_USES_READ = 4;

/** A message with an idempotency key, on its way to a queue. */
export interface KeyedSend extends SendIdentity {
  readonly queue: number;
}

interface StoredUse {
  readonly key: string;
  /** Undefined in format version 1. */
  readonly scope: string | undefined;
  readonly receipt: Receipt;
}

/**
 * The last entries of one key's term in the Index. A key has one use, and one more after each rollback or cancellation.
 */
interface RecentUses {
  readonly term: Term;
  readonly records: IndexEntry[];
  /** The last delayed or half message, however old. */
  readonly held: SerialId | undefined;
}

function* usesIn(hits: readonly Hit[], topic: TopicState, shard: number): Generator<StoredUse> {
  for (const { case: kind, value } of hits.flatMap(({ records }) => records.map(decodeEvent))) {
    if (kind !== "idempotencyKeys" || value.topicId !== topic.id) continue;
    const receipts = decodeReceipts(value.receipts, shard) as Receipt[];
    for (const [index, key] of value.keys.entries()) {
      yield { key, scope: value.scopes[index], receipt: { ...receipts[index]!, duplicate: true } };
    }
  }
}

/** The messages that were stored under an id that their sender brought, inside the window or before it. */
export async function receiptsOfKey(
  { state, reader }: Needs<"state" | "reader">,
  topic: TopicState,
  key: string,
): Promise<Receipt[]> {
  const search = { from: { major: 0, minor: 0 }, limit: USES_LISTED, throughMajor: HELD_MAJOR - 1 };
  const hits = [
    ...(await reader.search({ term: terms.idempotencyKey(topic.id, key, ""), ...search })),
    ...(await reader.search({ term: terms.broughtId(topic.id, key), ...search })),
  ];
  const uses = [...usesIn(hits, topic, state.shard)].filter((use: StoredUse): boolean => use.key === key);
  return [...new Map(uses.map(({ receipt }) => [serialKey(receipt), receipt])).values()];
}

export function keyUndecided(key: string, first?: Receipt): GantryError {
  const holder = first ? `transaction ${formatMessageId(first)}` : "a transaction that began at the same time";
  const reason = `Idempotency key ${quote(key)} belongs to ${holder}, which has no outcome yet.`;
  return new GantryError("TRANSACTION_UNDECIDED", reason, {
    hint: "Send it again once that has ended. See: gantry transaction list",
    retryable: true,
  });
}

/** An enqueued message wins. Otherwise the latest wins, because only it can still be delayed or undecided. */
function outranks(receipt: Receipt, other: Receipt): boolean {
  if (other.offset >= 0 || receipt.offset >= 0) return other.offset < 0;
  return (receipt.epoch - other.epoch || receipt.serial - other.serial) > 0;
}

async function mapPaced<Item, Result>(items: readonly Item[], map: (item: Item) => Promise<Result>): Promise<Result[]> {
  const results: Result[] = [];
  for (let at = 0; at < items.length; at += LOOKUPS_AT_ONCE) {
    results.push(...(await Promise.all(items.slice(at, at + LOOKUPS_AT_ONCE).map(map))));
  }
  return results;
}

/**
 * Looks up one batch's idempotency keys. A key counts as used only if its message is enqueued or still held. A key
 * whose message was rolled back or cancelled, however long ago, must not make a new send a duplicate.
 */
export class KeyUses {
  private keys: ReadonlySet<string> = new Set();
  private readonly windowMs: number;
  private readonly from: Rank;
  /** By `identityText`. */
  private readonly recorded: Map<string, Receipt> = new Map();
  /** The same for uses without a scope, with their queue in its place. */
  private readonly recordedInQueue: Map<string, Receipt> = new Map();
  /**
   * By position: whether the record was intact. A record holds all of a batch's keys, so a repeated batch needs one
   * read.
   */
  private readonly read: Map<number, boolean> = new Map();

  constructor(
    private readonly deps: Deps,
    private readonly topic: TopicState,
  ) {
    this.windowMs = Number(topic.definition.settings!.idempotencyWindowMs);
    this.from = { major: Math.max(0, Math.floor(deps.clock.wallMs()) - this.windowMs + 1), minor: 0 };
  }

  termOf({ key, scope }: Pick<SendIdentity, "key" | "scope">): Term {
    return terms.idempotencyKey(this.topic.id, key, scope);
  }

  /** False only if the key is free. It reads nothing. */
  mayBeUsed({ key, scope }: SendIdentity, term: Term): boolean {
    const { reader } = this.deps;
    if (this.windowMs === 0) return false;
    if (reader.mayHave(term, this.from.major)) return true;
    return this.mayLack(scope) && reader.mayHave(this.termOf({ key, scope: "" }), this.from.major);
  }

  /** The answer to each send whose key is taken. Both maps are by `identityText`. */
  async answers(sends: ReadonlyMap<string, KeyedSend>): Promise<Map<string, SendOutcome>> {
    this.keys = new Set([...sends.values()].map(({ key }: KeyedSend): string => key));
    const answers = new Map<string, SendOutcome>();
    if (this.windowMs === 0) return answers;
    const all = await mapPaced([...sends], async ([text, send]) => ({
      text,
      send,
      recents: await this.recentUsesOf(send),
    }));
    const used = all.filter(({ recents }) => recents.length > 0);
    for (const recent of used.flatMap(({ recents }) => recents)) await this.readRecords(recent);
    await mapPaced(used, async ({ text, send, recents }): Promise<void> => {
      const answer = await this.answer(text, send, recents);
      if (answer) answers.set(text, answer);
    });
    return answers;
  }

  /** Whether a use of a key with this scope may have been stored without it. */
  private mayLack(scope: string): boolean {
    return scope !== "" && this.from.major <= (this.deps.state.unscopedKeysUntilMs ?? Infinity);
  }

  private async recentUsesOf({ key, scope }: KeyedSend): Promise<RecentUses[]> {
    const recents: RecentUses[] = [];
    for (const one of this.mayLack(scope) ? [scope, ""] : [scope]) {
      const term = terms.idempotencyKey(this.topic.id, key, one);
      let records: IndexEntry[] = [];
      let held: SerialId | undefined;
      for (let from = this.from; ;) {
        const entries = await this.deps.reader.scan(term, from, USES_PER_SCAN);
        const last = entries.at(-1);
        if (!last) break;
        records = [...records, ...entries.filter(({ major }) => major < HELD_MAJOR)].slice(-LAST_USES_READ);
        if (last.major >= HELD_MAJOR && one === scope) held = { epoch: last.major - HELD_MAJOR, serial: last.minor };
        if (entries.length < USES_PER_SCAN) break;
        from = rankAfter(last);
      }
      if (records.length > 0 || held) recents.push({ term, records, held });
    }
    return recents;
  }

  private async readRecords({ term, records }: RecentUses): Promise<void> {
    if (records.every(({ position }: IndexEntry): boolean => this.read.has(position))) return;
    const { reader, state } = this.deps;
    const hits = await reader.search({ term, from: records[0]!, limit: LAST_USES_READ, throughMajor: HELD_MAJOR - 1 });
    for (const { position, major } of records) {
      this.read.set(position, !hits.some((hit: Hit): boolean => hit.major === major && hit.records.length === 0));
    }
    for (const { key, scope, receipt } of usesIn(hits, this.topic, state.shard)) {
      if (!this.keys.has(key)) continue;
      const uses = scope === undefined ? this.recordedInQueue : this.recorded;
      const text = identityText(key, scope ?? String(receipt.queue));
      if (!uses.has(text) || outranks(receipt, uses.get(text)!)) uses.set(text, receipt);
    }
  }

  private async answer(
    text: string,
    send: KeyedSend,
    recents: readonly RecentUses[],
  ): Promise<SendOutcome | undefined> {
    const recorded = [this.recorded.get(text), this.recordedInQueue.get(identityText(send.key, String(send.queue)))];
    for (const receipt of recorded) {
      const answer = receipt && (receipt.offset >= 0 ? receipt : await this.answerFromHeld(send, receipt, receipt));
      if (answer) return answer;
    }
    const { held } = recents[0]!;
    if (held && !recorded.some((receipt) => receipt?.epoch === held.epoch && receipt.serial === held.serial)) {
      const answer = await this.answerFromHeld(send, held, undefined);
      if (answer) return answer;
    }
    if (recents.every(({ records }) => records.every(({ position }) => this.read.get(position)))) return undefined;
    const reason = `Idempotency key ${quote(send.key)} was used before, but its receipt is damaged.`;
    return new GantryError("DATA_DAMAGED", reason, { hint: "Look the first message up, or use a new key." });
  }

  /** Without `recorded`, only the Index ties the message to the key, and it may have been enqueued before the window. */
  private async answerFromHeld(
    send: KeyedSend,
    id: SerialId,
    recorded: Receipt | undefined,
    mayMove: boolean = true,
  ): Promise<SendOutcome | undefined> {
    const { state, reader } = this.deps;
    // Checked before the read, so that the read finds any outcome that was written earlier.
    const wasUndecided = state.transactions.get(id) !== undefined;
    const found = await reader.byId(id);
    const receiptOf = (message: StoredMessage | undefined, offset: number): Receipt | undefined => {
      if (recorded) return { ...recorded, offset };
      const identity = message && identityOf(message);
      if (!message || identity?.key !== send.key || identity.scope !== send.scope) return undefined;
      return { shard: state.shard, epoch: id.epoch, serial: id.serial, queue: message.queue, offset, duplicate: true };
    };
    const enqueued = found.enqueued?.message;
    if (enqueued) {
      return recorded || enqueued.storedAtMs >= this.from.major ? receiptOf(enqueued, enqueued.offset) : undefined;
    }
    for (const { case: kind, value } of found.events) {
      if (kind === "delayCancelled") return undefined;
      if (kind !== "transactionStep" || value.outcome === Outcome.UNSPECIFIED) continue;
      return value.outcome === Outcome.COMMIT ? receiptOf(undefined, value.offset) : undefined;
    }
    if (wasUndecided) {
      const first = receiptOf(halfIn(found), -1);
      return first && !send.isDigested ? keyUndecided(send.key, first) : first;
    }
    const delayed = found.events.find((event) => event.case === "delayed")?.value;
    if (!delayed) return undefined;
    if (state.timers.isAhead(delayed.slot!)) return receiptOf(heldMessage(delayed.held!), -1);
    // It may have been enqueued during the read.
    return mayMove ? this.answerFromHeld(send, id, recorded, false) : undefined;
  }
}
