/** Stores what producers send. The sends of one turn share a batch, whichever connections they came by. */
import { totalBytes } from "../../../../common/model/encoding/message-scan.js";
import type { Receipt, SendOutcome } from "../../../../common/model/encoding/send-results.js";
import { formatMessageId } from "../../../../common/model/ids.js";
import { invalidField } from "../../../api/checks.js";
import { SendBatcher } from "../../../api/producer/send-batcher.js";
import { offsetIdOf, writeOffsetIds } from "../messages/hosts.js";
import { PROPERTY } from "../messages/properties.js";
import type { Request } from "../request.js";
import type { Answer, FrontContext } from "../service.js";
import type { FieldValue } from "../wire/command.js";
import type { OutputBuffer } from "../wire/output-buffer.js";
import { toIncoming } from "./incoming.js";
import { recallHandleOf } from "./recall.js";
import { receiptsOf, type SendFlow } from "./send-flow.js";
import { propertiesOf, type SendRequest } from "./send-request.js";
import type { Transactions } from "./transactions.js";

/** The answer's fields, of which clients need all three. A half or delayed message has no offset yet. */
export function placeOf({ peer }: Request, receipts: readonly Receipt[]): Record<string, FieldValue> {
  const { queue, offset } = receipts[0]!;
  const msgId = (out: OutputBuffer): void => writeOffsetIds(out, peer.storeHost, receipts);
  return { msgId, queueId: queue, queueOffset: Math.max(0, offset) };
}

/** For a send that stores no message in the topic that it names. */
export function answerWithoutPlace({ peer }: Request): Answer {
  return { fields: { msgId: offsetIdOf(peer.storeHost, 0, -1), queueId: 0, queueOffset: 0 } };
}

export class Sends {
  private readonly batcher: SendBatcher;

  constructor(
    private readonly context: FrontContext,
    private readonly flow: SendFlow,
    private readonly transactions: Transactions,
  ) {
    this.batcher = new SendBatcher(context.api.producer, context.clock);
  }

  async send(request: Request, send: SendRequest): Promise<Answer> {
    const { principal, peer } = request;
    const topic = request.topicOf(send.topic);
    // All are checked before any is stored.
    const messages = toIncoming(send, peer.remote);
    if (send.isBatch && send.isHalf) throw invalidField("batch", "it is part of a transaction", "Send each by itself.");
    const transaction = send.isHalf ? this.transactions.optionsOf(request, send) : undefined;
    const store = (): Promise<SendOutcome[]> =>
      transaction
        ? this.context.api.producer.send(principal, { topic, messages, transaction })
        : this.batcher.send(principal, topic, messages);
    const { delayMs, deliverAtMs } = messages[0]!;
    const receipts = receiptsOf(await this.flow.admit(request, messages.length, totalBytes(messages), store));

    const fields = placeOf(request, receipts);
    if (transaction) fields.transactionId = formatMessageId(receipts[0]!);
    else if ((delayMs > 0 || deliverAtMs > 0) && !send.isBatch) {
      const senderId = propertiesOf(send).get(PROPERTY.id) ?? "";
      const dueAtMs = deliverAtMs || Math.round(this.context.clock.wallMs()) + delayMs;
      fields.recallHandle = recallHandleOf(send.topic, dueAtMs, receipts[0]!, senderId);
    }
    return { fields };
  }
}
