import type { ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import { CheckTransactionsResponseSchema } from "../../../gen/gantry/v1/producer_pb.js";
import type { Transaction } from "../../../gen/gantry/v1/transaction_pb.js";
import type { ResponseStream } from "../../cluster/routing/response-stream.js";
import { type EncodedResponse, joinParts } from "../../common/model/encoding/wire.js";
import { decode } from "../../common/rpc/codec.js";

/** A producer that can be asked about a transaction, in its own protocol. */
export interface Checker {
  hasRoom(): boolean;
  ask(transaction: Transaction, message: ReceivedMessage): void;
}

/** One transaction group's check-backs to one producer. Ending it leaves the producer's connection open. */
export class CheckBackStream implements ResponseStream {
  closed: boolean = false;
  private readonly closeListeners: ((cause: "ended") => void)[] = [];

  constructor(private readonly checker: Checker) {}

  hasRoom(): boolean {
    return !this.closed && this.checker.hasRoom();
  }

  write(response: EncodedResponse): void {
    const { transaction, message } = decode(CheckTransactionsResponseSchema, joinParts(response));
    if (transaction && message) this.checker.ask(transaction, message);
  }

  end(): void {
    this.closed = true;
    for (const listener of this.closeListeners.splice(0)) listener("ended");
  }

  /** Shards look for room again by themselves. */
  onRoom(): void {}

  onClose(listener: (cause: "ended") => void): void {
    if (this.closed) listener("ended");
    else this.closeListeners.push(listener);
  }
}
