import type { Principal } from "../access/access.js";
import type { ProducerApi, Send } from "./producer-api.js";
import type { Clock } from "../../../common/util/clock.js";
import { GantryError } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { type IncomingMessage, totalBytes } from "../../../common/model/encoding/message-scan.js";
import type { SendOutcome } from "../../../common/model/encoding/send-results.js";

export const BATCH_MESSAGES_MAX = 256;

interface Batch {
  readonly key: string;
  readonly principal: Principal;
  readonly topic: string;
  readonly messages: IncomingMessage[];
  /** Each is given the outcomes of the whole batch. */
  readonly answers: ((outcomes: SendOutcome[]) => void)[];
  bytes: number;
}

function isPlain(message: IncomingMessage | GantryError): boolean {
  return !(message instanceof GantryError) && !message.idempotencyKey && !message.delayMs && !message.deliverAtMs;
}

/** Whether a call gets the same answer in a shared batch as alone, and can cause no other call's refusal there. */
export function mayShareBatch(send: Send): send is Send & { messages: IncomingMessage[] } {
  const { messages, transaction, sequence } = send;
  const fits = messages.length > 0 && messages.length < BATCH_MESSAGES_MAX;
  return fits && !transaction && !sequence && messages.every(isPlain);
}

/**
 * Unary calls mostly bring one message each. Those that arrive in one turn of the event loop are stored as one batch, in
 * their order, and so share its records and its trip to a leader.
 */
export class SendBatcher {
  private open: Map<string, Batch> = new Map();
  private last: Batch | undefined;

  constructor(
    private readonly producer: Pick<ProducerApi, "send">,
    private readonly clock: Clock,
  ) {}

  /** The messages stay together in one batch. */
  send(principal: Principal, topic: string, messages: readonly IncomingMessage[]): Promise<SendOutcome[]> {
    const { last } = this;
    // Building and hashing a key costs as much as the rest of this method.
    const key =
      last?.principal === principal && last.topic === topic
        ? last.key
        : `${principal.credential ?? principal.name}/${topic}`;
    const bytes = totalBytes(messages);
    if (this.open.size === 0) this.clock.after(0, (): void => this.flush());
    let batch = this.open.get(key);
    if (
      !batch ||
      batch.messages.length + messages.length > BATCH_MESSAGES_MAX ||
      batch.bytes + bytes > LIMITS.requestBytes
    ) {
      if (batch) void this.store(batch);
      this.open.set(key, (batch = { key, principal, topic, messages: [], answers: [], bytes: 0 }));
    }
    this.last = batch;
    const end = batch.messages.push(...messages);
    batch.bytes += bytes;
    return new Promise((answer: (outcomes: SendOutcome[]) => void): void => {
      batch.answers.push((outcomes: SendOutcome[]): void => answer(outcomes.slice(end - messages.length, end)));
    });
  }

  private flush(): void {
    for (const batch of this.open.values()) void this.store(batch);
    // A cleared Map would keep its batches alive until the next full collection.
    this.open = new Map();
    this.last = undefined;
  }

  private async store({ principal, topic, messages, answers }: Batch): Promise<void> {
    const outcomes = await this.producer.send(principal, { topic, messages }).catch(GantryError.from);
    const each = outcomes instanceof GantryError ? messages.map((): GantryError => outcomes) : outcomes;
    for (const answer of answers) answer(each);
  }
}
