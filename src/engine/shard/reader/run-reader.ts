/**
 * Reads one shard's runs for all its consumers, within the broker's budget. A request is served in one of three ways:
 *
 * - from the cache, if another request has brought its run;
 * - by a scan along the log, if one is on the way to its run or is worth starting. New messages always come this way;
 * - by looking its queue up in the Index and reading just those records. Only this can say that offsets are missing.
 */
import type { TopicState } from "../../state/topics.js";
import type { Background } from "../background.js";
import type { DeliveryBudget } from "./delivery-budget.js";
import { Feed, type FeedHost } from "./feed.js";
import { IndexReads } from "./index-reads.js";
import { type OpenQueue, OpenTopic, type Ticket } from "./open-topic.js";
import type { ReaderDeps } from "./reader-context.js";
import type { Block } from "./run-cache.js";
import type { RunConsumer, RunFeed } from "./run-feed.js";
import { Scanner } from "./scanner.js";
import type { TurnTaker } from "./turn-queue.js";

export class RunReader implements FeedHost, TurnTaker {
  readonly budget: DeliveryBudget;
  readonly background: Background;
  isQueued: boolean = false;
  private readonly topics: Map<TopicState, OpenTopic> = new Map();
  private readonly scanner: Scanner;
  private readonly indexReads: IndexReads;

  constructor(private readonly deps: ReaderDeps) {
    const { budget, reader, journal, background } = deps;
    const context = { budget, reader, journal, background, wake: (): void => budget.turns.addReader(this) };
    this.budget = budget;
    this.background = background;
    this.scanner = new Scanner(context, (ticket) => this.indexReads.add(ticket));
    this.indexReads = new IndexReads(context, this.scanner);
  }

  /** Throws if the shard has stopped. Once it stops, or the topic is dropped, the feed is closed. */
  open(state: TopicState, consumer: RunConsumer): RunFeed {
    const topic = this.topics.get(state) ?? this.openTopic(state);
    const feed = new Feed(this, topic, consumer);
    topic.feeds.add(feed);
    return feed;
  }

  fetch(ticket: Ticket): void {
    if (!ticket.queue.isCommitted(ticket.from)) ticket.enter("idle");
    else if (!this.scanner.takeNext(ticket)) this.indexReads.add(ticket);
  }

  hungry(feed: Feed): void {
    this.indexReads.resume(feed);
    if (feed.requestCount > 0) this.budget.turns.addReader(this);
  }

  closed(feed: Feed): void {
    const { topic } = feed;
    topic.feeds.delete(feed);
    topic.scanningFeeds.delete(feed);
    this.indexReads.forget(feed);
    this.scanner.forget(feed);
    if (topic.feeds.size > 0) return;
    topic.unwatch();
    this.topics.delete(topic.state);
    if (this.topics.size === 0) this.scanner.clear();
    this.evictOwnBlocks(topic);
  }

  takeTurn(): void {
    this.background.run((): void => {
      this.scanner.startSteps();
      this.indexReads.start();
    });
  }

  private openTopic(state: TopicState): OpenTopic {
    const topic = new OpenTopic(state);
    topic.unwatch = this.deps.journal.watch(state.id, {
      grew: (number: number, sincePosition: number): void => {
        const queue = topic.queues[number];
        if (queue?.firstWaiting) this.scanner.grew(queue, sincePosition);
      },
      end: (): void => topic.feeds.forEach((feed) => feed.close()),
    });
    this.topics.set(state, topic);
    this.scanner.addTopic(topic);
    return topic;
  }

  /** Nobody will come for a closed topic's runs. Blocks that other topics share are left to them. */
  private evictOwnBlocks(topic: OpenTopic): void {
    const blocks = new Set<Block>();
    for (const queue of topic.allQueues()) for (const { block } of queue.allRuns()) blocks.add(block);
    for (const block of blocks)
      if (block.runs.every(({ home, isCached }) => !isCached || (home as OpenQueue).topic.feeds.size === 0))
        this.budget.evict(block);
  }
}
