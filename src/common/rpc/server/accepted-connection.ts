import { constants, type Http2Session } from "node:http2";
import { Liveness } from "../liveness.js";

/** A stream, as its connection knows it. */
export interface ConnectionUser {
  /** While it returns true, the connection stays open however long the client is silent. */
  readonly keepsConnection: ((silentMs: number) => boolean) | undefined;
  /** Called when a silent client has been heard again. */
  readonly onFlush: (() => void) | undefined;
}

const connections: WeakMap<Http2Session, AcceptedConnection> = new WeakMap();

/**
 * A server's view of one client's connection. A client whose event loop is blocked looks the same as one whose machine
 * has vanished, so a silent connection is closed only once no stream on it holds a lease.
 */
export class AcceptedConnection {
  readonly streams: Set<ConnectionUser> = new Set();
  /** The client, or a proxy, has announced that it closes the connection. One that crashes does not. */
  closingGracefully: boolean = false;
  private readonly liveness: Liveness;

  static watch(session: Http2Session): void {
    connections.set(session, new AcceptedConnection(session));
  }

  static of(session: Http2Session | undefined): AcceptedConnection | undefined {
    return session && connections.get(session);
  }

  private constructor(session: Http2Session) {
    const timedOut = (silentMs: number): void => {
      if (![...this.streams].some((stream) => stream.keepsConnection?.(silentMs))) session.destroy();
    };
    const recovered = (): void => {
      for (const stream of [...this.streams]) stream.onFlush?.();
    };
    this.liveness = new Liveness(session, { timedOut, recovered });
    session.once("goaway", (code: number): void => void (this.closingGracefully = code === constants.NGHTTP2_NO_ERROR));
  }

  get silent(): boolean {
    return this.liveness.silent;
  }
}
