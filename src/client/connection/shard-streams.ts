/** Keeps one long-lived stream open to the leader of each of some shards, through restarts and failovers. */
import type { DescMethod } from "@bufbuild/protobuf";
import { GantryError, withOutcome } from "../../common/model/errors.js";
import type { Channel } from "../../common/rpc/client/channel.js";
import type { Connection } from "./connection.js";
import { isTransient } from "./failures.js";
import { Backoff } from "./retry.js";
import { type Deferred, deferred, within } from "../waiting.js";
import { streamEnded, WatchedStream } from "./watched-stream.js";

/** One stream's request, and what takes its responses. */
export interface Subscription {
  readonly request: Buffer;
  message(bytes: Buffer): void;
  end(error: GantryError): void;
}

export interface StreamPlan {
  readonly method: DescMethod;
  /** Asks the name server which shards to cover. */
  fetchShards(): Promise<readonly number[]>;
  /** What to cover by the routes that the client has now. */
  knownShards(): readonly number[];
  subscribe(channel: Channel, shards: number[]): Subscription;
  /** Every shard has a stream that has answered. */
  covered?(): void;
  /** Returns whether to try again. `isNew` is false for an error that only repeats the previous one. */
  failed(error: GantryError, isNew: boolean): boolean;
}

interface Link {
  readonly shards: readonly number[];
  answered: boolean;
}

export class ShardStreams {
  private readonly links: Map<WatchedStream, Link> = new Map();
  private readonly lifetime: AbortController = new AbortController();
  private shards: readonly number[] = [];
  private broken: Deferred<void> = deferred();
  private readonly backoff: Backoff = new Backoff();
  private paused: boolean = false;
  private unwatch: (() => void) | undefined;

  constructor(
    private readonly connection: Connection,
    private readonly plan: StreamPlan,
  ) {}

  start(): void {
    this.unwatch = this.connection.onRouteChange((): void => this.followRoutes());
    void this.run();
  }

  setPaused(paused: boolean): void {
    this.paused = paused;
    for (const stream of this.links.keys()) {
      if (paused) stream.pause();
      else stream.resume();
    }
  }

  /** Opens no more streams, and leaves the open ones alone. */
  stopOpening(): void {
    this.lifetime.abort();
  }

  close(): void {
    this.stopOpening();
    this.unwatch?.();
    for (const stream of this.links.keys()) stream.cancel();
  }

  private async run(): Promise<void> {
    const { signal } = this.lifetime;
    while (!signal.aborted) {
      this.broken = deferred();
      await this.refresh();
      if (signal.aborted) return;
      this.openMissing();
      if (await within(this.broken.promise, this.connection.routePollMs, signal)) await this.backoff.wait(signal);
    }
  }

  /**
   * Ends the streams to former leaders. This runs even after `stopOpening`, since a former leader can settle nothing.
   */
  private followRoutes(): void {
    for (const [stream, { shards }] of this.links) {
      if (shards.some((shard: number): boolean => this.connection.hasMoved(shard, stream.channel))) stream.moveOn();
    }
    const open = this.openShards();
    if (this.shards.length === 0 || this.plan.knownShards().every((shard: number): boolean => open.has(shard))) return;
    this.backoff.resetDelay();
    this.broken.resolve();
  }

  private openShards(): Set<number> {
    return new Set([...this.links.values()].flatMap((link: Link): readonly number[] => link.shards));
  }

  private async refresh(): Promise<void> {
    try {
      this.shards = await this.plan.fetchShards();
    } catch (caught) {
      const error = GantryError.from(caught);
      this.shards = [...new Set([...this.shards, ...this.plan.knownShards()])];
      // Without a name server, the routes that we have will do.
      if (this.shards.length === 0 || !isTransient(error)) this.fail(error);
    }
  }

  private openMissing(): void {
    const open = this.openShards();
    const missing = new Map<Channel, number[]>();
    for (const shard of this.shards) {
      if (open.has(shard)) continue;
      try {
        const channel = this.connection.channelFor(shard);
        missing.set(channel, [...(missing.get(channel) ?? []), shard]);
      } catch (caught) {
        this.fail(GantryError.from(caught));
      }
    }
    if (this.lifetime.signal.aborted) return;
    for (const [channel, shards] of missing) {
      // In a cluster, shards fail and move one by one, and must not take each other's streams with them.
      if (this.connection.routes.brokerCount > 1) for (const shard of shards) this.open(channel, [shard]);
      else this.open(channel, shards);
    }
  }

  private open(channel: Channel, shards: number[]): void {
    const link: Link = { shards, answered: false };
    const subscription = this.plan.subscribe(channel, shards);
    const stream: WatchedStream = new WatchedStream(this.connection, channel, this.plan.method, subscription.request, {
      message: (bytes: Buffer): void => {
        subscription.message(bytes);
        if (!link.answered) this.noteAnswer(link);
      },
      end: (error: GantryError = streamEnded(channel)): void => {
        this.links.delete(stream);
        subscription.end(error);
        this.fail(error);
      },
    });
    this.links.set(stream, link);
    if (this.paused) stream.pause();
  }

  private noteAnswer(link: Link): void {
    link.answered = true;
    const answered = [...this.links.values()].flatMap((each: Link) => (each.answered ? each.shards : []));
    if (!this.shards.every((shard: number): boolean => answered.includes(shard))) return;
    this.backoff.reset();
    this.plan.covered?.();
  }

  private fail(error: GantryError): void {
    if (this.lifetime.signal.aborted) return;
    this.broken.resolve();
    if (!this.plan.failed(withOutcome(error, false), this.backoff.isNew(error))) this.stopOpening();
  }
}
