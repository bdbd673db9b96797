/**
 * The failures of one queue that were spilled to the log, in `FailurePage` records. Memory keeps only which offsets each
 * page still has, in a few bytes for each range of them, and when the first is due.
 */
import { create } from "@bufbuild/protobuf";
import {
  type Failure,
  type FailurePage,
  FailurePageSchema,
  FailureSchema,
  FailureState,
  type PageLoad,
} from "../../../../gen/gantry/store/v1/records_pb.js";
import type { PageSummary } from "../../../../gen/gantry/store/v1/snapshot_pb.js";
import { CountedMap, type Footprint } from "../../../common/util/counted-map.js";
import { packOffsets, unpackOffsets } from "./packed-offsets.js";
import { isUntried } from "./retry-policy.js";

/** What a page takes in memory beside its offsets. */
const PAGE_BYTES = 384;
/** Offsets are looked up in rising order, so this many are unpacked at once. */
const WINDOW_OFFSETS = 1024;
const IN_QUEUE = 1;
const IN_DEAD_LETTER = 2;

/** A page is replaced and never changed. */
export interface Page extends Readonly<Omit<PageSummary, "$typeName">> {
  readonly first: number;
  readonly last: number;
  readonly count: number;
}

/** The failures of one page have the same kind, so that its summary can speak for each. */
export function pageKindOf(failure: Failure): number {
  return (
    Number(failure.deadLetter > 0) +
    2 * Number(isUntried(failure)) +
    4 * Number(failure.deferred) +
    16 * failure.priority
  );
}

/** The failures are of one kind, and in due order. */
export function toPage(place: Pick<FailurePage, "groupId" | "member" | "queue">, failures: Failure[]): FailurePage {
  const errors = new Map<string, number>();
  for (const { error } of failures) if (!errors.has(error)) errors.set(error, errors.size);
  return create(FailurePageSchema, {
    ...place,
    offsets: failures.map(({ offset }) => offset),
    retryAtMs: failures.map(({ retryAtMs }) => retryAtMs),
    attempts: failures.map(({ attempts }) => attempts),
    errors: [...errors.keys()],
    errorIndexes: failures.map(({ error }) => errors.get(error)!),
    orderKeys: failures.some(({ orderKey }) => orderKey !== "") ? failures.map(({ orderKey }) => orderKey) : [],
    deadLetters: failures[0]!.deadLetter > 0 ? failures.map(({ deadLetter }) => deadLetter) : [],
    priority: failures[0]!.priority,
    deferred: failures[0]!.deferred,
  });
}

/** The failures that the page still has, in due order. If its record is damaged, only their details are lost. */
export function failuresIn(page: Page, record: FailurePage | undefined): Failure[] {
  const offsets = unpackOffsets(page.offsets);
  const state = FailureState.RETRYING;
  if (!record) {
    const details = {
      attempts: page.untried || page.deferred ? 0 : 1,
      deferred: page.deferred,
      error: "The record of this failure is damaged.",
    };
    return offsets.map((offset) => create(FailureSchema, { ...details, state, offset, priority: page.priority }));
  }
  const left = offsets.length < record.offsets.length ? new Set(offsets) : undefined;
  const failures = record.offsets.map((offset, index): Failure => ({
    $typeName: FailureSchema.typeName,
    offset,
    orderKey: record.orderKeys[index] ?? "",
    state,
    attempts: record.attempts[index]!,
    error: record.errors[record.errorIndexes[index]!]!,
    retryAtMs: record.retryAtMs[index]!,
    deadLetter: record.deadLetters[index] ?? 0,
    priority: record.priority,
    deferred: record.deferred,
  }));
  return left ? failures.filter(({ offset }) => left.has(offset)) : failures;
}

export class FailurePages {
  /** By the position of their records. */
  private readonly pages: Map<number, Page>;
  private window: { start: number; places: Uint8Array } | undefined;

  constructor(footprint: Footprint) {
    this.pages = new CountedMap(footprint, ({ offsets }: Page) => PAGE_BYTES + offsets.length);
  }

  get isEmpty(): boolean {
    return this.pages.size === 0;
  }

  all(): Page[] {
    return [...this.pages.values()];
  }

  get(position: number): Page | undefined {
    return this.pages.get(position);
  }

  pageOf(offset: number): Page | undefined {
    if (!this.has(offset)) return undefined;
    return this.all().find(
      (page) => page.first <= offset && offset <= page.last && unpackOffsets(page.offsets).includes(offset),
    );
  }

  /** How many failures are in the pages that match. */
  count(matches: (page: Page) => boolean = (): boolean => true): number {
    let count = 0;
    for (const page of this.pages.values()) if (matches(page)) count += page.count;
    return count;
  }

  has(offset: number): boolean {
    return this.placeOf(offset) !== 0;
  }

  /** The message will be read from its queue again, and not from a dead letter. */
  holds(offset: number): boolean {
    return this.placeOf(offset) === IN_QUEUE;
  }

  isRedriven(offset: number): boolean {
    return this.placeOf(offset) === IN_DEAD_LETTER;
  }

  /** "held" leaves out redriven messages, which are not read from the queue. */
  countBelow(end: number, which: "all" | "held" = "all"): number {
    let count = 0;
    for (const page of this.pages.values()) {
      if ((page.redriven && which === "held") || page.first >= end) continue;
      count += page.last < end ? page.count : unpackOffsets(page.offsets).filter((offset) => offset < end).length;
    }
    return count;
  }

  add({ position, offsets, retryAtMs, attempts, deadLetters, deferred, priority }: FailurePage): void {
    const untried = isUntried({ attempts: attempts[0]!, deferred });
    const summary = { position, dueAtMs: retryAtMs[0]!, redriven: deadLetters.length > 0, untried, deferred, priority };
    this.put(summary, Float64Array.from(offsets).sort());
  }

  restore(summary: PageSummary): void {
    this.put(summary, unpackOffsets(summary.offsets));
  }

  applyLoad({ position, offsets, dueAtMs }: PageLoad): void {
    const page = this.pages.get(position);
    if (!page) return;
    const taken = new Set(offsets);
    const left = offsets.length === 0 ? [] : unpackOffsets(page.offsets).filter((offset) => !taken.has(offset));
    this.put({ ...page, dueAtMs }, left);
  }

  /** Removes the failures in `[start, end)`, and returns how many they were. */
  remove(start: number, end: number, which: "all" | "held"): number {
    let count = 0;
    for (const page of this.all()) {
      if (page.last < start || page.first >= end || (page.redriven && which === "held")) continue;
      const isWhole = page.first >= start && page.last < end;
      const left = isWhole ? [] : unpackOffsets(page.offsets).filter((offset) => offset < start || offset >= end);
      count += page.count - left.length;
      this.put(page, left);
    }
    return count;
  }

  /** `offsets` are in rising order. */
  private put(summary: Omit<PageSummary, "$typeName" | "offsets">, offsets: ArrayLike<number>): void {
    const { position, dueAtMs, redriven, untried, deferred, priority } = summary;
    const count = offsets.length;
    this.window = undefined;
    if (count === 0) return void this.pages.delete(position);
    const [first, last] = [offsets[0]!, offsets[count - 1]!];
    this.pages.set(position, {
      position,
      dueAtMs,
      redriven,
      untried,
      priority,
      deferred,
      first,
      last,
      count,
      offsets: packOffsets(offsets),
    });
  }

  private placeOf(offset: number): number {
    if (this.isEmpty) return 0;
    const start = offset - (offset % WINDOW_OFFSETS);
    if (this.window?.start !== start) {
      const places = new Uint8Array(WINDOW_OFFSETS);
      const end = start + WINDOW_OFFSETS;
      for (const { first, last, offsets, redriven } of this.pages.values()) {
        if (last < start || first >= end) continue;
        for (const one of unpackOffsets(offsets))
          if (one >= start && one < end) places[one - start] = redriven ? IN_DEAD_LETTER : IN_QUEUE;
      }
      this.window = { start, places };
    }
    return this.window.places[offset - start]!;
  }
}
