import type { Http2Server, IncomingHttpHeaders, ServerHttp2Session, ServerOptions } from "node:http2";
import { Server as NetServer } from "node:net";
import type { ChannelOptions, Server } from "@grpc/grpc-js";
import { LIMITS } from "../model/limits.js";
import { PEER_MESSAGE_BYTES_MAX } from "../model/cluster/sizes.js";
import { configureHttp2 } from "./grpc-internals.js";

const MIB = 1024 * 1024;

/** HTTP/2's default window of 64 KiB would stall a stream after every batch. */
export const CLIENT_WINDOW_BYTES: number = 8 * MIB;
/** Also what a stream that the server has paused can still make it hold. */
export const SERVER_WINDOW_BYTES: number = MIB / 2;
/** For nodes, and for the first few clients that stream. */
export const WIDE_WINDOW_BYTES: number = 4 * MIB;
const SERVER_CONNECTION_WINDOW_BYTES = 16 * MIB;

/** More than pings and heartbeats account for in a few seconds. An answer may be queued behind such traffic. */
export const BULK_BYTES: number = 32 * 1024;

/** Above the stated limit, so that a request somewhat past it gets an error that names the field. */
export const TRANSPORT_REQUEST_BYTES: number = PEER_MESSAGE_BYTES_MAX;

/**
 * nghttp2 drops a connection, with all its calls, after 1,000 cancelled streams at once or 33 a second. A client may have
 * far more open, and a proxy carries many clients' streams. Node has these options from 22.10 on.
 */
const RESET_LIMITS = { streamResetBurst: 4 * LIMITS.callsPerConnection, streamResetRate: LIMITS.callsPerConnection };

/** Neither end turns on the keepalive of grpc-js: see `Liveness`. */
export const CLIENT_OPTIONS: ChannelOptions = {
  "grpc-node.flow_control_window": CLIENT_WINDOW_BYTES,
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 500,
  "grpc.dns_min_time_between_resolutions_ms": 1000,
  "grpc.service_config_disable_resolution": 1,
  "grpc.enable_http_proxy": 0,
  "grpc.use_local_subchannel_pool": 1,
  // Callers resend by their own rules. grpc-js would keep a copy of every request to do it too.
  "grpc.enable_retries": 0,
  "grpc.enable_channelz": 0,
};

export const SERVER_OPTIONS: ChannelOptions = {
  "grpc.max_receive_message_length": TRANSPORT_REQUEST_BYTES,
  "grpc.enable_channelz": 0,
};

const TIMEOUT_UNIT_MS: Record<string, number> = { H: 3_600_000, M: 60_000, S: 1000 };

/** grpc-js keeps a call's timeout in 32 bits, and would end a stream with a deadline a year away at once. */
function dropDistantDeadline(_: unknown, headers: IncomingHttpHeaders): void {
  const timeout = headers["grpc-timeout"]?.toString() ?? "";
  if (parseInt(timeout) * (TIMEOUT_UNIT_MS[timeout.slice(-1)] ?? 0) >= 2 ** 31) delete headers["grpc-timeout"];
}

/** Sets what grpc-js has no server option for. `onSession` sees each connection before its first call. */
export function configureServer(server: Server, onSession: (session: ServerHttp2Session) => void): void {
  configureHttp2(server, RESET_LIMITS as ServerOptions, (http2Server: Http2Server): void => {
    // From Node 24 on, close() marks the sessions as closed, and grpc-js then does not wait for their calls.
    http2Server.close = NetServer.prototype.close as Http2Server["close"];
    http2Server.updateSettings({ initialWindowSize: SERVER_WINDOW_BYTES });
    http2Server.prependListener("stream", dropDistantDeadline);
    http2Server.on("session", (session: ServerHttp2Session): void => {
      session.setLocalWindowSize(SERVER_CONNECTION_WINDOW_BYTES);
      onSession(session);
    });
  });
}
