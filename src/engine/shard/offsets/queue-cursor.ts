/**
 * Reading ahead for consumers that ask for a few messages of one queue at a time. Cursors hold the reader's runs only
 * while their feed keeps room for more, and copy the rest. So a consumer that stops asking holds up no other queue. The
 * copies count towards the broker's budget too.
 */
import { WireReader } from "../../../common/model/encoding/wire.js";
import type { GantryError } from "../../../common/model/errors.js";
import { Fifo } from "../../../common/util/fifo.js";
import { type Run, RunCursor, runEnd, type StoredMessage } from "../../state/records/run.js";
import type { TopicState } from "../../state/topics.js";
import type { Needs } from "../parts.js";
import type { CopyAccount } from "../reader/copy-pool.js";
import { RUN_OVERHEAD_BYTES } from "../reader/run-cache.js";
import type { RunConsumer, RunFeed, RunRequest, RunSupply } from "../reader/run-feed.js";

/** A cursor with less than this left asks for more. */
const READ_AHEAD_BYTES = 256 * 1024;

type KeptRun = Run & { readonly isCopy?: true };

const reader = new WireReader(Buffer.alloc(0));

function copiesOf(runs: readonly Run[]): KeptRun[] {
  const copy = Buffer.concat(runs.map(({ record }) => record));
  let at = 0;
  return runs.map(
    ({ record: { length }, topicId, queue, firstOffset, count, storedAtMs, epoch, firstSerial, hasKeys }) => {
      const record = copy.subarray(at, (at += length));
      return { record, hasKeys, count, queue, topicId, firstOffset, storedAtMs, epoch, firstSerial, isCopy: true };
    },
  );
}

function costOf({ record }: Run): number {
  return record.length + RUN_OVERHEAD_BYTES;
}

export class QueueCursor {
  /** Set while a call waits for more. */
  wake: (() => void) | undefined;
  private readonly runs: Fifo<KeptRun> = new Fifo();
  private bytes: number = 0;
  /** The part of them that is the reader's. */
  private heldBytes: number = 0;
  private walker: RunCursor | undefined;
  /** The last message that `at` gave. */
  private current: StoredMessage | undefined;
  /** The reader has answered for the offsets in `[from, suppliedTo)`. */
  private from: number = 0;
  private suppliedTo: number = 0;
  private request: RunRequest | undefined;

  constructor(
    readonly source: CursorSource,
    readonly queue: number,
  ) {}

  /** The message at `offset`. Or the next offset that may have one, if this has none. Or undefined if it is not read yet. */
  at(offset: number): StoredMessage | number | undefined {
    if (offset < this.from || offset > this.suppliedTo) this.restartAt(offset);
    this.from = offset;
    let run = this.runs.at(0);
    for (; run && runEnd(run) <= offset; run = this.runs.at(0)) this.dropFront();
    if (!run || run.firstOffset > offset)
      return run?.firstOffset ?? (offset < this.suppliedTo ? this.suppliedTo : undefined);
    if (this.current?.offset !== offset) this.current = (this.walker ??= new RunCursor(run)).take(offset);
    return this.current;
  }

  /** Of the stretch that starts with the last message that `at` gave, and ends within its run, `until` and `bytesMax`. */
  lastThatFits(until: number, bytesMax: number): Pick<StoredMessage, "offset" | "end"> {
    const { current } = this;
    const { run } = this.walker!;
    const { length } = run.record;
    const endMax = current!.start + bytesMax;
    if (runEnd(run) <= until && length <= endMax) return { offset: runEnd(run) - 1, end: length };
    let { offset, end } = current!;
    for (reader.reset(run.record, end, length); offset + 1 < until && end < length; offset++, end = reader.at) {
      reader.delimited();
      if (reader.at > endMax) break;
    }
    return { offset, end };
  }

  /** Asks the reader for what follows, unless it has done so. */
  ask(): void {
    this.source.keepFeedOpen();
    this.request ??= this.source.request(this, this.suppliedTo);
  }

  /** Between two calls it reads ahead, or lets go of what there is no room for. */
  rest(): void {
    const { shareBytes, isOverdrawn } = this.source;
    if (isOverdrawn) this.restartAt(this.from);
    else if (this.bytes < Math.min(READ_AHEAD_BYTES, shareBytes / 2)) this.ask();
  }

  /** Keeps as many of the runs as its share allows, and at least one for a call that waits. It releases each. */
  supply({ runs, next }: RunSupply): void {
    const { source } = this;
    let room = source.shareBytes - this.bytes;
    const cut = runs.findIndex((run, index) => (room -= costOf(run)) < 0 && (index > 0 || !this.wake));
    const kept = cut < 0 ? runs : runs.slice(0, cut);
    const mayHold = source.mayHold(kept.reduce((sum, run) => sum + costOf(run), 0));
    for (const run of mayHold ? kept : copiesOf(kept)) {
      this.runs.push(run);
      this.charge(run, costOf(run));
    }
    for (const run of mayHold ? runs.slice(kept.length) : runs) source.feed.release(run);
    this.suppliedTo = cut < 0 ? next : Math.max(this.suppliedTo, runs[cut]!.firstOffset);
    this.request = undefined;
    if (!this.wake && cut < 0) this.rest();
    this.wake?.();
  }

  /** Gives the reader its runs back. They are read again when they are needed. */
  releaseRuns(): void {
    if (this.heldBytes === 0) return;
    this.restartAt(this.from);
    this.wake?.();
  }

  restartAt(offset: number): void {
    if (this.request) this.source.cancel(this.request);
    while (this.runs.size > 0) this.dropFront();
    this.request = undefined;
    this.from = this.suppliedTo = offset;
  }

  private dropFront(): void {
    const run = this.runs.shift()!;
    this.charge(run, -costOf(run));
    if (!run.isCopy) this.source.feed.release(run);
    this.walker = this.current = undefined;
  }

  private charge({ isCopy }: KeptRun, bytes: number): void {
    const { source } = this;
    this.bytes += bytes;
    if (isCopy) return source.copies.hold(source.copies.bytes + bytes);
    this.heldBytes += bytes;
    source.heldBytes += bytes;
  }
}

/** The feed and the memory that the cursors of one group share, or of a topic's readers without a group. */
export class CursorSource implements RunConsumer {
  readonly cursors: Set<QueueCursor> = new Set();
  readonly retainsBuffers: boolean = true;
  readonly readsAhead: boolean = true;
  readonly copies: CopyAccount;
  /** Why it reads no more. */
  error: unknown;
  readonly feed: RunFeed;
  /** The size of the reader's runs that its cursors hold. */
  heldBytes: number = 0;
  private readonly askers: Map<RunRequest, QueueCursor> = new Map();
  private readonly unwatch: () => void;

  constructor({ runs, journal }: Needs<"runs" | "journal">, topic: TopicState) {
    this.feed = runs.open(topic, this);
    this.copies = runs.budget.copies.open((): void => this.dropCopies());
    this.unwatch = journal.watch(topic.id, {
      grew: (): void => undefined,
      end: (error: GantryError): void => this.failed(error),
    });
  }

  /** How much one cursor may keep. */
  get shareBytes(): number {
    return this.copies.allowedBytes / this.cursors.size;
  }

  get isOverdrawn(): boolean {
    return this.copies.bytes > this.copies.allowedBytes;
  }

  mayHold(bytes: number): boolean {
    return this.heldBytes + bytes < this.feed.shareBytes;
  }

  /** A feed that holds its whole share is given nothing, and shares shrink as other consumers come. */
  keepFeedOpen(): void {
    if (!this.mayHold(0)) this.reclaim();
  }

  request(cursor: QueueCursor, from: number): RunRequest {
    const request = { queue: cursor.queue, from };
    this.askers.set(request, cursor);
    this.feed.request(request);
    return request;
  }

  cancel(request: RunRequest): void {
    this.askers.delete(request);
    this.feed.cancel(request);
  }

  turn(supplies: readonly RunSupply[]): void {
    for (const supply of supplies) {
      const cursor = this.askers.get(supply.request);
      this.askers.delete(supply.request);
      if (cursor) cursor.supply(supply);
      else for (const run of supply.runs) this.feed.release(run);
    }
  }

  reclaim(): void {
    for (const cursor of this.cursors) cursor.releaseRuns();
  }

  dropCopies(): void {
    for (const cursor of this.cursors) if (this.isOverdrawn && !cursor.wake) cursor.restartAt(0);
  }

  failed(error: unknown): void {
    this.error ??= error;
    this.close();
    this.wakeAll();
  }

  wakeAll(): void {
    for (const cursor of this.cursors) cursor.wake?.();
  }

  close(): void {
    for (const cursor of this.cursors) cursor.restartAt(0);
    this.unwatch();
    this.feed.close();
    this.copies.close();
  }
}
