/**
 * Gets a subscription's suspect lock from the topic's other shards, and answers them when they ask for it. What the lock
 * is for is told in dispatch/suspect-lock.ts.
 *
 * There is no central lock keeper. A shard has the lock while all the others have promised to hand out no suspect,
 * and have none leased. A promise runs out by itself, so a shard that dies with the lock holds nobody up for long.
 */
import { create } from "@bufbuild/protobuf";
import {
  type LockSuspectsRequest,
  LockSuspectsRequestSchema,
  type LockSuspectsResponse,
  SuspectLocks,
  UnlockSuspectsRequestSchema,
} from "../../../../gen/gantry/peer/v1/suspect_lock_pb.js";
import type { FindShard, GroupRef, ShardApi } from "../../../common/model/shard-api.js";
import type { Timer } from "../../../common/util/clock.js";
import type { Subscription } from "../../state/groups/groups.js";
import type { TopicState } from "../../state/topics.js";
import type { Needs } from "../parts.js";
import type { DispatchView } from "./dispatch/dispatch-view.js";
import type { SuspectLock } from "./dispatch/suspect-lock.js";

/** The pause between calls, and after one that failed. */
const PAUSE_MS = { usual: 100, afterFailure: 1000 };
/** The holder counts from before its call, and a promise from the call's arrival. The rest is for clocks that drift. */
const HOLD_MS = 2000;
const PROMISE_MS = 2500;
/** Shards do not notice a lost member at the same instant, and the next holder must not lease a suspect to that one. */
const AFTER_LOSS_MS = 500;

export type LockAnswer = Pick<LockSuspectsResponse, "refused" | "draining">;
type Outcome = "held" | "draining" | "refused" | "failed";

type Deps = Needs<"state" | "journal" | "clock" | "background" | "logger"> & { findShard?: FindShard | undefined };

export class SuspectLocking {
  /** By the shard that was promised. */
  private readonly expiries: Map<number, Timer> = new Map();
  private state: "idle" | "asking" | "releasing" = "idle";

  constructor(
    private readonly deps: Deps,
    private readonly topic: TopicState,
    private readonly subscription: Subscription,
    private readonly lock: SuspectLock,
    /** Undefined while the subscription has no members. */
    private readonly dispatcher: () => { view: DispatchView; wake(): void } | undefined,
  ) {}

  /** Asks for the lock, and keeps it until no suspect needs it. */
  acquire(): void {
    if (this.state === "idle") this.ask();
  }

  promise({ shard, inUse }: LockSuspectsRequest): LockAnswer {
    const { state, clock, background } = this.deps;
    if (this.state === "asking" && state.shard < shard && !inUse) return { refused: true, draining: false };
    this.lock.promisedTo.add(shard);
    this.expiries.get(shard)?.cancel();
    this.expiries.set(
      shard,
      background.after(PROMISE_MS, () => this.endPromise(shard)),
    );
    const isLeased = this.dispatcher()?.view.members.some(({ suspectCount }) => suspectCount > 0) ?? false;
    return { refused: false, draining: isLeased || clock.monotonicMs() - this.lock.lostAtMs < AFTER_LOSS_MS };
  }

  endPromise(shard: number): void {
    this.expiries.get(shard)?.cancel();
    this.expiries.delete(shard);
    if (this.lock.promisedTo.delete(shard)) this.dispatcher()?.wake();
  }

  /** One call to each of the other shards. The next starts only after all have ended, so that none overtakes another. */
  private ask(): void {
    const { lock, deps } = this;
    const { clock, background } = deps;
    const askedAtMs = clock.monotonicMs();
    const inUse = lock.isHeld(askedAtMs) && !!this.dispatcher()?.view.members.some((one) => one.holdsLoneSuspect);
    const isNeeded = lock.isWanted || inUse;
    this.state = isNeeded ? "asking" : "releasing";
    // A suspect that still waits says so again in the next round.
    lock.isWanted = false;
    if (!isNeeded) return this.release(() => this.becomeIdle());
    this.whenDone(this.requestPromises(inUse), (outcome) => {
      if (outcome === "held") lock.hold(clock.monotonicMs(), askedAtMs + HOLD_MS);
      else lock.drop();
      const next = (): void => {
        this.dispatcher()?.wake();
        background.after(outcome === "failed" ? PAUSE_MS.afterFailure : PAUSE_MS.usual, () => this.ask());
      };
      // A shard that cannot have the lock must not hold up those that have promised.
      if (outcome === "refused" || outcome === "failed") this.release(next);
      else next();
    });
  }

  private becomeIdle(): void {
    this.state = "idle";
    if (this.lock.isWanted) this.ask();
  }

  private async requestPromises(inUse: boolean): Promise<Outcome> {
    const request = create(LockSuspectsRequestSchema, { ...this.names(), inUse });
    const answers = await this.callOthers((shard, ref) =>
      shard.administer(SuspectLocks.method.lockSuspects, ref, request),
    );
    if (!answers) return "failed";
    if (answers.some(({ refused }) => refused)) return "refused";
    return answers.some(({ draining }) => draining) ? "draining" : "held";
  }

  private release(then: () => void): void {
    this.lock.drop();
    const request = create(UnlockSuspectsRequestSchema, this.names());
    const calls = this.callOthers((shard, ref) => shard.administer(SuspectLocks.method.unlockSuspects, ref, request));
    this.whenDone(calls, then);
  }

  /** Undefined if a call has failed. Until every node knows these calls, each shard goes by its own suspects. */
  private async callOthers<Answer>(
    call: (shard: Pick<ShardApi, "administer">, ref: GroupRef) => Promise<Answer>,
  ): Promise<Answer[] | undefined> {
    const { state, journal, logger, findShard } = this.deps;
    const ref = { topic: this.topic.definition, group: this.subscription.group.definition };
    const ids = new Set(journal.allowsFormat(2) ? ref.topic.queueShards : []);
    ids.delete(state.shard);
    const calls = [...ids].map(async (id): Promise<Answer[]> => {
      const shard = findShard?.(id);
      return shard ? [await call(shard, ref)] : [];
    });
    await Promise.allSettled(calls);
    return Promise.all(calls).then(
      (answers) => answers.flat() as Answer[],
      (err: unknown) => void logger.debug({ topic: this.topic.name, err }, "A shard did not answer about suspects"),
    );
  }

  /** Calls are no background tasks, because a shard that is stopping must not wait for another. */
  private whenDone<Result>(calls: Promise<Result>, then: (result: Result) => void): void {
    void calls.then((result) => this.deps.background.run(() => then(result)));
  }

  private names(): { group: string; member: string; shard: number } {
    const { group, member } = this.subscription;
    return { group: group.settings.name, member, shard: this.deps.state.shard };
  }
}
