/**
 * Holds one gRPC port to its limits. HTTP/2's own cap on streams is not used: past it, clients queue calls silently.
 * Calls from other nodes are exempt from the limits.
 */
import type { Http2Session } from "node:http2";
import type {
  ServerInterceptingCall,
  ServerInterceptingCallInterface,
  ServerInterceptor,
  ServerMethodDefinition,
} from "@grpc/grpc-js";
import { atLimit } from "../../../model/at-limit.js";
import { GantryError } from "../../../model/errors.js";
import { LIMITS } from "../../../model/limits.js";
import { type ConnectionLimits, connectionLimits, Connections } from "./connections.js";
import { Decompressor } from "./decompression.js";
import { http2StreamOf, metadataOf } from "../../grpc-internals.js";
import { HeldBytes } from "./held-bytes.js";
import { MeteredCall, type Meters, refuse } from "./metered-call.js";
import type { CallInfo } from "../server-stream.js";
import { WIDE_WINDOW_BYTES } from "../../transport.js";

/** "unauthenticated" is for a call that needs no credential, or whose handler will refuse it. */
export type CallerKind = "node" | "client" | "unauthenticated";

/** Classifies the caller from the call's headers alone, or throws to refuse the call before its request is read. */
export type Screen = (path: string, call: CallInfo) => CallerKind;

export type PortLimits = ConnectionLimits &
  Record<"callsPerConnection" | "calls" | "bytesInFlightPerConnection" | "bytesInFlight", number>;

/** Each is counted by itself, so that no number of streams or sends holds up an acknowledgement. */
type Kind = "streams" | "sends" | "other calls" | "calls without a credential";

/** What a connection may have open of each kind, however many the others have. */
const ASSURED_CALLS = 8;
const WIDE_CLIENTS_MAX = 16;

interface Connection {
  readonly open: Record<Kind, number>;
  /** HOST:PORT. */
  readonly peer: string;
  wide: boolean;
}

function noCalls(): Record<Kind, number> {
  return { streams: 0, sends: 0, "other calls": 0, "calls without a credential": 0 };
}

export class Admission {
  readonly connections: Connections;
  private readonly limits: PortLimits;
  private readonly meters: Meters;
  private readonly sessions: WeakMap<Http2Session, Connection> = new WeakMap();
  private readonly open: Record<Kind, number> = noCalls();
  private wideClients: number = 0;

  constructor(
    private readonly screen: Screen = (): CallerKind => "client",
    limits: Partial<PortLimits> = {},
  ) {
    this.limits = { ...LIMITS, ...connectionLimits(), ...limits };
    this.connections = new Connections(this.limits);
    const bytes = { perConnection: this.limits.bytesInFlightPerConnection, inAll: this.limits.bytesInFlight };
    this.meters = {
      requests: new HeldBytes("request bytes in flight", bytes),
      responses: new HeldBytes("response bytes in flight", bytes),
      decompressor: new Decompressor(),
    };
  }

  /** Runs when a call's headers have arrived. It hands back the same call, and so adds no layer. */
  readonly interceptor: ServerInterceptor = (method, call): ServerInterceptingCall => {
    const { session } = http2StreamOf(call);
    try {
      if (session) this.admit(method, call, session);
    } catch (caught) {
      refuse(call, GantryError.from(caught));
    }
    return call as ServerInterceptingCall;
  };

  private admit(
    method: ServerMethodDefinition<unknown, unknown>,
    call: ServerInterceptingCallInterface,
    session: Http2Session,
  ): void {
    const { path, requestStream, responseStream } = method;
    let connection = this.sessions.get(session);
    if (!connection) this.sessions.set(session, (connection = { open: noCalls(), peer: call.getPeer(), wide: false }));
    const { peer } = connection;
    // grpc-js would ask the socket, and build the text again, each time.
    const getPeer = (call.getPeer = (): string => peer);
    const caller = this.screen(path, {
      metadata: metadataOf(call),
      getAuthContext: () => call.getAuthContext(),
      getPeer,
    });
    const unauthenticated = caller === "unauthenticated";
    if (!unauthenticated) this.connections.classify(peer, caller);
    const settles = path.endsWith("/Settle");
    if (!unauthenticated && requestStream && !settles) this.widen(session, connection, caller);
    if (caller === "node") return;

    const unaryKind = /\/Send(Message)?$/.test(path) ? "sends" : "other calls";
    const kind = unauthenticated ? "calls without a credential" : responseStream && !settles ? "streams" : unaryKind;
    const { open } = connection;
    this.checkRoom(kind, open[kind]);
    open[kind]++;
    this.open[kind]++;
    const metered = new MeteredCall(call, connection, { requestStream, responseStream, unauthenticated }, this.meters);
    http2StreamOf(call).once("close", (): void => {
      open[kind]--;
      this.open[kind]--;
      metered.detach();
    });
  }

  private checkRoom(kind: Kind, own: number): void {
    const [perConnection, inAll] =
      kind === "calls without a credential"
        ? [LIMITS.unauthenticatedCallsPerConnection, LIMITS.unauthenticatedCalls]
        : [this.limits.callsPerConnection, this.limits.calls];
    const hint = "Wait for some to end, and cancel those that are no longer needed.";
    if (own >= perConnection) throw atLimit(`open ${kind} of one connection`, perConnection, hint);
    if (own >= ASSURED_CALLS && this.open[kind] >= inAll) throw atLimit(`open ${kind}`, inAll, hint);
  }

  /**
   * A paused stream holds its whole window, and a window cannot safely be taken back, so few clients get a wide one.
   */
  private widen(session: Http2Session, connection: Connection, caller: CallerKind): void {
    if (connection.wide || session.closed || session.destroyed) return;
    if (caller === "client") {
      if (this.wideClients >= WIDE_CLIENTS_MAX) return;
      this.wideClients++;
      session.once("close", (): void => void this.wideClients--);
    }
    connection.wide = true;
    session.settings({ initialWindowSize: WIDE_WINDOW_BYTES });
  }
}
