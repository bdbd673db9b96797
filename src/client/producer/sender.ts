/**
 * Routes a producer's sends to one topic, or to several that share their lanes. A lane is the stream to one shard, and
 * sends reach it in call order. When a send fails, the later pending sends with its order key fail too, and each error
 * says whether its own message may be stored.
 */
import { systemClock, type Timer } from "../../common/util/clock.js";
import { GantryError, withOutcome } from "../../common/model/errors.js";
import { earlierSendFailed } from "../../common/model/messages/key-order.js";
import type { TopicRoute } from "../../common/rpc/client/route-cache.js";
import type { Connection } from "../connection/connection.js";
import { cancelledError, isTransient } from "../connection/failures.js";
import { retry } from "../connection/retry.js";
import type { MessageEncoder } from "../../common/model/encoding/message-encoder.js";
import { Arena } from "./arena.js";
import { isPending, type PendingSend, type SendLedger } from "./pending-send.js";
import { type LaneOwner, SendLane } from "./send-lane.js";
import type { SendTopic } from "./send-topic.js";
import { ignore, within } from "../waiting.js";
import { noSuchQueue } from "../../common/model/names.js";

const ROUTE_REFRESH_TICKS = 10;
/** A sweep visits every pending send, so deadlines that are close together share one. */
const SWEEP_GAP_MS_MIN = 10;
const DRAIN_POLL_MS = 10;

/** Says why a send must fail now, if it must. */
type ErrorOfSend = (send: PendingSend, lane: SendLane | undefined) => GantryError | undefined;

/** Picks each send's lane, and fails those that cannot wait any longer. */
export class Sender implements LaneOwner {
  /** While a route is unknown or in question, new sends wait in call order and no new frame leaves. */
  holding: boolean = false;
  private readonly topics: Map<string, SendTopic> = new Map();
  /** By shard. */
  private readonly lanes: Map<number, SendLane> = new Map();
  private readonly waitingArena: Arena;
  private readonly lifetime: AbortController = new AbortController();
  private readonly unwatch: () => void;
  /** The topics whose routes it is holding for. */
  private readonly questioned: Set<SendTopic> = new Set();
  private waiting: PendingSend[] = [];
  private refusals: PendingSend[] = [];
  private deadlineTimer: Timer | undefined;
  private nextDeadlineMs: number = Infinity;
  private ticks: number = 0;

  /** `routed` is called once its topic's first route is known, before anything is sent. It may remove the topic. */
  constructor(
    readonly connection: Connection,
    readonly ledger: SendLedger,
    private readonly routed: () => void,
  ) {
    this.waitingArena = new Arena(ledger.spares);
    this.unwatch = connection.onRouteChange((): void => {
      for (const lane of this.lanes.values()) lane.followLeader();
    });
  }

  get topicCount(): number {
    return this.topics.size;
  }

  addTopic(topic: SendTopic): void {
    this.topics.set(topic.name, topic);
    if (topic.route) this.adopt(topic, topic.route);
  }

  /** For a topic that has no send in a lane. Returns those that wait for its first route. */
  removeTopic(topic: SendTopic): PendingSend[] {
    this.topics.delete(topic.name);
    return this.topics.size === 0 ? this.waiting.splice(0).filter(isPending) : [];
  }

  /** Copies the message that `encoder` has loaded, and picks its lane. Pass both to `add` in the same tick. */
  encode(send: PendingSend, encoder: MessageEncoder): SendLane | undefined {
    send.orderKey = encoder.orderKey;
    send.mayBeRefused = encoder.mayBeRefused;
    send.keyHash = encoder.keyHash;
    send.queue = encoder.queue;
    const lane = this.laneOf(send);
    const arena = lane ? lane.arena : this.waitingArena;
    send.start = arena.reserve(encoder.entryBytes);
    send.end = send.start + encoder.entryBytes;
    send.slab = arena.slab;
    encoder.write(send.slab.bytes, send.start);
    return lane;
  }

  add(send: PendingSend, lane: SendLane | undefined = this.laneOf(send)): void {
    send.topic.idleTicks = 0;
    if (send.deadlineMs < this.nextDeadlineMs) this.expireAt(send.deadlineMs);
    if (lane && !this.holding) return lane.add(send);
    this.waiting.push(send);
    if (!lane) this.hold(send.topic);
  }

  refused(sends: readonly PendingSend[]): void {
    this.refusals.push(...sends);
    for (const { topic } of sends) {
      topic.mayShare = false;
      this.hold(topic);
    }
  }

  failed(sends: readonly PendingSend[], error: GantryError): void {
    const chosen = new Set(sends);
    this.sweep((send: PendingSend) => (chosen.has(send) ? error : undefined), true);
  }

  failAborted(): void {
    const errors = new Map<AbortSignal, GantryError>();
    this.sweep(({ signal }: PendingSend): GantryError | undefined => {
      if (!signal?.aborted) return undefined;
      if (!errors.has(signal)) errors.set(signal, cancelledError(signal));
      return errors.get(signal);
    }, false);
  }

  /** Any topic on the shard will do. It is picked at random, since one may have been deleted. */
  refreshRoute(shard: number, name?: string): void {
    const topics = [...this.topics.values()].filter((topic) =>
      name === undefined ? topic.route?.shards.includes(shard) : topic.name === name,
    );
    if (topics.length > 0) this.refresh(topics[Math.floor(Math.random() * topics.length)]!);
  }

  /** Once a second. */
  tick(): void {
    for (const lane of this.lanes.values()) lane.tick();
    let turn = ++this.ticks;
    for (const topic of this.topics.values()) if (turn++ % ROUTE_REFRESH_TICKS === 0) this.refresh(topic);
  }

  close(error: GantryError): void {
    this.sweep((): GantryError => error, true);
    this.lifetime.abort();
    this.unwatch();
    this.deadlineTimer?.cancel();
    for (const lane of this.lanes.values()) lane.close();
  }

  private refresh(topic: SendTopic): void {
    if (this.holding) return;
    this.connection.routes.fetch(topic.name, false).then((route: TopicRoute): void => {
      if (this.lifetime.signal.aborted || this.topics.get(topic.name) !== topic) return;
      if (route.topicId !== topic.route?.topicId) this.hold(topic);
      else if (!this.holding) this.adopt(topic, route);
    }, ignore);
  }

  /** Undefined if the route is unknown, or has no such queue. */
  private laneOf({ topic, keyHash, queue }: PendingSend): SendLane | undefined {
    const { route } = topic;
    if (!route) return undefined;
    const { queueShards } = route;
    if (keyHash >= 0) return this.lanes.get(queueShards[keyHash % route.keyQueues]!);
    if (queue >= 0) return queue < queueShards.length ? this.lanes.get(queueShards[queue]!) : undefined;
    if (++topic.nextQueue >= queueShards.length) topic.nextQueue %= queueShards.length;
    const lane = this.lanes.get(queueShards[topic.nextQueue]!)!;
    if (!lane.lastError) return lane;
    for (const shard of route.shards) if (!this.lanes.get(shard)!.lastError) return this.lanes.get(shard);
    return lane;
  }

  private adopt(topic: SendTopic, route: TopicRoute): void {
    topic.route = route;
    for (const shard of route.shards) if (!this.lanes.has(shard)) this.lanes.set(shard, new SendLane(this, shard));
  }

  private closeUnusedLanes(): void {
    const used = new Set([...this.topics.values()].flatMap(({ route }: SendTopic) => route?.shards ?? []));
    for (const [shard, lane] of this.lanes) {
      if (used.has(shard)) continue;
      lane.close();
      this.lanes.delete(shard);
    }
  }

  private hold(topic: SendTopic): void {
    this.questioned.add(topic);
    if (this.holding) return;
    this.holding = true;
    void this.resolveRoutes();
  }

  /** A refusal may only mean that the topic was deleted and made again, with its queues elsewhere. */
  private async resolveRoutes(): Promise<void> {
    const { signal } = this.lifetime;
    const routes = new Map<SendTopic, TopicRoute | undefined>();
    const isNew = (topic: SendTopic): boolean => (routes.get(topic) ?? topic.route)?.topicId !== topic.route?.topicId;
    const hasPendingFrames = (): boolean => [...this.lanes.values()].some((lane: SendLane) => lane.hasPendingFrames);
    while (!signal.aborted) {
      const unasked = [...this.questioned].filter((topic: SendTopic): boolean => !routes.has(topic));
      if (unasked.length > 0)
        await Promise.all(unasked.map(async (topic) => routes.set(topic, await this.fetchRoute(topic))));
      else if ([...this.questioned].some(isNew) && hasPendingFrames()) await within(undefined, DRAIN_POLL_MS, signal);
      else return this.resume(routes, new Set([...this.questioned].filter(isNew)));
    }
  }

  /** The sends of the `renewed` topics are routed afresh, also those that were refused. */
  private resume(routes: ReadonlyMap<SendTopic, TopicRoute | undefined>, renewed: ReadonlySet<SendTopic>): void {
    const isFirst = [...renewed].some(({ route }: SendTopic): boolean => !route);
    for (const [topic, route] of routes) if (route) this.adopt(topic, route);
    if (renewed.size > 0) {
      const again = this.refusals.filter(({ topic }: PendingSend): boolean => renewed.has(topic));
      for (const send of again) send.refusal = undefined;
      const unsent = [...this.lanes.values()].flatMap((lane: SendLane): PendingSend[] => lane.takeUnsent());
      this.waiting = again.concat(unsent, this.waiting);
      this.refusals = this.refusals.filter(({ refusal }: PendingSend): boolean => refusal !== undefined);
      this.closeUnusedLanes();
    }
    if (this.refusals.length > 0) this.sweep((send: PendingSend) => send.refusal, true);
    this.questioned.clear();
    this.holding = false;
    if (isFirst) this.routed();
    if (this.lifetime.signal.aborted) return;
    for (const send of this.waiting.splice(0).filter(isPending)) {
      const { name, route, routeError } = send.topic;
      const lane = this.laneOf(send);
      if (lane) lane.add(send);
      else this.ledger.fail(send, route ? noSuchQueue(name, send.queue, route.queueShards.length) : routeError!);
    }
    for (const lane of this.lanes.values()) lane.wake();
  }

  /** The newest route available. If there is none, the topic's `routeError` says why. */
  private async fetchRoute(topic: SendTopic): Promise<TopicRoute | undefined> {
    const { routes } = this.connection;
    const known = (): TopicRoute | undefined => topic.route ?? routes.cached(topic.name);
    const shouldRetry = (error: GantryError, elapsedMs: number): boolean => {
      topic.routeError = error;
      if (!isTransient(error) || known() || this.waiting.length === 0) return false;
      return !this.connection.shouldGiveUp(error, elapsedMs, true);
    };
    try {
      const route = await retry(() => routes.fetch(topic.name, true), { shouldRetry, signals: [this.lifetime.signal] });
      topic.routeError = undefined;
      return route;
    } catch (caught) {
      return isTransient(GantryError.from(caught)) ? known() : undefined;
    }
  }

  private expireAt(deadlineMs: number): void {
    this.deadlineTimer?.cancel();
    this.nextDeadlineMs = deadlineMs;
    const delayMs = Math.max(SWEEP_GAP_MS_MIN, deadlineMs - performance.now());
    this.deadlineTimer = systemClock.after(delayMs, (): void => this.expire());
  }

  private expire(): void {
    const nowMs = performance.now();
    const errors = new Map<SendLane | SendTopic, GantryError>();
    let nextMs = Infinity;
    this.sweep((send: PendingSend, lane: SendLane | undefined): GantryError | undefined => {
      if (send.deadlineMs > nowMs) return void (nextMs = Math.min(nextMs, send.deadlineMs));
      const place = lane ?? send.topic;
      if (!errors.has(place)) {
        const cause = lane ? lane.lastError : send.topic.routeError;
        errors.set(place, cause ?? this.connection.timeoutError(lane?.channel?.address));
      }
      return send.refusal ?? errors.get(place);
    }, false);
    this.nextDeadlineMs = Infinity;
    // However many are pending, sweeps take a small share of the time.
    if (nextMs < Infinity) this.expireAt(Math.max(nextMs, nowMs + 5 * (performance.now() - nowMs)));
  }

  /**
   * Fails the sends for which `errorOf` gives an error, and the later ones with the same order key. With
   * `ownErrorFirst`, a send that is both gets its own error. Each error says truthfully whether its own message may be
   * stored.
   */
  private sweep(errorOf: ErrorOfSend, ownErrorFirst: boolean): void {
    const failedKeys = new Map<string, GantryError>();
    const followerErrors = new Map<string, GantryError>();
    const withOtherOutcome = new Map<GantryError, GantryError>();
    const visit = (send: PendingSend, mayBeStored: boolean, lane?: SendLane): void => {
      if (send.settled) return;
      const { orderKey } = send;
      const keyInTopic = (): string => `${send.topic.name} ${orderKey}`;
      const cause = failedKeys.size > 0 && orderKey !== "" ? failedKeys.get(keyInTopic()) : undefined;
      let error = cause && !ownErrorFirst ? undefined : errorOf(send, lane);
      if (cause && !error) {
        if (!followerErrors.has(keyInTopic())) followerErrors.set(keyInTopic(), earlierSendFailed(orderKey, cause));
        error = followerErrors.get(keyInTopic());
      }
      if (!error) return;
      if (!cause && orderKey !== "") failedKeys.set(keyInTopic(), error);
      if (error.outcomeUnknown === mayBeStored) return this.ledger.fail(send, error);
      if (!withOtherOutcome.has(error)) withOtherOutcome.set(error, withOutcome(error, mayBeStored));
      this.ledger.fail(send, withOtherOutcome.get(error)!);
    };
    for (const send of this.refusals) visit(send, send.refusal!.outcomeUnknown);
    for (const lane of this.lanes.values()) {
      lane.visit((send: PendingSend, mayBeStored: boolean): void => visit(send, mayBeStored, lane));
    }
    for (const send of this.waiting) visit(send, false);
    this.refusals = this.refusals.filter(isPending);
    this.waiting = this.waiting.filter(isPending);
  }
}
