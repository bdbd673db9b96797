/**
 * The server's end of SendStream. Batches reach the shards in the order received, and are answered in that order. The
 * stream stops reading while too much is unanswered, or the server's send budget is used up.
 */
import { SendStreamResponseSchema } from "../../../gen/gantry/v1/producer_pb.js";
import type { Principal } from "../api/access/access.js";
import type { ProducerApi, TopicRefusal } from "../api/producer/producer-api.js";
import type { Quotas } from "../api/producer/quotas.js";
import { admitSend } from "../api/producer/send-admission.js";
import { ASSURED_BYTES, costOf, type StreamBudget } from "../api/producer/send-budget.js";
import { reportError } from "../api/report-error.js";
import { errorToProto } from "../../common/model/encoding/error-proto.js";
import { GantryError } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";
import { encodeReceipts } from "../../common/model/encoding/receipts.js";
import { encodeSendResults, type SendOutcome } from "../../common/model/encoding/send-results.js";
import { delimitedBytes, writeDelimited } from "../../common/model/encoding/wire.js";
import { encode } from "../../common/rpc/codec.js";
import type { DuplexStream, RequestListener } from "../../common/rpc/server/server-stream.js";
import { scanStreamedSend } from "./scan-send.js";

/** At any of these, the stream stops reading. */
const UNANSWERED_BYTES_MAX = 16 * 1024 * 1024;
const UNANSWERED_BATCHES_MAX = 1024;
const UNREAD_RESPONSE_BYTES_MAX = 1024 * 1024;

const PACKED_RECEIPTS_FIELD = SendStreamResponseSchema.field.packedReceipts.number;

/** A batch that has been read and not yet answered. */
interface Slot {
  costBytes: number;
  response: Buffer | undefined;
}

function encodeAnswer(answer: SendOutcome[] | TopicRefusal, packedFor: number | undefined): Buffer {
  if (!Array.isArray(answer)) {
    return encode(SendStreamResponseSchema, { error: errorToProto(answer.error), errorTopic: answer.topic });
  }
  // Packed receipts leave the shard out, and a message whose key has moved is stored by another.
  const isOther = (outcome: SendOutcome): boolean => outcome instanceof GantryError || outcome.shard !== packedFor;
  if (packedFor === undefined || answer.some(isOther)) return encodeSendResults(answer);
  const receipts = encodeReceipts(answer);
  const response = Buffer.allocUnsafe(delimitedBytes(receipts.length));
  writeDelimited(response, 0, PACKED_RECEIPTS_FIELD, receipts);
  return response;
}

export class SendStream implements RequestListener {
  private readonly client: string;
  private readonly slots: Slot[] = [];
  private unansweredBytes: number = 0;
  /** Set once no more batches are taken: how the stream ends when all are answered. */
  private ending: { error: GantryError | undefined } | undefined;
  private lastCostBytes: number = 0;
  private awaitingQuota: number = 0;
  /** The stream may read one batch even while others wait for the budget. */
  private hasTurn: boolean = false;
  private readonly abandoned: () => boolean = (): boolean => this.stream.closed;
  private readonly turn: () => void = (): void => {
    this.hasTurn = true;
    this.regulate();
  };
  private readonly onQuotaWait: (turn: Promise<void>) => void = (turn) => {
    const done = (): void => void this.awaitingQuota--;
    this.awaitingQuota++;
    turn.then(done, done);
  };

  constructor(
    private readonly stream: DuplexStream,
    private readonly principal: Principal,
    private readonly deps: { producer: ProducerApi; quotas: Quotas; budget: StreamBudget; logger: Logger },
  ) {
    this.client = stream.getPeer();
    stream.onFlush = (): void => this.regulate();
    stream.onShutdown = (error: GantryError): void => this.end(error);
    stream.onClose((): void => deps.budget.stopWaiting(this.turn));
    this.regulate();
  }

  message(request: Buffer): void {
    if (this.ending) return;
    this.hasTurn = false;
    const slot: Slot = { costBytes: 0, response: undefined };
    this.slots.push(slot);
    void this.answer(slot, request);
    this.regulate();
  }

  end(error?: GantryError): void {
    this.ending ??= { error };
    this.flush();
  }

  private async answer(slot: Slot, request: Buffer): Promise<void> {
    const { producer, quotas, budget, logger } = this.deps;
    const { principal, client, abandoned, onQuotaWait } = this;
    try {
      const { send, messageCount: messages, packsReceipts } = scanStreamedSend(request);
      const bytes = request.length;
      this.lastCostBytes = slot.costBytes = costOf(bytes, messages);
      this.unansweredBytes += slot.costBytes;
      if ("transactions" in send) {
        // An outcome counts towards no quota.
        const outcomes = await budget.holding(client, slot.costBytes, () => producer.endTransactions(principal, send));
        slot.response = encode(SendStreamResponseSchema, { outcomes });
      } else {
        const demand = { principal, client, messages, bytes, patienceMs: Infinity, abandoned, onQuotaWait };
        // The budget is given back before the answer is read, so a client that does not read holds up only itself.
        const answer = await admitSend(quotas, budget, demand, () =>
          "topics" in send ? producer.sendMixed(principal, send) : producer.send(principal, send),
        );
        slot.response = encodeAnswer(answer, packsReceipts ? send.sequence?.shard : undefined);
      }
    } catch (caught) {
      const error = reportError(caught, logger, "A send");
      slot.response = encode(SendStreamResponseSchema, { error: errorToProto(error) });
    }
    this.flush();
  }

  private flush(): void {
    while (this.slots[0]?.response) {
      const { costBytes, response } = this.slots.shift()!;
      this.unansweredBytes -= costBytes;
      this.stream.write(response!);
    }
    if (this.ending && this.slots.length === 0) this.stream.end(this.ending.error);
    else this.regulate();
  }

  private regulate(): void {
    if (this.stream.closed) return;
    const { budget } = this.deps;
    const full =
      this.awaitingQuota > 0 ||
      this.unansweredBytes >= UNANSWERED_BYTES_MAX ||
      this.slots.length >= UNANSWERED_BATCHES_MAX ||
      this.stream.bufferedBytes >= UNREAD_RESPONSE_BYTES_MAX;
    const mayRead =
      !budget.contended || this.hasTurn || budget.heldBy(this.client) + this.lastCostBytes <= ASSURED_BYTES;
    if (full || mayRead) budget.stopWaiting(this.turn);
    else budget.wait(this.turn);
    if (!full && mayRead) this.stream.resume();
    else this.stream.pause();
  }
}
