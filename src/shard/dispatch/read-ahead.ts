import { Fifo } from "../../model/fifo.js";
import type { TopicState } from "../../messaging/topics.js";
import type { Needs } from "../parts.js";
import type { Feed } from "./feed.js";

const READS_AT_ONCE = 8;
const READ_BYTES_MIN = 8 * 1024;
const READ_BYTES_MAX = 512 * 1024;
/** Reads served from memory never wait for I/O, so the event loop is given a turn after this much. */
const BREATHE_BYTES = 4 * 1024 * 1024;

/** Keeps a subscription's feeds supplied with runs, within one budget. */
export class ReadAhead {
  private readonly deps: Needs<"reader" | "background"> & { budgetBytes(): number };
  private readonly topic: TopicState;
  private readonly supplied: (feed: Feed) => void;
  private readonly wanting: Fifo<Feed> = new Fifo();
  /** What each feed with a buffer was last known to hold. */
  private readonly buffered: Map<Feed, number> = new Map();
  private bufferedBytes: number = 0;
  private reads: number = 0;
  private bytesSinceBreath: number = 0;

  constructor(deps: ReadAhead["deps"], topic: TopicState, supplied: (feed: Feed) => void) {
    this.deps = deps;
    this.topic = topic;
    this.supplied = supplied;
  }

  /** Call it when a feed has been drawn on, paused or closed, or its queue has grown. */
  review(feed: Feed): void {
    // Queues that cannot move must leave room for those that can.
    const yields = feed.state === "closed" || (feed.state === "paused" && this.isCrowded);
    if (yields) feed.dropBuffer();
    this.bufferedBytes += feed.bufferedBytes - (this.buffered.get(feed) ?? 0);
    if (feed.bufferedBytes > 0) this.buffered.set(feed, feed.bufferedBytes);
    else this.buffered.delete(feed);
    if (yields || feed.reading !== "no" || feed.bufferedBytes >= this.readBytes) return;
    if (Math.max(feed.readOffset, feed.next) >= this.topic.queue(feed.queue).committedNext) return;
    feed.reading = "wanted";
    this.wanting.push(feed);
  }

  start(): void {
    while (this.reads < READS_AT_ONCE && this.wanting.size > 0 && this.bufferedBytes < this.deps.budgetBytes()) {
      const feed = this.wanting.shift()!;
      feed.reading = "no";
      if (feed.state !== "closed") this.deps.background.run(() => this.read(feed));
    }
  }

  private get isCrowded(): boolean {
    return this.bufferedBytes > this.deps.budgetBytes() / 2;
  }

  private get readBytes(): number {
    const share = this.deps.budgetBytes() / 4 / Math.max(1, this.buffered.size, this.wanting.size + this.reads);
    return Math.max(READ_BYTES_MIN, Math.min(share, READ_BYTES_MAX));
  }

  private async read(feed: Feed): Promise<void> {
    const { readOffset } = feed;
    const from = feed.progress.passed.nextAbsent(Math.max(readOffset, feed.next));
    const until = this.topic.queue(feed.queue).committedNext;
    if (from >= until) return;
    feed.reading = "yes";
    this.reads++;
    const { runs, next } = await this.deps.reader.runs(this.topic, feed.queue, from, until, this.readBytes);
    for (const run of runs) this.bytesSinceBreath += run.record.length;
    if (this.bytesSinceBreath > BREATHE_BYTES) {
      this.bytesSinceBreath = 0;
      await this.deps.background.breathe();
    }
    this.reads--;
    feed.reading = "no";
    // If the buffer was dropped meanwhile, these runs no longer follow it.
    if (feed.readOffset === readOffset) feed.append(runs, next);
    this.supplied(feed);
  }
}
