/**
 * Stores batches of messages: plain, delayed or half. A batch's messages, idempotency keys and receipts go in one
 * append, so a resend finds all of them or none.
 */
import type { BatchSequence } from "../../../../gen/gantry/v1/producer_pb.js";
import { Replication } from "../../../../gen/gantry/v1/topic_pb.js";
import { encodeReceipts } from "../../../common/model/encoding/receipts.js";
import type { EventInit } from "../../state/records/records.js";
import type { TopicState } from "../../state/topics.js";
import type { Clock } from "../../../common/util/clock.js";
import { GantryError } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { SendOutcome } from "../../../common/model/encoding/send-results.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import { type BatchPart, isFromOutbox, partsOf, type SendBatch } from "../../../common/model/shard-api.js";
import type { Space } from "../../log/log-store.js";
import type { Definitions } from "../definitions.js";
import { BatchDraft, type DraftDeps, type Part } from "./batch-draft.js";
import { BatchKeys } from "./batch-keys.js";
import { firstOutcomes, forgottenBatch } from "./earlier-sends.js";
import { hasKeysToMove, moveKeys } from "./key-moves.js";
import { KeyUses } from "./key-uses.js";
import type { Needs } from "../parts.js";
import type { SpaceHolders } from "../retention/space-holders.js";
import { KeyedTurns } from "../turns.js";

interface Admitted {
  /** Undefined for a resend. */
  readonly outcomes: SendOutcome[] | undefined;
  readonly committed: Promise<void>;
}

function isAsync({ topic, keys }: Part): boolean {
  return topic.definition.settings!.replication === Replication.ASYNC && !keys;
}

/** A later batch of one of its topics may bear the same idempotency keys, and one of its producer must not overtake it. */
function turnKeys(batch: SendBatch): string[] {
  const keys = partsOf(batch).map(({ topic }: BatchPart): string => topic.id);
  return batch.sequence ? [...keys, asBuffer(batch.sequence.producer).toString("hex")] : keys;
}

export class Sender {
  /** A batch keeps its turn while it looks idempotency keys up. Other topics' batches go on. */
  private readonly turns: KeyedTurns = new KeyedTurns();

  constructor(
    private readonly deps: DraftDeps &
      Needs<"reader" | "logger" | "counters"> & {
        definitions: Pick<Definitions, "topic">;
        space: Space;
        /** Used for expiry, so that a step forward of the wall clock does not make the shard forget recent sends. */
        expiryClock: Clock;
        holders: SpaceHolders;
      },
  ) {}

  async send(batch: SendBatch): Promise<SendOutcome[]> {
    const { clock, counters } = this.deps;
    const startedMs = clock.monotonicMs();
    const { outcomes, committed } = await this.turns.run(
      () => turnKeys(batch),
      () => this.admit(batch),
    );
    await committed;
    counters.sends.add(clock.monotonicMs() - startedMs);
    return outcomes ?? firstOutcomes(this.deps, batch);
  }

  /** Carries out the topic's rebalances, in turn with its sends. */
  async moveKeys(topic: TopicState): Promise<void> {
    const move = (): Promise<void> | undefined => (hasKeysToMove(topic) ? moveKeys(this.deps, topic) : undefined);
    await this.turns.run(() => [topic.id], move);
  }

  private admit(batch: SendBatch): Admitted | Promise<Admitted> {
    const { state, journal, expiryClock, definitions, space } = this.deps;
    const parts = partsOf(batch).map(({ topic, end }, place, all): Part => {
      return { topic: definitions.topic(topic), start: place === 0 ? 0 : all[place - 1]!.end, end, keys: undefined };
    });
    const moving = parts.find(({ topic }) => hasKeysToMove(topic));
    if (moving) return moveKeys(this.deps, moving.topic).then(() => this.admit(batch));
    const { sequence } = batch;
    const verdict = sequence ? state.producers.judge(sequence, expiryClock.wallMs()) : "new";
    if (verdict === "seen") return { outcomes: undefined, committed: journal.committed() };
    if (verdict === "unknown") throw forgottenBatch(sequence!);
    if (verdict === "early" && !batch.isRelayed) {
      throw new GantryError("OUT_OF_SEQUENCE", `Batch ${sequence!.number} came before the one ahead of it.`, {
        hint: "Resend from the first batch that has no answer.",
        retryable: true,
      });
    }
    const shortage = space.spaceShortage;
    const { holders, logger } = this.deps;
    if (shortage) throw batch.owner ? holders.conceal(shortage, logger) : holders.explain(shortage);
    if (batch.transaction && state.transactions.weight + batch.messages.length > LIMITS.undecidedTransactions) {
      throw new GantryError(
        "BROKER_BUSY",
        `A shard holds at most ${LIMITS.undecidedTransactions} undecided transactions.`,
        {
          hint: "Commit or roll back the open ones: gantry transaction list",
          retryable: true,
        },
      );
    }
    let lookups: Promise<unknown>[] | undefined;
    for (const part of parts) {
      part.keys = BatchKeys.of(batch, part, this.openKeyUses);
      const lookup = part.keys?.lookUp();
      if (lookup) (lookups ??= []).push(lookup);
    }
    if (!lookups) return this.store(batch, parts);
    return Promise.all(lookups).then(
      () => {
        // A topic may have been dropped meanwhile.
        for (const { topic } of partsOf(batch)) definitions.topic(topic);
        return this.store(batch, parts);
      },
      (caught: unknown) => {
        throw journal.stopped ?? caught;
      },
    );
  }

  private readonly openKeyUses: (topic: TopicState) => KeyUses = (topic) =>
    new KeyUses({ ...this.deps, clock: this.deps.expiryClock }, topic);

  private store(batch: SendBatch, parts: readonly Part[]): Admitted {
    const { journal } = this.deps;
    const draft = new BatchDraft(this.deps, batch);
    const { outcomes } = draft;
    for (const part of parts) draft.add(part);
    const records = draft.records();
    for (const { keys } of parts) if (keys) records.push(...keys.finish(outcomes, draft.wallMs));
    if (batch.sequence) records.push(this.answerRecord(batch.sequence, outcomes));
    journal.write(records);
    draft.written();
    // A referral rests on the record that moved the key, which a failover must not undo.
    const mayAnswerEarly = !draft.holdsMessages && !draft.hasReferrals && parts.every(isAsync) && !isFromOutbox(batch);
    return { outcomes, committed: mayAnswerEarly ? journal.syncedHere() : journal.committed() };
  }

  /** What a resend of the batch is answered from. */
  private answerRecord({ producer, number, firstPending }: BatchSequence, outcomes: readonly SendOutcome[]): EventInit {
    const timeMs = Math.floor(this.deps.expiryClock.wallMs());
    const receipts = encodeReceipts(outcomes);
    return {
      case: "batchStored",
      value: { producer, number: Number(number), firstPending: Number(firstPending), timeMs, receipts },
    };
  }
}
