import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { KeysMoved, OffsetsJumped, Trim } from "../../../gen/gantry/store/v1/records_pb.js";
import { TopicsSectionSchema } from "../../../gen/gantry/store/v1/snapshot_pb.js";
import type { Jump } from "./jumps.js";
import { hasDeliveryOptions, prioritiesOf, type Run, runEnd } from "./records/run.js";

export interface HeldSize {
  readonly messages: number;
  readonly bytes: number;
}

export const NOTHING_HELD: HeldSize = { messages: 0, bytes: 0 };

export interface QueueState {
  readonly number: number;
  /** The queue has every message from this offset on. */
  earliest: number;
  /** Nothing is left below this offset. From here up to `earliest`, only held messages are: see held-messages.ts. */
  heldFrom: number;
  next: number;
  /** The size of the runs that end above `earliest`. */
  bytes: number;
  /** The held messages, as far as the leader has counted them. Not stored. */
  held: HeldSize;
  /** The jumps that end above `earliest`, in order. */
  jumps: readonly Jump[];
  /** The offsets at which the clock stepped back, in order. Between them its messages are in time order. */
  clockSteps: readonly number[];
  /** By priority, with holes: the end of the last run that has it. Index 0 has the highest of these. Mostly absent. */
  priorityEnds: number[] | undefined;
  /** `next` as of the commit point, which is all that readers may see. Not stored. */
  committedNext: number;
  /** When its oldest message was stored, if that is known without a search of the Index. Not stored. */
  oldestMs: number | undefined;
}

const NONE: readonly never[] = [];
const CLOCK_STEPS_MAX = 64;

function unusedQueue(number: number): QueueState {
  return {
    number,
    earliest: 0,
    heldFrom: 0,
    next: 0,
    bytes: 0,
    held: NOTHING_HELD,
    jumps: NONE,
    clockSteps: NONE,
    priorityEnds: undefined,
    committedNext: 0,
    oldestMs: undefined,
  };
}

export interface KeyMove extends KeysMoved {
  readonly stayingSet: ReadonlySet<number>;
}

export class TopicState {
  readonly id: string;
  /** The queues on this shard. */
  ownQueues: readonly number[] = [];
  /** The queues that were ever used. */
  readonly queues: Map<number, QueueState> = new Map();
  /** The steps of the definition that this shard has carried out. */
  readonly moves: KeyMove[] = [];
  /** This process has stored a message with an order key. Not stored. */
  isKeyed: boolean = false;

  /** Some message of it has had a priority above 0. */
  hasPriorities: boolean = false;

  constructor(public definition: TopicDefinition) {
    this.id = definition.id;
  }

  get name(): string {
    return this.definition.settings!.name;
  }

  /** Any order key in this queue was moved there by a rebalance. */
  takesMovedKeys(queue: number): boolean {
    return this.definition.keySteps.length > 0 && queue >= this.definition.keyQueues;
  }

  /** For reading. An unused queue stays unrecorded. */
  queue(number: number): Readonly<QueueState> {
    return this.queues.get(number) ?? unusedQueue(number);
  }

  use(number: number): QueueState {
    let queue = this.queues.get(number);
    if (!queue) this.queues.set(number, (queue = this.queue(number)));
    return queue;
  }

  notePriority(queue: number, priority: number, end: number): void {
    const ends = (this.use(queue).priorityEnds ??= [0]);
    ends[priority] = end;
    ends[0] = Math.max(ends[0]!, end);
    this.hasPriorities = true;
  }

  get bytes(): number {
    let bytes = 0;
    for (const queue of this.queues.values()) bytes += queue.bytes + queue.held.bytes;
    return bytes;
  }

  /** The next offset of each of this shard's queues below `limit`. */
  endsBelow(limit: number): Record<number, number> {
    return Object.fromEntries(
      this.ownQueues.filter((queue) => queue < limit).map((queue) => [queue, this.queue(queue).next]),
    );
  }
}

/** The topics of one shard, and the offsets of their queues. */
export class Topics {
  readonly byId: Map<string, TopicState> = new Map();

  constructor(private readonly shard: number) {}

  define(definition: TopicDefinition): TopicState {
    const topic = this.byId.get(definition.id) ?? new TopicState(definition);
    topic.definition = definition;
    topic.ownQueues = definition.queueShards.flatMap((shard, queue) => (shard === this.shard ? [queue] : []));
    this.byId.set(topic.id, topic);
    return topic;
  }

  /** A run whose topic's definition was lost to damage keeps its offsets under a placeholder, of version 0. */
  applyRun(run: Run, placeholder: (id: string) => TopicDefinition): QueueState {
    const topic = this.byId.get(run.topicId) ?? this.define(placeholder(run.topicId));
    const queue = topic.use(run.queue);
    if (hasDeliveryOptions(run))
      for (const priority of prioritiesOf(run)) topic.notePriority(run.queue, priority, runEnd(run));
    if (queue.earliest === queue.next) queue.oldestMs = run.storedAtMs;
    queue.next = runEnd(run);
    queue.bytes += run.record.length;
    return queue;
  }

  applyTrim({ topicId, queues }: Trim): void {
    const topic = this.byId.get(topicId);
    if (!topic) return;
    for (const trim of queues) {
      const queue = topic.use(trim.queue);
      if (trim.earliest !== queue.earliest) queue.oldestMs = undefined;
      queue.earliest = trim.earliest;
      queue.heldFrom = trim.heldFrom ?? trim.earliest;
      if (queue.heldFrom === queue.earliest) queue.held = NOTHING_HELD;
      queue.next = Math.max(queue.next, trim.earliest);
      queue.bytes = queue.earliest === queue.next ? 0 : Math.max(0, queue.bytes - trim.bytes);
      if (queue.jumps.length > 0) queue.jumps = queue.jumps.filter(({ end }) => end > trim.earliest);
    }
  }

  applyJump({ topicId, next, cause, timeMs }: OffsetsJumped): void {
    const topic = this.byId.get(topicId);
    if (!topic) return;
    for (const [number, end] of Object.entries(next)) {
      const queue = topic.use(Number(number));
      queue.jumps = [...queue.jumps, { start: queue.next, end, cause, timeMs }];
      queue.next = end;
    }
  }

  applyKeysMoved(moved: KeysMoved): void {
    const topic = this.byId.get(moved.topicId);
    // If damage took an earlier step's record, that step and this one are carried out again.
    if (topic?.definition.keySteps[topic.moves.length]?.to === moved.to)
      topic.moves.push({ ...moved, stayingSet: new Set(moved.staying) });
  }

  applyClockStep(): void {
    for (const { queues } of this.byId.values()) {
      for (const queue of queues.values()) {
        const earlier = queue.clockSteps.filter((offset) => offset > queue.heldFrom && offset < queue.next);
        queue.clockSteps = [...earlier, queue.next].slice(-CLOCK_STEPS_MAX);
        queue.oldestMs = undefined;
      }
    }
  }

  save(): Uint8Array {
    const topics = [...this.byId.values()].map(({ definition, queues, moves }) => {
      const saved = {
        definition,
        moves,
        queues: [] as number[],
        jumps: [] as (Jump & { queue: number })[],
        clockSteps: [] as number[],
        heldFrom: {} as Record<number, number>,
        priorityEnds: [] as number[],
      };
      for (const { number, earliest, next, bytes, jumps, clockSteps, heldFrom, priorityEnds } of queues.values()) {
        saved.queues.push(number, earliest, next, bytes);
        for (const jump of jumps) saved.jumps.push({ queue: number, ...jump });
        for (const offset of clockSteps) saved.clockSteps.push(number, offset);
        if (heldFrom < earliest) saved.heldFrom[number] = heldFrom;
        priorityEnds?.forEach((end, priority) => priority > 0 && saved.priorityEnds.push(number, priority, end));
      }
      return saved;
    });
    return toBinary(TopicsSectionSchema, create(TopicsSectionSchema, { topics }));
  }

  restore(section: Uint8Array): void {
    for (const saved of fromBinary(TopicsSectionSchema, section).topics) {
      const { definition, queues, jumps, clockSteps, heldFrom, moves, priorityEnds } = saved;
      const topic = this.define(definition!);
      for (const moved of moves) this.applyKeysMoved(moved);
      for (let at = 0; at < queues.length; at += 4) {
        const queue = topic.use(queues[at]!);
        queue.earliest = queues[at + 1]!;
        queue.heldFrom = heldFrom[queue.number] ?? queue.earliest;
        queue.next = queues[at + 2]!;
        queue.bytes = queues[at + 3]!;
      }
      for (let at = 0; at < clockSteps.length; at += 2) {
        const queue = topic.use(clockSteps[at]!);
        queue.clockSteps = [...queue.clockSteps, clockSteps[at + 1]!];
      }
      for (let at = 0; at < priorityEnds.length; at += 3)
        topic.notePriority(priorityEnds[at]!, priorityEnds[at + 1]!, priorityEnds[at + 2]!);
      for (const { queue, start, end, cause, timeMs } of jumps)
        topic.use(queue).jumps = [...topic.queue(queue).jumps, { start, end, cause, timeMs }];
    }
  }
}
