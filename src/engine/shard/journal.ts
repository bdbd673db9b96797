/**
 * The only way to change a shard's state. A record is applied as it is appended, so that the next decision sees it; but
 * readers see a message, and callers get an answer, only once it is committed. If it is truncated instead, the whole state
 * is thrown away and replayed from the disk.
 */
import { Fifo } from "../../common/util/fifo.js";
import {
  decodeEvent,
  type Encoded,
  encodeEvent,
  type Event,
  type EventInit,
  isCarried,
  isRun,
  whileAppending,
} from "../state/records/records.js";
import { assertWritable } from "../state/invariants.js";
import type { ShardState } from "../state/shard-state.js";
import { STEP_WAITED_OUT_MS } from "../state/stored-time.js";
import type { QueueState } from "../state/topics.js";
import { GantryError, invariant } from "../../common/model/errors.js";
import { topicNotFound } from "../../common/model/names.js";
import { APPEND_BYTES_MAX, inParts } from "../../common/model/cluster/sizes.js";
import { FRAGMENT_HEADER_BYTES } from "../log/segments/fragments.js";
import type { LogTransfer } from "../log/transfer/log-transfer.js";
import type { Counters } from "./queries/counters.js";
import { Waiters } from "./waiters.js";

/** Follows a topic's committed growth. */
export interface TopicWatcher {
  /** The new runs lie after `sincePosition`. */
  grew(queue: number, sincePosition: number): void;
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

/** The leader that a journal writes for. */
export interface Writer {
  readonly epoch: number;
  appended(): void;
  allowsFormat(version: number): boolean;
}

/** Whoever owns a log's commit point. A journal only reads it. */
export interface CommitPoint {
  readonly committed: number;
}

/** The most that a failover can take of what async topics have confirmed. */
const UNCOMMITTED_BYTES_MAX = 16 * 1024 * 1024;

export class Journal {
  /** How many records this journal has applied. */
  recordCount: number = 0;
  /** Why the journal takes no more writes. */
  stopped: GantryError | undefined;
  /** By segment: the transaction steps that this leader has written. The compactor takes out what no longer holds. */
  readonly steps: Map<number, { bytes: number; readonly firstMs: number }> = new Map();
  private abandoned: boolean = false;
  /** What readers will see once the commit point reaches it, in log order. */
  private readonly publications: Fifo<Publication> = new Fifo();
  private publishedPosition: number;
  private readonly waiters: Waiters = new Waiters();
  private readonly syncWaiters: Waiters = new Waiters();
  private readonly watchers: Map<string, Set<TopicWatcher>> = new Map();

  /** A follower's journal has no writer. `fail` stops the shard. */
  constructor(
    private readonly store: Pick<
      LogTransfer,
      "append" | "appendRaw" | "endPosition" | "syncedPosition" | "openSegment"
    >,
    private readonly state: ShardState,
    private readonly commitPoint: CommitPoint,
    private readonly writer: Writer | undefined,
    private readonly counters: Counters,
    private readonly fail: (error: GantryError) => void,
  ) {
    const position = store.endPosition;
    this.publishedPosition = commitPoint.committed;
    for (const { id: topicId, queues } of state.topics.byId.values()) {
      for (const queue of queues.values()) {
        if (position <= commitPoint.committed) queue.committedNext = queue.next;
        else if (queue.committedNext < queue.next)
          this.publications.push({ position, topicId, queue, next: queue.next });
      }
    }
  }

  get committedPosition(): number {
    return this.commitPoint.committed;
  }

  get endPosition(): number {
    return this.store.endPosition;
  }

  /** Much is written and not yet committed. */
  get isCongested(): boolean {
    return this.store.endPosition - this.committedPosition > UNCOMMITTED_BYTES_MAX;
  }

  /** Every node of the cluster knows this format version, so the records and fields that came with it may be written. */
  allowsFormat(version: number): boolean {
    return this.writer?.allowsFormat(version) ?? false;
  }

  /** The time to store with a message. If the clock has stepped far back, that is logged first. */
  stamp(wallMs: number): number {
    const { time } = this.state;
    if (wallMs < time.latestMs - STEP_WAITED_OUT_MS && this.allowsFormat(2))
      this.write([{ case: "clockStep", value: { fromMs: time.latestMs, toMs: Math.floor(wallMs) } }]);
    return time.stamp(wallMs);
  }

  /** Appends and applies the records. After a crash they are all there, or none is. Too many at once are refused. */
  write(items: readonly (Buffer | EventInit)[]): void {
    if (this.stopped) throw this.stopped;
    this.append(this.encode(items));
  }

  /** Like `write`, for any number of records. If one append cannot hold them, a crash may leave only the first ones. */
  writeInParts(items: readonly (Buffer | EventInit)[]): void {
    if (this.stopped) throw this.stopped;
    for (const part of inParts(this.encode(items), appendedBytes, APPEND_BYTES_MAX)) this.append(part);
  }

  /** Appends and applies bytes of the leader's log. */
  appendFromLeader(bytes: Buffer): void {
    invariant(!this.writer, "a leader appended another leader's bytes");
    if (this.stopped) throw this.stopped;
    for (const { record, segment } of this.store.appendRaw(bytes)) {
      this.apply(record, isRun(record) || isCarried(record) ? undefined : decodeEvent(record), segment);
    }
  }

  /** Settles once everything written so far is committed. */
  committed(): Promise<void> {
    const position = this.store.endPosition;
    if (position <= this.committedPosition) return Promise.resolve();
    return this.waitIn(this.waiters, position);
  }

  /**
   * Call it before looking an id up. An id of a later epoch is either made up, or shows that this leader has been
   * replaced. So this writes a record that changes nothing: a replaced leader cannot commit it, and so never answers
   * that the id does not exist.
   */
  proveLeadFor({ epoch }: { epoch: number }): void {
    const { state } = this;
    if (epoch > state.epoch && this.allowsFormat(2)) this.write([{ case: "historyKept", value: state.keepsHistory }]);
  }

  /** Settles once everything written so far is synced here. With too much uncommitted, it waits for the commit. */
  syncedHere(): Promise<void> {
    const position = this.store.endPosition;
    if (this.isCongested) return this.committed();
    return position <= this.store.syncedPosition ? Promise.resolve() : this.waitIn(this.syncWaiters, position);
  }

  /** The store has synced more. */
  synced(position: number): void {
    this.syncWaiters.reach(position);
  }

  /** The commit point has moved: shows readers the messages below it, and answers the calls that waited for it. */
  publish(): void {
    const position = this.committedPosition;
    while ((this.publications.at(0)?.position ?? Infinity) <= position) {
      const { topicId, queue, next } = this.publications.shift()!;
      if (queue) queue.committedNext = next;
      for (const watcher of this.watchers.get(topicId) ?? []) {
        if (queue) watcher.grew(queue.number, this.publishedPosition);
        else watcher.noticed?.();
      }
    }
    this.publishedPosition = position;
    this.waiters.reach(position);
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
    this.abandoned = true;
    for (const waiters of [this.waiters, this.syncWaiters]) waiters.fail(outcomeUnknown(error));
  }

  /** Gives history entries their position, or leaves them out while the cluster's format has no place for them. */
  private encode(items: readonly (Buffer | EventInit)[]): Encoded[] {
    const encoded: Encoded[] = [];
    for (const item of items) {
      if (Buffer.isBuffer(item)) encoded.push({ record: item, event: undefined });
      else if (item.case !== "history") encoded.push(encodeEvent(item));
      else if (this.state.keepsHistory || this.allowsFormat(2))
        encoded.push(encodeEvent({ case: "history", value: { ...item.value, position: this.store.endPosition } }));
    }
    return encoded;
  }

  private append(encoded: readonly Encoded[]): void {
    const { store, writer } = this;
    if (encoded.length === 0) return;
    invariant(writer, "a follower wrote to its log");
    let bytes = 0;
    for (const one of encoded) bytes += appendedBytes(one);
    if (bytes > APPEND_BYTES_MAX) {
      const reason = `This would take ${bytes} bytes of the log at once, and the limit is ${APPEND_BYTES_MAX}.`;
      throw new GantryError("LIMIT_EXCEEDED", reason, { hint: "Nothing was stored. Send fewer messages at once." });
    }
    for (const { record, event } of encoded) assertWritable(this.state, record, event);
    const start = store.endPosition;
    try {
      const records = encoded.map(({ record }) => record);
      whileAppending(encoded, () => store.append(records, writer.epoch));
      for (const { record, event } of encoded) this.apply(record, event, store.openSegment);
    } catch (caught) {
      if (store.endPosition === start) throw caught;
      // The log has the records and the state only some of them, so no further decision may rest on that state.
      const error = GantryError.from(caught);
      this.fail(error);
      throw outcomeUnknown(this.stopped ?? error);
    }
    writer.appended();
  }

  private waitIn(waiters: Waiters, position: number): Promise<void> {
    const promise = waiters.at(position);
    if (this.abandoned) waiters.fail(outcomeUnknown(this.stopped!));
    return promise;
  }

  private apply(record: Buffer, event: Event | undefined, segment: number): void {
    const position = this.store.endPosition;
    this.recordCount++;
    if (!event) {
      const added = this.state.apply(record, segment);
      if (!added) return;
      this.publications.push({ position, topicId: added.run.topicId, queue: added.queue, next: added.queue.next });
      this.counters.countRun(added.run);
      return;
    }
    const dropped = event.case === "topicDropped" ? this.state.topics.byId.get(event.value) : undefined;
    this.state.applyEvent(event);
    this.counters.countEvent(event);
    if (dropped) this.endWatchers(dropped.id, topicNotFound(dropped.name));
    if (event.case === "offsetsJumped") {
      const { topicId, next } = event.value;
      for (const queue of this.state.topics.byId.get(topicId)?.queues.values() ?? [])
        if (queue.number in next) this.publications.push({ position, topicId, queue, next: queue.next });
    }
    if (event.case !== "transactionStep") return;
    this.publications.push({ position, topicId: event.value.topicId, queue: undefined, next: 0 });
    if (!this.writer) return;
    if (!this.steps.has(segment)) this.steps.set(segment, { bytes: 0, firstMs: event.value.timeMs });
    this.steps.get(segment)!.bytes += appendedBytes({ record, event });
  }

  private endWatchers(topicId: string, error: GantryError): void {
    for (const watcher of [...(this.watchers.get(topicId) ?? [])]) watcher.end(error);
    this.watchers.delete(topicId);
  }
}

function appendedBytes({ record }: Encoded): number {
  return record.length + FRAGMENT_HEADER_BYTES;
}

export function outcomeUnknown({ code, reason, hint }: GantryError): GantryError {
  return new GantryError(code, reason, { hint, retryable: true, outcomeUnknown: true });
}
