import type {
  FollowRequestSchema,
  FollowResponseSchema,
  Hello,
} from "../../../../gen/gantry/peer/v1/replication_pb.js";
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import type { Clock, Timer } from "../../../common/util/clock.js";
import { REDIAL_TICKS, SILENCE_TICKS, startTicking } from "../../../common/model/cluster-timing.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import type { Link, LinkListener } from "../../../common/model/network.js";
import type { LogTransfer } from "../../../engine/log/transfer/log-transfer.js";
import { protocolViolation, historyOf } from "../replica-state.js";
import { FollowerFeed } from "./follower-feed.js";
import { isBeyondMemory, lastEpochOf, sharedEnd } from "../history.js";
import { ReplicatedSpace } from "./replicated-space.js";
import type { Throttle } from "./throttle.js";

/** Followers of a new leader may first have to cut their logs and open them again. */
const ARRIVAL_TICKS = 10;
/** Sends wait this long for a follower that cannot be dropped. Then they fail. */
const LOST_TOUCH_TICKS = 20;
/** A learner this close to the commit point is waited for, so that it can reach it however busy the shard is. */
const JOINING_BYTES = 4 * 1024 * 1024;
/** With no bytes to carry it, a new commit point is sent by itself after this long. */
const COMMIT_NOTICE_MS = 2;

/** For a follower that has to change its log, and dial again. */
const DEAF: LinkListener<typeof FollowRequestSchema> = {
  message: (): void => undefined,
  closed: (): void => undefined,
};

export interface LeaderOptions {
  readonly log: LogTransfer;
  readonly broker: string;
  /** As of taking the epoch, which it names. */
  readonly record: ShardRecord;
  readonly clock: Clock;
  readonly logger: Logger;
  readonly throttle: Throttle;
  /** Asks for this in-sync set, if the record still has this version. The answer comes through `update`. */
  propose(version: number, inSync: readonly string[]): Promise<void>;
  committed(position: number): void;
  /** Captures the state as of the log's end. Returns the function that saves it as a snapshot, and never fails. */
  capture(): () => Promise<void>;
  /** The followers that the commit point has waited for too long. Empty once they are back or replaced. */
  waitingFor(brokers: readonly string[]): void;
}

/** Leads one log for one epoch: feeds its followers, moves the commit point, and keeps the in-sync set true. */
export class Leader {
  readonly epoch: number;
  readonly space: ReplicatedSpace;
  private readonly options: LeaderOptions;
  private record: ShardRecord;
  /** All that earlier leaders committed lies below this. */
  private readonly startPosition: number;
  /** For followers that await a snapshot. `save` is unset once it has been called. */
  private captured: { position: number; save: (() => Promise<void>) | undefined } | undefined;
  /** A snapshot can never be cut off, so no copy that lacks this much may come to lead. */
  private snapshotFloor: number = 0;
  private committed: number = 0;
  private readonly feeds: Map<string, FollowerFeed> = new Map();
  /** For each in-sync follower without a feed: the ticks left until it is dropped. Below 0 it is overdue. */
  private readonly patience: Map<string, number> = new Map();
  /** Learners that the commit point already waits for. */
  private readonly joining: Set<string> = new Set();
  /** It may be stored at any moment, even if no answer ever comes, until the record has a later version. */
  private proposal: { version: number; inSync: readonly string[]; asking: boolean } | undefined;
  private missing: readonly string[] = [];
  private learnerTicks: number = 0;
  /** How long synced records have waited for the commit point to move. */
  private stalledTicks: number = 0;
  private disk: { synced: number; stuckTicks: number } = { synced: 0, stuckTicks: 0 };
  private ticker: Timer | undefined;
  private commitNotice: Timer | undefined;
  private stopped: boolean = false;

  constructor(options: LeaderOptions) {
    this.options = options;
    this.record = options.record;
    this.epoch = options.record.epoch;
    this.space = new ReplicatedSpace(options.log, () => this.followersIn(this.record.inSync));
    this.startPosition = options.log.endPosition;
    for (const broker of this.followersIn(this.record.inSync)) this.patience.set(broker, ARRIVAL_TICKS);
    this.update(this.record);
  }

  /** A follower is catching up, or has just been, and may need any segment that there is. */
  get hasLearner(): boolean {
    return this.learnerTicks > 0;
  }

  /** Its own disk has synced nothing for too long, so another copy had better lead. */
  get isStuck(): boolean {
    return this.disk.stuckTicks >= SILENCE_TICKS;
  }

  /** By follower, for those that are connected. */
  lagBytes(): Record<string, number> {
    return Object.fromEntries(
      [...this.feeds].map(([broker, { synced, transferredBytes }]) => [
        broker,
        this.options.log.endPosition - synced - transferredBytes,
      ]),
    );
  }

  /** The followers that could take over at once. None while the commit point is held up, since a handover waits for it. */
  eligibleFollowers(): string[] {
    const followers = this.followersIn(this.record.inSync);
    const isClose = (broker: string): boolean => {
      const feed = this.feeds.get(broker);
      return feed !== undefined && feed.whole && feed.synced >= this.startPosition;
    };
    if (this.stalledTicks > ARRIVAL_TICKS || !followers.every(isClose)) return [];
    return followers.filter((broker) => !this.feeds.get(broker)!.leaving);
  }

  /** Takes a newer record of this leader's own epoch. */
  update(record: ShardRecord): void {
    if (record.version < this.record.version) return;
    if (record.inSync.join() !== this.record.inSync.join()) {
      this.options.logger.info({ shard: record.id, inSync: record.inSync }, "The in-sync set has changed");
    }
    this.record = record;
    for (const broker of this.feeds.keys()) if (!record.replicas.includes(broker)) this.drop(broker, 0);
    if (this.proposal && record.version > this.proposal.version) this.proposal = undefined;
    if (record.replicas.length > 1) this.ticker ??= startTicking(this.options.clock, () => this.tick());
    this.advance();
  }

  appended(): void {
    for (const feed of this.feeds.values()) feed.pump();
  }

  /** Moves the commit point to what every copy that counts has synced. */
  advance(): void {
    if (this.stopped) return;
    const { log, clock } = this.options;
    let position = log.syncedPosition;
    for (const broker of this.counted()) position = Math.min(position, this.feeds.get(broker)?.synced ?? 0);
    if (position <= this.committed) return;
    this.committed = position;
    this.stalledTicks = 0;
    if (this.feeds.size > 0) {
      this.commitNotice ??= clock.after(COMMIT_NOTICE_MS, (): void => {
        this.commitNotice = undefined;
        for (const feed of this.feeds.values()) feed.tellCommitted();
      });
    }
    this.options.committed(position);
  }

  accept(link: Link<typeof FollowResponseSchema>, hello: Hello): LinkListener<typeof FollowRequestSchema> {
    const { log, logger } = this.options;
    const copy = hello.copy!;
    const { broker } = copy;
    if (
      Math.max(hello.epoch, lastEpochOf(copy)) > this.epoch ||
      !this.followersIn(this.record.replicas).includes(broker)
    ) {
      const reason = `This broker does not lead shard ${this.record.id} for ${quote(broker)} in epoch ${hello.epoch}.`;
      throw new GantryError("NOT_LEADER", reason, { retryable: true });
    }
    if (lastEpochOf(copy) === this.epoch && !(copy.end <= log.endPosition)) {
      throw protocolViolation(`it claims ${copy.end} bytes of a log that has ${log.endPosition}`);
    }
    const shared = sharedEnd(copy, historyOf(log));
    const { forcedAtEpoch } = this.record;
    if (forcedAtEpoch > 0 && lastEpochOf(copy) <= forcedAtEpoch && shared < copy.end) {
      link.send({ step: { case: "welcome", value: { epoch: this.epoch, superseded: true } } });
      return DEAF;
    }
    const needsSeed = hello.wantsSeed || isBeyondMemory(copy, historyOf(log));
    if (!needsSeed && shared < copy.committed)
      throw protocolViolation("it holds committed records that this leader lacks");
    const lose = (error: GantryError): void => {
      if (this.feeds.get(broker) !== feed) return;
      logger.debug({ shard: this.record.id, broker, error: error.reason }, "A follower has gone");
      this.drop(broker, REDIAL_TICKS);
    };
    const throttle = (): Throttle | undefined => (this.mayWaitFor(broker) ? undefined : this.options.throttle);
    const feed = new FollowerFeed(
      { log, link, committed: (): number => this.committed, throttle, failed: lose },
      shared,
    );
    link.send({
      step: {
        case: "welcome",
        value: { epoch: this.epoch, sharedEnd: shared, end: log.endPosition, seeds: needsSeed },
      },
    });
    this.drop(broker, this.patience.get(broker) ?? REDIAL_TICKS);
    if (!needsSeed && shared < copy.end) {
      this.patience.set(broker, Math.max(this.patience.get(broker)!, ARRIVAL_TICKS));
      return DEAF;
    }
    this.feeds.set(broker, feed);
    this.patience.delete(broker);
    this.learnerTicks = SILENCE_TICKS;
    if (needsSeed) feed.startSnapshotTransfer();
    else feed.pump();
    return {
      message: ({ step }): void => {
        if (step.case !== "confirm" || this.feeds.get(broker) !== feed) return;
        feed.confirm(step.value);
        this.space.heard(broker, step.value);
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

  private followersIn(brokers: readonly string[]): string[] {
    return brokers.filter((broker) => broker !== this.options.broker);
  }

  /** The followers that the commit point waits for. */
  private counted(): string[] {
    return this.followersIn([...this.record.inSync, ...(this.proposal?.inSync ?? []), ...this.joining]);
  }

  /**
   * Makes the snapshot that takes followers past damage. It cannot wait for the commit point, which may be waiting for
   * them. It is enough that every copy which could lead has its records.
   */
  private reviewSnapshot(): void {
    const { log, capture } = this.options;
    if (!this.captured && ![...this.feeds.values()].some((feed) => feed.awaitsSnapshot)) return;
    const { position, save } = (this.captured ??= { position: log.endPosition, save: capture() });
    const lacks = (broker: string): boolean => {
      const feed = this.feeds.get(broker);
      return !feed || (feed.synced < position && !feed.awaitsSnapshot);
    };
    if (!save || log.syncedPosition < position || this.counted().some(lacks)) return;
    this.snapshotFloor = position;
    this.captured.save = undefined;
    void save().finally(() => (this.captured = undefined));
  }

  /** Sends wait for this follower, or for one that only a learner can stand in for. */
  private mayWaitFor(broker: string): boolean {
    const { record, proposal, joining, feeds } = this;
    if (record.inSync.includes(broker) || joining.has(broker) || proposal?.inSync.includes(broker)) return true;
    const isReliable = (name: string): boolean => {
      const feed = feeds.get(name);
      return feed ? !feed.hasConfirmed || (feed.whole && !feed.leaving) : (this.patience.get(name) ?? 0) > 0;
    };
    return record.inSync.length > 1 && !this.followersIn(record.inSync).some(isReliable);
  }

  private drop(broker: string, patienceTicks: number): void {
    this.feeds.get(broker)?.close();
    this.feeds.delete(broker);
    this.joining.delete(broker);
    this.patience.set(broker, patienceTicks);
  }

  private tick(): void {
    const { syncedPosition: synced, endPosition } = this.options.log;
    const isStuck = synced === this.disk.synced && synced < endPosition;
    this.disk = { synced, stuckTicks: isStuck ? this.disk.stuckTicks + 1 : 0 };
    this.learnerTicks--;
    if (synced > this.committed) this.stalledTicks++;
    for (const [broker, ticks] of this.patience) this.patience.set(broker, ticks - 1);
    for (const [broker, feed] of this.feeds) {
      feed.tick();
      if (feed.isUnresponsive) this.drop(broker, 0);
      else if (!feed.whole || !this.record.inSync.includes(broker)) this.learnerTicks = SILENCE_TICKS;
    }
    this.advance();
    this.reviewSnapshot();
    this.reviewSet();
    if (this.proposal && !this.proposal.asking) this.ask();
  }

  private reviewSet(): void {
    const { record, feeds, joining } = this;
    if (this.stopped) return;
    const floor = Math.max(this.committed, this.startPosition, this.snapshotFloor);
    const ready: string[] = [];
    for (const [broker, { whole, synced, leaving }] of feeds) {
      if (record.inSync.includes(broker) || !whole || leaving) joining.delete(broker);
      else if (synced >= floor - JOINING_BYTES) joining.add(broker);
      if (joining.has(broker) && synced >= floor) ready.push(broker);
    }
    // One that has lost its log counts as gone: another copy may be ready long before it has caught up.
    const isGone = (broker: string): boolean => {
      const feed = feeds.get(broker);
      // One that keeps dialling and getting nowhere would otherwise never run out of patience.
      if (this.stalledTicks >= SILENCE_TICKS && (feed?.synced ?? 0) <= this.committed) return true;
      return feed ? feed.hasConfirmed && !feed.whole : (this.patience.get(broker) ?? 0) <= 0;
    };
    const gone = this.followersIn(record.inSync).filter(isGone);
    const present = [...record.inSync.filter((broker) => !gone.includes(broker)), ...ready];
    const staying = present.filter((broker) => !feeds.get(broker)?.leaving);
    // The set never shrinks to the leader alone. It stays as it is, so that whichever follower returns can carry on.
    const fewest = record.single ? 1 : 2;
    const inSync = staying.length >= fewest ? staying : present;
    if (!this.proposal && inSync.length >= fewest && inSync.join() !== record.inSync.join()) {
      this.proposal = { version: record.version, inSync, asking: false };
      this.ask();
    }
    this.reviewTouch();
  }

  private reviewTouch(): void {
    const counted = new Set(this.followersIn([...this.record.inSync, ...(this.proposal?.inSync ?? [])]));
    const isStalled = this.stalledTicks >= SILENCE_TICKS + LOST_TOUCH_TICKS;
    const missing = [...counted].filter((broker) => {
      const feed = this.feeds.get(broker);
      if (feed) return isStalled && feed.synced <= this.committed;
      return isStalled || (this.patience.get(broker) ?? 0) <= -LOST_TOUCH_TICKS;
    });
    if (missing.join() === this.missing.join()) return;
    this.missing = missing;
    this.options.waitingFor(missing);
  }

  private ask(): void {
    const proposal = this.proposal!;
    proposal.asking = true;
    this.options
      .propose(proposal.version, proposal.inSync)
      .catch((err: unknown): void =>
        this.options.logger.debug({ shard: this.record.id, err }, "The in-sync set is not stored yet"),
      )
      .finally(() => (proposal.asking = false));
  }
}
