/** For a repair: rebuilds the state for a shard whose snapshots are lost, from what retention has left of its log. */
import { create } from "@bufbuild/protobuf";
import type { GroupDefinition, TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import {
  type DeadLetterStored,
  GroupDefinedSchema,
  type HeldMessage,
  KeysMovedSchema,
  type OutboxBatch,
  type OutboxSent,
  TimersFiredSchema,
  TimersLostSchema,
} from "../../../gen/gantry/store/v1/records_pb.js";
import { JumpCause } from "../../../gen/gantry/v1/topic_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { hashOfKey } from "../../common/model/messages/key-hash.js";
import { movedQueue } from "../../common/model/messages/key-steps.js";
import { orderKeyOf } from "../state/records/message-fields.js";
import type { Jump } from "../state/jumps.js";
import { compareIds, laneKey } from "../state/outbox.js";
import { timersIn } from "../state/records/delayed.js";
import { decodeEvent, type Event, heldMessage, isRun } from "../state/records/records.js";
import { readRun, RUN_KIND, wasDelayed } from "../state/records/run.js";
import { ShardState } from "../state/shard-state.js";
import { INDEXER_VERSION } from "../state/records/terms.js";
import type { Slot } from "../state/timers.js";
import type { TopicState } from "../state/topics.js";
import { serialKey } from "../state/transactions.js";
import type { Logger } from "../../common/util/logger.js";
import { writeCheckedFile } from "../log/disk/checked-file.js";
import { EpochList } from "../log/segments/epochs.js";
import { SegmentScanner } from "../log/segments/segment-scanner.js";
import type { ShardDirectory } from "../log/shard-directory.js";
import { encodeSnapshot, SNAPSHOT_FORMAT } from "../log/snapshots/snapshot-file.js";
import { inspectDirectory } from "../log/inspect-directory.js";
import { recoverTail } from "../log/segments/tail-recovery.js";
import { MessageAudit } from "./message-audit.js";
import type { HeldDefinitions } from "../shard/shard-engine.js";

/** Where the log leaves it open whether a message was delivered, it is delivered again. */
class StateRebuilder {
  readonly state: ShardState;
  private readonly audit: MessageAudit = new MessageAudit();
  private readonly groups: Map<string, GroupDefinition> = new Map();
  /** By message id. Compaction may have moved a record behind its outcome, so they are evaluated at the end. */
  private readonly delayed: Map<string, Extract<Event, { case: "delayed" }>> = new Map();
  private readonly fired: Slot[] = [];
  private readonly decided: Set<string> = new Set();
  private readonly letters: DeadLetterStored[] = [];
  /** By topic id and queue. Which messages were held is no longer known, so all from the first held one are kept. */
  private readonly trims: Map<string, number> = new Map();
  /** By message id: the delayed and half messages that have an order key. */
  private readonly keyed: Map<string, { topicId: string; queue: number; hash: number }> = new Map();
  /** By id. One that has been sent may be here without the record that says so. Its shard then knows it by its number. */
  private readonly outbox: Map<string, OutboxBatch> = new Map();
  /** The last of each lane. */
  private readonly outboxSent: Map<string, OutboxSent> = new Map();
  private lastStep: number = 0;

  constructor(shard: number, known: HeldDefinitions) {
    this.state = new ShardState(shard);
    for (const topic of known.topics) this.defineTopic(topic);
    for (const group of known.groups) this.groups.set(group.id, group);
  }

  note(record: Buffer, segment: number): void {
    const { state } = this;
    this.audit.note(record);
    if (isRun(record)) {
      const run = readRun(record);
      state.apply(Buffer.concat([Buffer.of(RUN_KIND), record.subarray(1)]), segment);
      // A message that was held back is enqueued in a run of its own, unless the run says otherwise.
      for (let index = 0; index < (wasDelayed(run) ? run.count : 1); index++) {
        const slot = this.delayed.get(serialKey({ epoch: run.epoch, serial: run.firstSerial + index }))?.value.slot;
        if (slot) this.fired.push(slot);
      }
      const key = serialKey({ epoch: run.epoch, serial: run.firstSerial });
      if (state.transactions.get({ epoch: run.epoch, serial: run.firstSerial })) this.decided.add(key);
      return;
    }
    const event = decodeEvent(Buffer.from(record));
    switch (event.case) {
      case "topicDefined":
        return this.defineTopic(event.value);
      case "groupDefined": {
        const group = event.value.definition!;
        if (group.version > (this.groups.get(group.id)?.version ?? 0)) this.groups.set(group.id, group);
        return;
      }
      case "keysMoved":
      case "topicDropped":
      case "groupDropped":
        return state.applyEvent(event);
      case "half":
        this.noteKey(event.value.held!);
        return state.applyEvent(event);
      case "delayCancelled":
        return void this.decided.add(serialKey(event.value.id!));
      case "trim":
        for (const { queue, earliest, heldFrom = earliest } of event.value.queues)
          this.trims.set(`${event.value.topicId}.${queue}`, heldFrom);
        return;
      case "delayed":
        for (const value of timersIn(event.value)) {
          this.noteKey(value.held!);
          value.held!.message = new Uint8Array();
          this.delayed.set(serialKey(value.held!.id!), { case: "delayed", value });
        }
        return;
      case "timersFired":
        return void this.fired.push(event.value.through!);
      case "transactionStep":
        if (event.value.outcome !== Outcome.UNSPECIFIED) this.decided.add(serialKey(event.value.id!));
        this.lastStep = Math.max(this.lastStep, event.value.number);
        return;
      case "outboxBatch": {
        const batch = { ...event.value, producer: new Uint8Array(event.value.producer), batch: undefined };
        return void this.outbox.set(serialKey(batch.id!), batch);
      }
      case "outboxSent":
        return void this.outboxSent.set(laneKey(event.value), event.value);
      case "deadLetter":
        event.value.held!.message = new Uint8Array();
        return void this.letters.push({ ...event.value, blocks: false });
      default:
        return;
    }
  }

  finish(timeMs: number): void {
    const { state } = this;
    for (const id of [...state.droppedIds])
      if (state.topics.byId.has(id)) state.applyEvent({ case: "topicDropped", value: id });
    for (const topic of state.topics.byId.values()) this.finishOffsets(topic, timeMs);
    for (const definition of this.groups.values()) {
      const topic = state.topics.byId.get(definition.topicId);
      if (!topic || state.droppedIds.has(definition.id)) continue;
      const starts = Object.fromEntries([...topic.queues.values()].map(({ number, earliest }) => [number, earliest]));
      state.groups.define(create(GroupDefinedSchema, { definition, starts, timeMs }));
    }
    for (const letter of this.letters.sort((a, b) => a.number - b.number))
      if (!state.groups.byId.get(letter.groupId)?.deadLetters.has(letter.number)) state.groups.applyDeadLetter(letter);
    for (const half of [...state.transactions.all()])
      if (this.decided.has(serialKey(half)) || !state.topics.byId.has(half.topicId)) state.transactions.forget(half);
    state.transactions.lastStep = this.lastStep;
    for (const batch of [...this.outbox.values()].sort((a, b) => compareIds(a.id!, b.id!)))
      state.outbox.applyBatch(batch);
    for (const sent of this.outboxSent.values()) state.outbox.applySent(sent);
    this.finishTimers();
    for (const topic of state.topics.byId.values()) this.finishMoves(topic);
  }

  private noteKey(held: HeldMessage): void {
    const key = orderKeyOf(heldMessage(held));
    if (key !== "")
      this.keyed.set(serialKey(held.id!), { topicId: held.topicId, queue: held.queue, hash: hashOfKey(key) });
  }

  /**
   * Makes up for the `keysMoved` records that are gone. Left to the shard, such a step would run as if for the first time,
   * and could take a moved key back to its old queue. Only a message that waits for an old queue shows that its key stayed.
   */
  private finishMoves(topic: TopicState): void {
    const { timers, topics } = this.state;
    for (const step of topic.definition.keySteps.slice(topic.moves.length)) {
      const { from, to } = step;
      const staying = new Set<number>();
      for (const [id, { topicId, queue, hash }] of this.keyed) {
        if (topicId !== topic.id || queue >= from || movedQueue(hash, step) < 0 || this.decided.has(id)) continue;
        const slot = this.delayed.get(id)?.value.slot;
        if (!slot || timers.isAhead(slot)) staying.add(hash);
      }
      const ends = topic.endsBelow(from);
      topics.applyKeysMoved(create(KeysMovedSchema, { topicId: topic.id, from, to, ends, staying: [...staying] }));
    }
  }

  private defineTopic(topic: TopicDefinition): void {
    const { topics } = this.state;
    if (topic.version > (topics.byId.get(topic.id)?.definition.version ?? 0)) topics.define(topic);
  }

  /** It is no longer known why offsets between two runs are empty, so they count as a jump. */
  private finishOffsets(topic: TopicState, timeMs: number): void {
    for (const queue of topic.queues.values()) {
      const edges = this.audit.offsets.get(topic.id)!.get(queue.number)!.toPairs();
      queue.earliest = Math.max(edges[0] ?? 0, this.trims.get(`${topic.id}.${queue.number}`) ?? 0);
      queue.heldFrom = queue.earliest;
      queue.next = Math.max(edges.at(-1) ?? 0, queue.earliest);
      if (queue.earliest === queue.next) queue.bytes = 0;
      const jumps: Jump[] = [];
      for (let at = 1; at < edges.length - 1; at += 2)
        jumps.push({ start: edges[at]!, end: edges[at + 1]!, cause: JumpCause.REPAIR, timeMs });
      queue.jumps = jumps.filter(({ end }: Jump): boolean => end > queue.earliest);
    }
  }

  private finishTimers(): void {
    const { state } = this;
    const { timers } = state;
    for (const event of [...this.delayed.values()].sort((a, b) => a.value.slot!.number - b.value.slot!.number))
      state.applyEvent(event);
    for (const { wheel, dueAtMs, number } of this.fired) {
      const through = { wheel, dueAtMs, number };
      if (timers.isAhead(through)) timers.applyFired(create(TimersFiredSchema, { through }));
    }
    const pending = this.audit.pendingTimers(state);
    const topicIds = new Set([...this.delayed.values()].map(({ value }) => value.held!.topicId));
    const over = [...topicIds].map(
      (id) => [id, timers.pending(id) - (state.topics.byId.has(id) ? (pending.get(id) ?? 0) : 0)] as const,
    );
    timers.applyLost(create(TimersLostSchema, { counts: Object.fromEntries(over) }));
  }
}

/** Writes a snapshot at the end of the log. `known` is what the name server has on this shard. */
export async function rebuildState(
  directory: ShardDirectory,
  known: HeldDefinitions,
  timeMs: number,
  logger: Logger,
): Promise<void> {
  const contents = await inspectDirectory(directory, INDEXER_VERSION);
  const { end } = await recoverTail(directory, contents.tail, logger);
  const rebuilder = new StateRebuilder(directory.shard, known);
  const epochs = new EpochList([], 0);
  for (const segment of [...contents.sealed, { start: contents.tail.base, end }]) {
    for await (const batch of new SegmentScanner(directory, segment.start).records(segment, epochs))
      for (const item of batch) if ("record" in item) rebuilder.note(item.record, segment.start);
  }
  rebuilder.finish(timeMs);
  const { state } = rebuilder;
  state.epoch = epochs.last;
  state.segments.removed.addPairs(contents.removed.toPairs());
  const payload = encodeSnapshot(directory.shard, { position: end, epochs: epochs.below(end), sections: state.save() });
  // A shard keeps two snapshots.
  for (const sequence of [contents.snapshots.lastSequence + 1, contents.snapshots.lastSequence + 2])
    await writeCheckedFile(directory.disk, directory.pathOf("snapshot", sequence), SNAPSHOT_FORMAT, payload);
}
