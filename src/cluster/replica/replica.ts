/**
 * One replica of one shard, as a state machine (the states are in replica-state.ts). One loop keeps the replica open
 * and in the role that the shard's record gives it.
 *
 * From sync to reply: `synced` → `Leader.advance` → `ShardEngine.commit` → `Journal.publish`, which answers the calls.
 *
 * What it keeps true:
 * - Only a complete replica with no unrepaired damage leads, and only in an epoch that it took itself.
 * - Each state is a new object. Work that resumes after an `await` checks that its state is still the current one.
 * - The log is truncated or replaced only while it is closed.
 */
import { create } from "@bufbuild/protobuf";
import { type CopyReport, CopyReportSchema, Fitness } from "../../../gen/gantry/peer/v1/registry_pb.js";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { ShardRecord } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { TICK_MS } from "../../common/model/cluster/cluster-timing.js";
import { GantryError, invariant } from "../../common/model/errors.js";
import type { ShardApi } from "../../common/model/shard-api.js";
import type { Timer } from "../../common/util/clock.js";
import type { Range } from "../../common/util/ranges.js";
import { Signal } from "../../common/util/signal.js";
import { diskFull, fileError } from "../../engine/log/disk/storage-errors.js";
import { ShardEngine } from "../../engine/shard/shard-engine.js";
import { offsetCeilingOf } from "../nameserver/placement/offset-ceiling.js";
import { metadataBehind } from "../nameserver/placement/shard-records.js";
import { Follower } from "./follower/follower.js";
import { chooseSuccessor, HANDOVER_STEP_MS, nameSuccessor } from "./leader/handover.js";
import { Leader } from "./leader/leader.js";
import { keepMetadataInSync, syncMetadata } from "./leader/metadata-sync.js";
import { changeLog, type LogChange, mayDiscardLog, setLogAside } from "./log-changes.js";
import { RepairPolicy } from "./repair/repair-policy.js";
import { scrub } from "./repair/scrub.js";
import type { ReplicaContext } from "./replica-context.js";
import { ReplicaMark } from "./replica-mark.js";
import { type Leading, NEXT_STATES, notServing, type ReplicaState } from "./replica-state.js";

const REDIAL_MS_MIN = 50;
const REDIAL_MS_MAX = 10_000;
const RETRY_MS = 250;
const REOPEN_MS_MIN = 100;
const REOPEN_MS_MAX = 5000;
/** A replica that ran this long has recovered, so its next failure restarts the backoff. */
const RECOVERED_MS = 30_000;

export class Replica {
  lastFailure: GantryError | undefined;
  private state: ReplicaState = { kind: "closed" };
  private readonly mark: ReplicaMark;
  private readonly repairPolicy: RepairPolicy;
  /** Wakes the loop. */
  private readonly signal: Signal;
  private loop: Promise<void> = Promise.resolve();
  private scrubber: Timer | undefined;
  private redialMs: number = REDIAL_MS_MIN;
  /** The files are too damaged to open. They are kept, because the record names this replica as the leader. */
  private isUnreadable: boolean = false;
  /** The epoch of the leader whose snapshot was last installed, or 0 if none was since this process started. */
  private installedInEpoch: number = 0;
  private isClosing: boolean = false;

  constructor(private readonly context: ReplicaContext) {
    this.mark = new ReplicaMark(context.disk, context.directory, context.name.clusterId);
    this.repairPolicy = new RepairPolicy(context);
    this.signal = new Signal(context.clock);
  }

  get record(): ShardRecord {
    return this.context.nameServer.shard(this.context.name.shard)!;
  }

  get engine(): ShardEngine | undefined {
    return this.state.kind === "closed" ? undefined : this.state.engine;
  }

  get leader(): Leader | undefined {
    return "leader" in this.state ? this.state.leader : undefined;
  }

  get isServing(): boolean {
    return this.state.kind === "serving";
  }

  /** The replica has lost nothing that it once confirmed, except for damage that it knows of. */
  get isComplete(): boolean {
    return this.mark.isComplete;
  }

  /** Throws unless the replica serves. */
  get api(): ShardApi {
    const { state } = this;
    if (state.kind === "serving") return state.api;
    if (!this.leader && this.engine?.log.isStalled) throw diskFull(this.context.directory);
    throw notServing(this.context.name.shard, state, this.isClosing ? undefined : this.lastFailure);
  }

  /** Undefined unless the replica is an in-sync follower. */
  reader(topic: TopicDefinition): Pick<ShardApi, "read"> | undefined {
    const { state } = this;
    if (state.kind !== "following" || !this.isComplete) return undefined;
    return this.record.inSync.includes(this.context.name.broker) ? state.engine.reader(topic) : undefined;
  }

  report(): CopyReport {
    const { engine, leader } = this;
    const { shard, broker } = this.context.name;
    return create(CopyReportSchema, {
      shard,
      broker,
      fitness: this.fitness,
      version: this.record.version,
      epoch: engine?.log.lastEpoch ?? 0,
      synced: engine?.log.syncedPosition ?? 0,
      lag: leader?.lagBytes() ?? {},
      serving: this.isServing && !leader!.isStuck,
      leaving: this.context.isLeaving(),
      incomplete: (this.mark.wasRead && !this.isComplete) || this.isUnreadable,
      newestMs: engine?.newestMs ?? 0,
      diskFull: engine?.log.spaceShortage !== undefined,
      damaged: (engine?.log.damage.length ?? 0) > 0,
      abandoned: engine?.abandoned() ?? [],
    });
  }

  /** Recovers the log. The loop does this itself, but a caller that does it first learns of a failure. */
  async open(): Promise<ShardEngine> {
    const { name, directory, disk, clock, logger, segmentBytes, neighbours, budget, failureTotals } = this.context;
    await this.mark.read();
    const engine = await ShardEngine.open({
      ...{ id: name.shard, directory, disk, clock, logger, segmentBytes, neighbours, budget, failureTotals },
      synced: () => this.synced(),
      spaceChanged: () => this.spaceChanged(),
      failed: () => this.interrupt(),
    });
    engine.log.onDamage((): void => {
      if (this.needsRepair(engine)) this.interrupt();
    });
    this.isUnreadable = false;
    this.enter({ kind: "idle", engine });
    return engine;
  }

  start(): void {
    this.loop = this.run();
  }

  async close(): Promise<void> {
    this.isClosing = true;
    this.signal.raise();
    await this.loop;
    await this.closeEngine();
  }

  // Events

  /** The shard's record or its leader's address may have changed, or the broker has begun to leave. */
  changed(): void {
    const { engine } = this;
    const follower = this.state.kind === "following" ? this.state.follower : undefined;
    // A replica that has come back may have bytes that were given up.
    if (engine && !follower?.wantsSnapshot && this.needsRepair(engine)) return this.interrupt();
    if (this.context.isLeaving()) follower?.synced();
    this.signal.raise();
  }

  /** The log has synced more. */
  private synced(): void {
    const { state } = this;
    if ("leader" in state) state.leader.advance();
    else if (state.kind === "following") state.follower.synced();
    else this.signal.raise();
  }

  /** With no room even in the disk's reserve, calls would wait for ever. They are refused until the log has synced. */
  private spaceChanged(): void {
    const { state } = this;
    if (state.kind === "closed" || !state.engine.log.isStalled) return this.signal.raise();
    if (state.kind === "idle") return;
    const { name, directory, logger } = this.context;
    logger.error({ shard: name.shard }, "A shard takes no calls until its disk has room");
    state.engine.stepDown(diskFull(directory));
    this.interrupt();
  }

  /** The commit point has waited too long for these followers. The list is empty once they are back or replaced. */
  private followersMissing(brokers: readonly string[]): void {
    const { state } = this;
    const { name, logger } = this.context;
    invariant("leader" in state, "a stopped leader reported its followers", { state: state.kind });
    const { engine, leader } = state;
    if (brokers.length === 0) return this.startServing(state);
    const waiting = this.enter({ kind: "waiting", engine, leader, brokers });
    if (state.kind === "waiting") return;
    logger.error({ shard: name.shard, waitingFor: brokers }, "A shard takes no calls until it has a second replica");
    engine.stepDown(notServing(name.shard, waiting));
    this.context.changed();
  }

  /** The log has failed or met damage, so nothing more may be served or confirmed. */
  private interrupt(): void {
    this.stepDown();
    this.signal.raise();
  }

  // Moves

  private enter<State extends ReplicaState>(next: State): State {
    const { state } = this;
    invariant(NEXT_STATES[state.kind].includes(next.kind), "a replica made an invalid state transition", {
      from: state.kind,
      to: next.kind,
    });
    if (state.kind === "serving") state.metadataSync.cancel();
    this.state = next;
    return next;
  }

  /** Stops leading or following. Calls and streams fail. */
  private stepDown(): void {
    const { state } = this;
    if (state.kind === "closed" || state.kind === "idle") return;
    this.enter({ kind: "idle", engine: state.engine });
    if (state.kind === "following") state.follower.stop();
    else state.leader.stop();
    state.engine.stepDown(
      new GantryError("NOT_LEADER", `Shard ${this.context.name.shard} is changing its leader.`, {
        hint: "Try again shortly.",
        retryable: true,
      }),
    );
    if (state.kind !== "following") this.context.changed();
  }

  private async closeEngine(): Promise<void> {
    const { engine } = this;
    if (!engine) return;
    this.enter({ kind: "closed" });
    this.scrubber?.cancel();
    this.scrubber = undefined;
    await engine.close();
  }

  // The loop

  /** Opens the log, runs it until it has to be closed, changes it if need be, and starts again. */
  private async run(): Promise<void> {
    const { name, clock, logger } = this.context;
    for (let backoffMs = REOPEN_MS_MIN; !this.isClosing;) {
      const startedMs = clock.monotonicMs();
      try {
        const change = await this.runOpen(this.engine ?? (await this.openOrSetAside()));
        if (this.isClosing) return await (change?.kind === "install" ? change.snapshot.abandon() : undefined);
        await this.closeEngine();
        if (change) await changeLog(this.context, this.mark, change);
        if (change?.kind === "install") this.installedInEpoch = change.leaderEpoch;
      } catch (caught) {
        this.lastFailure = GantryError.from(caught);
        if (clock.monotonicMs() - startedMs >= RECOVERED_MS) backoffMs = REOPEN_MS_MIN;
        logger.error(
          { shard: name.shard, err: this.lastFailure, retryInMs: backoffMs },
          "A shard has failed and will be reopened",
        );
        this.stepDown();
        this.context.changed();
        await this.closeEngine().catch((err: unknown): void =>
          logger.warn({ shard: name.shard, err }, "Could not close a failed shard"),
        );
        const dueMs = clock.monotonicMs() + backoffMs;
        while (!this.isClosing && clock.monotonicMs() < dueMs) await this.signal.wait(dueMs - clock.monotonicMs());
        backoffMs = Math.min(2 * backoffMs, REOPEN_MS_MAX);
      }
    }
  }

  /** If another replica leads, a directory that is too damaged to open is set aside and filled again. */
  private async openOrSetAside(): Promise<ShardEngine> {
    const { name, logger } = this.context;
    try {
      return await this.open();
    } catch (caught) {
      if (GantryError.from(caught).code !== "DATA_DAMAGED") throw caught;
      if (this.record.leader === name.broker) {
        // For a shard's only replica, `gantry repair` saves more than a forced leader would.
        this.isUnreadable = this.record.replicas.length > 1;
        throw caught;
      }
      const keptIn = await setLogAside(this.context, this.mark, "damaged", "delete");
      logger.error(
        { shard: name.shard, err: caught, keptIn },
        "A replica cannot be opened, and is filled again from the leader",
      );
      return this.open();
    }
  }

  /** Chooses the next move each time that the replica is idle. Returns when the log has to be closed. */
  private async runOpen(engine: ShardEngine): Promise<LogChange | undefined> {
    const { name, clock, logger } = this.context;
    while (!this.isClosing) {
      if (engine.failure) throw engine.failure;
      await this.reviewMark(engine);
      this.scrubber ??= scrub(engine, clock, logger, name.shard);
      const remedy = this.needsRepair(engine) ? await this.repairPolicy.repair(engine, this.record) : undefined;
      if (remedy === "reopen") return undefined;
      if (remedy === "wait" || this.isClosing) await this.signal.wait(RETRY_MS);
      // A disk that syncs nothing would otherwise be sent more, and hold up the leader, each time that it dials.
      else if (engine.log.syncedPosition < engine.log.endPosition) await this.signal.wait();
      else if (this.record.leader !== name.broker) {
        const change = await this.follow(engine, remedy === "snapshot");
        if (change) return change;
      } else if (this.mayLead) await this.lead(engine);
      else await this.signal.wait(RETRY_MS);
    }
    return undefined;
  }

  /** A shard's only in-sync replica counts as complete, since no other has more. A new shard starts that way. */
  private async reviewMark({ log }: ShardEngine): Promise<void> {
    const { name, directory } = this.context;
    const { replicas, inSync, epoch, hadCopies, forcedAtEpoch } = this.record;
    if (this.mark.replicated && replicas.length === 1 && !hadCopies) throw metadataBehind(name.shard);
    const isOnly = inSync.length === 1 && inSync[0] === name.broker;
    // An operator who has just forced this leader has accepted that it may be empty.
    if (isOnly && !this.isComplete && epoch > forcedAtEpoch && log.endPosition === 0)
      throw shardMissing(directory, `Or go on without its messages: gantry cluster force-leader ${name.shard}`);
    if (isOnly || this.isComplete) await this.mark.write(replicas.length > 1);
  }

  private needsRepair(engine: ShardEngine): boolean {
    return this.repairPolicy.pending(engine, this.record).length > 0;
  }

  private get mayLead(): boolean {
    const { engine } = this;
    return (
      engine !== undefined && !engine.failure && !engine.log.isStalled && this.isComplete && !this.needsRepair(engine)
    );
  }

  private get fitness(): Fitness {
    if (!this.mayLead) return Fitness.UNSPECIFIED;
    return this.engine!.log.damage.length > 0 ? Fitness.HURT : Fitness.FIT;
  }

  // Leading

  /** Takes an epoch, and leads until that epoch ends. */
  private async lead(engine: ShardEngine): Promise<void> {
    const { name, nameServer, clock, logger } = this.context;
    let taken: ShardRecord;
    try {
      const lastEpoch = this.record.replicas.length > 1 ? engine.lastEpoch : engine.lastPossibleEpoch;
      taken = await nameServer.takeEpoch(name.shard, name.broker, lastEpoch);
    } catch (caught) {
      const error = GantryError.from(caught);
      if (error.code !== "NOT_LEADER" && error.code !== "UNAVAILABLE") throw error;
      return this.signal.wait(TICK_MS);
    }
    const holdsEpoch = (): boolean =>
      !this.isClosing && this.record.leader === name.broker && this.record.epoch === taken.epoch;
    if (!holdsEpoch() || !this.mayLead) return;
    if (taken.replicas.length > 1 || this.lastFailure)
      logger.info({ shard: name.shard, epoch: taken.epoch }, "Leading a shard");
    this.lastFailure = undefined;
    const leader = new Leader(this.context, engine, taken, (brokers) => this.followersMissing(brokers));
    this.startServing({ engine, leader });
    let nextHandoverMs = 0;
    while (this.leader === leader && holdsEpoch()) {
      leader.update(this.record);
      await this.reviewMark(engine);
      const wantsOut = this.record.successor !== "" || this.context.isLeaving() || engine.log.spaceShortage;
      const mayHandOver = wantsOut && this.isServing && holdsEpoch() && clock.monotonicMs() >= nextHandoverMs;
      const successor = mayHandOver ? chooseSuccessor(this.context, { engine, leader }) : undefined;
      if (!successor) await this.signal.wait(wantsOut ? TICK_MS : Infinity);
      else if (!(await this.handOver({ engine, leader }, successor)))
        nextHandoverMs = clock.monotonicMs() + 2 * HANDOVER_STEP_MS;
    }
    if (this.isClosing) await engine.drain(shuttingDown());
    this.stepDown();
  }

  /** Commits a record of the epoch, catches up with the name server's definitions, and then serves. */
  private startServing({ engine, leader }: Leading): void {
    const { name, nameServer, logger } = this.context;
    const { epoch, forcedAtEpoch, earlierForcedAtEpoch } = leader.firstRecord;
    const starting = this.enter({ kind: "starting", engine, leader });
    const start = async (): Promise<void> => {
      const api = await engine.lead({
        epoch,
        forcedAtEpoch,
        earlierForcedAtEpoch,
        offsetCeiling: offsetCeilingOf(leader.firstRecord),
        space: leader.space,
        appended: () => leader.appended(),
        mayRemove: () => !leader.hasLearner,
        allowsFormat: (version) => nameServer.allowsFormat(version),
        findShard: this.context.findShard,
        sendTo: this.context.sendTo,
        topics: () => nameServer.assignment(name.shard).topics,
      });
      const led = { ...this.context, engine, api, epoch };
      await syncMetadata(led, () => this.state === starting);
      if (this.state !== starting) return;
      invariant(engine.committed > leader.startPosition, "a leader served before its epoch was committed", { epoch });
      this.enter({ kind: "serving", engine, leader, api, metadataSync: keepMetadataInSync(led) });
      logger.debug({ shard: name.shard, epoch }, "Serving a shard");
      this.context.changed();
    };
    // It fails when the replica leaves this state, and the code that made it leave reports why.
    start().catch((err: unknown): void => logger.debug({ shard: name.shard, err }, "A shard did not start"));
  }

  /**
   * Refuses new calls, answers the ones in progress, and names the successor. So no send has an unknown outcome, and no
   * send to an async topic is lost. If a step fails, it serves again and returns false.
   */
  private async handOver({ engine, leader }: Leading, successor: string): Promise<boolean> {
    const { name, logger } = this.context;
    const handing = this.enter({ kind: "handing-over", engine, leader });
    await engine.settle(notServing(name.shard, handing), HANDOVER_STEP_MS);
    const isSettled = this.state === handing && engine.committed === engine.log.endPosition;
    if (isSettled && (await nameSuccessor(this.context, leader.epoch, successor))) {
      // The snapshot of a clean stop is saved now, because a follower's log may never again be all committed.
      if (this.state === handing && this.context.isLeaving()) void engine.capture()();
      logger.info({ shard: name.shard, to: successor }, "A shard was handed over");
      return true;
    }
    if (this.state === handing && this.record.leader === name.broker) this.startServing(handing);
    return false;
  }

  // Following

  /** Follows the leader over one connection. Returns the change that the log needs before the next, if any. */
  private async follow(engine: ShardEngine, isBeyondRepair: boolean): Promise<LogChange | undefined> {
    const { name, logger } = this.context;
    const unconfirmed = this.unconfirmedRemovals(engine);
    const wantsSnapshot = isBeyondRepair || unconfirmed.length > 0;
    const follower = new Follower(this.context, engine, this.mark, wantsSnapshot, unconfirmed);
    this.enter({ kind: "following", engine, follower });
    void follower.ended.then(() => this.signal.raise());
    while (!this.isClosing && follower.isCurrent) await this.signal.wait();
    follower.stop();
    if (this.isClosing && engine.committed === engine.log.endPosition) await engine.drain(shuttingDown());
    else if (engine.log.spaceShortage) await engine.sweepNow();
    this.stepDown();
    const end = await follower.ended;
    if (end.kind !== "redial") return end;
    const { error } = end;
    const hasNoRoom = error?.code === "DISK_FULL" && follower.expectsSnapshot;
    if (hasNoRoom && (await mayDiscardLog(this.context, engine.log, follower.leaderEpoch!))) return { kind: "discard" };
    // A refusal or a full disk will not pass at once, and each try keeps the leader from deleting segments for a while.
    const isLasting = error !== undefined && error.code !== "UNAVAILABLE" && error.code !== "NOT_LEADER";
    // A failure that only repeats the last one is not logged again.
    if (isLasting && error.reason !== this.lastFailure?.reason) {
      this.lastFailure = error;
      logger.error(
        { shard: name.shard, leader: follower.leader, error: error.message },
        "A replica cannot follow its leader",
      );
    }
    this.redialMs = isLasting ? Math.min(2 * this.redialMs, REDIAL_MS_MAX) : REDIAL_MS_MIN;
    if (!this.isClosing && !follower.isOutdated)
      await this.signal.wait(wantsSnapshot ? RETRY_MS + this.redialMs : this.redialMs);
    return undefined;
  }

  /**
   * A snapshot transfer can leave out segments whose removal is logged after the snapshot. The replica reaches those
   * records as it catches up, unless a forced leader has given them up meanwhile. Then the segments are needed again.
   */
  private unconfirmedRemovals({ log }: ShardEngine): Range[] {
    const { forcedAtEpoch } = this.record;
    const isFromBeforeForce = forcedAtEpoch > 0 && Math.max(log.lastEpoch, this.installedInEpoch) <= forcedAtEpoch;
    return isFromBeforeForce && !this.isComplete ? log.removedRanges() : [];
  }
}

export function shardMissing(directory: string, lastResort: string = ""): GantryError {
  return fileError("DATA_DAMAGED", (name) => `The shard in ${name(directory)} is missing.`, {
    hint: `Put its folder back, or restore the data directory from a backup. ${lastResort}`.trim(),
  });
}

function shuttingDown(): GantryError {
  return new GantryError("UNAVAILABLE", "The broker is shutting down.", {
    hint: "Try again shortly.",
    retryable: true,
  });
}
