import { Fifo } from "../../../../common/util/fifo.js";
import type { TopicState } from "../../../state/topics.js";
import type { Needs } from "../../parts.js";
import type { Feed } from "./feed.js";
import { LogWalk, type WalkListener } from "./log-walk.js";

const READS_AT_ONCE = 8;
const READ_BYTES_MIN = 8 * 1024;
const READ_BYTES_MAX = 512 * 1024;
/** Reads served from memory never wait for I/O, so the event loop is given a turn after this much. */
const BREATHE_BYTES = 4 * 1024 * 1024;
/** Once this many feeds want runs, one walk along the log is tried for all of them. */
const WALK_FEEDS_MIN = 32;
/** A walk starts at the earliest run that these want. The few feeds that are further back read for themselves. */
const WALK_SAMPLE_FEEDS = 256;
/** After a walk that brought fewer runs than this, feeds make the difference in reads before the next is tried. */
const WALK_RUNS_MIN = 1024;
const STEP_BYTES = { min: 128 * 1024, max: 512 * 1024 };

export interface ReadAheadListener extends Omit<WalkListener, "leftBehind"> {
  /** A read has ended. */
  wake(): void;
}

/** Keeps a subscription's feeds supplied with runs, within one budget: queue by queue, or by a walk along the log. */
export class ReadAhead {
  private readonly deps: Needs<"reader" | "journal" | "background"> & { budgetBytes(): number };
  private readonly topic: TopicState;
  private readonly listener: ReadAheadListener;
  private readonly wanting: Fifo<Feed> = new Fifo();
  private bufferedFeeds: number = 0;
  private bufferedBytes: number = 0;
  private reads: number = 0;
  private bytesSinceBreath: number = 0;
  private walk: LogWalk | undefined;
  private walking: "no" | "starting" | "stepping" = "no";
  private readsBeforeWalk: number = 0;

  constructor(deps: ReadAhead["deps"], topic: TopicState, listener: ReadAheadListener) {
    this.deps = deps;
    this.topic = topic;
    this.listener = listener;
  }

  /** Call it when a feed has been drawn on, paused or closed, or its queue has grown. */
  review(feed: Feed): void {
    // Queues that cannot move must leave room for those that can.
    const yields = feed.state === "closed" || (feed.state === "paused" && this.isCrowded);
    if (yields) {
      feed.dropBuffer();
      this.walk?.remove(feed);
    }
    this.bufferedBytes += feed.bufferedBytes - feed.chargedBytes;
    this.bufferedFeeds += Math.sign(feed.bufferedBytes) - Math.sign(feed.chargedBytes);
    feed.chargedBytes = feed.bufferedBytes;
    if (yields || feed.reading !== "no" || feed.awaitsWalk || feed.bufferedBytes >= this.readBytes) return;
    if (Math.max(feed.readOffset, feed.next) >= feed.source.committedNext) return;
    const { committedPosition } = this.deps.journal;
    if (this.walk?.isNear(committedPosition)) this.walk.add(feed, committedPosition);
    else this.want(feed);
  }

  start(): void {
    const { walk, deps } = this;
    if (this.walking === "no") {
      if (!walk?.isAwaited) {
        if (this.isWalkWorthTrying()) deps.background.run(() => this.startWalk());
      } else if (walk.hasRoom && this.bufferedBytes < 2 * deps.budgetBytes())
        deps.background.run(() => this.step(walk));
    }
    if (this.walking === "starting") return;
    while (this.reads < READS_AT_ONCE && this.wanting.size > 0 && this.bufferedBytes < this.deps.budgetBytes()) {
      const feed = this.wanting.shift()!;
      feed.reading = "no";
      if (feed.state !== "closed" && !feed.awaitsWalk) this.deps.background.run(() => this.read(feed));
    }
  }

  isWalkWorthTrying(): boolean {
    return this.wanting.size >= WALK_FEEDS_MIN && this.readsBeforeWalk <= 0;
  }

  private want(feed: Feed): void {
    if (feed.reading !== "no") return;
    feed.reading = "wanted";
    this.wanting.push(feed);
  }

  private async startWalk(): Promise<void> {
    const { reader, journal } = this.deps;
    this.walking = "starting";
    this.endWalk();
    const sample = this.wanting.toArray().slice(0, WALK_SAMPLE_FEEDS);
    const positions = sample.map((feed) => reader.positionOf(this.topic, feed.queue, feed.unreadOffset));
    const position = Math.min(...(await Promise.all(positions)));
    this.walking = "no";
    this.listener.wake();
    if (position >= journal.committedPosition) return void (this.readsBeforeWalk = WALK_RUNS_MIN);
    this.walk = new LogWalk(this.topic, position, { ...this.listener, leftBehind: (feed: Feed) => this.want(feed) });
    for (let feed = this.wanting.shift(); feed; feed = this.wanting.shift()) {
      feed.reading = "no";
      if (feed.state !== "closed") this.walk.add(feed, journal.committedPosition);
    }
  }

  private async step(walk: LogWalk): Promise<void> {
    const { reader, journal } = this.deps;
    const { position } = walk;
    const stepBytes = Math.max(STEP_BYTES.min, Math.min(this.deps.budgetBytes() / 16, STEP_BYTES.max));
    this.walking = "stepping";
    const onward = await reader.onward(position, Math.min(position + Math.floor(stepBytes), journal.committedPosition));
    if (this.needsBreath(onward.next - position)) await this.deps.background.yieldTurn();
    this.walking = "no";
    if (!walk.step(onward, journal.committedPosition)) this.endWalk();
    this.listener.wake();
  }

  private endWalk(): void {
    if (!this.walk) return;
    this.readsBeforeWalk = WALK_RUNS_MIN - this.walk.suppliedRuns;
    this.walk.end();
    this.walk = undefined;
  }

  private needsBreath(bytesRead: number): boolean {
    this.bytesSinceBreath += bytesRead;
    if (this.bytesSinceBreath <= BREATHE_BYTES) return false;
    this.bytesSinceBreath = 0;
    return true;
  }

  private get isCrowded(): boolean {
    return this.bufferedBytes > this.deps.budgetBytes() / 2;
  }

  private get readBytes(): number {
    const share = this.deps.budgetBytes() / 4 / Math.max(1, this.bufferedFeeds, this.wanting.size + this.reads);
    return Math.max(READ_BYTES_MIN, Math.min(share, READ_BYTES_MAX));
  }

  private async read(feed: Feed): Promise<void> {
    const { readOffset, unreadOffset: from } = feed;
    const until = feed.source.committedNext;
    if (from >= until) return;
    feed.reading = "yes";
    this.reads++;
    this.readsBeforeWalk--;
    const { runs, next } = await this.deps.reader.runs(this.topic, feed.queue, from, until, this.readBytes);
    if (this.needsBreath(runs.reduce((sum, { record }) => sum + record.length, 0)))
      await this.deps.background.yieldTurn();
    this.reads--;
    feed.reading = "no";
    // If the buffer was dropped or supplied meanwhile, these runs no longer follow it.
    if (feed.readOffset === readOffset) feed.append(runs, next);
    this.listener.supplied(feed);
    this.listener.wake();
  }
}
