import { Fifo } from "../messaging/fifo.js";
import { encodeEvent, type EventInit } from "../messaging/records.js";
import type { ShardState } from "../messaging/shard-state.js";
import type { QueueState } from "../messaging/topics.js";
import { GantryError } from "../model/errors.js";
import { topicNotFound } from "../model/names.js";
import type { LogStore } from "../storage/log-store.js";

/** Follows a topic's committed growth. */
export interface TopicWatcher {
  grew(queue: number): void;
  /** A transaction was prepared or ended. */
  noticed?(): void;
  /** The topic was dropped, or the shard has stopped. */
  end(error: GantryError): void;
}

interface Publication {
  readonly position: number;
  readonly topicId: string;
  /** Absent for a transaction's notice. */
  readonly queue: QueueState | undefined;
  readonly next: number;
}

interface Waiter {
  readonly position: number;
  readonly promise: Promise<void>;
  readonly settle: (error?: GantryError) => void;
}

/**
 * The only way to change a leader's state. A record is applied as it is appended, so that the next decision sees it;
 * but readers see a message, and callers get an answer, only once it is committed. If it never is, the whole state is
 * thrown away and replayed from the disk.
 */
export class Journal {
  committedPosition: number;
  /** Records since the shard opened. */
  recordCount: number = 0;
  /** Why the journal takes no more writes. */
  stopped: GantryError | undefined;
  private readonly store: Pick<LogStore, "append" | "endPosition" | "openSegment" | "markCommitted">;
  private readonly state: ShardState;
  private readonly epoch: number;
  private readonly publications: Fifo<Publication> = new Fifo();
  private readonly waiters: Fifo<Waiter> = new Fifo();
  private readonly watchers: Map<string, Set<TopicWatcher>> = new Map();

  constructor(store: Journal["store"], state: ShardState, epoch: number) {
    this.store = store;
    this.state = state;
    this.epoch = epoch;
    this.committedPosition = 0;
  }

  /** Appends and applies the records. After a crash they are all there, or none is. */
  write(items: readonly (Buffer | EventInit)[]): void {
    if (this.stopped) throw this.stopped;
    if (items.length === 0) return;
    const encoded = items.map((item) =>
      Buffer.isBuffer(item) ? { record: item, event: undefined } : encodeEvent(item),
    );
    this.store.append(
      encoded.map(({ record }) => record),
      this.epoch,
    );
    this.recordCount += items.length;
    const position = this.store.endPosition;
    for (const { record, event } of encoded) {
      if (!event) {
        const added = this.state.apply(record, this.store.openSegment);
        if (added)
          this.publications.push({ position, topicId: added.run.topicId, queue: added.queue, next: added.queue.next });
        continue;
      }
      const dropped = event.case === "topicDropped" ? this.state.topics.byId.get(event.value) : undefined;
      this.state.applyEvent(event);
      if (dropped) this.endWatchers(dropped.id, topicNotFound(dropped.name));
      if (event.case === "transactionStep") {
        this.publications.push({ position, topicId: event.value.topicId, queue: undefined, next: 0 });
      }
    }
  }

  /** Settles once everything written so far is committed. */
  committed(): Promise<void> {
    const position = this.store.endPosition;
    if (position <= this.committedPosition) return Promise.resolve();
    const last = this.waiters.at(this.waiters.size - 1);
    if (last?.position === position) return last.promise;
    let settle!: Waiter["settle"];
    const promise = new Promise<void>((resolve, reject) => {
      settle = (error?: GantryError): void => (error ? reject(error) : resolve());
    });
    // A caller may take a few ticks to start waiting.
    promise.catch(() => undefined);
    if (this.stopped) settle(outcomeUnknown(this.stopped));
    else this.waiters.push({ position, promise, settle });
    return promise;
  }

  /** The commit point has moved. */
  commit(position: number): void {
    if (position <= this.committedPosition) return;
    this.committedPosition = position;
    this.store.markCommitted(position);
    while ((this.publications.at(0)?.position ?? Infinity) <= position) {
      const { topicId, queue, next } = this.publications.shift()!;
      if (queue) queue.committedNext = next;
      for (const watcher of this.watchers.get(topicId) ?? []) {
        if (queue) watcher.grew(queue.number);
        else watcher.noticed?.();
      }
    }
    while ((this.waiters.at(0)?.position ?? Infinity) <= position) this.waiters.shift()!.settle();
  }

  /** Returns the function that ends the watch. */
  watch(topicId: string, watcher: TopicWatcher): () => void {
    if (this.stopped) throw this.stopped;
    const watchers = this.watchers.get(topicId) ?? new Set();
    this.watchers.set(topicId, watchers.add(watcher));
    return (): void => {
      if (watchers.delete(watcher) && watchers.size === 0) this.watchers.delete(topicId);
    };
  }

  /** Refuses further writes. Those already made may still commit. */
  stop(error: GantryError): void {
    this.stopped ??= error;
    for (const topicId of [...this.watchers.keys()]) this.endWatchers(topicId, error);
  }

  /** Gives up on the writes that are not committed yet. */
  abandon(error: GantryError): void {
    this.stop(error);
    this.publications.clear();
    while (this.waiters.size > 0) this.waiters.shift()!.settle(outcomeUnknown(error));
  }

  private endWatchers(topicId: string, error: GantryError): void {
    for (const watcher of [...(this.watchers.get(topicId) ?? [])]) watcher.end(error);
    this.watchers.delete(topicId);
  }
}

function outcomeUnknown({ code, reason, hint }: GantryError): GantryError {
  return new GantryError(code, reason, { hint, retryable: true, outcomeUnknown: true });
}
