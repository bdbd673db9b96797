import type { TelemetryCommandSchema } from "../../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import type { ServerStream } from "../../../../common/rpc/server/server-stream.js";
import type { Checker } from "../../check-back-stream.js";
import { toDelivered } from "../messages.js";
import type { ClientTopic } from "../../namespaces.js";
import { OK } from "../status.js";

export type TelemetryStream = ServerStream<typeof TelemetryCommandSchema>;

/** Past this, a client is asked nothing more until it has read some. */
export const TELEMETRY_BUFFER_BYTES: number = 2 * 1024 * 1024;

/** Asks about one topic's transactions with commands on a producer's Telemetry stream. */
export function telemetryChecker(
  stream: TelemetryStream,
  /** The topic, as Gantry names it and as the client does. */
  { own, client }: { own: string; client: ClientTopic },
  onSent: (transactionId: string) => void,
): Checker {
  return {
    hasRoom: () => stream.bufferedBytes < TELEMETRY_BUFFER_BYTES,
    ask(transaction, message) {
      const topic = transaction.topic === own ? client : { name: transaction.topic, resourceNamespace: "" };
      const value = { transactionId: transaction.id, message: toDelivered(topic, message) };
      stream.send({ status: OK, command: { case: "recoverOrphanedTransactionCommand", value } });
      onSent(transaction.id);
    },
  };
}
