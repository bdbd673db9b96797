import type { Http2Server, IncomingHttpHeaders, ServerHttp2Session } from "node:http2";
import type { ChannelOptions, Server } from "@grpc/grpc-js";
import { invariant } from "../model/errors.js";
import { LIMITS } from "../model/limits.js";

const MIB = 1024 * 1024;

/** HTTP/2's default window of 64 KiB would stall a stream after every batch. */
export const CLIENT_WINDOW_BYTES: number = 8 * MIB;
/** Also what a stream that the server has paused can still make it hold. */
export const SERVER_WINDOW_BYTES: number = MIB / 2;
/** For nodes, and for the first few clients that stream. */
export const WIDE_WINDOW_BYTES: number = 4 * MIB;
const SERVER_CONNECTION_WINDOW_BYTES = 16 * MIB;

/** Above the stated limit, so that a request somewhat past it gets an error that names the field. */
export const TRANSPORT_REQUEST_BYTES: number = 4 * LIMITS.requestBytes;

/** Long enough that a busy event loop does not pass for a frozen peer. */
const KEEPALIVE: ChannelOptions = { "grpc.keepalive_time_ms": 10_000, "grpc.keepalive_timeout_ms": 10_000 };

export const CLIENT_OPTIONS: ChannelOptions = {
  ...KEEPALIVE,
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
  ...KEEPALIVE,
  "grpc.max_receive_message_length": TRANSPORT_REQUEST_BYTES,
  "grpc.enable_channelz": 0,
};

const TIMEOUT_UNIT_MS: Record<string, number> = { H: 3_600_000, M: 60_000, S: 1000 };

/** grpc-js keeps a call's timeout in 32 bits, and would end a stream with a deadline a year away at once. */
function dropDistantDeadline(_: unknown, headers: IncomingHttpHeaders): void {
  const timeout = headers["grpc-timeout"]?.toString() ?? "";
  if (parseInt(timeout) * (TIMEOUT_UNIT_MS[timeout.slice(-1)] ?? 0) >= 2 ** 31) delete headers["grpc-timeout"];
}

/**
 * grpc-js has no server option for the window. This wraps one private method of one server, and does the rest through
 * Node's public API. Should the method go, the server fails to start instead of quietly running at half speed.
 */
export function widenServerWindow(server: Server): void {
  const internals = server as unknown as { createHttp2Server?: (...parameters: unknown[]) => Http2Server };
  const createHttp2Server = internals.createHttp2Server?.bind(server);
  invariant(createHttp2Server, "this release of grpc-js has no createHttp2Server");
  internals.createHttp2Server = (...parameters: unknown[]): Http2Server => {
    const http2Server = createHttp2Server(...parameters);
    http2Server.updateSettings({ initialWindowSize: SERVER_WINDOW_BYTES });
    http2Server.prependListener("stream", dropDistantDeadline);
    return http2Server.on("session", (session: ServerHttp2Session): void =>
      session.setLocalWindowSize(SERVER_CONNECTION_WINDOW_BYTES),
    );
  };
}
