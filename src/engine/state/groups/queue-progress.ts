/**
 * Where one subscription stands in one queue. An unsettled message is in exactly one of three places: outside `passed`,
 * among the failures, or under a `parked` key. For one key, the messages outside `passed` all come before the parked
 * ones. A failure is either in `failures`, or `spilled` to the log.
 */
import { create } from "@bufbuild/protobuf";
import {
  type DeadLetterStored,
  type Failure,
  type FailurePage,
  FailureState,
  OffsetUse,
  type ParkedKey,
  type QueueChange,
  QueueChangeSchema,
} from "../../../../gen/gantry/store/v1/records_pb.js";
import type { QueueSnapshot } from "../../../../gen/gantry/store/v1/snapshot_pb.js";
import { LIMITS } from "../../../common/model/limits.js";
import { type NumberSet, PackedSet, type SavedBlock } from "../../../common/util/packed-set.js";
import { CountedMap } from "../../../common/util/counted-map.js";
import type { FailureMemory } from "./failure-memory.js";
import { FailurePages } from "./failure-pages.js";
import type { Jump } from "../jumps.js";
import { RangeSet } from "../../../common/util/range-set.js";

const NONE: Map<never, never> = new Map<never, never>();
const NO_PAGES: FailurePages = new FailurePages({ bytes: 0 });

/** What each takes in memory beside its texts, with what a dispatcher keeps for it. That is more than in a snapshot. */
export const FAILURE_BYTES = 512;
const PARKED_KEY_BYTES = 192;

export function failureBytes({ error, orderKey }: Failure): number {
  return FAILURE_BYTES + Buffer.byteLength(error) + Buffer.byteLength(orderKey);
}

function parkedBytes({ key }: ParkedKey): number {
  return PARKED_KEY_BYTES + Buffer.byteLength(key);
}

export class QueueProgress {
  /** Packed once urgent messages overtake others, when ranges would take an entry for each. */
  passed: NumberSet = new RangeSet();
  /** Both are `NONE` until their first entry: most of 10,000 queues never have one. */
  private failed: Map<number, Failure> = NONE;
  private keys: Map<string, ParkedKey> = NONE;
  spilled: FailurePages = NO_PAGES;
  /** Messages that a member held when it was lost. One of them may have crashed it. */
  suspects: RangeSet = new RangeSet();
  dead: number = 0;
  missed: number = 0;
  skipped: number = 0;
  expired: number = 0;
  offsetUse: OffsetUse = OffsetUse.UNSPECIFIED;

  /** `footprint` is that of the failures and parked keys in all of the subscription's queues. */
  constructor(private readonly footprint: FailureMemory) {}

  get failures(): ReadonlyMap<number, Failure> {
    return this.failed;
  }

  get parked(): ReadonlyMap<string, ParkedKey> {
    return this.keys;
  }

  /** The lowest offset that the group will still read from the queue. A dead letter has its own copy. */
  get floor(): number {
    let floor = this.passed.nextAbsent(0);
    for (const { offset, deadLetter } of this.failures.values()) if (deadLetter === 0) floor = Math.min(floor, offset);
    for (const { from } of this.parked.values()) floor = Math.min(floor, from);
    for (const { first, redriven } of this.spilled.all()) if (!redriven) floor = Math.min(floor, first);
    return floor;
  }

  /** Unlike `floor`, this includes redriven messages and dead letters that block a sequence. */
  get lowestUnsettled(): number {
    let lowest = this.floor;
    for (const offset of this.failures.keys()) lowest = Math.min(lowest, offset);
    for (const { first } of this.spilled.all()) lowest = Math.min(lowest, first);
    return lowest;
  }

  /** Some message that the scan is past has failed or is parked. */
  get holdsAny(): boolean {
    return this.heldCount > 0 || !this.spilled.isEmpty;
  }

  /** How many failures and parked keys are in memory. */
  get heldCount(): number {
    return this.failures.size + this.parked.size;
  }

  /** Every offset below some point is passed and there is no other state, so one number describes the progress. */
  get isPlain(): boolean {
    const others = this.dead + this.missed + this.skipped + this.expired + this.offsetUse + Number(this.isPacked);
    return others === 0 && !this.holdsAny && this.suspects.isEmpty && this.passed.nextAbsent(0) === this.passed.end;
  }

  get isPacked(): boolean {
    return this.passed instanceof PackedSet;
  }

  /** Why no new message may go out, or "". */
  get stalled(): string {
    if (this.failures.size >= LIMITS.failuresPerQueue) {
      return `${LIMITS.failuresPerQueue} messages wait for a retry or block a sequence`;
    }
    const { shortage } = this.footprint;
    if (shortage !== "") return shortage;
    return this.parked.size >= LIMITS.parkedKeysPerQueue ? `${LIMITS.parkedKeysPerQueue} order keys are held up` : "";
  }

  /** How many messages below `next` the scan has yet to settle. */
  unpassedBelow(next: number, jumps: readonly Jump[]): number {
    const below = (end: number): number => end - this.passed.countBelow(end);
    return jumps.reduce((count, { start, end }) => count - (below(end) - below(start)), below(next));
  }

  /** How many messages below `next` are not settled, dead letters aside. */
  unsettledBelow(next: number, jumps: readonly Jump[]): number {
    let count = this.unpassedBelow(next, jumps) + this.spilled.count();
    for (const parked of this.parked.values()) count += parked.count;
    for (const { state } of this.failures.values()) if (state !== FailureState.DEAD) count++;
    return count;
  }

  /** The message is still to be delivered: it is not passed yet, or it is parked under its key. */
  isQueued(key: string, offset: number): boolean {
    return !this.passed.has(offset) || this.isParked(key, offset);
  }

  /** The group will read this message from the queue again, although its scan is past it. */
  holds(key: string, offset: number): boolean {
    return this.failures.get(offset)?.deadLetter === 0 || this.isParked(key, offset) || this.spilled.holds(offset);
  }

  private isParked(key: string, offset: number): boolean {
    const parked = this.parked.get(key);
    return parked !== undefined && offset >= parked.from && offset <= parked.through;
  }

  apply(change: QueueChange): void {
    if (change.packsPassed) this.pack(change.passedBlocks);
    this.passed.addPairs(change.passed);
    for (const added of change.parked) {
      const parked = this.parked.get(added.key);
      if (!parked) {
        if (this.keys === NONE) this.keys = new CountedMap(this.footprint, parkedBytes);
        this.keys.set(added.key, { ...added });
        continue;
      }
      parked.from = Math.min(parked.from, added.from);
      parked.through = Math.max(parked.through, added.through);
      parked.count += added.count;
    }
    for (const { key, next, count, cut } of change.unparked) {
      const parked = this.parked.get(key);
      if (!parked) continue;
      parked.from = Math.max(parked.from, next);
      parked.count = Math.max(0, parked.count - count);
      parked.cut ||= cut;
      this.closeIfEmpty(parked);
    }
    if (this.failed === NONE && change.failures.length > 0) this.failed = new CountedMap(this.footprint, failureBytes);
    for (const failure of change.failures) this.failed.set(failure.offset, failure);
    for (const offset of change.resolved) this.failed.delete(offset);
    this.suspects.addPairs(change.suspected);
    this.suspects.removePairs(change.trusted);
    this.dead = Math.max(0, this.dead - change.revived.length);
    this.missed += change.missed;
    this.skipped += change.skipped;
    this.expired += change.expired;
    this.offsetUse = change.offsetUse || this.offsetUse;
    for (const load of change.loads) this.spilled.applyLoad(load);
  }

  applyPage(page: FailurePage): void {
    for (const offset of page.offsets) this.failed.delete(offset);
    this.usePages().add(page);
  }

  restore({ progress, dead, pages }: QueueSnapshot): void {
    this.apply(progress!);
    this.dead = dead;
    for (const page of pages) this.usePages().restore(page);
  }

  applyDeadLetter({ offset, number, blocks }: DeadLetterStored): void {
    const failure = this.failures.get(offset);
    if (failure && blocks) this.failed.set(offset, { ...failure, state: FailureState.DEAD, deadLetter: number });
    else this.failed.delete(offset);
    this.suspects.remove(offset, offset + 1);
    this.dead++;
  }

  /** The group's filter has changed. */
  refilter(): void {
    for (const parked of this.parked.values()) parked.refiltered = true;
  }

  unblockDeadLetters(): void {
    for (const { offset, state } of this.failures.values()) if (state === FailureState.DEAD) this.failed.delete(offset);
  }

  /**
   * Messages below `earliest` are gone, except failed and parked ones from `heldFrom` on. Those that are gone and were
   * not settled count as missed.
   */
  trim(earliest: number, jumps: readonly Jump[] = [], heldFrom: number = earliest): void {
    for (const { start, end } of jumps) this.passed.add(start, Math.min(end, earliest));
    this.missed += earliest - this.passed.countBelow(earliest);
    this.passed.add(0, earliest);
    this.suspects.remove(0, heldFrom);
    this.missed += this.spilled.remove(0, heldFrom, "held");
    for (const { offset, deadLetter } of this.failures.values()) {
      if (offset >= heldFrom || deadLetter !== 0) continue;
      this.failed.delete(offset);
      this.missed++;
    }
    for (const parked of this.parked.values()) {
      if (parked.from >= heldFrom) continue;
      parked.from = heldFrom;
      parked.cut = true;
      this.closeIfEmpty(parked);
    }
  }

  /** A move to below `earliest` keeps what is held there, and what blocks it, because no scan would find it again. */
  moveTo(offset: number, earliest: number = 0): void {
    if (this.offsetUse === OffsetUse.FOLLOWING) this.offsetUse = OffsetUse.MOVED;
    this.passed = new RangeSet();
    this.passed.add(0, Math.max(offset, earliest));
    this.suspects = new RangeSet();
    this.spilled.remove(offset < earliest ? earliest : 0, Infinity, "all");
    if (offset < earliest) return this.keepBelow(earliest);
    this.failed.clear();
    this.keys.clear();
    this.failed = NONE;
    this.keys = NONE;
  }

  /** The change that rebuilds this progress from an empty one, except for `dead` and `spilled`. It is a copy. */
  toChange(queue: number): QueueChange {
    const packed = this.passed instanceof PackedSet ? this.passed.save() : undefined;
    return create(QueueChangeSchema, {
      queue,
      passed: packed?.pairs ?? this.passed.toPairs(),
      packsPassed: packed !== undefined,
      passedBlocks: packed?.blocks ?? [],
      parked: Array.from(this.parked.values(), (parked) => ({ ...parked })),
      failures: [...this.failures.values()],
      suspected: this.suspects.toPairs(),
      missed: this.missed,
      skipped: this.skipped,
      expired: this.expired,
      offsetUse: this.offsetUse,
    });
  }

  private pack(blocks: readonly SavedBlock[]): void {
    if (this.isPacked) return;
    const packed = new PackedSet();
    packed.addPairs(this.passed.toPairs());
    for (const block of blocks) packed.addBlock(block);
    this.passed = packed;
  }

  private usePages(): FailurePages {
    if (this.spilled === NO_PAGES) this.spilled = new FailurePages(this.footprint);
    return this.spilled;
  }

  private keepBelow(end: number): void {
    for (const offset of this.failures.keys()) if (offset >= end) this.failed.delete(offset);
    for (const parked of [...this.parked.values()]) {
      // The seek has counted what was cut as missed. The rest has to be counted again, as after a change of filter.
      const kept = { ...parked, through: Math.min(parked.through, end - 1), cut: false, refiltered: true };
      if (kept.from < end) this.keys.set(kept.key, kept);
      else this.keys.delete(kept.key);
    }
  }

  private closeIfEmpty(parked: ParkedKey): void {
    if (parked.from <= parked.through) return;
    if (parked.cut) this.missed += parked.count;
    this.keys.delete(parked.key);
  }
}
