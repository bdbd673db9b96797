/**
 * One open log and the state that follows from it. It knows nothing of the network: its owner tells it when to lead, when
 * to follow, and how far the log is committed.
 *
 * What it keeps true:
 * - It is the only owner of the commit point, which never moves back and never passes what is synced here.
 * - At most one journal takes writes. Stepping down stops that journal, and with it all work that began in its role.
 */
import type { Abandoned } from "../../../gen/gantry/v1/group_pb.js";
import type { GroupDefinition, TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { ReadRequest } from "../../../gen/gantry/v1/consumer_pb.js";
import { JumpCause } from "../../../gen/gantry/v1/topic_pb.js";
import { JUMP_CAUSES } from "../state/jumps.js";
import { type EventInit, holdsMessages, isCarried } from "../state/records/records.js";
import type { ShardState } from "../state/shard-state.js";
import { INDEXER_VERSION, indexRecord } from "../state/records/terms.js";
import type { Clock } from "../../common/util/clock.js";
import { GantryError, invariant } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";
import type { ShardApi } from "../../common/model/shard-api.js";
import type { Disk } from "../log/disk/disk.js";
import type { LogTransfer } from "../log/transfer/log-transfer.js";
import type { Space } from "../log/log-store.js";
import { openLogStore } from "../log/open-log-store.js";
import { explainDiskError } from "../log/disk/storage-errors.js";
import { distancePastCeiling, epochPastLost, jumpDistance, markedLoss, unmarkLoss } from "./accepted-loss.js";
import { AbandonedScan } from "./retention/absences.js";
import { Sweeper } from "./retention/sweeper.js";
import { createBasics } from "./basics.js";
import type { Basics } from "./parts.js";
import type { FailureTotals } from "../state/groups/failure-memory.js";
import type { Writer } from "./journal.js";
import type { ShardMeasures } from "./queries/measures.js";
import { type LeaderOperations, type OtherShards, startOperations } from "./operations.js";
import { jumpRecords, Recovery } from "./recovery.js";
import { firstSerial, type Serials } from "./send/serials.js";
import { saveSnapshot, Snapshots } from "./snapshots.js";
import { SpaceHolders } from "./retention/space-holders.js";
import type { DeliveryBudget } from "./reader/delivery-budget.js";
import { TopicRead } from "./delivery/topic-read.js";

/** How long a clean stop waits for its last writes to commit. */
const DRAIN_MS = 1000;
const SWEEP_INTERVAL_MS = 1000;

export interface ShardEngineOptions {
  readonly id: number;
  readonly directory: string;
  readonly disk: Disk;
  readonly clock: Clock;
  readonly logger: Logger;
  readonly segmentBytes: number;
  /** The open shards on the same disk, including this one. */
  readonly neighbours?: (() => readonly ShardEngine[]) | undefined;
  /** The broker's memory for messages on their way to consumers. */
  readonly budget?: DeliveryBudget | undefined;
  /** What failed messages take in all of the broker's replicas. */
  readonly failureTotals?: FailureTotals | undefined;
  /** The log has synced more. */
  synced(): void;
  /** The log's disk has become full, or has room again. */
  spaceChanged?(): void;
  /** Every call and stream has been failed. Close the shard, and open it again. */
  failed(error: GantryError): void;
}

export interface HeldDefinitions {
  readonly topics: TopicDefinition[];
  readonly groups: GroupDefinition[];
}

export interface Lead extends Writer, OtherShards {
  /** False while another replica may need segments that are due to be deleted. */
  mayRemove(): boolean;
  /** The room for messages on the replicas that a commit needs. Default: the room on this disk. */
  readonly space?: Space;
  /** The topics that the name server has on this shard. */
  topics(): readonly TopicDefinition[];
  /** The shard's epoch when an operator last forced a leader. A log with no later epoch makes its offsets jump. */
  readonly forcedAtEpoch?: number;
  /** The same, for the forced leader before that one. */
  readonly earlierForcedAtEpoch?: number;
  /** An offset that no earlier leader has reached in any queue. */
  readonly offsetCeiling?: number;
}

/** What runs while the shard leads or follows. */
interface Role {
  readonly basics: Basics;
  readonly snapshots: Snapshots;
  readonly sweeper: Sweeper;
  /** Set once a leader takes calls. */
  operations?: LeaderOperations;
  /** A follower serves reads once the commit point is here. Before that, it cannot tell which messages are committed. */
  readableFrom?: number;
}

export class ShardEngine {
  failure: GantryError | undefined;
  private commitPosition: number;
  private readonly state: ShardState;
  private readonly abandonedScan: AbandonedScan = new AbandonedScan();
  /** Kept until this replica first leads, because damage that was skipped in replay may hide offsets until then. */
  private recovery: Recovery | undefined;
  private role: Role | undefined;
  private serials: Serials & { epoch: number } = { epoch: 0, next: 0 };
  /** Work of earlier roles that may still be using the log. */
  private leftovers: Promise<unknown> = Promise.resolve();

  /** `loss` is what a repair or a backup has marked this directory with. */
  private constructor(
    private readonly options: ShardEngineOptions,
    readonly log: LogTransfer,
    recovery: Recovery,
    private loss: JumpCause | undefined,
  ) {
    this.recovery = recovery;
    this.state = recovery.state;
    this.state.groups.failureMemory.countTowards(options.failureTotals);
    this.commitPosition = log.snapshotPosition;
    log.listen({
      synced: (position: number): void => {
        if (this.failure) return;
        this.role?.basics.journal.synced(position);
        options.synced();
      },
      spaceChanged: (): void => options.spaceChanged?.(),
      failed: (error: GantryError): void => this.fail(error),
    });
  }

  static async open(options: ShardEngineOptions): Promise<ShardEngine> {
    const { id, directory, disk, clock, logger, segmentBytes } = options;
    const replayer = new Recovery(id);
    const indexing = { indexer: indexRecord, indexerVersion: INDEXER_VERSION, holdsMessages, isCarried };
    const loss = await markedLoss(disk, directory);
    const log = await openLogStore({ shard: id, directory, disk, clock, logger, segmentBytes, ...indexing, replayer });
    return new ShardEngine(options, log, replayer, loss);
  }

  /** The commit point. No record below it will ever be truncated. */
  get committed(): number {
    return this.commitPosition;
  }

  get lastEpoch(): number {
    return Math.max(this.log.lastEpoch, this.state.epoch);
  }

  /** The highest epoch that a shard with no other replica can have had. */
  get lastPossibleEpoch(): number {
    return this.loss === undefined ? this.lastEpoch : epochPastLost(this.lastEpoch, this.options.clock.wallMs());
  }

  /** When its newest message was stored, or 0. */
  get newestMs(): number {
    return this.state.time.latestMs;
  }

  /** The next offset of the queue that has gone furthest. */
  get highestOffset(): number {
    let highest = 0;
    for (const { queues } of this.state.topics.byId.values())
      for (const { next } of queues.values()) highest = Math.max(highest, next);
    return highest;
  }

  definitions(): HeldDefinitions {
    const { topics, groups } = this.state;
    return {
      topics: [...topics.byId.values()].map(({ definition }) => definition).filter(({ version }) => version > 0),
      groups: [...groups.byId.values()].map(({ definition }) => definition),
    };
  }

  /** Undefined unless it leads. */
  measure(): Promise<ShardMeasures> | undefined {
    return this.role?.operations?.measure();
  }

  /** Undefined unless it leads. */
  get outboxHold(): LeaderOperations["outboxHold"] | undefined {
    return this.role?.operations?.outboxHold;
  }

  /** Empty unless it leads. */
  abandoned(): Abandoned[] {
    return this.role?.operations ? this.abandonedScan.of(this.state, this.options.clock) : [];
  }

  /** Moves the commit point, and with it answers the calls that waited. */
  commit(position: number): void {
    if (position <= this.committed || this.failure) return;
    if (position > this.log.syncedPosition)
      invariant(false, "committed past what is synced", { position, synced: this.log.syncedPosition });
    this.commitPosition = position;
    this.log.markCommitted(position);
    this.role?.basics.journal.publish();
    this.role?.snapshots.takeIfDue();
  }

  /** Resolves once the epoch's record is committed. Rejects if the role ends first. */
  async lead(lead: Lead): Promise<ShardApi> {
    const { clock } = this.options;
    const { epoch } = lead;
    invariant(epoch >= this.lastEpoch, "led in an epoch that is over", { epoch, last: this.lastEpoch });
    const jumps = this.jumps(lead);
    const { knownAtMs } = this.state;
    const role = this.begin(lead, () => lead.mayRemove());
    const { journal } = role.basics;
    if (this.serials.epoch !== epoch) this.serials = { epoch, next: firstSerial() };
    // The epoch comes last: a log that a crash leaves with only some of the jumps makes them all again.
    const value = { epoch, timeMs: clock.wallMs(), scopesKeys: journal.allowsFormat(2) };
    journal.writeInParts([...jumps, { case: "epochStarted", value }]);
    await journal.committed();
    // So that the next start does not replay the damage, and jump again.
    if (jumps.length > 0) await role.snapshots.take();
    if (this.loss !== undefined) await this.forgetLoss();
    if (journal.stopped) throw journal.stopped;
    const states = (): ShardState[] => (this.options.neighbours?.() ?? [this]).map(({ state }) => state);
    role.operations = startOperations(
      role.basics,
      this.log,
      lead.space ?? this.log,
      this.serials,
      new SpaceHolders(states, clock),
      knownAtMs,
      lead,
    );
    return role.operations.api;
  }

  /** Call it once the log is known to be a prefix of the leader's. */
  follow(): void {
    this.begin(undefined, () => true).readableFrom = this.log.endPosition;
    // The leader has either lost nothing, or has already made its offsets jump.
    if (this.loss !== undefined) this.leftovers = Promise.all([this.leftovers, this.forgetLoss()]);
  }

  /** Appends bytes of the leader's log, and applies their records. */
  appendFromLeader(bytes: Buffer): void {
    invariant(this.role, "appended a leader's bytes without following");
    const end = this.log.endPosition;
    try {
      this.role.basics.journal.appendFromLeader(bytes);
    } catch (caught) {
      // The state may have taken only some of the records.
      if (this.log.endPosition !== end) this.fail(GantryError.from(caught));
      throw caught;
    }
  }

  /**
   * Deletes the segments whose removal is logged, and stops the role's background work. It is for a follower that has
   * stopped for lack of room: its connections end too soon for the regular rounds.
   */
  async sweepNow(): Promise<void> {
    const { role } = this;
    if (!role || this.committed < this.log.endPosition) return;
    role.basics.background.stop();
    await role.basics.background.settled();
    // Each round takes one of the two snapshots that a removal needs.
    for (let round = 0; round < 2 && this.role === role; round++) await role.sweeper.round();
  }

  /** Reads from a follower's own log, if it knows this version of the topic. */
  reader(definition: TopicDefinition): Pick<ShardApi, "read"> | undefined {
    const { basics, readableFrom = Infinity } = this.role ?? {};
    const topic = this.state.topics.byId.get(definition.id);
    if (!basics || this.committed < readableFrom || !topic || topic.definition.version < definition.version)
      return undefined;
    return {
      async *read(_: TopicDefinition, request: ReadRequest, signal: AbortSignal): AsyncGenerator<Buffer> {
        try {
          yield* new TopicRead(basics, topic, request).responses(signal);
        } catch (caught) {
          throw basics.journal.stopped ?? caught;
        }
      },
    };
  }

  /** Captures the state as of the log's end. Returns the function that saves it, to call once that end can never be truncated. */
  capture(): () => Promise<void> {
    const { state, log } = this;
    const position = log.endPosition;
    const sections = state.save();
    return (): Promise<void> => {
      const saving = saveSnapshot({ state, store: log, logger: this.options.logger }, position, sections);
      this.leftovers = Promise.all([this.leftovers, saving]).then(() => undefined);
      return saving;
    };
  }

  /** Reads every file once, and replaces a damaged snapshot. Yields how many bytes each step has read. */
  async *check(): AsyncGenerator<number> {
    for (let lost = await this.log.dropDamagedSnapshots(); lost > 0; lost--) await this.role?.snapshots.take();
    yield* this.log.check();
  }

  /** Ends the role, if there is one: its calls and streams fail with `error`. */
  stepDown(error: GantryError): void {
    const { role } = this;
    if (!role) return;
    this.role = undefined;
    stopCalls(role, error);
    role.basics.journal.abandon(error);
    this.leftovers = Promise.all([this.leftovers, role.basics.background.settled()]).then(() => undefined);
  }

  /** Takes no more calls, lets the last writes commit, and ends the role. False if they did not in time. */
  async settle(error: GantryError, limitMs: number): Promise<boolean> {
    const { role } = this;
    if (!role) return false;
    stopCalls(role, error);
    const timer = this.options.clock.after(limitMs, () => this.stepDown(error));
    await role.basics.journal.committed().catch(() => undefined);
    timer.cancel();
    if (this.role !== role) return false;
    this.stepDown(error);
    return true;
  }

  /** For a clean stop: settles, and saves the state. */
  async drain(error: GantryError): Promise<void> {
    const { role } = this;
    if (!role || !(await this.settle(error, DRAIN_MS))) return;
    await this.leftovers;
    if (!this.failure) await role.snapshots.takeLast();
  }

  async close(): Promise<void> {
    this.stepDown(new GantryError("UNAVAILABLE", `Shard ${this.options.id} is being closed.`, { retryable: true }));
    this.state.groups.failureMemory.countTowards(undefined);
    await this.leftovers;
    await this.log.close();
  }

  /** The records that keep offsets which lost messages may have had from being given out again. */
  private jumps({ forcedAtEpoch = 0, earlierForcedAtEpoch = 0, offsetCeiling = 0, topics }: Lead): EventInit[] {
    const { state, recovery } = this;
    const { id, clock, logger } = this.options;
    const accepted = forcedAtEpoch > 0 && state.epoch <= forcedAtEpoch ? JumpCause.FORCED_LEADER : this.loss;
    if (accepted === undefined && !recovery?.metDamage) return [];
    const why = { cause: accepted ?? JumpCause.DAMAGE, timeMs: Math.floor(clock.wallMs()) };
    // A jump that this log never saw may have been made from an older log, or an empty one, and so have gone further.
    const knownAtMs = earlierForcedAtEpoch > 0 && state.epoch <= earlierForcedAtEpoch ? 0 : state.knownAtMs;
    const records = jumpRecords(state, topics(), why, (queue): number => {
      if (accepted === undefined) return recovery!.hiddenOffsets(queue);
      const next = queue?.next ?? 0;
      const byClock = jumpDistance(next, knownAtMs, why.timeMs);
      if (accepted !== JumpCause.FORCED_LEADER) return byClock;
      return Math.max(byClock, distancePastCeiling(next, offsetCeiling, state.knownAtMs, why.timeMs));
    });
    if (records.length > 0)
      logger.error({ shard: id }, `The newest messages may be lost, so offsets jump after ${JUMP_CAUSES[why.cause]}`);
    return records;
  }

  private async forgetLoss(): Promise<void> {
    const { disk, directory } = this.options;
    this.loss = undefined;
    try {
      await unmarkLoss(disk, directory);
    } catch (caught) {
      this.fail(GantryError.from(explainDiskError(caught, directory)));
    }
  }

  private begin(writer: Writer | undefined, mayRemove: () => boolean): Role {
    if (this.failure) throw this.failure;
    const { clock, logger, segmentBytes, id } = this.options;
    this.stepDown(new GantryError("NOT_LEADER", `Shard ${id} has a new leader.`, { retryable: true }));
    if (writer) this.recovery = undefined;
    const { log, state } = this;
    const fail = (error: GantryError): void => this.fail(error);
    const basics = createBasics({
      log,
      state,
      commitPoint: this,
      writer,
      clock,
      logger,
      fail,
      budget: this.options.budget,
    });
    const snapshots = new Snapshots({ ...basics, store: log, segmentBytes });
    const sweeper = new Sweeper({ ...basics, store: log, snapshots, mayRemove });
    basics.background.repeat(SWEEP_INTERVAL_MS, () => sweeper.round());
    return (this.role = { basics, snapshots, sweeper });
  }

  private fail(cause: GantryError): void {
    const { id, logger } = this.options;
    if (this.failure) return;
    this.failure = cause;
    logger.error(
      { shard: id, err: cause.cause ?? cause },
      "The shard has stopped, and will be recovered from its disk",
    );
    // After a full disk it is back in a moment, and callers that try again get a definite answer.
    const code = cause.code === "DISK_FULL" ? "UNAVAILABLE" : "STORAGE_FAILED";
    this.stepDown(
      new GantryError(code, `Shard ${id} has stopped: ${cause.reason}`, { hint: cause.hint, retryable: true }),
    );
    this.options.failed(cause);
  }
}

/** What has been written may still commit. */
function stopCalls({ basics, operations }: Role, error: GantryError): void {
  basics.background.stop();
  basics.journal.stop(error);
  operations?.endStreams(error);
}
