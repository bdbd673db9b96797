import { setMaxListeners } from "node:events";
import type { DescMessage, DescMethodUnary, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import { NameServer } from "../../gen/gantry/v1/name_server_pb.js";
import { GantryError, quote } from "../model/errors.js";
import { type Answer, RouteCache } from "../routing/route-cache.js";
import { type Channel, openChannel } from "../rpc/channel.js";
import { encode, decode } from "../rpc/codec.js";
import { CALL_RULES, checkFields } from "./check.js";
import { cancelledError, closedError, isTransient, neverLeft, withOutcome } from "./failures.js";
import type { CallOptions, ConnectOptions } from "./types.js";
import { backOff, within } from "./waiting.js";

/** "read" changes nothing. "repeatable" may be sent again when its outcome is unknown; "once" may not. */
export type Effect = "read" | "repeatable" | "once";

const TIMEOUT_MS = 30_000;
const CONNECT_TIMEOUT_MS = 2000;
/** An address from a route may be a leader that has just died, so this outlasts a failover. */
const ROUTED_CONNECT_TIMEOUT_MS = 6000;
/** For one name server's answer: short where another could be asked instead. */
const LOOKUP_TIMEOUT_MS = { alone: 5000, oneOfMany: 1500 };

/** The channels of one client, the routes that say which to use, and calls that ride through an outage. */
export class Connection {
  readonly routes: RouteCache;
  readonly direct: boolean;
  readonly timeoutMs: number;
  closed: boolean = false;
  private readonly seeds: readonly string[];
  private readonly options: ConnectOptions;
  private readonly channels: Map<string, Channel> = new Map();
  private readonly answered: Set<string> = new Set();
  private readonly lifetime: AbortController = new AbortController();
  /** Where calls that any server can take go. It moves on when it fails. */
  private entry: string;
  /** The addresses behind errors of servers that have never answered. */
  private readonly strangers: WeakMap<GantryError, string> = new WeakMap();

  constructor(seeds: readonly string[], options: ConnectOptions) {
    this.seeds = seeds;
    this.options = options;
    this.entry = seeds[0]!;
    this.direct = options.direct ?? true;
    this.timeoutMs = options.timeoutMs ?? TIMEOUT_MS;
    setMaxListeners(0, this.lifetime.signal);
    this.routes = new RouteCache({
      getRoute: async (topic: string, create: boolean) => {
        const { value, dialled } = await this.lookUp(NameServer.method.getRoute, { topic, create });
        return { value: value.route!, dialled };
      },
      describeCluster: () => this.lookUp(NameServer.method.describeCluster, {}),
    });
  }

  /** Aborts when the client has closed. */
  get signal(): AbortSignal {
    return this.lifetime.signal;
  }

  /** Throws a transient error if the shard has no leader. */
  channelFor(shard: number): Channel {
    const address = this.direct ? this.routes.leaderOf(shard) : this.entry;
    if (address === undefined) throw this.routes.noLeader(shard);
    return this.channelTo(address);
  }

  /** Whether the latest routes give the shard another leader than the one behind `channel`. */
  hasMoved(shard: number, channel: Channel): boolean {
    return this.direct && (this.routes.leaderOf(shard) ?? channel.address) !== channel.address;
  }

  noteAnswer(channel: Channel): void {
    this.answered.add(channel.address);
  }

  /** Moves away from a server that failed, and returns the error as the user should see it. */
  noteFailure({ address }: Channel, error: GantryError): GantryError {
    if (!isTransient(error)) return error;
    if (address === this.entry) {
      const entries = this.entries();
      this.entry = entries[(entries.indexOf(address) + 1) % entries.length]!;
    }
    if (!neverLeft(error) && error.code !== "TIMEOUT") return error;
    const explained = this.seeds.includes(address) ? error : this.blameRoute(address, error);
    if (!this.answered.has(address)) this.strangers.set(explained, address);
    return explained;
  }

  /**
   * Whether to stop trying before the call's own time is up, because `error` came from an address that has never
   * answered. A patient call does so only if the user has set a limit.
   */
  isHopeless(error: GantryError, triedMs: number, patient: boolean): boolean {
    const address = this.strangers.get(error);
    if (address === undefined) return false;
    const isSeed = this.seeds.includes(address);
    if (isSeed && this.answered.size > 0) return false;
    const defaultMs = patient ? Infinity : isSeed ? CONNECT_TIMEOUT_MS : ROUTED_CONNECT_TIMEOUT_MS;
    return triedMs >= (this.options.connectTimeoutMs ?? defaultMs);
  }

  /** A unary call that any server takes. With `shard`, its first try goes to that shard's leader. */
  async call<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    request: MessageInitShape<Input>,
    effect: Effect,
    options: CallOptions = {},
    shard?: number,
  ): Promise<MessageShape<Output>> {
    checkFields("the call's options", options, CALL_RULES);
    const { signal, timeoutMs = this.timeoutMs } = options;
    const bytes = encode(method.input, request);
    const startMs = performance.now();
    const leftMs = (): number => startMs + timeoutMs - performance.now();
    let outcomeUnknown = false;
    for (let failures = 0; ; failures++) {
      if (this.closed) throw withOutcome(closedError("client"), outcomeUnknown);
      if (signal?.aborted) throw withOutcome(cancelledError(signal), outcomeUnknown);
      let channel: Channel | undefined;
      try {
        if (this.answered.size === 0) await this.greet(leftMs(), signal);
        const leader = this.direct && shard !== undefined && failures === 0 ? this.routes.leaderOf(shard) : undefined;
        channel = this.channelTo(leader ?? this.entry);
        const response = await channel.unaryRaw(method, bytes, { timeoutMs: Math.max(1, leftMs()), signal });
        this.noteAnswer(channel);
        return decode(method.output, response);
      } catch (caught) {
        const error = channel ? this.noteFailure(channel, GantryError.from(caught)) : GantryError.from(caught);
        outcomeUnknown ||= channel !== undefined && effect !== "read" && error.outcomeUnknown;
        const mayRepeat = isTransient(error) && !(outcomeUnknown && effect === "once");
        const hopeless = !channel && this.isHopeless(error, performance.now() - startMs, false);
        if (mayRepeat && !hopeless && leftMs() > 0) await backOff(failures, signal, this.signal);
        if (!mayRepeat || hopeless || leftMs() <= 0) throw withOutcome(error, outcomeUnknown);
      }
    }
  }

  close(): void {
    this.closed = true;
    this.lifetime.abort();
    for (const channel of this.channels.values()) channel.close();
  }

  /** Finds a server that answers, so that a call with a long timeout is not spent on an address that never will. */
  private async greet(timeoutMs: number, signal: AbortSignal | undefined): Promise<void> {
    const greeting = this.routes.fetchShards();
    if (!(await within(greeting, timeoutMs, signal))) {
      throw signal?.aborted ? cancelledError(signal) : this.silence();
    }
    await greeting.catch((error: GantryError): void => {
      // A refusal is an answer too, and the call itself will get its own.
      if (isTransient(error)) throw error;
    });
  }

  /** The error for a wait that ended with no other to show. */
  silence(address: string = this.entry): GantryError {
    const error = new GantryError("TIMEOUT", `The server at ${address} did not answer in time.`, {
      hint: "Check the address and that the server is not overloaded, or allow more time.",
      retryable: true,
    });
    return this.seeds.includes(address) ? error : this.blameRoute(address, error);
  }

  /** Asks each server once at most. */
  private async lookUp<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    request: MessageInitShape<Input>,
  ): Promise<Answer<MessageShape<Output>>> {
    const others = this.entries().filter((address: string): boolean => address !== this.entry);
    const timeoutMs = others.length > 0 ? LOOKUP_TIMEOUT_MS.oneOfMany : LOOKUP_TIMEOUT_MS.alone;
    let firstError: GantryError | undefined;
    for (const address of [this.entry, ...others]) {
      const channel = this.channelTo(address);
      try {
        const value = await channel.unary(method, request, { timeoutMs });
        this.noteAnswer(channel);
        this.entry = address;
        return { value, dialled: address };
      } catch (caught) {
        const error = this.noteFailure(channel, withOutcome(GantryError.from(caught), false));
        if (!isTransient(error)) throw error;
        firstError ??= error;
      }
    }
    throw firstError;
  }

  /** Brokers answer for the name server too, so a client that was given one address outlives that server. */
  private entries(): string[] {
    return [...new Set([...this.seeds, ...(this.direct ? this.routes.brokerAddresses() : [])])];
  }

  private channelTo(address: string): Channel {
    if (this.closed) throw closedError("client");
    let channel = this.channels.get(address);
    if (!channel) {
      channel = openChannel(address, { token: this.options.token });
      this.channels.set(address, channel);
    }
    return channel;
  }

  private blameRoute(address: string, { code, outcomeUnknown }: GantryError): GantryError {
    const broker = `Broker ${quote(this.routes.brokerAt(address) ?? "")}`;
    const hint = this.answered.has(address)
      ? "Check that it is running."
      : "Check that it is running and that its --advertise is an address that clients can reach, or connect with { direct: false }.";
    return new GantryError(code, `${broker} does not answer at ${address}.`, { hint, retryable: true, outcomeUnknown });
  }
}
