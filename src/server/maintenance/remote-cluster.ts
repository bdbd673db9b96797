/** A running cluster, as the commands that back it up and restore into it call it. */
import { setTimeout as sleep } from "node:timers/promises";
import type {
  DescMessage,
  DescMethodServerStreaming,
  DescMethodUnary,
  MessageInitShape,
  MessageShape,
} from "@bufbuild/protobuf";
import { GantryError } from "../../common/model/errors.js";
import { type Channel, type ChannelOptions, openChannel } from "../../common/rpc/client/channel.js";
import { TRANSPORT_REQUEST_BYTES } from "../../common/rpc/transport.js";

const RETRY_MS = 250;
const RESPONSES_AHEAD_MAX = 2;

export interface RemoteOptions extends ChannelOptions {
  readonly addresses: readonly string[];
  /** How long a failing step is tried again. */
  readonly timeoutMs: number;
}

export function isTransient(caught: unknown): boolean {
  return caught instanceof GantryError && (caught.retryable || caught.code === "UNAVAILABLE");
}

export class RemoteCluster {
  private readonly channels: Map<string, Channel> = new Map();
  private failures: number = 0;

  constructor(private readonly options: RemoteOptions) {}

  /** One of the addresses given. It moves to the next after a failure. */
  get address(): string {
    const { addresses } = this.options;
    return addresses[this.failures % addresses.length]!;
  }

  /** Runs `step` again while it fails for a transient reason, such as a failover. `step` must be safe to repeat. */
  async retrying<Result>(step: (failingMs: number) => Promise<Result>): Promise<Result> {
    for (let sinceMs: number | undefined; ; await sleep(RETRY_MS)) {
      try {
        return await step(sinceMs === undefined ? 0 : Math.ceil(performance.now() - sinceMs));
      } catch (caught) {
        sinceMs ??= performance.now();
        if (!isTransient(caught) || performance.now() - sinceMs >= this.options.timeoutMs) throw caught;
        this.failures++;
      }
    }
  }

  /** For a call that is safe to repeat. */
  call<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    request: MessageInitShape<Input>,
  ): Promise<MessageShape<Output>> {
    return this.retrying(() => this.channel(this.address).unary(method, request));
  }

  async *stream<Input extends DescMessage, Output extends DescMessage>(
    address: string,
    method: DescMethodServerStreaming<Input, Output>,
    request: MessageInitShape<Input>,
  ): AsyncGenerator<MessageShape<Output>> {
    const waiting: MessageShape<Output>[] = [];
    let ended: { error: GantryError | undefined } | undefined;
    let wake = (): void => undefined;
    const stream = this.channel(address).serverStream(method, request, {
      message(response): void {
        if (waiting.push(response) >= RESPONSES_AHEAD_MAX) stream.pause();
        wake();
      },
      end(error): void {
        ended = { error };
        wake();
      },
    });
    try {
      for (;;) {
        while (waiting.length > 0) yield waiting.shift()!;
        if (ended?.error) throw ended.error;
        if (ended) return;
        await new Promise<void>((resolve): void => {
          wake = resolve;
          stream.resume();
        });
      }
    } finally {
      stream.cancel();
    }
  }

  channel(address: string): Channel {
    const channel =
      this.channels.get(address) ??
      openChannel(address, { ...this.options, responseBytesMax: TRANSPORT_REQUEST_BYTES });
    this.channels.set(address, channel);
    return channel;
  }

  close(): void {
    for (const channel of this.channels.values()) channel.close();
  }
}
