/**
 * The memory that all of a broker's shards may use for messages on their way to consumers.
 *
 * What it keeps true:
 * - Cached runs, held runs, the groups' own copies and reads under way stay within `bytesMax`. A read starts only when
 *   its bytes fit.
 * - Nothing is read or sent while the responses that wait for clients are at their own limit.
 * - No consumer keeps others waiting for long: runs that it does not take are dropped, and runs that it holds are
 *   reclaimed. It is not cut off, and reads them again when it moves on.
 */
import { releaseBuffer } from "../../../common/util/buffer-pool.js";
import type { Clock, Timer } from "../../../common/util/clock.js";
import { Fifo } from "../../../common/util/fifo.js";
import { CopyPool } from "./copy-pool.js";
import type { Block, CachedRun } from "./run-cache.js";
import { TurnQueue } from "./turn-queue.js";

const MIB = 1024 * 1024;
const BYTES_MAX = 64 * MIB;
const COPIES_SHARE = 3 / 8;
/** What one consumer may hold, when there are very many and when there are few. */
const SHARE_BYTES = { min: 64 * 1024, max: 4 * MIB };
/** Blocks that every consumer has had are kept up to this size, for those who come back to a message. */
const SPENT_BYTES_MAX = 2 * MIB;
/** The same for blocks that were read for retries. Without a limit, an outage's retries would fill the whole budget. */
const REREAD_BYTES_MAX = 8 * MIB;
/** Runs that were read ahead are safe from eviction until their block has not been used for this long. */
const PROTECTED_MS = 500;
/** How long a read waits for room before held runs are reclaimed. */
const RECLAIM_MS = 50;

/** The responses that wait for clients to read them. */
export interface ResponseRoom {
  readonly hasRoom: boolean;
  readonly bytes: number;
  /** Of streams that their clients do not read. */
  readonly stalledBytes: number;
  /** How many such streams have been ended. */
  readonly aborted: number;
  /** `listener` runs each time that room comes back. */
  onRoom(listener: () => void): void;
}

export interface Holder {
  /** When it last took or released a run. */
  readonly activeAtMs: number;
  reclaim(): void;
}

export interface DeliveryMeasures {
  readonly usedBytes: number;
  readonly bytesMax: number;
  readonly waitingReads: number;
  readonly readBytes: number;
  readonly reclaims: number;
}

/** Blocks, oldest first. */
class BlockList {
  readonly blocks: Set<Block> = new Set();
  bytes: number = 0;

  add(block: Block): void {
    this.blocks.add(block);
    this.bytes += block.bytes;
  }

  delete(block: Block): void {
    if (this.blocks.delete(block)) this.bytes -= block.bytes;
  }
}

export class DeliveryBudget {
  readonly turns: TurnQueue;
  readonly copies: CopyPool;
  /** The consumers that hold runs. */
  readonly holders: Set<Holder> = new Set();
  /** Bytes of the log that have been read for consumers. */
  readBytes: number = 0;
  responses: ResponseRoom | undefined;
  private usedBytes: number = 0;
  private reclaims: number = 0;
  /** Blocks with a run that nobody has taken yet. */
  private readonly ahead: BlockList = new BlockList();
  /** Unpinned blocks that a slower consumer may still come for. */
  private readonly spare: BlockList = new BlockList();
  /** Unpinned blocks that every consumer has had. */
  private readonly spent: BlockList = new BlockList();
  private readonly reread: BlockList = new BlockList();
  private readonly waitingReads: Fifo<{ readonly bytes: number; readonly start: () => void }> = new Fifo();
  /** Those who wait to read further ahead. */
  private readonly paused: Set<() => void> = new Set();
  private timer: Timer | undefined;

  constructor(
    private readonly clock: Clock,
    readonly bytesMax: number = BYTES_MAX,
  ) {
    this.copies = new CopyPool(bytesMax * COPIES_SHARE);
    this.turns = new TurnQueue(clock, (): boolean => this.responses?.hasRoom ?? true);
  }

  /** How much one consumer may hold before it is handed no more. `scale` raises that only while there are few. */
  shareBytes(scale: number): number {
    const share = this.bytesMax / 4 / Math.max(1, this.holders.size);
    return Math.max(SHARE_BYTES.min, Math.min(share, scale * SHARE_BYTES.max));
  }

  /** Reading ahead may fill half of the room. The rest is for consumers that wait. */
  get mayReadAhead(): boolean {
    return this.ahead.bytes < this.runBytesMax / 2;
  }

  measure(): DeliveryMeasures {
    const { bytesMax, readBytes, reclaims } = this;
    const usedBytes = this.usedBytes + this.copies.bytes;
    return { usedBytes, bytesMax, waitingReads: this.waitingReads.size, readBytes, reclaims };
  }

  watchResponses(responses: ResponseRoom): void {
    this.responses = responses;
    responses.onRoom((): void => this.turns.resume());
  }

  /** Calls `start` once the bytes fit, in the order of the calls. They stay charged until `refund`. */
  admit(bytes: number, start: () => void): void {
    this.waitingReads.push({ bytes, start });
    this.startReads();
  }

  /** Charges what a read has brought, before any of it is handed out. The block is pinned once, for the caller. */
  add(block: Block): void {
    block.untakenRuns = block.awaitedRuns = block.runs.length;
    block.pins++;
    this.usedBytes += block.bytes;
    this.ahead.add(block);
  }

  /** Ends a read. */
  refund(bytes: number): void {
    this.usedBytes -= bytes;
    this.startReads();
  }

  /** Like `mayReadAhead`, but first drops what was read ahead in vain. If it returns false, `resume` is called later. */
  findRoomAhead(resume: () => void): boolean {
    this.dropUnused((): boolean => this.mayReadAhead);
    if (this.mayReadAhead) return true;
    this.paused.add(resume);
    this.setTimer();
    return false;
  }

  /** A consumer is handed a run. `isPassing` says that it will not come for the run again. */
  pin(run: CachedRun, isPassing: boolean): void {
    const { block } = run;
    block.usedAtMs = this.turns.nowMs;
    if (block.pins++ === 0) {
      this.spare.delete(block);
      this.spent.delete(block);
      this.reread.delete(block);
    }
    if (isPassing && --run.takersLeft === 0) block.awaitedRuns--;
    this.markTaken(run);
  }

  /** The cache has another copy of this run, so nobody will come for this one. */
  discard(run: CachedRun): void {
    if (run.takersLeft > 0) run.block.awaitedRuns--;
    run.takersLeft = 0;
    this.markTaken(run);
  }

  unpin(block: Block, count: number): void {
    if ((block.pins -= count) > 0) return;
    if (!block.isCached) this.free(block);
    else if (block.listedRuns === 0) this.evict(block);
    else if (block.untakenRuns > 0) return;
    else if (block.awaitedRuns === 0) this.keepWithin(SPENT_BYTES_MAX, this.spent, block);
    else if (block.isReread) this.keepWithin(REREAD_BYTES_MAX, this.reread, block);
    else this.spare.add(block);
    this.startReads();
  }

  /** Takes a block out of the cache. Its bytes stay charged for as long as it is pinned. */
  evict(block: Block): void {
    if (!block.isCached) return;
    block.isCached = false;
    for (const list of [this.ahead, this.spare, this.spent, this.reread]) list.delete(block);
    for (const run of block.runs) if (run.isCached) run.home.remove(run);
    if (block.pins === 0) this.free(block);
  }

  /** The room that the groups' copies leave for runs. A group above its share drops its copies at the end of its turn. */
  private get runBytesMax(): number {
    return this.bytesMax - Math.min(this.copies.bytes, this.copies.bytesMax);
  }

  private markTaken(run: CachedRun): void {
    if (run.isTaken) return;
    run.isTaken = true;
    if (--run.block.untakenRuns > 0) return;
    this.ahead.delete(run.block);
    if (this.mayReadAhead) this.resumePaused();
  }

  private free(block: Block): void {
    this.usedBytes -= block.bytes;
    // A run that a consumer still refers to must not keep the others alive.
    block.runs.length = 0;
    if (block.buffer) releaseBuffer(block.buffer);
    block.buffer = undefined;
  }

  private startReads(): void {
    for (let read = this.waitingReads.at(0); read; read = this.waitingReads.at(0)) {
      // A read that is larger than the whole budget runs alone.
      if (!this.evictDownTo(Math.max(0, this.runBytesMax - read.bytes))) return this.setTimer();
      this.waitingReads.shift();
      this.usedBytes += read.bytes;
      read.start();
    }
  }

  private evictDownTo(bytes: number): boolean {
    if (this.usedBytes <= bytes) return true;
    const isEnough = (): boolean => this.usedBytes <= bytes;
    this.evictFrom(this.spent, isEnough);
    this.evictFrom(this.reread, isEnough);
    this.evictFrom(this.spare, isEnough);
    this.dropUnused(isEnough);
    return isEnough();
  }

  private keepWithin(bytesMax: number, list: BlockList, block: Block): void {
    list.add(block);
    this.evictFrom(list, (): boolean => list.bytes <= bytesMax);
  }

  private evictFrom({ blocks }: BlockList, isEnough: () => boolean): void {
    for (const block of blocks) {
      if (isEnough()) return;
      this.evict(block);
    }
  }

  private dropUnused(isEnough: () => boolean): void {
    if (isEnough()) return;
    const sinceMs = this.clock.monotonicMs() - PROTECTED_MS;
    for (const block of this.ahead.blocks) {
      if (block.usedAtMs <= sinceMs) this.evict(block);
      if (isEnough()) return;
    }
  }

  private resumePaused(): void {
    if (this.paused.size === 0) return;
    const paused = [...this.paused];
    this.paused.clear();
    for (const resume of paused) resume();
  }

  private setTimer(): void {
    this.timer ??= this.clock.after(RECLAIM_MS, (): void => {
      this.timer = undefined;
      this.startReads();
      if (this.waitingReads.size > 0) this.reclaim();
      this.resumePaused();
    });
  }

  /** Frees a quarter of the budget, from the consumers that have been inactive for longest. */
  private reclaim(): void {
    const goalBytes = Math.max(0, this.runBytesMax * 0.75 - this.waitingReads.at(0)!.bytes);
    for (const holder of [...this.holders].sort((a, b) => a.activeAtMs - b.activeAtMs)) {
      if (this.waitingReads.size === 0 && this.evictDownTo(goalBytes)) break;
      this.reclaims++;
      holder.reclaim();
    }
  }
}
