import { create } from "@bufbuild/protobuf";
import { type CopyReport, CopyReportSchema, Fitness } from "../../../gen/gantry/peer/v1/registry_pb.js";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { ShardRecord } from "../../../gen/gantry/store/v1/metadata_pb.js";
import type { Timer } from "../../common/util/clock.js";
import { TICK_MS } from "../../common/model/cluster-timing.js";
import { GantryError } from "../../common/model/errors.js";
import type { ShardApi } from "../../common/model/shard-api.js";
import { metadataBehind } from "../nameserver/placement/shard-records.js";
import { ShardReplica } from "../../engine/shard/shard-replica.js";
import { diskFull, quotePath } from "../../engine/log/disk/storage-errors.js";
import { ReplicaMark } from "./replica-mark.js";
import { Following } from "./follower/following.js";
import { Leadership } from "./leader/leadership.js";
import { RepairPolicy } from "./repair/repair-policy.js";
import type { ReplicaContext } from "./replica-context.js";
import { scrub } from "./repair/scrub.js";
import { setShardAside } from "./repair/set-aside.js";
import { Signal } from "../../common/util/signal.js";
import { truncateOrInstall, type Truncation } from "./follower/truncation.js";

const REDIAL_MS_MIN = 50;
const REDIAL_MS_MAX = 10_000;
const RETRY_MS = 250;
const REOPEN_MS_MIN = 100;
const REOPEN_MS_MAX = 5000;
/** A copy that ran this long has recovered, and its next failure starts the backoff afresh. */
const RECOVERED_MS = 30_000;

export function shardMissing(directory: string, lastResort: string = ""): GantryError {
  return new GantryError("DATA_DAMAGED", `The shard in ${quotePath(directory)} is missing.`, {
    hint: `Put its folder back, or restore the data directory from a backup. ${lastResort}`.trim(),
  });
}

/** Keeps one copy of a shard open and in the role that its record gives it. One loop does it all, a step at a time. */
export class Replica {
  copy: ShardReplica | undefined;
  leadership: Leadership | undefined;
  lastFailure: GantryError | undefined;
  private readonly context: ReplicaContext;
  private readonly mark: ReplicaMark;
  private readonly repairPolicy: RepairPolicy;
  private readonly signal: Signal;
  private following: Following | undefined;
  private redialMs: number = REDIAL_MS_MIN;
  private scrubber: Timer | undefined;
  private loop: Promise<void> = Promise.resolve();
  /** Its files are too damaged to open, and it keeps them because it is named to lead. */
  private unreadable: boolean = false;
  private closed: boolean = false;

  constructor(context: ReplicaContext) {
    this.context = context;
    this.mark = new ReplicaMark(context.disk, context.directory, context.name.clusterId);
    this.repairPolicy = new RepairPolicy(context);
    this.signal = new Signal(context.clock);
  }

  get record(): ShardRecord {
    return this.context.nameServer.shard(this.context.name.shard)!;
  }

  /** It has lost nothing that it once confirmed, but for damage that it knows of. */
  get isComplete(): boolean {
    return this.mark.whole;
  }

  /** Throws while it does not serve. */
  get api(): ShardApi {
    if (this.leadership?.api) return this.leadership.api;
    if (this.leadership) throw this.leadership.unavailable;
    if (this.copy?.log.isStalled) throw diskFull(this.context.directory);
    const cause = this.closed ? undefined : this.lastFailure;
    const state = cause ? `being reopened after a failure: ${cause.reason}` : "not ready.";
    const hint = cause?.hint || "Try again shortly.";
    throw new GantryError("UNAVAILABLE", `Shard ${this.context.name.shard} is ${state}`, { hint, retryable: true });
  }

  reader(topic: TopicDefinition): Pick<ShardApi, "read"> | undefined {
    const isInSync =
      this.following?.isWelcome && this.mark.whole && this.record.inSync.includes(this.context.name.broker);
    return isInSync ? this.copy?.reader(topic) : undefined;
  }

  report(): CopyReport {
    const { copy, leadership } = this;
    const { shard, broker } = this.context.name;
    return create(CopyReportSchema, {
      shard,
      broker,
      fitness: this.fitness,
      version: this.record.version,
      epoch: copy?.log.lastEpoch ?? 0,
      synced: copy?.log.syncedPosition ?? 0,
      lag: leadership?.leader.lagBytes() ?? {},
      serving: leadership?.api !== undefined && !leadership.leader.isStuck,
      leaving: this.context.isLeaving(),
      incomplete: (this.mark.wasRead && !this.mark.whole) || this.unreadable,
      newestMs: copy?.newestMs ?? 0,
      diskFull: copy?.log.spaceShortage !== undefined,
      damaged: (copy?.log.damage.length ?? 0) > 0,
      abandoned: copy?.abandoned() ?? [],
    });
  }

  /** Recovers the copy. The loop does this itself, but a caller that does it first hears of a failure. */
  async open(): Promise<ShardReplica> {
    const { name, directory, disk, clock, logger, segmentBytes, neighbours } = this.context;
    await this.mark.read();
    const copy = await ShardReplica.open({
      ...{ id: name.shard, directory, disk, clock, logger, segmentBytes, neighbours },
      synced: (): void => {
        this.leadership?.leader.advance();
        this.following?.synced();
        if (!this.leadership && !this.following) this.signal.raise();
      },
      spaceChanged: (): void => (this.copy?.log.isStalled ? this.suspend(this.copy) : this.signal.raise()),
      failed: (): void => this.interrupt(),
    });
    copy.log.onDamage((): void => {
      if (this.repairPolicy.pending(copy, this.record).length > 0) this.interrupt();
    });
    this.unreadable = false;
    return (this.copy = copy);
  }

  start(): void {
    this.loop = this.run();
  }

  /** Its record, or its leader's address, may have changed. */
  changed(): void {
    if (this.context.isLeaving()) this.following?.synced();
    this.signal.raise();
  }

  async close(): Promise<void> {
    this.closed = true;
    this.signal.raise();
    await this.loop;
    await this.closeCopy();
  }

  private get fitness(): Fitness {
    const { copy } = this;
    if (
      !copy ||
      copy.failure ||
      copy.log.isStalled ||
      !this.mark.whole ||
      this.repairPolicy.pending(copy, this.record).length > 0
    )
      return Fitness.UNSPECIFIED;
    return copy.log.damage.length > 0 ? Fitness.HURT : Fitness.FIT;
  }

  private async run(): Promise<void> {
    const { name, clock, logger } = this.context;
    for (let backoffMs = REOPEN_MS_MIN; !this.closed;) {
      const startedMs = clock.monotonicMs();
      try {
        const surgery = await this.work(this.copy ?? (await this.openOrSetAside()));
        if (this.closed) return await (surgery?.next === "install" ? surgery.seed.abandon() : undefined);
        await this.closeCopy();
        await truncateOrInstall(this.context, this.mark, surgery);
      } catch (caught) {
        this.lastFailure = GantryError.from(caught);
        if (clock.monotonicMs() - startedMs >= RECOVERED_MS) backoffMs = REOPEN_MS_MIN;
        logger.error(
          { shard: name.shard, err: this.lastFailure, retryInMs: backoffMs },
          "A shard has failed and will be reopened",
        );
        this.context.changed();
        await this.closeCopy().catch((err: unknown): void =>
          logger.warn({ shard: name.shard, err }, "A failed shard closed badly"),
        );
        const dueMs = clock.monotonicMs() + backoffMs;
        while (!this.closed && clock.monotonicMs() < dueMs) await this.signal.wait(dueMs - clock.monotonicMs());
        backoffMs = Math.min(2 * backoffMs, REOPEN_MS_MAX);
      }
    }
  }

  /** A directory too damaged to open can be filled again, if another copy leads. */
  private async openOrSetAside(): Promise<ShardReplica> {
    const { name, directory, disk, logger } = this.context;
    try {
      return await this.open();
    } catch (caught) {
      if (GantryError.from(caught).code !== "DATA_DAMAGED") throw caught;
      if (this.record.leader === name.broker) {
        // A shard's only copy is better served by `gantry repair` than by a forced leader.
        this.unreadable = this.record.replicas.length > 1;
        throw caught;
      }
      await this.mark.remove();
      const keptIn = await setShardAside(disk, directory);
      logger.error(
        { shard: name.shard, err: caught, keptIn },
        "A copy cannot be opened, and is filled again from the leader",
      );
      return this.open();
    }
  }

  /** Returns when the copy has to be closed. */
  private async work(copy: ShardReplica): Promise<Truncation> {
    const { broker } = this.context.name;
    while (!this.closed) {
      if (copy.failure) throw copy.failure;
      await this.reviewMark(copy);
      this.scrubber ??= scrub(copy, this.context.clock, this.context.logger, this.context.name.shard);
      const remedy =
        this.repairPolicy.pending(copy, this.record).length > 0
          ? await this.repairPolicy.repair(copy, this.record)
          : undefined;
      if (remedy === "reopen") return undefined;
      if (remedy === "wait" || this.closed) await this.signal.wait(RETRY_MS);
      // A disk that syncs nothing must not be handed more, or hold up a leader, each time it dials.
      else if (copy.log.syncedPosition < copy.log.endPosition) await this.signal.wait();
      else if (this.record.leader !== broker) {
        const surgery = await this.follow(copy, remedy === "seed");
        if (surgery) return surgery;
      } else if (this.fitness === Fitness.UNSPECIFIED) await this.signal.wait(RETRY_MS);
      else await this.lead(copy);
    }
    return undefined;
  }

  /** A shard's first copy is whole from birth, and its only in-sync copy is as whole as the shard can be. */
  private async reviewMark({ log }: ShardReplica): Promise<void> {
    const { name, directory } = this.context;
    const { replicas, inSync, epoch, hadCopies, forcedAtEpoch } = this.record;
    if (this.mark.replicated && replicas.length === 1 && !hadCopies) throw metadataBehind(name.shard);
    const isOnly = inSync.length === 1 && inSync[0] === name.broker;
    // An operator who has just forced this leader has accepted that it may be empty.
    if (isOnly && !this.mark.whole && epoch > forcedAtEpoch && log.endPosition === 0)
      throw shardMissing(directory, `Or go on without its messages: gantry cluster force-leader ${name.shard}`);
    if (isOnly || this.mark.whole) await this.mark.write(replicas.length > 1);
  }

  private async lead(copy: ShardReplica): Promise<void> {
    const { name, nameServer, logger } = this.context;
    let taken: ShardRecord;
    try {
      const lastEpoch = this.record.replicas.length > 1 ? copy.lastEpoch : copy.lastPossibleEpoch;
      taken = await nameServer.takeEpoch(name.shard, name.broker, lastEpoch);
    } catch (caught) {
      const error = GantryError.from(caught);
      if (error.code !== "NOT_LEADER" && error.code !== "UNAVAILABLE") throw error;
      return this.signal.wait(TICK_MS);
    }
    const isMine = (): boolean => this.record.leader === name.broker && this.record.epoch === taken.epoch;
    if (this.closed || !isMine() || this.fitness === Fitness.UNSPECIFIED) return;
    if (taken.replicas.length > 1 || this.lastFailure)
      logger.info({ shard: name.shard, epoch: taken.epoch }, "Leading a shard");
    this.lastFailure = undefined;
    const leadership = (this.leadership = new Leadership(this.context, copy, taken));
    try {
      while (!this.closed && this.leadership === leadership && isMine()) {
        leadership.leader.update(this.record);
        await this.reviewMark(copy);
        const wantsOut = this.record.successor !== "" || this.context.isLeaving() || copy.log.spaceShortage;
        const successor = wantsOut && !this.closed && isMine() ? this.chooseSuccessor(leadership) : undefined;
        if (successor) await leadership.handOver(successor);
        else await this.signal.wait(wantsOut ? TICK_MS : Infinity);
      }
      if (this.closed) await copy.drain(shuttingDown());
    } finally {
      this.endRole();
    }
  }

  /**
   * The one that the name server asks for. A broker that is stopping takes any, and not the same for every shard. So
   * does one with a full disk, if that lets sends go on: they need two copies with room.
   */
  private chooseSuccessor(leadership: Leadership): string | undefined {
    const { id, successor } = this.record;
    const eligibleFollowers = leadership.eligibleFollowers();
    if (eligibleFollowers.includes(successor)) return successor;
    const withRoom = eligibleFollowers.filter((broker) => leadership.leader.space.hasRoomOn(broker));
    if (!this.context.isLeaving() && !(this.copy?.log.spaceShortage && withRoom.length >= 2)) return undefined;
    const staying = withRoom.filter((broker) => !this.context.nameServer.broker(broker)?.draining);
    return staying[id % staying.length] ?? withRoom[0] ?? eligibleFollowers[0];
  }

  private async follow(copy: ShardReplica, wantsSeed: boolean): Promise<Truncation> {
    const { name, logger } = this.context;
    const following = (this.following = new Following(this.context, copy, this.mark, wantsSeed));
    void following.ended.then((): void => this.signal.raise());
    while (!this.closed && following.isCurrent) await this.signal.wait();
    following.stop();
    if (this.closed && copy.committed === copy.log.endPosition) await copy.drain(shuttingDown());
    this.endRole();
    const end = await following.ended;
    if (end.next !== "dial") return end;
    if (end.error?.code === "DISK_FULL" && following.expectsSnapshot && this.isDispensable(copy))
      return { next: "discard" };
    // A refusal, or a seed that this disk cannot take, will not pass at once; and a learner keeps its leader from deleting.
    const trouble =
      end.error && end.error.code !== "UNAVAILABLE" && end.error.code !== "NOT_LEADER" ? end.error : undefined;
    if (trouble && trouble.reason !== this.lastFailure?.reason) {
      this.lastFailure = trouble;
      logger.error(
        { shard: name.shard, leader: following.leader, error: trouble.message },
        "A copy cannot follow its leader",
      );
    }
    this.redialMs = trouble ? Math.min(2 * this.redialMs, REDIAL_MS_MAX) : REDIAL_MS_MIN;
    if (!this.closed && !following.isOutdated)
      await this.signal.wait(wantsSeed ? RETRY_MS + this.redialMs : this.redialMs);
    return undefined;
  }

  /**
   * A seed is gathered beside the log that it replaces. If that log is what fills the disk, only deleting it ever makes
   * room. Nothing is lost by that while two live copies are in sync and this one is not.
   */
  private isDispensable({ log }: ShardReplica): boolean {
    const { name, nameServer } = this.context;
    const { inSync } = this.record;
    const live = inSync.filter((broker) => nameServer.broker(broker)?.live);
    return log.endPosition > 0 && !inSync.includes(name.broker) && live.length >= 2;
  }

  /** Not even the reserve has room. Calls are refused, where they would wait for ever, until the log has synced. */
  private suspend(copy: ShardReplica): void {
    if (!this.leadership && !this.following) return;
    const { name, directory, logger } = this.context;
    logger.error({ shard: name.shard }, "A shard takes no calls until its disk has room");
    copy.stepDown(diskFull(directory));
    this.interrupt();
  }

  /** The copy has failed, or met damage. Nothing more may be served or confirmed from this moment on. */
  private interrupt(): void {
    this.endRole();
    this.signal.raise();
  }

  private endRole(): void {
    const { leadership, following } = this;
    this.leadership = this.following = undefined;
    const error = new GantryError("NOT_LEADER", `Shard ${this.context.name.shard} is changing its leader.`, {
      hint: "Try again shortly.",
      retryable: true,
    });
    following?.stop();
    leadership?.stop(error);
    this.copy?.stepDown(error);
  }

  private async closeCopy(): Promise<void> {
    const { copy } = this;
    this.copy = undefined;
    this.scrubber?.cancel();
    this.scrubber = undefined;
    await copy?.close();
  }
}

function shuttingDown(): GantryError {
  return new GantryError("UNAVAILABLE", "The broker is shutting down.", {
    hint: "Try again shortly.",
    retryable: true,
  });
}
