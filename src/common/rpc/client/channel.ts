/** One connection to one server. It connects on first use, and again whenever it must. Failures are GantryErrors. */
import type {
  DescMessage,
  DescMethod,
  DescMethodServerStreaming,
  DescMethodUnary,
  MessageInitShape,
  MessageShape,
} from "@bufbuild/protobuf";
import { Client, connectivityState, Metadata, type ServiceError, status } from "@grpc/grpc-js";
import { GantryError } from "../../model/errors.js";
import { LIMITS } from "../../model/limits.js";
import { formatAddress, parseAddress } from "../address.js";
import { cancelled, ClientStream, type StreamListener } from "./client-stream.js";
import { type ClientTls, transportSecurity } from "./client-tls.js";
import { decode, encode, methodPath, sameBytes } from "../codec.js";
import { Dialer } from "./dialer.js";
import { checkCarriesSecrets } from "../plaintext.js";
import { ResetBudget } from "./reset-budget.js";
import { errorFromStatus } from "../status.js";
import { CLIENT_OPTIONS } from "../transport.js";

export type { ClientStream, StreamListener };

export interface StreamOptions {
  signal?: AbortSignal | undefined;
  /** Waits for a connection, where the call would otherwise fail at once while the server cannot be reached. */
  waitForReady?: boolean | undefined;
  /** Ends a stream with TIMEOUT after this long. Default: never. */
  lifetimeMs?: number | undefined;
}

export interface UnaryOptions extends StreamOptions {
  /** Default 30 s: without a deadline, a call to a frozen server would wait for ever. */
  timeoutMs?: number | undefined;
}

export interface ChannelOptions {
  /** Sent with every call, as a bearer token. */
  token?: string | undefined;
  /** Default: no TLS. */
  tls?: ClientTls | undefined;
  /** Lets the token leave this machine without TLS. */
  allowPlaintext?: boolean | undefined;
  /** Default: the 4 MiB that every gRPC client accepts. */
  responseBytesMax?: number | undefined;
}

const TIMEOUT_MS = 30_000;
/** A grpc-js server reads the deadline into 32 bits. */
const TIMEOUT_MS_MAX = 2 ** 30;

type Cancel = (error: GantryError) => void;

export class Channel {
  readonly address: string;
  private readonly dialer: Dialer = new Dialer((): boolean => this.isInUse());
  private readonly newClient: () => Client;
  private client: Client;
  private resets: ResetBudget = new ResetBudget();
  private calledSincePing: boolean = false;
  private readonly openCalls: Set<Cancel> = new Set();
  private readonly token: string | undefined;
  private closed: boolean = false;

  constructor(address: string, options: ChannelOptions = {}) {
    const { token, tls, responseBytesMax = LIMITS.responseBytes } = options;
    checkTokenIsSafe(address, options);
    // grpc-js would refuse it on every call, and show it in the error.
    if (token !== undefined && !/^[ -~]*$/.test(token)) {
      throw new GantryError(
        "INVALID_ARGUMENT",
        "The token has a line break or another character that is not plain ASCII.",
        {
          hint: "Copy it again.",
        },
      );
    }
    this.token = token;
    this.address = formatAddress(parseAddress(address));
    const [credentials, securityOptions] = transportSecurity(parseAddress(address).host, tls);
    const clientOptions = {
      ...CLIENT_OPTIONS,
      ...securityOptions,
      "grpc.max_receive_message_length": responseBytesMax,
    };
    // With the scheme named, a host called "unix" or "dns" is still a host.
    this.newClient = (): Client => this.dialer.adopt(new Client(`dns:${this.address}`, credentials, clientOptions));
    this.client = this.newClient();
  }

  /** The bytes that have crossed the connection, both ways. They grow while a large message is still in transit. */
  get transferredBytes(): number {
    return this.dialer.transferredBytes;
  }

  async unary<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    request: MessageInitShape<Input>,
    options: UnaryOptions = {},
  ): Promise<MessageShape<Output>> {
    return decode(method.output, await this.unaryRaw(method, encode(method.input, request), options));
  }

  unaryRaw(method: DescMethod, request: Buffer, options: UnaryOptions = {}): Promise<Buffer> {
    return new Promise((resolve: (response: Buffer) => void, reject: (error: GantryError) => void): void => {
      this.checkUsable(options);
      const { client } = this;
      const call = client.makeUnaryRequest(
        methodPath(method),
        sameBytes,
        sameBytes,
        request,
        metadataOf(options, this.token),
        deadlineAfter(options.timeoutMs ?? TIMEOUT_MS),
        (error: ServiceError | null, response?: Buffer): void => {
          untrack();
          if (error?.code === status.DEADLINE_EXCEEDED) this.countReset(client);
          if (error) reject(errorFromStatus(error, this.address));
          else resolve(response!);
        },
      );
      const untrack = this.track(options, (error: GantryError): void => {
        reject(error);
        this.reset(client, call);
      });
    });
  }

  /** Throws if the channel is closed or the signal has aborted, as do the other calls that open a stream. */
  serverStream<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodServerStreaming<Input, Output>,
    request: MessageInitShape<Input>,
    listener: StreamListener<MessageShape<Output>>,
    options: StreamOptions = {},
  ): ClientStream {
    const decoding: StreamListener<Buffer> = {
      message: (bytes: Buffer): void => listener.message(decode(method.output, bytes)),
      end: (error: GantryError | undefined): void => listener.end(error),
    };
    return this.serverStreamRaw(method, encode(method.input, request), decoding, options);
  }

  serverStreamRaw(
    method: DescMethod,
    request: Buffer,
    listener: StreamListener<Buffer>,
    options: StreamOptions = {},
  ): ClientStream {
    this.checkUsable(options);
    const path = methodPath(method);
    const call = this.client.makeServerStreamRequest(
      path,
      sameBytes,
      sameBytes,
      request,
      metadataOf(options, this.token),
      deadlineAfter(options.lifetimeMs),
    );
    return this.follow(call, listener, options);
  }

  /** A stream both ways, of encoded messages. */
  duplexRaw(method: DescMethod, listener: StreamListener<Buffer>, options: StreamOptions = {}): ClientStream {
    this.checkUsable(options);
    const call = this.client.makeBidiStreamRequest(
      methodPath(method),
      sameBytes,
      sameBytes,
      metadataOf(options, this.token),
      deadlineAfter(options.lifetimeMs),
    );
    return this.follow(call, listener, options);
  }

  /** Open calls fail with CLOSED. */
  close(): void {
    if (this.closed) return;
    this.closed = true;
    for (const cancel of [...this.openCalls]) cancel(this.closedError(true));
    this.client.close();
    this.dialer.close();
  }

  private isInUse(): boolean {
    const inUse = this.calledSincePing || this.openCalls.size > 0;
    this.calledSincePing = false;
    return inUse;
  }

  /** Cancels a call of `client`. On a connection that was replaced, the cancellation must follow its GOAWAY. */
  private reset(client: Client, call: { cancel(): void }): void {
    this.countReset(client);
    if (client === this.client) call.cancel();
    else setImmediate((): void => call.cancel());
  }

  /**
   * After too many resets, new calls go to a new connection. The old one is closed gracefully, so its open calls go on,
   * and the server stops counting its resets.
   */
  private countReset(client: Client): void {
    if (this.closed || client !== this.client || this.resets.spend()) return;
    this.resets = new ResetBudget();
    // Without a connection no reset was sent.
    if (client.getChannel().getConnectivityState(false) !== connectivityState.READY) return;
    this.client = this.newClient();
    setImmediate((): void => client.close());
  }

  private follow(
    call: ConstructorParameters<typeof ClientStream>[0],
    listener: StreamListener<Buffer>,
    options: StreamOptions,
  ): ClientStream {
    const { client } = this;
    const reset = (): void => this.reset(client, call);
    const stream = new ClientStream(call, this.address, reset, {
      message: (bytes: Buffer): void => listener.message(bytes),
      end: (error: GantryError | undefined): void => {
        untrack();
        listener.end(error);
      },
    });
    const untrack = this.track(options, (error: GantryError): void => stream.cancel(error));
    return stream;
  }

  /** Cancels a call when its signal aborts or the channel closes. Returns the function that forgets the call. */
  private track({ signal }: StreamOptions, cancel: Cancel): () => void {
    const abort = (): void => cancel(cancelled());
    signal?.addEventListener("abort", abort);
    this.openCalls.add(cancel);
    this.calledSincePing = true;
    return (): void => {
      signal?.removeEventListener("abort", abort);
      this.openCalls.delete(cancel);
    };
  }

  private checkUsable({ signal }: StreamOptions): void {
    if (this.closed) throw this.closedError(false);
    if (signal?.aborted) throw new GantryError("CANCELLED", "The call was cancelled before it began.");
  }

  private closedError(outcomeUnknown: boolean): GantryError {
    return new GantryError("CLOSED", `The connection to ${this.address} has been closed.`, {
      hint: "Connect again.",
      outcomeUnknown,
    });
  }
}

/** Throws if a channel with these options would send its token over the network without TLS. */
export function checkTokenIsSafe(address: string, options: ChannelOptions): void {
  if (options.token === undefined) return;
  const remedy = "Turn TLS on: for a command with --tls or --tls-ca, for a server with --tls-dir, in the SDK with tls.";
  checkCarriesSecrets(address, options, "The token or cluster key", remedy);
}

function deadlineAfter(timeoutMs: number | undefined): { deadline?: number } {
  return timeoutMs === undefined ? {} : { deadline: Date.now() + Math.min(timeoutMs, TIMEOUT_MS_MAX) };
}

function metadataOf({ waitForReady = false }: StreamOptions, token: string | undefined): Metadata {
  const metadata = new Metadata({ waitForReady });
  if (token !== undefined) metadata.set("authorization", `Bearer ${token}`);
  return metadata;
}

/** Throws INVALID_ARGUMENT unless `address` is HOST:PORT. */
export function openChannel(address: string, options: ChannelOptions = {}): Channel {
  return new Channel(address, options);
}
