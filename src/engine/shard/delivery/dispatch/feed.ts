import { Fifo } from "../../../../common/util/fifo.js";
import type { Subscription } from "../../../state/groups/groups.js";
import { type Stretch, stretchesOf } from "../../../state/jumps.js";
import type { QueueProgress } from "../../../state/groups/queue-progress.js";
import { type Run, RunCursor, runEnd, type StoredMessage } from "../../../state/records/run.js";
import type { QueueState, TopicState } from "../../../state/topics.js";
import type { Entry, Sequence } from "./entry.js";

/** Hears of offsets that could not be read. */
export type Loss = (feed: Feed, stretch: Stretch) => void;

/** A subscription's scan of one queue: where it is, the runs read ahead of it, and what it has taken up. */
export class Feed {
  readonly queue: number;
  /** By order key; the whole queue's is under "". */
  readonly sequences: Map<string, Sequence> = new Map();
  /** By offset. */
  readonly failed: Map<number, Entry> = new Map();
  /** The scan has taken up every offset below this. */
  next: number = 0;
  /** Runs have been read up to here. */
  readOffset: number = 0;
  bufferedBytes: number = 0;
  /** What the read-ahead's budget has been charged for it. */
  chargedBytes: number = 0;
  /** Whether `peek`'s message can have keys. */
  hasKeys: boolean = false;
  /** How far an earlier scan got. Until this one is there too, it may yet meet the start of any sequence. */
  readonly frontier: number;
  caughtUp: boolean = false;
  /** "paused": its next message cannot go out until something in this queue changes. */
  state: "idle" | "listed" | "paused" | "closed" = "idle";
  reading: "no" | "wanted" | "yes" = "no";
  /** A walk along the log will bring its next run. */
  awaitsWalk: boolean = false;
  private readonly topic: TopicState;
  private readonly subscription: Subscription;
  private readonly runs: Fifo<RunCursor> = new Fifo();
  private touched: QueueProgress | undefined;
  private used: QueueState | undefined;
  private upcoming: StoredMessage | undefined;

  constructor(topic: TopicState, subscription: Subscription, queue: number) {
    this.topic = topic;
    this.subscription = subscription;
    this.queue = queue;
    this.frontier = this.progress.passed.end;
  }

  get progress(): Readonly<QueueProgress> {
    return (this.touched ??= this.subscription.queues.get(this.queue)) ?? this.subscription.queue(this.queue);
  }

  /** The queue that it scans. */
  get source(): Readonly<QueueState> {
    return (this.used ??= this.topic.queues.get(this.queue)) ?? this.topic.queue(this.queue);
  }

  /** The first offset that it needs and has not read. */
  get unreadOffset(): number {
    return this.progress.passed.nextAbsent(Math.max(this.readOffset, this.next));
  }

  isTrimmed(offset: number): boolean {
    return offset < this.source.earliest;
  }

  append(runs: readonly Run[], readOffset: number): void {
    for (const run of runs) {
      this.runs.push(new RunCursor(run));
      this.bufferedBytes += run.record.length;
    }
    this.readOffset = readOffset;
  }

  /** The next message that is not passed, if it has been read. */
  peek(lose: Loss): StoredMessage | undefined {
    const { passed } = this.progress;
    for (;;) {
      const offset = (this.next = passed.nextAbsent(this.next));
      if (this.upcoming?.offset === offset) return this.upcoming;
      const cursor = this.runs.at(0);
      const readable = cursor ? cursor.run.firstOffset : this.readOffset;
      if (cursor && runEnd(cursor.run) <= offset) {
        this.bufferedBytes -= this.runs.shift()!.run.record.length;
      } else if (offset < readable) {
        this.next = Math.min(readable, passed.nextPresent(offset));
        for (const stretch of stretchesOf(this.source.jumps, offset, this.next)) lose(this, stretch);
      } else {
        this.hasKeys = cursor?.run.hasKeys ?? false;
        return (this.upcoming = cursor?.take(offset));
      }
    }
  }

  dropBuffer(): void {
    this.runs.clear();
    this.upcoming = undefined;
    this.bufferedBytes = 0;
    this.readOffset = this.next;
  }
}
