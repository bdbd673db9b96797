import type { DescMethod } from "@bufbuild/protobuf";
import { GantryError } from "../model/errors.js";
import { DEFAULTS } from "../model/limits.js";
import type { Channel, ClientStream } from "../rpc/channel.js";
import type { Connection } from "./connection.js";

/** Counting ticks, not time, keeps a blocked event loop from passing for a silent server. */
const SILENT_TICKS_MAX = 3;

export function streamEnded({ address }: Channel): GantryError {
  return new GantryError("UNAVAILABLE", `The server at ${address} ended the stream.`, {
    retryable: true,
    outcomeUnknown: true,
  });
}

export interface WatchedListener {
  message(bytes: Buffer): void;
  end(error: GantryError | undefined): void;
}

/** A server stream that ends with TIMEOUT when its heartbeats stop. */
export class WatchedStream {
  readonly channel: Channel;
  private readonly stream: ClientStream;
  private silentTicks: number = 0;
  private paused: boolean = false;

  constructor(
    connection: Connection,
    channel: Channel,
    method: DescMethod,
    request: Buffer,
    listener: WatchedListener,
  ) {
    this.channel = channel;
    this.stream = channel.serverStreamRaw(method, request, {
      message: (bytes: Buffer): void => {
        this.silentTicks = 0;
        connection.noteAnswer(channel);
        listener.message(bytes);
      },
      end: (error: GantryError | undefined): void => {
        clearInterval(watchdog);
        listener.end(error && connection.noteFailure(channel, error));
      },
    });
    const watchdog = setInterval((): void => {
      if (!this.paused && ++this.silentTicks >= SILENT_TICKS_MAX) this.cancel(connection.silence(channel.address));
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
}
