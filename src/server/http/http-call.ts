import type { IncomingMessage } from "node:http";
import type { PeerCertificate } from "node:tls";
import { Metadata } from "@grpc/grpc-js";
import type { CallInfo } from "../../common/rpc/server/server-stream.js";
import { verifiedCertificate } from "../../common/rpc/server/tls/server-tls.js";

/** An HTTP caller, as the gRPC handlers know one. */
export function callInfoOf({ headers, socket }: IncomingMessage): CallInfo {
  const metadata = new Metadata();
  // Metadata refuses other characters, and no token has them.
  if (headers.authorization) metadata.set("authorization", headers.authorization.replace(/[^ -~]/g, "?"));
  return {
    metadata,
    getAuthContext: (): { sslPeerCertificate?: PeerCertificate } => ({
      sslPeerCertificate: verifiedCertificate(socket),
    }),
    get cancelled(): boolean {
      return socket.destroyed;
    },
    getPeer: (): string => `${socket.remoteAddress}:${socket.remotePort}`,
  };
}
