/**
 * Owns the sockets of grpc-js clients. By itself, grpc-js waits for ever for a connection that is never answered, looks
 * the name up again only after a failure, and leaves such a socket open when it is closed.
 */
import { once } from "node:events";
import type { ClientHttp2Session } from "node:http2";
import { connect, type Socket, type TcpNetConnectOpts } from "node:net";
import type { Client } from "@grpc/grpc-js";
import { type ConnectAttempt, interceptConnects } from "../grpc-internals.js";
import { Liveness, transferredBytes } from "../liveness.js";

/** For TCP, TLS and the server's first settings together. Ticks keep a blocked event loop from using the time up. */
const CONNECT_TICKS = 5;
const CONNECT_TICK_MS = 1000;
/** How long a closed client's last frames have to leave. */
const LINGER_MS = 1000;

export class Dialer {
  private readonly sockets: Set<Socket> = new Set();
  /** Each function fails one attempt that is under way. */
  private readonly attempts: Set<(error: Error) => void> = new Set();
  private closed: boolean = false;

  /** `isInUse` says whether calls depend on the connection. An idle one is not pinged. */
  constructor(private readonly isInUse: () => boolean) {}

  /** The bytes that have crossed the open connections, both ways. */
  get transferredBytes(): number {
    let bytes = 0;
    for (const socket of this.sockets) bytes += transferredBytes(socket);
    return bytes;
  }

  adopt(client: Client): Client {
    interceptConnects(client, (): ConnectAttempt => this.begin());
    return client;
  }

  /** No socket keeps the process alive after this, whatever its peer does. */
  close(): void {
    this.closed = true;
    for (const fail of [...this.attempts]) fail(new Error("The client has been closed"));
    for (const socket of this.sockets) socket.unref();
    if (this.sockets.size === 0) return;
    setTimeout((): void => this.sockets.forEach((socket) => socket.destroy()), LINGER_MS).unref();
  }

  private begin(): ConnectAttempt {
    let socket: Socket | undefined;
    let fail!: (error: Error) => void;
    const failure = new Promise<never>((_, reject) => (fail = reject));
    let ticks = 0;
    const timer = setInterval((): void => {
      if (++ticks >= CONNECT_TICKS) fail(new Error("connect ETIMEDOUT"));
    }, CONNECT_TICK_MS).unref();
    this.attempts.add(fail);
    const finish = (): void => {
      clearInterval(timer);
      this.attempts.delete(fail);
    };
    return {
      failure,
      dial: async (address: TcpNetConnectOpts): Promise<Socket> => {
        if (this.closed) throw new Error("The client has been closed");
        socket = this.open(address);
        await once(socket, "connect");
        return socket;
      },
      established: (session: ClientHttp2Session): void => {
        finish();
        new Liveness(session, { shouldPing: this.isInUse, timedOut: (): void => void socket!.destroy() });
      },
      abandon: (): void => {
        finish();
        socket?.destroy();
      },
    };
  }

  private open(address: TcpNetConnectOpts): Socket {
    const socket = connect(address);
    this.sockets.add(socket);
    // Calls learn of a failure from the session.
    return socket.on("error", (): void => undefined).once("close", (): void => void this.sockets.delete(socket));
  }
}
