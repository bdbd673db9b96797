/** A gRPC stream of responses, with a bounded buffer and heartbeats while it is quiet. */
import type { Clock, Timer } from "../../common/util/clock.js";
import type { EncodedResponse } from "../../common/model/encoding/wire.js";
import type { GantryError } from "../../common/model/errors.js";
import { DEFAULTS } from "../../common/model/limits.js";
import type { ResponseStream } from "../../cluster/routing/response-stream.js";
import type { CloseCause, ServerStream } from "../../common/rpc/server/server-stream.js";

/** Past this, a stream takes no more messages until its client has read some. */
const BUFFERED_BYTES_MAX = 2 * 1024 * 1024;

/** A response with no field set, of whatever type. */
const HEARTBEAT = Buffer.alloc(0);

export class GrpcResponseStream implements ResponseStream {
  private readonly roomListeners: (() => void)[] = [];
  private wasFull: boolean = false;
  private wroteAtMs: number;
  private heartbeat: Timer;

  constructor(
    private readonly stream: ServerStream,
    private readonly clock: Clock,
  ) {
    this.wroteAtMs = clock.monotonicMs();
    this.heartbeat = clock.after(DEFAULTS.heartbeatMs, (): void => this.beat());
    stream.onFlush = (): void => this.flushed();
    stream.onClose((): void => this.heartbeat.cancel());
  }

  get closed(): boolean {
    return this.stream.closed;
  }

  get silent(): boolean {
    return this.stream.silent;
  }

  hasRoom(): boolean {
    const { closed, silent, bufferedBytes } = this.stream;
    const hasRoom = !closed && !silent && bufferedBytes < BUFFERED_BYTES_MAX && !this.stream.isHeldBack;
    this.wasFull ||= !hasRoom;
    return hasRoom;
  }

  keepWhile(mayStay: (silentMs: number) => boolean): void {
    this.stream.keepsConnection = mayStay;
  }

  write(response: EncodedResponse): void {
    this.wroteAtMs = this.clock.monotonicMs();
    this.stream.write(response);
    this.wasFull ||= !this.hasRoom();
  }

  end(error?: GantryError): void {
    this.stream.end(error);
  }

  onRoom(listener: () => void): void {
    this.roomListeners.push(listener);
  }

  onClose(listener: (cause: CloseCause) => void): void {
    this.stream.onClose(listener);
  }

  private flushed(): void {
    if (!this.wasFull || !this.hasRoom()) return;
    this.wasFull = false;
    for (const listener of this.roomListeners) listener();
  }

  private beat(): void {
    let waitMs = this.wroteAtMs + DEFAULTS.heartbeatMs - this.clock.monotonicMs();
    if (waitMs < 1) {
      if (this.stream.bufferedBytes === 0) this.write(HEARTBEAT);
      waitMs = DEFAULTS.heartbeatMs;
    }
    this.heartbeat = this.clock.after(waitMs, (): void => this.beat());
  }
}
