/**
 * The leader's side of replication for one epoch: it feeds the followers, decides how far the commit point may move, and
 * asks the name server to change the in-sync set.
 *
 * What it keeps true:
 * - The commit point passes only what every counted replica has synced. A follower is counted from before the leader asks
 *   to add it until after its removal is stored, so any replica that could be elected has all that is committed.
 * - The in-sync set never shrinks to the leader alone, unless the shard is `single`.
 */
import type {
  CopyState,
  FollowRequestSchema,
  FollowResponseSchema,
  Hello,
} from "../../../../gen/gantry/peer/v1/replication_pb.js";
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import type { Timer } from "../../../common/util/clock.js";
import { REDIAL_TICKS, SILENCE_TICKS, startTicking } from "../../../common/model/cluster/cluster-timing.js";
import { GantryError, invariant, quote } from "../../../common/model/errors.js";
import type { Link, LinkListener } from "../../../common/model/cluster/network.js";
import type { ShardEngine } from "../../../engine/shard/shard-engine.js";
import { historyOf, protocolViolation } from "../peer-checks.js";
import type { ReplicaContext } from "../replica-context.js";
import { FollowerFeed } from "./follower-feed.js";
import { isBeyondMemory, lastEpochOf, sharedEnd } from "../history.js";
import { ReplicatedSpace } from "./replicated-space.js";
import type { Throttle } from "./throttle.js";

/** Followers of a new leader may first have to truncate their logs and open them again. */
const ARRIVAL_TICKS = 10;
/** Sends wait this long for a follower that cannot be dropped. Then they fail. */
const MISSING_TICKS = 20;
/** The commit point waits for a learner (a follower outside the set) that is this close, so that it can catch up. */
const JOINING_BYTES = 4 * 1024 * 1024;
/** With no bytes to carry it, a new commit point is sent by itself after this long. */
const COMMIT_NOTICE_MS = 2;

/** Listens to a follower that has to change its log and then dial again. */
const IGNORE: LinkListener<typeof FollowRequestSchema> = {
  message: (): void => undefined,
  closed: (): void => undefined,
};

export class Leader {
  readonly epoch: number;
  /** All that earlier leaders committed lies below this. */
  readonly startPosition: number;
  readonly space: ReplicatedSpace;
  private record: ShardRecord;
  /** The state as captured for followers that await a snapshot. `save` is unset once it has been called. */
  private captured: { position: number; save: (() => Promise<void>) | undefined } | undefined;
  /** A log cannot be truncated below a snapshot, so a follower needs this much to join the in-sync set. */
  private snapshotFloor: number = 0;
  private readonly feeds: Map<string, FollowerFeed> = new Map();
  /** For each in-sync follower without a feed: the ticks left until it is dropped. Below 0 it is overdue. */
  private readonly graceTicks: Map<string, number> = new Map();
  /** Learners that the commit point already waits for. */
  private readonly joining: Set<string> = new Set();
  /** The set that was asked for. Until the record has a later version it may yet be stored, even with no answer. */
  private proposal: { version: number; inSync: readonly string[]; asking: boolean } | undefined;
  /** The followers that the commit point has waited for too long. */
  private missing: readonly string[] = [];
  private learnerTicks: number = 0;
  /** How long synced records have waited for the commit point to move. */
  private stalledTicks: number = 0;
  private disk: { synced: number; stuckTicks: number } = { synced: 0, stuckTicks: 0 };
  private ticker: Timer | undefined;
  private commitNotice: Timer | undefined;
  private stopped: boolean = false;

  /** `firstRecord` is the shard's record as of taking the epoch. */
  constructor(
    private readonly context: ReplicaContext,
    private readonly engine: ShardEngine,
    readonly firstRecord: ShardRecord,
    private readonly missingChanged: (brokers: readonly string[]) => void,
  ) {
    this.record = firstRecord;
    this.epoch = firstRecord.epoch;
    invariant(this.epoch > engine.lastEpoch, "a leader reused an epoch", { epoch: this.epoch, last: engine.lastEpoch });
    this.space = new ReplicatedSpace(engine.log, () => this.followersIn(this.record.inSync));
    this.startPosition = engine.log.endPosition;
    for (const broker of this.followersIn(firstRecord.inSync)) this.graceTicks.set(broker, ARRIVAL_TICKS);
    this.update(firstRecord);
  }

  /** A follower is catching up, or has just been, and may need any segment that there is. */
  get hasLearner(): boolean {
    return this.learnerTicks > 0;
  }

  /** The leader's disk has synced nothing for too long, so another replica should lead. */
  get isStuck(): boolean {
    return this.disk.stuckTicks >= SILENCE_TICKS;
  }

  /** By follower, for those that are connected. */
  lagBytes(): Record<string, number> {
    return Object.fromEntries(
      [...this.feeds].map(([broker, { synced, transferredBytes }]) => [
        broker,
        this.engine.log.endPosition - synced - transferredBytes,
      ]),
    );
  }

  /** The followers that could take over at once. None while the commit point is held up, since a handover waits for it. */
  eligibleFollowers(): string[] {
    const followers = this.followersIn(this.record.inSync);
    const isClose = (broker: string): boolean => {
      const feed = this.feeds.get(broker);
      return feed !== undefined && feed.isComplete && feed.synced >= this.startPosition;
    };
    if (this.stalledTicks > ARRIVAL_TICKS || !followers.every(isClose)) return [];
    return followers.filter((broker) => !this.feeds.get(broker)!.leaving);
  }

  /** Takes a newer record of this leader's own epoch. */
  update(record: ShardRecord): void {
    invariant(record.epoch === this.epoch && record.leader === this.context.name.broker, "a deposed leader went on", {
      epoch: this.epoch,
      recordEpoch: record.epoch,
    });
    if (record.version < this.record.version) return;
    if (record.inSync.join() !== this.record.inSync.join()) {
      this.context.logger.info({ shard: record.id, inSync: record.inSync }, "The in-sync set has changed");
    }
    this.record = record;
    for (const broker of this.feeds.keys()) if (!record.replicas.includes(broker)) this.drop(broker, 0);
    if (this.proposal && record.version > this.proposal.version) this.proposal = undefined;
    if (record.replicas.length > 1) this.ticker ??= startTicking(this.context.clock, () => this.tick());
    this.advance();
  }

  appended(): void {
    for (const feed of this.feeds.values()) feed.pump();
  }

  /** Moves the commit point to what every counted replica has synced. */
  advance(): void {
    if (this.stopped) return;
    let position = this.engine.log.syncedPosition;
    for (const broker of this.counted()) position = Math.min(position, this.feeds.get(broker)?.synced ?? 0);
    if (position <= this.engine.committed) return;
    this.stalledTicks = 0;
    if (this.feeds.size > 0) {
      this.commitNotice ??= this.context.clock.after(COMMIT_NOTICE_MS, (): void => {
        this.commitNotice = undefined;
        for (const feed of this.feeds.values()) feed.announceCommit();
      });
    }
    this.engine.commit(position);
  }

  accept(link: Link<typeof FollowResponseSchema>, hello: Hello): LinkListener<typeof FollowRequestSchema> {
    const { log } = this.engine;
    const { logger } = this.context;
    const peer = hello.copy!;
    const { broker } = peer;
    if (
      Math.max(hello.epoch, lastEpochOf(peer)) > this.epoch ||
      !this.followersIn(this.record.replicas).includes(broker)
    ) {
      const reason = `This broker does not lead shard ${this.record.id} for ${quote(broker)} in epoch ${hello.epoch}.`;
      throw new GantryError("NOT_LEADER", reason, { retryable: true });
    }
    if (lastEpochOf(peer) === this.epoch && !(peer.end <= log.endPosition)) {
      throw protocolViolation(`it claims ${peer.end} bytes of a log that has ${log.endPosition}`);
    }
    const shared = sharedEnd(peer, historyOf(log));
    const { forcedAtEpoch } = this.record;
    if (forcedAtEpoch > 0 && lastEpochOf(peer) <= forcedAtEpoch && shared < peer.end) {
      link.send({ step: { case: "welcome", value: { epoch: this.epoch, superseded: true } } });
      return IGNORE;
    }
    const needsSnapshot = hello.wantsSeed || isBeyondMemory(peer, historyOf(log));
    if (!needsSnapshot && shared < peer.committed)
      throw protocolViolation("it holds committed records that this leader lacks");
    const lose = (error: GantryError): void => {
      if (this.feeds.get(broker) !== feed) return;
      logger.debug({ shard: this.record.id, broker, error: error.reason }, "A follower has gone");
      this.drop(broker, REDIAL_TICKS);
    };
    const throttle = (): Throttle | undefined => (this.mayWaitFor(broker) ? undefined : this.context.throttle);
    const feed = new FollowerFeed(
      { engine: this.engine, link, keeping: hello.keeping, throttle, failed: lose },
      shared,
    );
    link.send({
      step: {
        case: "welcome",
        value: { epoch: this.epoch, sharedEnd: shared, end: log.endPosition, seeds: needsSnapshot },
      },
    });
    this.drop(broker, this.graceTicks.get(broker) ?? REDIAL_TICKS);
    if (!needsSnapshot && shared < peer.end) {
      this.graceTicks.set(broker, Math.max(this.graceTicks.get(broker)!, ARRIVAL_TICKS));
      return IGNORE;
    }
    this.feeds.set(broker, feed);
    this.graceTicks.delete(broker);
    this.learnerTicks = SILENCE_TICKS;
    if (needsSnapshot) this.sendSnapshot(feed, peer);
    else feed.pump();
    return {
      message: ({ step }): void => {
        if (step.case !== "confirm" || this.feeds.get(broker) !== feed) return;
        feed.confirm(step.value);
        this.space.record(broker, step.value);
        this.advance();
        if (!this.record.inSync.includes(broker) || this.missing.length > 0 || feed.leaving) this.reviewSet();
      },
      closed: lose,
    };
  }

  stop(): void {
    this.stopped = true;
    this.ticker?.cancel();
    this.commitNotice?.cancel();
    const error = new GantryError("NOT_LEADER", `This broker no longer leads shard ${this.record.id}.`, {
      retryable: true,
    });
    for (const feed of this.feeds.values()) feed.close(error);
    this.feeds.clear();
  }

  /**
   * A follower keeps its own bytes only where the snapshot covers them, so the snapshot must reach past the damage that
   * it could repair. An in-sync follower has already been asked for those bytes.
   */
  private sendSnapshot(feed: FollowerFeed, { broker, end }: CopyState): void {
    const { log } = this.engine;
    const repairable = this.counted().includes(broker) ? [] : log.damage.filter(({ start }) => start < end);
    const position = repairable.reduce((last, damage) => Math.max(last, Math.min(damage.end, log.endPosition)), 0);
    if (position > log.snapshotPosition) feed.startSnapshotTransferFrom(position);
    else feed.startSnapshotTransfer();
  }

  private followersIn(brokers: readonly string[]): string[] {
    return brokers.filter((broker) => broker !== this.context.name.broker);
  }

  /** The followers that the commit point waits for. */
  private counted(): string[] {
    return this.followersIn([...this.record.inSync, ...(this.proposal?.inSync ?? []), ...this.joining]);
  }

  /**
   * Saves the snapshot that takes followers past damage in this log. It cannot wait for the commit point, which may be
   * waiting for those followers. It is enough that every replica which could lead has the snapshot's records.
   */
  private reviewSnapshot(): void {
    const { log } = this.engine;
    if (!this.captured && ![...this.feeds.values()].some((feed) => feed.awaitsSnapshot)) return;
    const { position, save } = (this.captured ??= { position: log.endPosition, save: this.engine.capture() });
    const lacks = (broker: string): boolean => {
      const feed = this.feeds.get(broker);
      return !feed || (feed.synced < position && !feed.awaitsSnapshot);
    };
    if (!save || log.syncedPosition < position || this.counted().some(lacks)) return;
    this.snapshotFloor = position;
    this.captured.save = undefined;
    void save().finally(() => (this.captured = undefined));
  }

  /** Sends wait for this follower, or soon may, because no in-sync follower is left. Such a follower is not throttled. */
  private mayWaitFor(broker: string): boolean {
    const { record, proposal, joining, feeds } = this;
    if (record.inSync.includes(broker) || joining.has(broker) || proposal?.inSync.includes(broker)) return true;
    const isReliable = (name: string): boolean => {
      const feed = feeds.get(name);
      return feed ? !feed.hasConfirmed || (feed.isComplete && !feed.leaving) : (this.graceTicks.get(name) ?? 0) > 0;
    };
    return record.inSync.length > 1 && !this.followersIn(record.inSync).some(isReliable);
  }

  private drop(broker: string, graceTicks: number): void {
    this.feeds.get(broker)?.close();
    this.feeds.delete(broker);
    this.joining.delete(broker);
    this.graceTicks.set(broker, graceTicks);
  }

  private tick(): void {
    const { syncedPosition: synced, endPosition } = this.engine.log;
    const isStuck = synced === this.disk.synced && synced < endPosition;
    this.disk = { synced, stuckTicks: isStuck ? this.disk.stuckTicks + 1 : 0 };
    this.learnerTicks--;
    if (synced > this.engine.committed) this.stalledTicks++;
    for (const [broker, ticks] of this.graceTicks) this.graceTicks.set(broker, ticks - 1);
    for (const [broker, feed] of this.feeds) {
      feed.tick();
      if (feed.isUnresponsive) this.drop(broker, 0);
      else if (!feed.isComplete || !this.record.inSync.includes(broker)) this.learnerTicks = SILENCE_TICKS;
    }
    this.advance();
    this.reviewSnapshot();
    this.reviewSet();
    if (this.proposal && !this.proposal.asking) this.propose();
  }

  private reviewSet(): void {
    const { record, feeds, joining } = this;
    if (this.stopped) return;
    const floor = Math.max(this.engine.committed, this.startPosition, this.snapshotFloor);
    const ready: string[] = [];
    for (const [broker, { isComplete, synced, leaving }] of feeds) {
      if (record.inSync.includes(broker) || !isComplete || leaving) joining.delete(broker);
      else if (synced >= floor - JOINING_BYTES) joining.add(broker);
      if (joining.has(broker) && synced >= floor) ready.push(broker);
    }
    // A follower that has lost its log counts as gone, since another replica may be ready long before it has caught up.
    const isGone = (broker: string): boolean => {
      const feed = feeds.get(broker);
      // Each dial renews the grace period, so a follower that keeps dialling without progress needs its own limit.
      if (this.stalledTicks >= SILENCE_TICKS && (feed?.synced ?? 0) <= this.engine.committed) return true;
      return feed ? feed.hasConfirmed && !feed.isComplete : (this.graceTicks.get(broker) ?? 0) <= 0;
    };
    const gone = this.followersIn(record.inSync).filter(isGone);
    const present = [...record.inSync.filter((broker) => !gone.includes(broker)), ...ready];
    const staying = present.filter((broker) => !feeds.get(broker)?.leaving);
    // The set never shrinks to the leader alone. It stays as it is, so that whichever follower returns can carry on.
    const fewest = record.single ? 1 : 2;
    const inSync = staying.length >= fewest ? staying : present;
    if (!this.proposal && inSync.length >= fewest && inSync.join() !== record.inSync.join()) {
      invariant(inSync.includes(this.context.name.broker), "a leader left its own in-sync set", { inSync });
      this.proposal = { version: record.version, inSync, asking: false };
      this.propose();
    }
    this.reviewMissing();
  }

  private reviewMissing(): void {
    const counted = new Set(this.followersIn([...this.record.inSync, ...(this.proposal?.inSync ?? [])]));
    const isStalled = this.stalledTicks >= SILENCE_TICKS + MISSING_TICKS;
    const missing = [...counted].filter((broker) => {
      const feed = this.feeds.get(broker);
      if (feed) return isStalled && feed.synced <= this.engine.committed;
      return isStalled || (this.graceTicks.get(broker) ?? 0) <= -MISSING_TICKS;
    });
    if (missing.join() === this.missing.join()) return;
    this.missing = missing;
    this.missingChanged(missing);
  }

  private propose(): void {
    const proposal = this.proposal!;
    proposal.asking = true;
    this.context.nameServer
      .setInSync(this.record.id, proposal.version, proposal.inSync)
      .catch((err: unknown): void =>
        this.context.logger.debug({ shard: this.record.id, err }, "The in-sync set is not stored yet"),
      )
      .finally(() => (proposal.asking = false));
  }
}
