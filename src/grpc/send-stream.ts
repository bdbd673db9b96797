import { SendStreamResponseSchema } from "../../gen/gantry/v1/producer_pb.js";
import type { Send } from "../api/producer-api.js";
import { errorToProto } from "../model/error-proto.js";
import { GantryError } from "../model/errors.js";
import type { Logger } from "../model/logger.js";
import { encodeSendResults, type SendOutcome } from "../model/send-results.js";
import { encode } from "../rpc/codec.js";
import type { DuplexStream, RequestListener } from "../rpc/server-stream.js";
import { scanSend } from "./scan-send.js";
import { costOf, type SendBudget } from "./send-budget.js";

/** At any of these, the stream stops reading. */
const UNANSWERED_BYTES_MAX = 16 * 1024 * 1024;
const UNANSWERED_BATCHES_MAX = 1024;
const UNREAD_RESPONSE_BYTES_MAX = 1024 * 1024;

/** A batch that has been read and not yet answered. */
interface Slot {
  costBytes: number;
  response: Buffer | undefined;
}

/** One SendStream call: batches go to the shards as they come, and are answered in that order. */
export class SendStream implements RequestListener {
  private readonly stream: DuplexStream;
  private readonly store: (send: Send) => Promise<SendOutcome[]>;
  private readonly budget: SendBudget;
  private readonly logger: Logger;
  private readonly slots: Slot[] = [];
  private unansweredBytes: number = 0;
  /** Set once no more batches are taken: how the stream ends when all are answered. */
  private ending: { error: GantryError | undefined } | undefined;
  private readonly wake: () => void = (): void => this.regulate();

  constructor(stream: DuplexStream, store: (send: Send) => Promise<SendOutcome[]>, budget: SendBudget, logger: Logger) {
    this.stream = stream;
    this.store = store;
    this.budget = budget;
    this.logger = logger;
    stream.onFlush = this.wake;
    stream.onShutdown = (error: GantryError): void => this.end(error);
    stream.onClose((): void => budget.stopWaiting(this.wake));
    this.regulate();
  }

  message(request: Buffer): void {
    if (this.ending) return;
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
    try {
      const send = scanSend(request);
      slot.costBytes = costOf(request, send);
      this.unansweredBytes += slot.costBytes;
      this.budget.take(slot.costBytes);
      slot.response = encodeSendResults(await this.store(send));
    } catch (caught) {
      const error = GantryError.from(caught);
      if (error.code === "INTERNAL") this.logger.error({ err: error.cause ?? error }, "A send failed unexpectedly");
      slot.response = encode(SendStreamResponseSchema, { error: errorToProto(error) });
    }
    // Given back before the client has read the answer, so that a client that does not read holds up only itself.
    this.budget.giveBack(slot.costBytes);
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
    const full =
      this.unansweredBytes >= UNANSWERED_BYTES_MAX ||
      this.slots.length >= UNANSWERED_BATCHES_MAX ||
      this.stream.bufferedBytes >= UNREAD_RESPONSE_BYTES_MAX;
    if (!full && !this.budget.spent) return this.stream.resume();
    this.stream.pause();
    if (!full) this.budget.wait(this.wake);
  }
}
