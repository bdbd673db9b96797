/** Stands in for all that surrounds a dispatch core: stored state, the log and its reader. Reads are answered on demand. */
import assert from "node:assert/strict";
import { create, toBinary } from "@bufbuild/protobuf";
import { GroupDefinitionSchema, TopicDefinitionSchema } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import {
  DeadLetterStoredSchema,
  FailureState,
  GroupDefinedSchema,
  RecordSchema,
} from "../../../../gen/gantry/store/v1/records_pb.js";
import { DeliveryState, type Group } from "../../../../gen/gantry/v1/group_pb.js";
import { MessageSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { asBuffer } from "../../../../src/common/model/encoding/wire.js";
import { DispatchCore, type Input } from "../../../../src/engine/shard/delivery/dispatch/dispatch-core.js";
import type { Frame } from "../../../../src/engine/shard/delivery/dispatch/members/member.js";
import type { Effect } from "../../../../src/engine/shard/delivery/dispatch/steps.js";
import { SoftState } from "../../../../src/engine/shard/delivery/dispatch/scope.js";
import { RetrySchedule } from "../../../../src/engine/shard/delivery/retry-schedule.js";
import type { RunRequest } from "../../../../src/engine/shard/reader/run-feed.js";
import { Groups } from "../../../../src/engine/state/groups/groups.js";
import { deadLetterBlocks } from "../../../../src/engine/state/groups/retry-policy.js";
import type { EventInit } from "../../../../src/engine/state/records/records.js";
import { messagesOf, readRun, type Run, runEnd, writeRun } from "../../../../src/engine/state/records/run.js";
import { TopicState } from "../../../../src/engine/state/topics.js";
import type { Sent } from "./model.js";

const TOPIC_ID = "0".repeat(16);

type Read = Extract<Effect, { kind: "requestRuns" | "readKey" | "readUrgent" | "readLetters" }>;

const encodings = new Map<string, Buffer>();

function encode({ body, tag, orderKey, priority, ttlMs = 0 }: Sent) {
  const name = `${body} ${tag} ${orderKey} ${priority} ${ttlMs}`;
  if (!encodings.has(name))
    encodings.set(
      name,
      asBuffer(
        toBinary(
          MessageSchema,
          create(MessageSchema, { body: Buffer.from(body), tag, orderKey, priority, ttlMs: BigInt(ttlMs) }),
        ),
      ),
    );
  const bytes = encodings.get(name)!;
  return { bytes, start: 0, end: bytes.length };
}

export class CoreDriver {
  readonly topic = new TopicState(create(TopicDefinitionSchema, { id: TOPIC_ID }));
  readonly groups = new Groups();
  /** By queue and offset. */
  readonly sent: Sent[][] = [];
  core!: DispatchCore;
  nowMs = 0;
  budgetBytes = 1e6;
  /** Hears of each message that the core drops as expired, and of each dead letter that it unblocks for that. */
  onExpired: (queue: number, offset: number, was: "open" | "blocking") => void = () => undefined;
  private readonly runs: Run[][] = [];
  private retries!: RetrySchedule;
  private reads: Read[] = [];
  private readonly answeredTo = new WeakMap<RunRequest, number>();
  /** Runs that the core has been supplied with, and has not released. */
  readonly held = new Set<Run>();

  constructor(
    settings: Group,
    private readonly onFrame: (frame: Frame) => void,
  ) {
    this.define(settings);
    this.rebuild();
  }

  get subscription() {
    return this.groups.byId.get("g")!.subscriptions.get("")!;
  }

  /** The reads that could be answered now. */
  get answerable(): Read[] {
    return this.reads.filter(
      (read) => read.kind !== "requestRuns" || this.fromOf(read.request) < this.topic.queue(read.request.queue).next,
    );
  }

  rebuild(softState = new SoftState(this.subscription)): void {
    this.core = new DispatchCore(this.topic, this.subscription, softState);
    this.retries = new RetrySchedule(this.subscription, (priority) => this.core.retryRoom(priority));
    this.reads = [];
    this.held.clear();
    this.step({ kind: "queues", queues: [...this.topic.queues.keys()] });
  }

  define(settings: Group, starts: Record<number, number> = {}): void {
    const definition = create(GroupDefinitionSchema, { id: "g", topicId: TOPIC_ID, settings });
    this.groups.define(create(GroupDefinedSchema, { definition, starts }));
  }

  /** Stores the next messages of one queue as a run. */
  append(messages: readonly Sent[]): void {
    const { queue, offset: firstOffset, storedAtMs = 0 } = messages[0]!;
    const hasKeys = messages.some(({ orderKey }) => orderKey !== "");
    const place = { topicId: TOPIC_ID, queue, firstOffset, firstSerial: firstOffset, epoch: 1, storedAtMs };
    const hasDeliveryOptions = messages.some(({ priority, ttlMs }) => priority || ttlMs);
    const record = Buffer.allocUnsafe(40 + 48 * messages.length);
    const end = writeRun(
      record,
      0,
      { ...place, count: messages.length, hasKeys, hasDeliveryOptions },
      messages.map(encode),
      0,
    );
    (this.runs[queue] ??= []).push(readRun(record.subarray(0, end)));
    (this.sent[queue] ??= []).push(...messages);
    const state = this.topic.use(queue);
    state.next = state.committedNext = firstOffset + messages.length;
    for (const { priority } of messages) if (priority) this.topic.notePriority(queue, priority, state.next);
    this.step({ kind: "queues", queues: [queue] });
  }

  trim(queue: number, earliest: number): void {
    this.subscription.use(queue).trim(earliest);
    Object.assign(this.topic.use(queue), { earliest, heldFrom: earliest });
    this.step({ kind: "trimmed", queues: [queue] });
  }

  write(records: readonly EventInit[]): void {
    for (const init of records) {
      const { event } = create(RecordSchema, { event: init });
      if (event.case === "progress") this.groups.applyProgress(event.value);
    }
  }

  step(input: Input) {
    const output = this.core.step(input, { monotonicMs: this.nowMs, wallMs: this.nowMs });
    for (const records of output.appends) {
      this.reportExpired(records);
      this.write(records);
    }
    for (const effect of output.effects) this.carryOut(effect);
    for (const frame of output.frames) this.onFrame(frame);
    return output;
  }

  /** One round. True if the core wants another at once. */
  handOut(): boolean {
    const retries = this.retries.takeDue(this.nowMs);
    if (retries.length > 0) this.step({ kind: "retriesDue", retries });
    return this.step({ kind: "handOut", budgetBytes: this.budgetBytes }).againAtMs <= this.nowMs;
  }

  /** Answers with at most `size` runs or messages. An odd size leaves a scan's request open. */
  answer(effect: Read, size: number): void {
    const staysOpen = effect.kind === "requestRuns" && effect.request.mayStayOpen === true && size % 2 === 1;
    if (!staysOpen) this.reads.splice(this.reads.indexOf(effect), 1);
    if (effect.kind === "requestRuns") {
      const { request } = effect;
      const { earliest, next: end } = this.topic.queue(request.queue);
      const until = request.until ?? end;
      const from = Math.max(this.fromOf(request), earliest);
      const found = this.runs[request.queue]!.filter((run) => runEnd(run) > from && run.firstOffset < until);
      const runs = found.slice(0, size).map((run) => ({ ...run }));
      for (const run of runs) this.held.add(run);
      const next = runs.length > 0 ? Math.min(until, runEnd(runs.at(-1)!)) : until;
      this.answeredTo.set(request, next);
      this.step({ kind: "runs", supplies: [{ request, runs, next, staysOpen }] });
    } else if (effect.kind === "readKey") {
      const { queue, key, from, until, limit } = effect.read;
      const ofKey = this.sent[queue]!.slice(from, until).filter(({ orderKey }) => orderKey === key);
      const messages = ofKey.slice(0, Math.min(limit, size)).map(({ offset }) => this.messageAt(queue, offset));
      const next = messages.length < ofKey.length ? messages.at(-1)!.offset + 1 : until;
      this.step({ kind: "keyMessages", read: effect.read, found: { messages, next, damaged: false } });
    } else if (effect.kind === "readUrgent") {
      const { queue, priority, from, until, limit, keysFrom } = effect.read;
      const all = this.sent[queue]!;
      const urgent = all.slice(from, until).filter((one) => one.priority === priority);
      const messages = urgent.slice(0, Math.min(limit, size)).map(({ offset, orderKey }) => ({
        stored: this.messageAt(queue, offset),
        isFirstOfKey: !all.slice(keysFrom, offset).some((one) => one.orderKey === orderKey),
      }));
      const next = messages.length < urgent.length ? messages.at(-1)!.stored.offset + 1 : until;
      this.step({ kind: "urgentMessages", read: effect.read, found: { messages, next } });
    } else {
      const { queue, failures } = effect.read;
      const found = new Map(failures.slice(0, size).map(({ offset }) => [offset, this.messageAt(queue, offset)]));
      this.step({ kind: "letters", read: effect.read, found });
    }
  }

  /** Makes dead letters of all messages that are out of attempts. */
  writeDeadLetters(): void {
    const { group, queues } = this.subscription;
    for (const [queue, { failures }] of queues) {
      const exhausted = [...failures.values()].filter(({ state }) => state === FailureState.EXHAUSTED);
      for (const { offset, orderKey } of exhausted) {
        const letter = { groupId: "g", number: group.lastDeadLetter + 1, held: { queue }, offset };
        const blocks = deadLetterBlocks(group.settings, orderKey);
        this.groups.applyDeadLetter(create(DeadLetterStoredSchema, { ...letter, blocks }));
      }
      if (exhausted.length > 0)
        this.step({ kind: "failuresChanged", queue, offsets: exhausted.map(({ offset }) => offset) });
    }
  }

  private reportExpired(records: readonly EventInit[]): void {
    for (const init of records.filter((one) => one.case !== "progress" || one.value.queues?.length)) {
      const { case: kind, value } = create(RecordSchema, { event: init }).event;
      if (kind === "history" && value.kind.case === "verdict" && value.kind.value.state === DeliveryState.EXPIRED) {
        const { offset, moreOffsets } = value.kind.value;
        for (const one of [offset, ...moreOffsets]) this.onExpired(value.queue, one, "open");
      }
      for (const { queue, resolved } of kind === "progress" ? value.queues : []) {
        const { failures } = this.subscription.queue(queue);
        for (const one of resolved)
          if (failures.get(one)?.state === FailureState.DEAD) this.onExpired(queue, one, "blocking");
      }
    }
  }

  private fromOf(request: RunRequest): number {
    return this.answeredTo.get(request) ?? request.from;
  }

  private messageAt(queue: number, offset: number) {
    return messagesOf(
      this.runs[queue]!.find((run) => runEnd(run) > offset)!,
      offset,
      offset + 1,
    )[0]!;
  }

  private carryOut(effect: Effect): void {
    if (effect.kind === "cancelRequest") {
      const index = this.reads.findIndex((read) => read.kind === "requestRuns" && read.request === effect.request);
      assert(index >= 0, "a request was cancelled that is not open");
      this.reads.splice(index, 1);
    } else if (effect.kind === "releaseRun") assert(this.held.delete(effect.run), "a run was released twice");
    else if (effect.kind === "scheduleRetry") this.retries.add(effect.queue, effect.failure);
    else if (effect.kind === "damaged") assert.fail("an intact message was reported as damaged");
    else if (effect.kind !== "exhausted") this.reads.push(effect);
  }
}
