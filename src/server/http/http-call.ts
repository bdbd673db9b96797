import { EventEmitter } from "node:events";
import type { IncomingMessage, ServerResponse } from "node:http";
import type { PeerCertificate } from "node:tls";
import type { DescMessage } from "@bufbuild/protobuf";
import { Metadata, type ServerWritableStream, type StatusObject } from "@grpc/grpc-js";
import { type CallInfo, ServerStream } from "../../common/rpc/server/server-stream.js";
import { verifiedCertificate } from "../../common/rpc/server/tls/server-tls.js";
import { errorFromStatus } from "../../common/rpc/status.js";
import { errorBody } from "./http-errors.js";
import { jsonLine } from "./json-line.js";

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
    getPeer: (): string => `${socket.remoteAddress}:${socket.remotePort}`,
  };
}

/** A stream that writes each response as a line of JSON, and a failure as the last line. */
export function lineStream(caller: CallInfo, output: DescMessage, response: ServerResponse): ServerStream {
  const call = Object.assign(new EventEmitter(), caller, {
    write: (encoded: Buffer, flushed: () => void): boolean => response.write(jsonLine(output, encoded), flushed),
    end: (): void => void response.end(),
  });
  call.on("error", (status: StatusObject): void => void response.end(errorBody(errorFromStatus(status, "this port"))));
  response.once("close", (): void => void call.emit("cancelled"));
  // These are all the members of a gRPC call that a ServerStream uses.
  return new ServerStream(call as unknown as ServerWritableStream<Buffer, Buffer>, output);
}
