import type { Socket } from "node:net";
import { TLSSocket } from "node:tls";
import type { ServerTls } from "../../../common/rpc/server/tls/server-tls.js";
import type { Warnings } from "../warnings.js";

type Terminator = Pick<ServerTls, "terminate">;

/** A Remoting frame starts with a length below 16 MiB, which neither HTTP/2's preface nor a TLS record does. */
const REMOTING_FIRST_BYTE = 0;

/** For the gRPC gateway: logs the classic clients that dial it, which themselves report only a timeout. */
export function noticingClassicClients(tls: Terminator, warnings: Warnings): Terminator {
  const warn = (socket: Socket): void =>
    warnings.warn(
      `${socket.remoteAddress}:${socket.remotePort}`,
      "A classic RocketMQ client dialled the gRPC gateway",
      {
        hint: "Start the server with --rocketmq-remoting HOST:PORT, and give the client that as its name server.",
      },
    );
  return {
    terminate(protocols, handler) {
      const accept = (socket: Socket): void => {
        // Every gRPC client names its protocol in the handshake.
        if (socket instanceof TLSSocket && !socket.alpnProtocol) warn(socket);
        handler(socket);
      };
      const connect = tls.terminate(protocols, accept, (socket) => socket.destroy());
      return (socket) => {
        socket.once("data", (first: Buffer) => first[0] === REMOTING_FIRST_BYTE && warn(socket));
        connect(socket);
      };
    },
  };
}
