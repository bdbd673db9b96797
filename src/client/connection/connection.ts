/**
 * The SDK's link to a server or a cluster. It chooses the server for each call, and retries the call through restarts
 * and failovers. A call whose effect is "once" is never sent again after a try with an unknown outcome, and an error's
 * `outcomeUnknown` covers all of its tries.
 */
import { setMaxListeners } from "node:events";
import type { DescMessage, DescMethod, DescMethodUnary, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import { NameServer } from "../../../gen/gantry/v1/name_server_pb.js";
import { GantryError, quote, withOutcome } from "../../common/model/errors.js";
import { effectOf } from "../../common/model/method-rules.js";
import { type KnownBroker, RouteCache } from "../../common/rpc/client/route-cache.js";
import { type Channel, checkTokenIsSafe } from "../../common/rpc/client/channel.js";
import { encode, decode } from "../../common/rpc/codec.js";
import { mayCarrySecrets } from "../../common/rpc/plaintext.js";
import { checkFields } from "../../common/model/check.js";
import { CALL_RULES } from "../options.js";
import { ClusterWatch } from "./cluster-watch.js";
import { cancelledError, closedError, isTransient, neverLeft } from "./failures.js";
import { retry } from "./retry.js";
import { Servers } from "./servers.js";
import { clientTls } from "./tls.js";
import type { CallOptions, ConnectOptions } from "../types.js";
import { within } from "../waiting.js";

const TIMEOUT_MS = 30_000;
const CONNECT_TIMEOUT_MS = 2000;
/** Outlasts the replacement of a leader that has died or frozen. */
export const FAILOVER_MS = 6000;
/** In place of a shard, for a stream that any broker takes. */
export const ANY_SHARD: number = -1;
/** A call that takes this long starts to ask whether its server is frozen. */
const STALL_MS = 500;
/** Routes are polled for new queues, and more often where the server that pushes them may itself be a frozen leader. */
const ROUTE_POLL_MS = { usual: 5000, unsure: 1500 };

/** The channels of one client, the routes that say which to use, and calls that are retried through an outage. */
export class Connection {
  readonly routes: RouteCache;
  readonly direct: boolean;
  readonly timeoutMs: number;
  closed: boolean = false;
  private readonly servers: Servers;
  private readonly watch: ClusterWatch;
  private readonly listeners: Set<() => void> = new Set();
  private readonly lifetime: AbortController = new AbortController();
  /** For each error from a server that has never answered, the address of that server. */
  private readonly neverAnswered: WeakMap<GantryError, string> = new WeakMap();
  private isNotifyPending: boolean = false;

  constructor(
    private readonly bootstrap: readonly string[],
    private readonly options: ConnectOptions,
  ) {
    this.direct = options.direct ?? true;
    this.timeoutMs = options.timeoutMs ?? TIMEOUT_MS;
    setMaxListeners(0, this.lifetime.signal);
    const credentials = { token: options.token, tls: clientTls(options.tls), allowPlaintext: options.allowPlaintext };
    for (const address of bootstrap) checkTokenIsSafe(address, credentials);
    const isDialable = (address: string): boolean => !credentials.token || mayCarrySecrets(address, credentials);
    this.servers = new Servers(bootstrap, credentials, {
      discovered: (): string[] => (this.direct ? this.routes.brokerAddresses().filter(isDialable) : []),
      isDown: (address: string): boolean => this.direct && this.routes.brokerAt(address)?.live === false,
      noteFailure: (channel: Channel, error: GantryError): GantryError => this.noteFailure(channel, error),
      changed: (): void => this.notifyListeners(),
    });
    this.routes = new RouteCache({
      getRoute: async (topic: string, create: boolean) => {
        const { value, dialled } = await this.servers.lookUp(NameServer.method.getRoute, { topic, create });
        return { value: value.route!, dialled };
      },
      describeCluster: () => this.servers.lookUp(NameServer.method.describeCluster, {}),
      changed: (): void => this.notifyListeners(),
    });
    this.watch = new ClusterWatch(this, this.servers);
  }

  /** Aborts when the client has closed. */
  get signal(): AbortSignal {
    return this.lifetime.signal;
  }

  get routePollMs(): number {
    const hasChoice = this.direct ? this.routes.brokerCount > 1 : this.bootstrap.length > 1;
    return hasChoice && !this.watch.hearsNameServer ? ROUTE_POLL_MS.unsure : ROUTE_POLL_MS.usual;
  }

  /** Calls `listener` whenever `hasMoved` may have a new answer. Returns the function that ends that. */
  onRouteChange(listener: () => void): () => void {
    this.listeners.add(listener);
    this.reviewWatch();
    return (): void => {
      this.listeners.delete(listener);
      this.reviewWatch();
    };
  }

  /** Where calls for a shard go, as far as that is known. */
  addressOf(shard?: number): string {
    return (this.direct && shard !== undefined ? this.routes.leaderOf(shard) : undefined) ?? this.servers.entry;
  }

  /** Throws a transient error if the shard has no leader. */
  channelFor(shard: number): Channel {
    if (shard === ANY_SHARD) return this.servers.channelTo(this.anyBroker());
    const address = this.direct ? this.routes.leaderOf(shard) : this.servers.entry;
    if (address === undefined) throw this.routes.noLeader(shard);
    return this.servers.channelTo(address);
  }

  /** The named broker, or with `true` any follower, if it has an in-sync replica of the shard. */
  replicaFor(shard: number, preferred: string | true): Channel | undefined {
    if (!this.direct) return this.channelFor(shard);
    const leader = this.routes.leaderOf(shard);
    const suits = ({ name, address }: KnownBroker): boolean =>
      preferred === true ? address !== leader : name === preferred;
    const replicas = this.routes.replicasOf(shard).filter(suits);
    const replica = replicas[Math.floor(Math.random() * replicas.length)];
    return replica && this.servers.channelTo(replica.address);
  }

  /** Whether calls for the shard should now go elsewhere than to `channel`. */
  hasMoved(shard: number, { address }: Channel): boolean {
    if (shard === ANY_SHARD)
      return this.servers.isAbandoned(address) || (this.direct && this.routes.brokerAt(address)?.live === false);
    return this.direct ? (this.routes.leaderOf(shard) ?? address) !== address : this.servers.isAbandoned(address);
  }

  /** The same, for a channel that `replicaFor` gave. */
  hasReplicaMoved(shard: number, channel: Channel): boolean {
    const isReplica = this.routes.replicasOf(shard).some(({ address }: KnownBroker) => address === channel.address);
    return !(this.direct && isReplica) && this.hasMoved(shard, channel);
  }

  noteAnswer(channel: Channel): void {
    this.servers.noteAnswer(channel.address);
  }

  /** An answer on this channel is overdue. */
  noteStall(channel: Channel): void {
    this.servers.suspect(channel.address);
  }

  /** Moves away from a server that failed, and returns the error as the user should see it. */
  noteFailure({ address }: Channel, error: GantryError): GantryError {
    if (!isTransient(error)) return error;
    this.servers.leave(address);
    if (!neverLeft(error) && error.code !== "TIMEOUT") return error;
    if (neverLeft(error)) this.routes.markUnreachable(address);
    const explained = this.explain(address, error);
    if (!this.servers.answered.has(address)) this.neverAnswered.set(explained, address);
    return explained;
  }

  /**
   * Whether to stop trying before the call's own time is up, because `error` came from an address that has never
   * answered. A call that `waitsForServer`, such as a send, stops early only if the user has set `connectTimeoutMs`.
   */
  shouldGiveUp(error: GantryError, triedMs: number, waitsForServer: boolean): boolean {
    const address = this.neverAnswered.get(error);
    if (address === undefined) return false;
    const isBootstrap = this.bootstrap.includes(address);
    if (isBootstrap && this.servers.answered.size > 0) return false;
    if (triedMs < FAILOVER_MS && this.routes.mayFailOver(address)) return false;
    const defaultMs = waitsForServer ? Infinity : isBootstrap ? CONNECT_TIMEOUT_MS : FAILOVER_MS;
    return triedMs >= (this.options.connectTimeoutMs ?? defaultMs);
  }

  /**
   * A unary call that any server takes. With `shard`, it goes to that shard's leader unless that has just failed it.
   */
  async call<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    request: MessageInitShape<Input>,
    options: CallOptions = {},
    shard?: number,
    onOutcomeUnknown?: () => void,
  ): Promise<MessageShape<Output>> {
    checkFields("the call's options", options, CALL_RULES);
    const { signal, timeoutMs = this.timeoutMs } = options;
    const { servers } = this;
    const effect = effectOf(method, request);
    const bytes = encode(method.input, request);
    const deadlineMs = performance.now() + timeoutMs;
    const leftMs = (): number => deadlineMs - performance.now();
    const abortError = (): GantryError | undefined =>
      this.closed ? closedError("client") : signal?.aborted ? cancelledError(signal) : undefined;
    let outcomeUnknown = false;
    /** The channel of the latest try. Undefined if that try found no server to call. */
    let channel: Channel | undefined;
    const attempt = async (): Promise<MessageShape<Output>> => {
      const failedAt = channel?.address;
      channel = undefined;
      if (servers.answered.size === 0) await this.probe(leftMs(), signal);
      const leader = this.direct && shard !== undefined ? this.routes.leaderOf(shard) : undefined;
      channel = servers.channelTo(leader === undefined || leader === failedAt ? servers.entry : leader);
      const limits = { timeoutMs: Math.max(1, leftMs()), signal };
      try {
        const response = await (effect === "once" || servers.all().length === 1
          ? channel.unaryRaw(method, bytes, limits)
          : this.callUnlessFrozen(channel, method, bytes, limits, shard));
        this.noteAnswer(channel);
        return decode(method.output, response);
      } catch (caught) {
        const error = this.noteFailure(channel, GantryError.from(caught));
        outcomeUnknown ||= effect !== "read" && error.outcomeUnknown;
        if (outcomeUnknown) onOutcomeUnknown?.();
        throw error;
      }
    };
    const mayRepeat = (error: GantryError): boolean => isTransient(error) && !(outcomeUnknown && effect === "once");
    const shouldRetry = (error: GantryError, elapsedMs: number): boolean =>
      mayRepeat(error) && (channel !== undefined || !this.shouldGiveUp(error, elapsedMs, false));
    const aborted = abortError();
    if (aborted) throw aborted;
    try {
      return await retry(attempt, { shouldRetry, timeoutMs, signals: [signal, this.signal] });
    } catch (caught) {
      const error = GantryError.from(caught);
      throw withOutcome((mayRepeat(error) ? abortError() : undefined) ?? error, outcomeUnknown);
    }
  }

  close(): void {
    this.closed = true;
    this.lifetime.abort();
    this.reviewWatch();
    this.servers.close();
  }

  /** The error for a wait that timed out without any other failure. */
  timeoutError(address: string = this.servers.entry): GantryError {
    const error = new GantryError("TIMEOUT", `The server at ${address} did not answer in time.`, {
      hint: "Check the address and that the server is not overloaded, or allow more time.",
      retryable: true,
    });
    return this.explain(address, error);
  }

  /** A name server could take the stream too, but would have to forward all of it. */
  private anyBroker(): string {
    const { entry } = this.servers;
    const brokers = this.direct ? this.routes.brokerAddresses().filter((one) => !this.servers.isSuspect(one)) : [];
    return brokers.includes(entry) ? entry : (brokers[Math.floor(Math.random() * brokers.length)] ?? entry);
  }

  /** One try, which fails early if its server is found silent or its shard gets another leader. */
  private async callUnlessFrozen(
    channel: Channel,
    method: DescMethod,
    bytes: Buffer,
    { timeoutMs, signal }: CallOptions,
    shard: number | undefined,
  ): Promise<Buffer> {
    const leaderNow = (): string | undefined => (shard === undefined ? undefined : this.routes.leaderOf(shard));
    const leader = leaderNow();
    const ending = new AbortController();
    const end = (): void => ending.abort();
    const review = (): void => {
      // A leader that is only slow is still the one to wait for.
      if (leader === channel.address ? leaderNow() !== leader : this.servers.isAbandoned(channel.address)) end();
    };
    let unwatch: (() => void) | undefined;
    const timer = setInterval((): void => {
      this.noteStall(channel);
      unwatch ??= this.onRouteChange(review);
      review();
    }, STALL_MS);
    signal?.addEventListener("abort", end);
    try {
      return await channel.unaryRaw(method, bytes, { timeoutMs, signal: ending.signal });
    } catch (caught) {
      throw ending.signal.aborted && !signal?.aborted ? withOutcome(this.timeoutError(channel.address), true) : caught;
    } finally {
      clearInterval(timer);
      unwatch?.();
      signal?.removeEventListener("abort", end);
    }
  }

  /** Finds a server that answers, so that a call with a long timeout is not spent on an address that never will. */
  private async probe(timeoutMs: number, signal: AbortSignal | undefined): Promise<void> {
    const lookup = this.routes.fetchShards();
    if (!(await within(lookup, timeoutMs, signal))) {
      throw signal?.aborted ? cancelledError(signal) : this.timeoutError();
    }
    await lookup.catch((error: GantryError): void => {
      // A refusal shows that the server answers. The call itself will be refused in the same way.
      if (isTransient(error)) throw error;
    });
  }

  /** Calls the listeners in a microtask, never from inside the code that changed the routes. */
  private notifyListeners(): void {
    if (this.isNotifyPending) return;
    this.isNotifyPending = true;
    queueMicrotask((): void => {
      this.isNotifyPending = false;
      this.reviewWatch();
      if (!this.closed) for (const listener of this.listeners) listener();
    });
  }

  private reviewWatch(): void {
    this.watch.review(!this.closed && this.direct && this.listeners.size > 0 && this.routes.brokerCount > 1);
  }

  /** Rewords the error to name the broker at `address`, unless that is the only server that the user knows. */
  private explain(address: string, error: GantryError): GantryError {
    const broker = this.direct ? this.routes.brokerAt(address) : undefined;
    const isBootstrap = this.bootstrap.includes(address);
    if (!broker || error.unreachable === "tls" || (isBootstrap && this.servers.all().length === 1)) return error;
    const isWrongAddress = broker.live && !isBootstrap && !this.servers.answered.has(address);
    const hint = isWrongAddress
      ? "Check that it is running and that its --advertise is an address that clients can reach, or connect with { direct: false }."
      : "Check that it is running, with: gantry cluster status";
    return new GantryError(error.code, `Broker ${quote(broker.name)} does not answer at ${address}.`, {
      hint,
      retryable: true,
      outcomeUnknown: error.outcomeUnknown,
    });
  }
}
