/**
 * A shard's state: a pure function of its records. Replay may have skipped damaged records, so applying a record never
 * assumes that the earlier ones were seen. What a leader may write is stricter: see invariants.ts.
 */
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { type TopicDefinition, TopicDefinitionSchema } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { type ShardSection, ShardSectionSchema } from "../../../gen/gantry/store/v1/snapshot_pb.js";
import type { SnapshotSections } from "../log/log-store.js";
import { Groups } from "./groups/groups.js";
import { type Encoding, finish } from "./groups/groups-section.js";
import { OutboxState } from "./outbox.js";
import { Producers } from "./producers.js";
import { QueueLocks } from "./queue-locks.js";
import { decodeEvent, type Event, isCarried, isRun, newerFormat, RECORD_FORMAT_VERSION } from "./records/records.js";
import { readRun, type Run } from "./records/run.js";
import { SegmentUses } from "./segment-uses.js";
import { StoredTime } from "./stored-time.js";
import { Timers } from "./timers.js";
import { type QueueState, Topics } from "./topics.js";
import { Transactions } from "./transactions.js";

const DROPPED_IDS_MAX = 4096;

interface Section {
  save(): Uint8Array;
  restore(section: Uint8Array): void;
}

function* withSection(
  sections: Map<string, Uint8Array>,
  name: string,
  section: Encoding<Uint8Array>,
): Encoding<SnapshotSections> {
  return sections.set(name, yield* section);
}

/** With no settings, retention leaves its messages alone until the name server defines it again. */
function placeholderTopic(id: string): TopicDefinition {
  return create(TopicDefinitionSchema, { id, settings: {} });
}

/** Throws if a later release wrote the snapshot. Returns its "shard" section, which holds the version. */
export function refuseNewerState(sections: SnapshotSections): ShardSection {
  const own = fromBinary(ShardSectionSchema, sections.get("shard") ?? new Uint8Array());
  if (own.formatVersion > RECORD_FORMAT_VERSION) throw newerFormat(`a snapshot of version ${own.formatVersion}`);
  return own;
}

export class ShardState {
  readonly topics: Topics;
  readonly groups: Groups = new Groups();
  readonly locks: QueueLocks = new QueueLocks();
  readonly producers: Producers = new Producers();
  readonly transactions: Transactions = new Transactions();
  readonly outbox: OutboxState = new OutboxState();
  readonly timers: Timers = new Timers();
  readonly time: StoredTime = new StoredTime();
  readonly segments: SegmentUses = new SegmentUses();
  /** Keeps a caller with an old definition from bringing a topic or group back. */
  readonly droppedIds: Set<string> = new Set();
  epoch: number = 0;
  /** The groups' history accounts for every message that they have settled. */
  keepsHistory: boolean = false;
  /** Idempotency keys up to this time may be stored or indexed without their scopes, as format version 1 does. */
  unscopedKeysUntilMs: number | undefined;
  private epochStartedAtMs: number = 0;

  constructor(readonly shard: number) {
    this.topics = new Topics(shard);
  }

  /** At this time, no queue had higher offsets than this state holds. */
  get knownAtMs(): number {
    return Math.max(this.time.latestMs, this.epochStartedAtMs);
  }

  /** Applies a stored record, and returns it if it is a run that adds messages. */
  apply(record: Buffer, segment: number): { run: Run; queue: QueueState } | undefined {
    if (!isRun(record)) {
      if (!isCarried(record)) this.applyEvent(decodeEvent(record));
      return undefined;
    }
    const run = readRun(record);
    if (this.segments.add(segment, run.topicId, record.length, run.storedAtMs)) this.boundSegmentUses();
    if (isCarried(record)) return undefined;
    this.time.applyStored(run.storedAtMs);
    return { run, queue: this.topics.applyRun(run, placeholderTopic) };
  }

  applyEvent({ case: kind, value }: Event): void {
    switch (kind) {
      case "epochStarted":
        this.epoch = value.epoch;
        this.epochStartedAtMs = value.timeMs;
        if (value.scopesKeys) this.unscopedKeysUntilMs ??= this.topics.byId.size > 0 ? value.timeMs : -1;
        this.boundSegmentUses();
        return this.groups.applyEpoch(value.timeMs);
      case "clockStep":
        this.time.applyStep(value);
        this.producers.applyClockStep(value.toMs);
        return this.topics.applyClockStep();
      case "topicDefined":
        return void this.topics.define(value);
      case "keysMoved":
        return this.topics.applyKeysMoved(value);
      case "topicDropped":
        return this.dropTopic(value);
      case "groupDefined":
        return this.groups.define(value, this.topics.byId.get(value.definition!.topicId));
      case "groupDropped":
        return this.dropGroup(value);
      case "queuesLocked":
        return this.locks.apply(value);
      case "presence":
        return this.groups.applyPresence(value);
      case "progress":
        return this.groups.applyProgress(value);
      case "failurePage":
        return this.groups.applyFailurePage(value);
      case "deadLetter":
        return this.groups.applyDeadLetter(value);
      case "trim":
        this.groups.applyTrim(value, this.topics.byId.get(value.topicId));
        return this.topics.applyTrim(value);
      case "offsetsJumped":
        return this.topics.applyJump(value);
      case "batchStored":
        return this.producers.apply(value);
      case "delayed":
        return this.timers.applyDelayed(value);
      case "delayCancelled":
        return this.timers.applyCancelled(value);
      case "timersFired":
        return this.timers.applyFired(value);
      case "timersLost":
        return this.timers.applyLost(value);
      case "half":
        return this.transactions.applyHalf(value);
      case "transactionChecked":
        return this.transactions.applyChecked(value);
      case "transactionStep":
        this.time.applyStored(value.timeMs);
        return this.transactions.applyStep(value);
      case "outboxBatch":
        return this.outbox.applyBatch(value);
      case "outboxSent":
        return this.outbox.applySent(value);
      case "segmentRemoved":
        return this.segments.applyRemoved(value);
      case "historyKept":
        return void (this.keepsHistory = value);
      case "history":
      case "reply":
      case "idempotencyKeys":
      case undefined:
        return;
    }
  }

  save(): SnapshotSections {
    return finish(this.capture());
  }

  /** The state as it is now. Its groups, which can be large, are encoded only as the result is iterated. */
  capture(): Encoding<SnapshotSections> {
    const { epoch, time, epochStartedAtMs } = this;
    const own = {
      formatVersion: RECORD_FORMAT_VERSION,
      epoch,
      timeMs: time.latestMs,
      highestMs: time.highestMs,
      ...(time.lastStep && { lastClockStep: time.lastStep }),
      epochStartedAtMs,
      keepsHistory: this.keepsHistory,
      unscopedKeysUntilMs: this.unscopedKeysUntilMs,
      droppedIds: [...this.droppedIds],
    };
    const sections = new Map([["shard", toBinary(ShardSectionSchema, create(ShardSectionSchema, own)) as Uint8Array]]);
    for (const [name, section] of this.sections()) sections.set(name, section.save());
    // Format version 1 has no such section.
    if (this.locks.size > 0) sections.set("locks", this.locks.save());
    return withSection(sections, "groups", this.groups.capture());
  }

  restore(sections: SnapshotSections): void {
    const empty = new Uint8Array();
    const own = refuseNewerState(sections);
    this.epoch = own.epoch;
    this.unscopedKeysUntilMs = own.unscopedKeysUntilMs;
    this.keepsHistory = own.keepsHistory;
    this.time.latestMs = own.timeMs;
    this.time.highestMs = own.highestMs;
    this.time.lastStep = own.lastClockStep;
    this.epochStartedAtMs = own.epochStartedAtMs;
    for (const id of own.droppedIds) this.droppedIds.add(id);
    for (const [name, section] of this.sections()) section.restore(sections.get(name) ?? empty);
    this.locks.restore(sections.get("locks") ?? empty);
    this.groups.restore(sections.get("groups") ?? empty);
  }

  private sections(): [string, Section][] {
    const { topics, producers, transactions, outbox, timers, segments } = this;
    return Object.entries({ topics, producers, transactions, outbox, timers, segments });
  }

  /** Format version 1 has no merged spans. An epoch that scopes keys shows that the shard has left it. */
  private boundSegmentUses(): void {
    if (this.unscopedKeysUntilMs !== undefined) this.segments.bound(this.topics.byId);
  }

  private dropTopic(topicId: string): void {
    for (const group of this.groups.ofTopic(topicId)) this.dropGroup(group.id);
    this.topics.byId.delete(topicId);
    this.transactions.dropTopic(topicId);
    this.timers.dropTopic(topicId);
    this.segments.lostThroughMs.delete(topicId);
    this.rememberDropped(topicId);
  }

  private dropGroup(groupId: string): void {
    this.groups.drop(groupId);
    this.rememberDropped(groupId);
  }

  private rememberDropped(id: string): void {
    this.droppedIds.add(id);
    if (this.droppedIds.size > DROPPED_IDS_MAX) this.droppedIds.delete(this.droppedIds.values().next().value!);
  }
}
