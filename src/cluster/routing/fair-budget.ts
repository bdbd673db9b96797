/**
 * One budget for a pull of many topics. A shard gets credit only once it has asked, so quiet topics cost nothing. Those
 * that ask are served by fair queueing: the topic that has had the fewest messages goes first, and one that was quiet
 * goes before all that have a backlog. Each shard paces its member as if it were alone, so the sum is paced here.
 */
import type { Amount, CreditReport, JoinOptions } from "../../common/model/shard-api.js";
import type { Clock } from "../../common/util/clock.js";
import { DueHeap } from "../../common/util/due-heap.js";
import { PullBudget, type RemoteShares, type Share } from "./pull-budget.js";
import type { ResponseStream } from "./response-stream.js";

/** The window is divided into at most this many portions, since a grant costs as much as a hundred messages. */
const PORTIONS_MAX = 32;
const WINDOW_MIN = 8;
const PACE_INTERVAL_MS = 50;

export class FairBudget extends PullBudget {
  /** By the stream of each topic: how many messages it has had, or would have if it had always had a backlog. */
  private readonly served: WeakMap<ResponseStream, number> = new WeakMap();
  /** The same figure for the topic whose turn came last. */
  private round: number = 0;
  private readonly turns: DueHeap<Share> = new DueHeap((share, turn) => this.turnOf.get(share) === turn);
  /** For each starved share. */
  private readonly turnOf: Map<Share, number> = new Map();
  private readonly supplied: Set<Share> = new Set();
  /** The shares that have credit or leases. */
  private readonly engaged: Set<Share> = new Set();
  private paceSinceMs: number = 0;
  private settledNow: number = 0;
  private settledBefore: number = 0;

  constructor(
    max: Amount,
    responses: ResponseStream,
    remoteShares: RemoteShares,
    private readonly demand: Pick<JoinOptions, "concurrency" | "minPrefetch">,
    private readonly clock: Clock,
  ) {
    super(max, responses, remoteShares);
  }

  override removeShare(share: Share): void {
    super.removeShare(share);
    this.turnOf.delete(share);
    this.supplied.delete(share);
    this.engaged.delete(share);
  }

  protected override account(share: Share, report: CreditReport): void {
    super.account(share, report);
    this.settledNow += report.refunded.messages;
    const served = (this.served.get(share.responses) ?? 0) + report.leased.messages;
    const turn = Math.max(served, this.round - 1);
    this.served.set(share.responses, turn);
    if (this.starved.has(share) && !this.turnOf.has(share)) {
      this.turnOf.set(share, turn);
      this.turns.push(turn, share);
    }
    if (share.messages + share.bytes + share.leasedMessages === 0) this.engaged.delete(share);
  }

  protected override lendToShares(): void {
    const window = this.window();
    const hasRoom = (): boolean => this.max.messages - this.freeMessages < window || this.contenders === 1;
    while (this.starved.size > 0) {
      if (this.freeMessages <= 0 || this.freeBytes <= 0) return this.recall();
      const isInTurn = hasRoom();
      const share = isInTurn ? this.takeTurn() : this.forIdleHandler();
      if (!share) return this.recall();
      const { contenders } = this;
      this.starved.delete(share);
      this.turnOf.delete(share);
      this.supplied.add(share);
      this.supply(share, window, isInTurn ? Math.min(contenders, PORTIONS_MAX) : contenders);
    }
    for (const share of this.supplied) {
      if (!hasRoom()) return;
      if (!share.draining) this.supply(share, window, Math.min(this.contenders, PORTIONS_MAX));
    }
  }

  protected override recall(): void {
    for (const share of this.supplied) if (share.messages > 0 || share.bytes > 0) share.holder!.recall();
    this.supplied.clear();
  }

  /** Some may be counted twice, but 1 is exact. */
  private get contenders(): number {
    const { engaged, starved } = this;
    const isSame = engaged.size === 1 && starved.size === 1 && engaged.has(starved.values().next().value!);
    return isSame ? 1 : Math.max(1, engaged.size + starved.size);
  }

  private takeTurn(): Share {
    this.round = Math.max(this.round, this.turns.nextDueMs);
    return this.turns.takeDue(Infinity)!;
  }

  /** A window that is full of one slow sequence must not keep other topics from the handlers that are free. */
  private forIdleHandler(): Share | undefined {
    if (this.engaged.size >= this.demand.concurrency) return undefined;
    for (const share of this.starved) if (!this.engaged.has(share)) return share;
    return undefined;
  }

  /** A share that is alone is paced by its shard. */
  private supply(share: Share, window: number, portions: number): void {
    this.grant(share, portions === 1 ? this.max.messages : Math.ceil(window / portions), portions);
    if (share.messages + share.bytes > 0) this.engaged.add(share);
  }

  /** How many messages the client should hold: about twice what it settles in an interval. */
  private window(): number {
    const { concurrency, minPrefetch = 0 } = this.demand;
    if (concurrency === 0) return this.max.messages;
    const intervals = (this.clock.monotonicMs() - this.paceSinceMs) / PACE_INTERVAL_MS;
    if (intervals >= 1) {
      this.settledBefore = Math.max(this.settledNow / intervals, this.settledBefore / 2 ** (intervals / 2));
      this.settledNow = 0;
      this.paceSinceMs = this.clock.monotonicMs();
    }
    const paced = 2 * Math.max(this.settledNow, this.settledBefore);
    return Math.min(this.max.messages, concurrency + Math.max(WINDOW_MIN, minPrefetch, concurrency, paced));
  }
}
