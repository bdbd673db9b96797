import { isRun } from "../../../state/records/records.js";
import { readRun, type Run, runEnd } from "../../../state/records/run.js";
import type { TopicState } from "../../../state/topics.js";
import { Fifo } from "../../../../common/util/fifo.js";
import type { Onward } from "../../../log/log-store.js";
import type { Feed } from "./feed.js";

/** Finding and reading one run by itself costs about as much as walking this much of the log. */
const RUN_WORTH_BYTES = 32 * 1024;
/** How much a walk may read in vain: at its start, and after it has proved useful. */
const CREDIT_BYTES = { first: 1024 * 1024, max: 8 * 1024 * 1024 };
/** A feed does not begin to wait for a walk that is further than this from the end of the log. */
const NEAR_BYTES = 16 * 1024 * 1024;
/** A feed that holds this much is left behind, so that one busy queue does not keep the others waiting. */
const FEED_BYTES_MAX = 2 * 1024 * 1024;
const STEPS_AHEAD = 3;

export interface WalkListener {
  feedOf(queue: number): Feed | undefined;
  supplied(feed: Feed): void;
  /** The walk has passed this feed's next run, or has ended. The feed has to read for itself. */
  leftBehind(feed: Feed): void;
}

/** When a feed began to wait, its queue ended at `offset` and the log at `position`. */
interface Wait {
  readonly feed: Feed;
  readonly offset: number;
  readonly position: number;
}

/**
 * Reads the log in order, and hands each run to the feed that needs it next. With thousands of queues a run is one
 * message, and reading queue by queue would cost a search and a read for each.
 *
 * It is only a shortcut: it gives a feed nothing but the run that continues it, and never decides that one is missing.
 */
export class LogWalk {
  /** Where the next step starts. */
  position: number;
  suppliedRuns: number = 0;
  private readonly topic: TopicState;
  private readonly listener: WalkListener;
  /** Oldest first. */
  private readonly waits: Map<Feed, Wait> = new Map();
  /** The last run that each recent step supplied. */
  private readonly steps: Fifo<{ feed: Feed; offset: number }> = new Fifo();
  private creditBytes: number = CREDIT_BYTES.first;

  constructor(topic: TopicState, position: number, listener: WalkListener) {
    this.topic = topic;
    this.position = position;
    this.listener = listener;
  }

  get isAwaited(): boolean {
    return this.waits.size > 0;
  }

  /** Whether the feeds have used enough of what it brought. */
  get hasRoom(): boolean {
    for (let step = this.steps.at(0); step; step = this.steps.at(0)) {
      if (step.feed.state === "listed" && step.feed.next < step.offset) break;
      this.steps.shift();
    }
    return this.steps.size < STEPS_AHEAD;
  }

  /** Whether it has a little way to go to the end of the log. */
  isNear(committedPosition: number): boolean {
    return committedPosition > this.position && committedPosition - this.position <= NEAR_BYTES;
  }

  add(feed: Feed, committedPosition: number): void {
    feed.awaitsWalk = true;
    this.waits.set(feed, { feed, offset: feed.source.committedNext, position: committedPosition });
  }

  remove(feed: Feed): void {
    feed.awaitsWalk = false;
    this.waits.delete(feed);
  }

  /** Takes committed records from `position` on. False if the walk is stuck, or no longer pays. */
  step({ records, next }: Onward, committedPosition: number): boolean {
    if (next === this.position) return false;
    this.creditBytes -= next - this.position;
    this.position = next;
    let last: Feed | undefined;
    for (const record of records) if (isRun(record)) last = this.offer(readRun(record), committedPosition) ?? last;
    if (last) this.steps.push({ feed: last, offset: last.readOffset });
    this.endWaits(committedPosition);
    this.creditBytes = Math.min(this.creditBytes, CREDIT_BYTES.max);
    return this.creditBytes > 0;
  }

  end(): void {
    for (const { feed } of this.waits.values()) this.leave(feed);
  }

  /** Returns the feed that took it. */
  private offer(run: Run, committedPosition: number): Feed | undefined {
    const feed = run.topicId === this.topic.id ? this.listener.feedOf(run.queue) : undefined;
    if (!feed) return undefined;
    const wanted = run.firstOffset === feed.readOffset ? run.firstOffset : feed.unreadOffset;
    if (run.firstOffset > wanted || feed.bufferedBytes >= FEED_BYTES_MAX) return void this.leave(feed);
    if (!feed.awaitsWalk) this.add(feed, committedPosition);
    if (runEnd(run) <= wanted) return undefined;
    // A copy, or one message that waits would keep the whole step in memory.
    const record = Buffer.allocUnsafe(run.record.length);
    record.set(run.record);
    feed.append([readRun(record)], runEnd(run));
    this.suppliedRuns++;
    this.creditBytes += record.length + RUN_WORTH_BYTES;
    this.listener.supplied(feed);
    return feed;
  }

  /** Whatever these feeds waited for has been passed. */
  private endWaits(committedPosition: number): void {
    for (const { feed, offset, position } of this.waits.values()) {
      if (position > this.position) return;
      const { unreadOffset } = feed;
      this.remove(feed);
      if (unreadOffset >= feed.source.committedNext) continue;
      if (unreadOffset >= offset && committedPosition > this.position) this.add(feed, committedPosition);
      else this.listener.leftBehind(feed);
    }
  }

  private leave(feed: Feed): void {
    if (!feed.awaitsWalk) return;
    this.remove(feed);
    this.listener.leftBehind(feed);
  }
}
