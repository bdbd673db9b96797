/** Decides which of a batch's messages for one topic repeat an idempotency key, and makes the record of the new keys. */
import type { IncomingMessage } from "../../../common/model/encoding/message-scan.js";
import type { Receipt, SendOutcome } from "../../../common/model/encoding/send-results.js";
import { GantryError } from "../../../common/model/errors.js";
import { KeyOrder } from "../../../common/model/messages/key-order.js";
import { isFromOutbox, type SendBatch } from "../../../common/model/shard-api.js";
import { identityOf, identityText, keysRecord, type SendIdentity } from "../../state/records/idempotency.js";
import type { EventInit } from "../../state/records/records.js";
import type { TopicState } from "../../state/topics.js";
import { type KeyedSend, keyUndecided, type KeyUses } from "./key-uses.js";

export class BatchKeys {
  /** By the index in the batch, less `start`. */
  private readonly identities: (SendIdentity | undefined)[] = [];
  /** By `identityText`: the keys that may have been used, here or before. The others are new, and need no look-up. */
  private readonly doubtful: Map<string, KeyedSend> = new Map();
  /** The `identityText` of those, by the index in the batch. */
  private readonly texts: Map<number, string> = new Map();
  private answers: ReadonlyMap<string, SendOutcome> | undefined;
  /** By `identityText`, the message of this batch that has taken a doubtful key. */
  private readonly firsts: Map<string, number> = new Map();
  private readonly taken: number[] = [];
  private readonly repeats: { index: number; first: number }[] = [];
  private readonly order: KeyOrder = new KeyOrder();

  private constructor(
    private readonly batch: SendBatch,
    private readonly topic: TopicState,
    private readonly start: number,
    private readonly uses: KeyUses,
  ) {}

  /** For the messages `[start, end)` of the batch. Undefined if none has a key. */
  static of(
    batch: SendBatch,
    { topic, start, end }: { topic: TopicState; start: number; end: number },
    openUses: (topic: TopicState) => KeyUses,
  ): BatchKeys | undefined {
    for (let index = start; index < end; index++) {
      const message = batch.messages[index]!;
      if (message instanceof GantryError || message.idempotencyKey === "") continue;
      return new BatchKeys(batch, topic, start, openUses(topic)).scan(end);
    }
    return undefined;
  }

  /** Undefined if there is nothing to wait for. */
  lookUp(): Promise<unknown> | undefined {
    if (this.doubtful.size === 0) return undefined;
    return this.uses.answers(this.doubtful).then((answers) => (this.answers = answers));
  }

  /** In place of `admits`, for a message whose order key has left the shard. Undefined if it is to go there too. */
  earlierAnswer(index: number, message: IncomingMessage): SendOutcome | undefined {
    const answer = this.knownAnswer(this.texts.get(index), message);
    return answer instanceof GantryError ? this.order.refuse(message, answer) : answer;
  }

  /** Whether the message is to be stored. Call it for each in turn. If not, its outcome is set here or by `finish`. */
  admits(index: number, message: IncomingMessage, outcomes: SendOutcome[]): boolean {
    const identity = this.identities[index - this.start];
    const text = this.texts.get(index);
    const first = text === undefined ? undefined : this.firsts.get(text);
    let answer = this.knownAnswer(text, message);
    if (!answer && first !== undefined && this.batch.transaction && !identity!.isDigested) {
      answer = keyUndecided(message.idempotencyKey);
    }
    if (answer) outcomes[index] = answer instanceof GantryError ? this.order.refuse(message, answer) : answer;
    else if (first !== undefined) this.repeats.push({ index, first });
    if (answer || first !== undefined) return false;
    if (text !== undefined) this.firsts.set(text, index);
    if (identity) this.taken.push(index);
    return true;
  }

  /** Once the admitted messages have their receipts: answers the repeats, and returns the record of the new keys. */
  finish(outcomes: SendOutcome[], wallMs: number): EventInit[] {
    for (const { index, first } of this.repeats) outcomes[index] = { ...(outcomes[first] as Receipt), duplicate: true };
    const uses = this.taken.map((index: number) => ({
      identity: this.identities[index - this.start]!,
      receipt: outcomes[index] as Receipt,
    }));
    return uses.length > 0 ? [keysRecord(this.topic.id, wallMs, uses)] : [];
  }

  private knownAnswer(text: string | undefined, message: IncomingMessage): SendOutcome | undefined {
    const answer = this.order.refusalOf(message) ?? (text === undefined ? undefined : this.answers?.get(text));
    // Where it is not known whether the key is taken, a message that must not be lost is stored.
    return answer instanceof GantryError && isFromOutbox(this.batch) ? undefined : answer;
  }

  private scan(end: number): this {
    const byHash = new Map<number, number>();
    for (let index = this.start; index < end; index++) {
      const message = this.batch.messages[index]!;
      const identity = message instanceof GantryError ? undefined : identityOf(message, message.idempotencyKey);
      this.identities.push(identity);
      if (!identity) continue;
      const term = this.uses.termOf(identity);
      // A small integer, which a map holds without boxing it.
      const hash = term.low >>> 2;
      const earlier = byHash.get(hash);
      if (earlier === undefined) byHash.set(hash, index);
      else this.doubt(earlier);
      if (earlier !== undefined || this.uses.mayBeUsed(identity, term)) this.doubt(index);
    }
    return this;
  }

  private doubt(index: number): void {
    const identity = this.identities[index - this.start]!;
    const text = identityText(identity.key, identity.scope);
    this.texts.set(index, text);
    this.doubtful.set(text, { ...identity, queue: (this.batch.messages[index] as IncomingMessage).queue });
  }
}
