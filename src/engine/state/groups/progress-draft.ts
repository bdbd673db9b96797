import { create } from "@bufbuild/protobuf";
import type { Verdict } from "../../../../gen/gantry/store/v1/history_pb.js";
import {
  type Failure,
  type PageLoad,
  PageLoadSchema,
  type ParkedKey,
  ParkedKeySchema,
  QueueChangeSchema,
  type QueueChange,
  type Unparked,
  UnparkedSchema,
} from "../../../../gen/gantry/store/v1/records_pb.js";
import { DeliveryState } from "../../../../gen/gantry/v1/group_pb.js";
import { PART_BYTES } from "../../../common/model/cluster/sizes.js";
import { historyEntry, type HistoryKind } from "./history.js";
import { PassedRanges } from "../records/passed-ranges.js";
import { RangeSet } from "../../../common/util/range-set.js";
import type { EventInit } from "../records/records.js";

/** The most that one change adds to a record, beside its texts. */
const CHANGE_BYTES = 64;
/** The same for an entry of the history, which names its member. */
const ENTRY_BYTES = 256;
/** Neighbours with the same verdict share an entry, which a lookup of any of them reads. */
const VERDICT_OFFSETS_MAX = 255;

type VerdictFields = Omit<Verdict, "$typeName" | "moreOffsets">;

/** Changes to one queue's progress, gathered for one record. */
export class QueueDraft {
  readonly passed: RangeSet = new RangeSet();
  readonly suspected: RangeSet = new RangeSet();
  /** Messages that are no longer suspect. */
  readonly trusted: RangeSet = new RangeSet();
  readonly resolved: number[] = [];
  /** The numbers of dead letters that were redriven, skipped or purged. */
  readonly revived: number[] = [];
  skipped: number = 0;
  packsPassed: boolean = false;
  /** Written in one append with the changes. */
  readonly history: HistoryKind[] = [];
  private lastVerdict: Omit<Verdict, "$typeName"> | undefined;
  private missed: number = 0;
  private expired: number = 0;
  private readonly failures: Failure[] = [];
  private readonly loads: PageLoad[] = [];
  private readonly parked: Map<string, ParkedKey> = new Map();
  private readonly unparked: Map<string, Unparked> = new Map();

  /** `size` is that of the whole record. */
  constructor(private readonly size: { bytes: number }) {}

  setFailure(failure: Failure): void {
    this.failures.push(failure);
    this.size.bytes += Buffer.byteLength(failure.error) + Buffer.byteLength(failure.orderKey);
  }

  /** Takes failures out of their page, of which `firstLeft` is then due first. Each must also be set or resolved. */
  takeFromPage(position: number, taken: readonly Failure[], firstLeft: Failure | undefined): void {
    const offsets = firstLeft ? taken.map(({ offset }) => offset) : [];
    this.loads.push(create(PageLoadSchema, { position, offsets, dueAtMs: firstLeft?.retryAtMs ?? 0 }));
  }

  /** Records in the history what an operator, or its time to live, has decided for a message. */
  setVerdict({ offset, state, attempts, error, deadLetter }: VerdictFields): void {
    const last = this.lastVerdict;
    const isSame =
      last?.state === state && last.attempts === attempts && last.error === error && last.deadLetter === deadLetter;
    if (isSame && last.moreOffsets.length < VERDICT_OFFSETS_MAX) return void last.moreOffsets.push(offset);
    this.lastVerdict = { offset, state, attempts, error, deadLetter, moreOffsets: [] };
    this.history.push({ case: "verdict", value: this.lastVerdict });
    this.size.bytes += ENTRY_BYTES + Buffer.byteLength(error);
  }

  /** Counts a message whose time to live has passed. */
  expire(offset: number, failure?: Failure): void {
    const { attempts = 0, error = "" } = failure ?? {};
    this.expired++;
    this.setVerdict({ offset, state: DeliveryState.EXPIRED, attempts, error, deadLetter: 0 });
  }

  /** Counts damaged messages. */
  miss(start: number, end: number): void {
    this.missed += end - start;
    this.noteMissed(start, end, "");
  }

  /** Some of a parked key's messages in this range are damaged. They are counted as missed when the key is unparked. */
  missSome(key: string, start: number, end: number): void {
    this.unpark(key, 0, 0, true);
    this.noteMissed(start, end, key);
  }

  park(key: string, offset: number): void {
    let parked = this.parked.get(key);
    if (!parked) {
      this.parked.set(key, (parked = create(ParkedKeySchema, { key, from: offset })));
      this.size.bytes += Buffer.byteLength(key);
    }
    parked.from = Math.min(parked.from, offset);
    parked.through = Math.max(parked.through, offset);
    parked.count++;
    this.passed.add(offset, offset + 1);
  }

  unpark(key: string, next: number, count: number, cut: boolean): void {
    let unparked = this.unparked.get(key);
    if (!unparked) {
      this.unparked.set(key, (unparked = create(UnparkedSchema, { key })));
      this.size.bytes += Buffer.byteLength(key);
    }
    unparked.next = Math.max(unparked.next, next);
    unparked.count += count;
    unparked.cut ||= cut;
  }

  toChange(queue: number): QueueChange {
    const { failures, loads, resolved, revived, missed, skipped, expired, packsPassed } = this;
    return create(QueueChangeSchema, {
      queue,
      passed: this.passed.toPairs(),
      parked: [...this.parked.values()],
      unparked: [...this.unparked.values()],
      suspected: this.suspected.toPairs(),
      trusted: this.trusted.toPairs(),
      failures,
      loads,
      resolved,
      revived,
      missed,
      skipped,
      expired,
      packsPassed,
    });
  }

  private noteMissed(start: number, end: number, orderKey: string): void {
    this.history.push({ case: "missed", value: { start, end, orderKey } });
    this.size.bytes += ENTRY_BYTES + Buffer.byteLength(orderKey);
  }
}

/** Gathers what one step decides about a subscription. Nothing has changed until the record is written. */
export class ProgressDraft {
  private readonly queues: Map<number, QueueDraft> = new Map();
  private readonly passed: PassedRanges = new PassedRanges();
  /** Leaves out `passed`, which grows by a few bytes for each lease that one call settles. */
  private readonly size: { bytes: number } = { bytes: 0 };

  constructor(
    private readonly groupId: string,
    private readonly member: string,
  ) {}

  /**
   * The record is large enough. Write it between two messages' changes, never in the middle of one message's, because a
   * crash may come between two records.
   */
  get isFull(): boolean {
    return this.size.bytes >= PART_BYTES;
  }

  /** The draft of one queue. Call this once for each change, because it also counts the record's size. */
  of(queue: number): QueueDraft {
    this.size.bytes += CHANGE_BYTES;
    let draft = this.queues.get(queue);
    if (!draft) this.queues.set(queue, (draft = new QueueDraft(this.size)));
    return draft;
  }

  /** The common change, which needs no draft of the queue. */
  pass(queue: number, start: number, end: number = start + 1): void {
    this.passed.add(queue, start, end);
  }

  /** The records for one append, or none if nothing changed. Leaves the draft empty. */
  take(): EventInit[] {
    if (this.queues.size === 0 && this.passed.isEmpty) return [];
    const { groupId, member } = this;
    const queues = [...this.queues].map(([queue, draft]) => draft.toChange(queue));
    const records: EventInit[] = [{ case: "progress", value: { groupId, member, queues, passed: this.passed.take() } }];
    for (const [queue, { history }] of this.queues)
      for (const kind of history) records.push(historyEntry(groupId, member, queue, kind));
    this.queues.clear();
    this.size.bytes = 0;
    return records;
  }
}
