import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import type { Timer } from "../../../common/util/clock.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import type { ShardApi } from "../../../common/model/shard-api.js";
import { isNearCeiling, offsetCeilingOf } from "../../nameserver/placement/offset-ceiling.js";
import { Leader } from "./leader.js";
import type { ShardReplica } from "../../../engine/shard/shard-replica.js";
import { reconcile } from "../reconcile.js";
import type { ReplicaContext } from "../replica-context.js";

/** Whoever changes a definition tells the shards. This is for when that failed. */
const RECONCILE_DELAY_MS = 1000;
/** How long a handover waits for the last writes to commit, and then for the name server. */
const HANDOVER_STEP_MS = 2000;
const CEILING_REVIEW_MS = 60_000;

/** One epoch of leading a shard. It serves calls while it is in touch with its in-sync set. */
export class Leadership {
  readonly leader: Leader;
  /** Set while it serves. */
  api: ShardApi | undefined;
  private readonly context: ReplicaContext;
  private readonly copy: ShardReplica;
  private readonly unwatch: () => void;
  private waitingFor: readonly string[] = [];
  /** Counts the starts and ends of service, so that a late step of an earlier one does nothing. */
  private turn: number = 0;
  private reconcileTimer: Timer | undefined;
  private readonly forced: Pick<ShardRecord, "forcedAtEpoch" | "earlierForcedAtEpoch" | "offsetCeiling">;
  private ceilingTimer: Timer | undefined;
  private handingOver: boolean = false;
  /** After a handover that failed, it serves until then before it tries again. */
  private nextHandoverMs: number = 0;

  constructor(context: ReplicaContext, copy: ShardReplica, record: ShardRecord) {
    const { name, nameServer, clock, logger, throttle } = context;
    const { forcedAtEpoch, earlierForcedAtEpoch } = record;
    this.forced = { forcedAtEpoch, earlierForcedAtEpoch, offsetCeiling: offsetCeilingOf(record) };
    this.context = context;
    this.copy = copy;
    this.leader = new Leader({
      log: copy.log,
      broker: name.broker,
      record,
      clock,
      logger,
      throttle,
      propose: (version: number, inSync: readonly string[]) => nameServer.setInSync(name.shard, version, inSync),
      committed: (position: number): void => copy.commit(position),
      capture: () => copy.capture(),
      waitingFor: (brokers: readonly string[]): void => this.touchChanged(brokers),
    });
    this.unwatch = nameServer.watchDefinitions((): void => this.reconcileSoon());
    this.serve();
  }

  /** Why it does not serve. */
  get unavailable(): GantryError {
    const { shard } = this.context.name;
    if (this.waitingFor.length === 0) {
      const state = this.handingOver ? "is changing its leader" : "is starting a new epoch";
      return new GantryError("UNAVAILABLE", `Shard ${shard} ${state}.`, {
        hint: "Try again shortly.",
        retryable: true,
      });
    }
    const brokers = this.waitingFor.map(quote).join(" and ");
    return new GantryError(
      "UNAVAILABLE",
      `Shard ${shard} needs a second in-sync copy, and is waiting for broker ${brokers}.`,
      {
        hint: "Bring a broker back; see which are down with: gantry cluster status",
        retryable: true,
      },
    );
  }

  /** The followers that it could hand over to now. */
  eligibleFollowers(): string[] {
    return this.api && this.context.clock.monotonicMs() >= this.nextHandoverMs ? this.leader.eligibleFollowers() : [];
  }

  /**
   * Refuses new calls, answers those that it has, and names its successor. So no send has an unknown outcome, and none
   * on an async topic is lost. If any of that fails, it serves on.
   */
  async handOver(successor: string): Promise<void> {
    const { name, nameServer, clock, logger } = this.context;
    const { copy } = this;
    const turn = ++this.turn;
    this.api = undefined;
    this.handingOver = true;
    await copy.settle(this.unavailable, HANDOVER_STEP_MS);
    if (turn === this.turn && copy.committed === copy.log.endPosition) {
      const handed = await new Promise<boolean>((resolve): void => {
        const timer = clock.after(HANDOVER_STEP_MS, () => resolve(false));
        void nameServer.changes
          .handOver(name.shard, name.broker, this.leader.epoch, successor)
          .then(resolve, () => resolve(false))
          .finally(() => timer.cancel());
      });
      // As at any clean stop. As a follower it may never again have a log that is all committed.
      if (handed && turn === this.turn && this.context.isLeaving()) void copy.capture()();
      if (handed) return logger.info({ shard: name.shard, to: successor }, "A shard was handed over");
    }
    this.handingOver = false;
    this.nextHandoverMs = clock.monotonicMs() + 2 * HANDOVER_STEP_MS;
    if (turn === this.turn && nameServer.shard(name.shard)!.leader === name.broker) this.serve();
  }

  stop(error: GantryError): void {
    this.unwatch();
    this.leader.stop();
    this.pause(error);
  }

  private touchChanged(brokers: readonly string[]): void {
    const wasInTouch = this.waitingFor.length === 0;
    this.waitingFor = brokers;
    if (brokers.length === 0) return this.serve();
    if (!wasInTouch) return;
    this.context.logger.error(
      { shard: this.context.name.shard, waitingFor: brokers },
      "A shard takes no calls until it has a second copy",
    );
    this.pause(this.unavailable);
  }

  private pause(error: GantryError): void {
    this.turn++;
    this.api = undefined;
    this.reconcileTimer?.cancel();
    this.reconcileTimer = undefined;
    this.ceilingTimer?.cancel();
    this.copy.stepDown(error);
    this.context.changed();
  }

  private serve(): void {
    const { leader, copy, context } = this;
    const turn = ++this.turn;
    const start = async (): Promise<void> => {
      const api = await copy.lead({
        epoch: leader.epoch,
        ...this.forced,
        appended: () => leader.appended(),
        allowsFormat: (version: number) => context.nameServer.allowsFormat(version),
        space: leader.space,
        mayRemove: () => !leader.hasLearner,
        topics: () => context.nameServer.assignment(context.name.shard).topics,
      });
      await this.reconcile(api);
      // A jump may have passed the ceiling, and nobody may see such an offset before the name server knows.
      while (turn === this.turn && !(await this.keepCeilingAhead()))
        await new Promise<void>((resolve: () => void) => context.clock.after(RECONCILE_DELAY_MS, resolve));
      if (turn !== this.turn || copy.failure) return;
      this.reviewCeilingSoon();
      this.api = api;
      context.logger.debug({ shard: api.id, epoch: leader.epoch }, "Serving a shard");
      context.changed();
      // For changes made meanwhile, which found the shard not serving yet.
      await this.reconcile(api);
    };
    // It rejects only when the duty ends, and whoever ended it knows why.
    start().catch((err: unknown): void =>
      context.logger.debug({ shard: context.name.shard, err }, "A shard did not start"),
    );
  }

  /** Returns whether the offsets are below the ceiling, as far as the cluster keeps one. Never fails. */
  private async keepCeilingAhead(): Promise<boolean> {
    const { name, nameServer, logger } = this.context;
    const { highestOffset } = this.copy;
    const record = nameServer.shard(name.shard)!;
    if (!nameServer.allowsFormat(2) || !isNearCeiling(record, highestOffset)) return true;
    try {
      return await nameServer.changes.raiseCeiling(name.shard, this.leader.epoch, highestOffset);
    } catch (err) {
      logger.debug({ shard: name.shard, err }, "The ceiling of a shard's offsets is not raised yet");
      return highestOffset < offsetCeilingOf(record);
    }
  }

  private reviewCeilingSoon(): void {
    this.ceilingTimer?.cancel();
    this.ceilingTimer = this.context.clock.after(CEILING_REVIEW_MS, (): void => {
      this.reviewCeilingSoon();
      void this.keepCeilingAhead();
    });
  }

  private reconcileSoon(): void {
    if (!this.api) return;
    this.reconcileTimer ??= this.context.clock.after(RECONCILE_DELAY_MS, (): void => {
      this.reconcileTimer = undefined;
      if (!this.api) return;
      void this.reconcile(this.api);
      // The format version may have just risen, under offsets that had jumped before.
      void this.keepCeilingAhead();
    });
  }

  /** Never fails: the shard can serve without the name server. */
  private async reconcile(api: ShardApi): Promise<void> {
    try {
      await reconcile(api, this.copy.definitions(), this.context.nameServer);
    } catch (err) {
      this.context.logger.debug({ shard: api.id, err }, "A shard is not in step with the name server yet");
      this.reconcileSoon();
    }
  }
}
