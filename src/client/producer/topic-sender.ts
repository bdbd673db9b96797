/**
 * Routes one producer's sends to one topic. Sends reach their lanes in call order. When a send fails, the later pending
 * sends with its order key fail too, and each error says whether its own message may be stored.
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
import { ignore, within } from "../waiting.js";
import { noSuchQueue } from "../../common/model/names.js";

const ROUTE_REFRESH_TICKS = 10;
const IDLE_TICKS = 30;
/** A sweep visits every pending send, so deadlines that are close together share one. */
const SWEEP_GAP_MS_MIN = 10;
const DRAIN_POLL_MS = 10;

/** Says why a send must fail now, if it must. */
type ErrorOfSend = (send: PendingSend, lane: SendLane | undefined) => GantryError | undefined;

/** One producer's sends to one topic: picks each one's lane, and fails those that cannot wait any longer. */
export class TopicSender implements LaneOwner {
  /** While the route is unknown or in question, new sends wait in call order and no new frame leaves. */
  holding: boolean = false;
  /** Order keys of sends that were refused at the call, until the caller can have seen that. */
  readonly justFailed: Map<string, GantryError> = new Map();
  private readonly lanes: Map<number, SendLane> = new Map();
  private readonly waitingArena: Arena;
  private readonly lifetime: AbortController = new AbortController();
  private readonly unwatch: () => void;
  private route: TopicRoute | undefined;
  private queueLanes: SendLane[] = [];
  private nextQueue: number = Math.floor(Math.random() * 1024);
  private waiting: PendingSend[] = [];
  private refusals: PendingSend[] = [];
  private routeError: GantryError | undefined;
  private deadlineTimer: Timer | undefined;
  private nextDeadlineMs: number = Infinity;
  private ticks: number = 0;
  private idleTicks: number = 0;

  constructor(
    readonly connection: Connection,
    readonly ledger: SendLedger,
    private readonly topic: string,
    readonly head: Buffer,
  ) {
    this.waitingArena = new Arena(ledger.spares);
    this.unwatch = connection.onRouteChange((): void => {
      for (const lane of this.lanes.values()) lane.followLeader();
    });
  }

  /** Copies the message that `encoder` has loaded, and picks its lane. Pass both to `add` in the same tick. */
  encode(send: PendingSend, encoder: MessageEncoder): SendLane | undefined {
    send.orderKey = encoder.orderKey;
    send.mayBeRefused = encoder.mayBeRefused;
    send.keyHash = encoder.keyHash;
    send.queue = encoder.queue;
    const lane = this.holding ? undefined : this.laneOf(send);
    const arena = lane ? lane.arena : this.waitingArena;
    send.start = arena.reserve(encoder.entryBytes);
    send.end = send.start + encoder.entryBytes;
    send.slab = arena.slab;
    encoder.write(send.slab.bytes, send.start);
    return lane;
  }

  add(send: PendingSend, lane: SendLane | undefined): void {
    this.ledger.open(send);
    this.idleTicks = 0;
    if (send.deadlineMs < this.nextDeadlineMs) this.expireAt(send.deadlineMs);
    if (lane && !this.holding) return lane.add(send);
    this.waiting.push(send);
    this.hold();
  }

  refused(sends: readonly PendingSend[]): void {
    this.refusals.push(...sends);
    this.hold();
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

  refreshRoute(): void {
    if (this.holding) return;
    this.connection.routes.fetch(this.topic, false).then((route: TopicRoute): void => {
      if (this.lifetime.signal.aborted) return;
      if (route.topicId !== this.route?.topicId) this.hold();
      else if (!this.holding) this.adopt(route);
    }, ignore);
  }

  /** Once a second. Returns false once it has been idle for long enough to be closed. */
  tick(): boolean {
    for (const lane of this.lanes.values()) lane.tick();
    if (++this.ticks % ROUTE_REFRESH_TICKS === 0) this.refreshRoute();
    const isIdle = !this.holding && this.everyLane((lane: SendLane): boolean => lane.isEmpty);
    this.idleTicks = isIdle ? this.idleTicks + 1 : 0;
    return this.idleTicks < IDLE_TICKS;
  }

  close(error: GantryError): void {
    this.sweep((): GantryError => error, true);
    this.lifetime.abort();
    this.unwatch();
    this.deadlineTimer?.cancel();
    for (const lane of this.lanes.values()) lane.close();
  }

  private everyLane(holds: (lane: SendLane) => boolean): boolean {
    return [...this.lanes.values()].every(holds);
  }

  /** Undefined if the route is unknown, or has no such queue. */
  private laneOf({ keyHash, queue }: PendingSend): SendLane | undefined {
    const { route, queueLanes } = this;
    if (!route) return undefined;
    if (keyHash >= 0) return queueLanes[keyHash % route.keyQueues];
    if (queue >= 0) return queueLanes[queue];
    this.nextQueue = (this.nextQueue + 1) % queueLanes.length;
    const lane = queueLanes[this.nextQueue]!;
    if (lane.lastError) for (const other of this.lanes.values()) if (!other.lastError) return other;
    return lane;
  }

  private adopt(route: TopicRoute): void {
    this.route = route;
    for (const [shard, lane] of this.lanes) {
      if (route.shards.includes(shard)) continue;
      lane.close();
      this.lanes.delete(shard);
    }
    for (const shard of route.shards) if (!this.lanes.has(shard)) this.lanes.set(shard, new SendLane(this, shard));
    this.queueLanes = route.queueShards.map((shard: number): SendLane => this.lanes.get(shard)!);
  }

  private hold(): void {
    if (this.holding) return;
    this.holding = true;
    void this.resolveRoute();
  }

  /** A refusal may only mean that the topic was deleted and made again, with its queues elsewhere. */
  private async resolveRoute(): Promise<void> {
    const { signal } = this.lifetime;
    const route = await this.fetchRoute();
    if (route && route.topicId !== this.route?.topicId) {
      while (!signal.aborted && !this.everyLane((lane: SendLane): boolean => !lane.hasPendingFrames)) {
        await within(undefined, DRAIN_POLL_MS, signal);
      }
      const unsent = [...this.lanes.values()].flatMap((lane: SendLane): PendingSend[] => lane.takeUnsent());
      for (const send of this.refusals) send.refusal = undefined;
      this.waiting = this.refusals.concat(unsent, this.waiting);
      this.refusals = [];
    }
    if (signal.aborted) return;
    if (route) this.adopt(route);
    if (this.refusals.length > 0) this.sweep((send: PendingSend) => send.refusal, true);
    this.holding = false;
    for (const send of this.waiting.filter(isPending)) {
      const lane = this.laneOf(send);
      if (lane) lane.add(send);
      else
        this.ledger.fail(
          send,
          this.route ? noSuchQueue(this.topic, send.queue, this.queueLanes.length) : this.routeError!,
        );
    }
    this.waiting = [];
    for (const lane of this.lanes.values()) lane.wake();
  }

  /** The newest route available. If there is none, `routeError` says why. */
  private async fetchRoute(): Promise<TopicRoute | undefined> {
    const { routes } = this.connection;
    const known = (): TopicRoute | undefined => this.route ?? routes.cached(this.topic);
    const shouldRetry = (error: GantryError, elapsedMs: number): boolean => {
      this.routeError = error;
      if (!isTransient(error) || known() || this.waiting.length === 0) return false;
      return !this.connection.shouldGiveUp(error, elapsedMs, true);
    };
    try {
      const route = await retry(() => routes.fetch(this.topic, true), { shouldRetry, signals: [this.lifetime.signal] });
      this.routeError = undefined;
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
    const errors = new Map<SendLane | undefined, GantryError>();
    let nextMs = Infinity;
    this.sweep((send: PendingSend, lane: SendLane | undefined): GantryError | undefined => {
      if (send.deadlineMs > nowMs) return void (nextMs = Math.min(nextMs, send.deadlineMs));
      if (!errors.has(lane)) {
        errors.set(
          lane,
          (lane ? lane.lastError : this.routeError) ?? this.connection.timeoutError(lane?.channel?.address),
        );
      }
      return send.refusal ?? errors.get(lane);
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
      const cause = failedKeys.get(orderKey);
      let error = cause && !ownErrorFirst ? undefined : errorOf(send, lane);
      if (cause && !error) {
        if (!followerErrors.has(orderKey)) followerErrors.set(orderKey, earlierSendFailed(orderKey, cause));
        error = followerErrors.get(orderKey);
      }
      if (!error) return;
      if (!cause && orderKey !== "") failedKeys.set(orderKey, error);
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
