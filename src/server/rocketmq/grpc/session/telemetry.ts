import { TelemetryCommandSchema } from "../../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import type { AccessRules } from "../../../api/access/access.js";
import type { Logger } from "../../../../common/util/logger.js";
import { decode } from "../../../../common/rpc/codec.js";
import type { CallInfo, DuplexStream } from "../../../../common/rpc/server/server-stream.js";
import type { GatewayCaller } from "./caller.js";
import { TELEMETRY_BUFFER_BYTES } from "../producer/telemetry-checker.js";
import type { Session } from "./session.js";
import type { Sessions } from "./sessions.js";
import { answerSettings } from "./settings.js";
import { OK, statusOfCaught } from "../status.js";

/** A client's long-lived stream: settings go both ways, and check-backs go out. */
export function serveTelemetry(
  stream: DuplexStream<typeof TelemetryCommandSchema>,
  callerOf: (call: CallInfo) => GatewayCaller,
  access: AccessRules,
  sessions: Sessions,
  logger: Logger,
): void {
  let session: Session | undefined;
  const refuse = (caught: unknown): void => {
    stream.send({ status: statusOfCaught(caught, logger) });
    stream.end();
  };
  const connect = (): Session => {
    const caller = callerOf(stream);
    const opened = sessions.open(caller);
    opened.connect(stream, caller);
    stream.onClose(access.watch(caller.principal, refuse));
    return opened;
  };

  stream.onFlush = (): void => void (stream.bufferedBytes < TELEMETRY_BUFFER_BYTES && stream.resume());
  stream.receive({
    message(request: Buffer): void {
      try {
        session ??= connect();
        const { command } = decode(TelemetryCommandSchema, request);
        if (command.case !== "settings") return;
        stream.send({ status: OK, command: { case: "settings", value: answerSettings(command.value) } });
        session.configure(command.value);
        if (stream.bufferedBytes >= TELEMETRY_BUFFER_BYTES) stream.pause();
      } catch (caught) {
        refuse(caught);
      }
    },
    // Anything but OK would be an uncaught exception in a Node client that has shut down.
    end: (): void => stream.end(),
  });
}
