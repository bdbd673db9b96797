import type { TelemetryCommandSchema } from "../../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { CheckTransactionsResponseSchema } from "../../../../../gen/gantry/v1/producer_pb.js";
import type { ResponseStream } from "../../../../cluster/routing/response-stream.js";
import { decode } from "../../../../common/rpc/codec.js";
import type { ServerStream } from "../../../../common/rpc/server/server-stream.js";
import { toDelivered } from "../messages.js";
import type { ClientTopic } from "../../namespaces.js";
import { OK } from "../status.js";

export type TelemetryStream = ServerStream<typeof TelemetryCommandSchema>;

/** Past this, a client is asked nothing more until it has read some. */
export const TELEMETRY_BUFFER_BYTES: number = 2 * 1024 * 1024;

/** One topic's check-backs, as commands on a producer's Telemetry stream. Ending it leaves that stream open. */
export class CheckBackStream implements ResponseStream {
  closed: boolean = false;
  /** The topic, as Gantry names it and as the client does. */
  private readonly names: { own: string; client: ClientTopic };
  private readonly closeListeners: ((cause: "ended") => void)[] = [];

  constructor(
    private readonly stream: TelemetryStream,
    names: CheckBackStream["names"],
    private readonly onSent: (transactionId: string) => void,
  ) {
    this.names = names;
  }

  hasRoom(): boolean {
    return !this.closed && this.stream.bufferedBytes < TELEMETRY_BUFFER_BYTES;
  }

  write(response: Buffer): void {
    const { transaction, message } = decode(CheckTransactionsResponseSchema, response);
    if (!transaction || !message) return;
    const { own, client } = this.names;
    const topic = transaction.topic === own ? client : { name: transaction.topic, resourceNamespace: "" };
    const value = { transactionId: transaction.id, message: toDelivered(topic, message) };
    this.stream.send({ status: OK, command: { case: "recoverOrphanedTransactionCommand", value } });
    this.onSent(transaction.id);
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
