/**
 * Tells whether the peer of an HTTP/2 connection still responds. It replaces the keepalive of grpc-js, which wants the
 * answer to its ping: on a slow link that answer queues behind data, and after a graceful GOAWAY Node sends no ping at
 * all. Here any traffic counts as an answer.
 */
import type { Http2Session } from "node:http2";
import type { Socket } from "node:net";

/** Time is counted in ticks, so a blocked event loop of our own costs the peer one tick at most. */
const TICK_MS = 5000;
/** etcd hangs up on a client that pings every 5 s. */
const TICKS_PER_PING = 2;
const SILENT_TICKS_MAX = 3;

/** Node has no public way to see how far one large write has come. Its own socket timeouts read these too. */
interface SocketInternals {
  readonly _handle?: { readonly bytesWritten?: number; readonly writeQueueSize?: number } | null;
}

function queuedBytes(socket: Socket): number {
  return (socket as SocketInternals)._handle?.writeQueueSize ?? 0;
}

/** What a socket has read, plus what the kernel has taken from it. */
export function transferredBytes(socket: Socket): number {
  return socket.bytesRead + ((socket as SocketInternals)._handle?.bytesWritten ?? 0) - queuedBytes(socket);
}

export interface LivenessPolicy {
  /** Whether to ping now. Default: always. */
  shouldPing?(): boolean;
  /** Called at every tick once the peer has been silent for too long. */
  timedOut(silentMs: number): void;
  /** A silent peer has been heard again. */
  recovered?(): void;
}

export class Liveness {
  private ticks: number = 0;
  private readBytes: number = 0;
  private queuedBytes: number = 0;
  /** Ticks since the first ping that nothing has followed. Undefined while there is no such ping. */
  private silentTicks: number | undefined;

  constructor(
    private readonly session: Http2Session,
    private readonly policy: LivenessPolicy,
  ) {
    const timer = setInterval((): void => (session.destroyed ? clearInterval(timer) : this.tick()), TICK_MS).unref();
    session.once("close", (): void => clearInterval(timer));
  }

  /** A ping has gone unanswered for a whole tick. */
  get silent(): boolean {
    return (this.silentTicks ?? 0) > 0;
  }

  /** Notes any traffic since the last look. */
  private heardPeer(): boolean {
    const socket = this.session.socket as Socket;
    // Node does not read while a write is under way, so a write that advances counts too.
    const heard = socket.bytesRead !== this.readBytes || queuedBytes(socket) !== this.queuedBytes;
    this.readBytes = socket.bytesRead;
    this.queuedBytes = queuedBytes(socket);
    return heard;
  }

  private tick(): void {
    if (this.heardPeer()) {
      const wasSilent = this.silent;
      this.silentTicks = undefined;
      if (wasSilent) this.policy.recovered?.();
    } else if (this.silentTicks !== undefined && ++this.silentTicks >= SILENT_TICKS_MAX) {
      return this.policy.timedOut(this.silentTicks * TICK_MS);
    }
    if (++this.ticks % TICKS_PER_PING !== 0 || this.policy.shouldPing?.() === false) return;
    this.silentTicks ??= 0;
    // Empty settings are acknowledged like a ping, and Node still sends them after a GOAWAY.
    if (!this.session.closed) this.session.ping((): void => undefined);
    else if (!this.session.pendingSettingsAck) this.session.settings({});
  }
}
