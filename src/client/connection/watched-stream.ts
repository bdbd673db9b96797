/** A server stream that ends with TIMEOUT when its heartbeats stop, unless they are only queued behind data. */
import type { DescMethod } from "@bufbuild/protobuf";
import { GantryError } from "../../common/model/errors.js";
import { DEFAULTS } from "../../common/model/limits.js";
import type { Channel, ClientStream } from "../../common/rpc/client/channel.js";
import { BULK_BYTES, CLIENT_WINDOW_BYTES } from "../../common/rpc/transport.js";

/**
 * Silence is counted in ticks, not time, so that the client's own blocked event loop is not taken for a silent server.
 */
const SILENT_TICKS_MAX = 3;
/**
 * The most data that can be queued ahead of a response. If more arrives without the response, a slow link is not the
 * cause.
 */
const QUEUED_BYTES_MAX = 4 * CLIENT_WINDOW_BYTES;

export function streamEnded({ address }: Channel): GantryError {
  return new GantryError("UNAVAILABLE", `The server at ${address} ended the stream.`, {
    retryable: true,
    outcomeUnknown: true,
  });
}

/** Where a stream reports how its server behaves. */
export interface ServerHealth {
  noteAnswer(channel: Channel): void;
  /** Returns the error as the user should see it. */
  noteFailure(channel: Channel, error: GantryError): GantryError;
  timeoutError(address: string): GantryError;
}

export interface WatchedListener {
  message(bytes: Buffer): void;
  end(error: GantryError | undefined): void;
}

export class WatchedStream {
  private readonly stream: ClientStream;
  private silentTicks: number = 0;
  private paused: boolean = false;
  /** What the connection had transferred at the last tick, and at the first tick of this silence. */
  private bytesAtTick: number;
  private bytesAtSilence: number | undefined;

  constructor(
    health: ServerHealth,
    readonly channel: Channel,
    method: DescMethod,
    request: Buffer,
    listener: WatchedListener,
  ) {
    this.bytesAtTick = channel.transferredBytes;
    this.stream = channel.serverStreamRaw(method, request, {
      message: (bytes: Buffer): void => {
        this.silentTicks = 0;
        this.bytesAtSilence = undefined;
        health.noteAnswer(channel);
        listener.message(bytes);
      },
      end: (error: GantryError | undefined): void => {
        clearInterval(watchdog);
        listener.end(error && health.noteFailure(channel, error));
      },
    });
    const watchdog = setInterval((): void => {
      if (this.isBehindData() || this.paused) return;
      if (++this.silentTicks >= SILENT_TICKS_MAX) this.cancel(health.timeoutError(channel.address));
    }, DEFAULTS.heartbeatMs);
  }

  pause(): void {
    this.paused = true;
    this.stream.pause();
  }

  resume(): void {
    if (!this.paused) return;
    this.paused = false;
    this.stream.resume();
  }

  cancel(error?: GantryError): void {
    this.stream.cancel(error);
  }

  /** Ends it with a transient error, because the routes name another leader. */
  moveOn(): void {
    this.cancel(
      new GantryError("NOT_LEADER", `${this.channel.address} no longer leads the shard.`, { retryable: true }),
    );
  }

  /** Call it once at each tick. On a slow link, one large message takes longer than several heartbeats. */
  private isBehindData(): boolean {
    const bytes = this.channel.transferredBytes;
    const isBusy = bytes - this.bytesAtTick >= BULK_BYTES;
    this.bytesAtTick = bytes;
    this.bytesAtSilence ??= bytes;
    return isBusy && bytes - this.bytesAtSilence < QUEUED_BYTES_MAX;
  }
}
