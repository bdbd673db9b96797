/** Finds records through the Index, and reads them. */
import type { DeadLetterStored } from "../../../gen/gantry/store/v1/records_pb.js";
import { orderKeyOf } from "../state/records/message-fields.js";
import { carriedCopy, decodeEvent, heldMessage, isRun } from "../state/records/records.js";
import {
  denseRuns,
  messagesMentioning,
  readRun,
  type Run,
  RunCursor,
  runEnd,
  type StoredMessage,
} from "../state/records/run.js";
import { firstEntryOf, terms } from "../state/records/terms.js";
import type { TopicState } from "../state/topics.js";
import type { SerialId } from "../state/transactions.js";
import { invariant } from "../../common/model/errors.js";
import {
  type IndexEntry,
  type LogStore,
  type Onward,
  type Rank,
  type ReadAhead,
  type RecordSelector,
  RANK_MAX,
  type Term,
} from "../log/log-store.js";
import { eventFor, type Hit, type IdHits } from "./record-hits.js";

export interface Search {
  readonly term: Term;
  readonly from: Rank;
  readonly limit: number;
  readonly bytesMax?: number;
  /** Leaves out entries above this major. */
  readonly throughMajor?: number;
  /** Ends with the first entry at or above this major. */
  readonly reachMajor?: number;
}

export interface RunSpan {
  readonly from: number;
  readonly until: number;
  /** The most runs to find. */
  readonly limit: number;
  readonly bytesMax: number;
}

export interface FoundRuns {
  readonly runs: Run[];
  /** Offsets below this that the runs lack are removed or damaged. */
  readonly next: number;
}

function sameRank(a: Rank | undefined, b: Rank): boolean {
  return a !== undefined && a.major === b.major && a.minor === b.minor;
}

function withinBounds(entries: IndexEntry[], { bytesMax = Infinity, reachMajor = Infinity }: Search): IndexEntry[] {
  let bytes = 0;
  for (const [index, entry] of entries.entries()) {
    if (index === 0 || entry.position !== entries[index - 1]!.position) bytes += entry.byteLength;
    if ((bytes >= bytesMax || entry.major >= reachMajor) && !sameRank(entries[index + 1], entry)) {
      return entries.slice(0, index + 1);
    }
  }
  return entries;
}

function isCopyOf(other: Buffer | string, record: Buffer): boolean {
  return typeof other !== "string" && other.equals(carriedCopy(record));
}

/** The smallest copy has the most holes. So no read finds a run that the cache would refuse for overlapping a part of it. */
function runOf({ records }: Hit, topic: TopicState, queue: number): Run | undefined {
  const copies = records.map(readRun).filter((run) => run.topicId === topic.id && run.queue === queue);
  return copies.sort((a, b) => a.record.length - b.record.length)[0];
}

function runSearch(topic: TopicState, queue: number, { from, until, limit, bytesMax }: RunSpan): Search {
  const term = terms.offset(topic.id, queue);
  return {
    term,
    from: { major: from, minor: 0 },
    limit: Math.min(until - from, limit),
    bytesMax,
    reachMajor: until - 1,
  };
}

export function runsIn(hits: readonly Hit[], topic: TopicState, queue: number, until: number): FoundRuns {
  const runs = hits
    .flatMap((hit) => runOf(hit, topic, queue) ?? [])
    .flatMap(denseRuns)
    .filter((run) => run.firstOffset < until);
  return { runs, next: Math.min(until, (hits.at(-1)?.major ?? Infinity) + 1) };
}

export class RecordFinder {
  /** `credited` gives the time that a stored time counts as. The two differ only after the clock has stepped back. */
  constructor(
    private readonly store: Pick<LogStore, "scan" | "mayHave" | "read" | "readOnward" | "hasUnindexedDamage">,
    private readonly credited: (storedAtMs: number) => number = (storedAtMs) => storedAtMs,
  ) {}

  scan(term: Term, from: Rank, limit: number, throughMajor?: number): Promise<IndexEntry[]> {
    return this.store.scan(term, from, limit, throughMajor);
  }

  /** The Index was rebuilt from a damaged log, and does not know what it lacks. */
  get isIncomplete(): boolean {
    return this.store.hasUnindexedDamage;
  }

  mayHave(term: Term, fromMajor: number): boolean {
    return this.store.mayHave(term, fromMajor);
  }

  onward(start: number, limit: number, select: RecordSelector, ahead?: ReadAhead): Promise<Onward> {
    return this.store.readOnward(start, limit, select, ahead);
  }

  async search(search: Search): Promise<Hit[]> {
    for (let tries = 0; ; tries++) {
      invariant(tries < 100, "the Index keeps naming removed segments");
      const scanned = await this.scan(search.term, search.from, search.limit, search.throughMajor);
      const entries = withinBounds(scanned, search);
      if (entries.length === 0) return [];
      const hits = await this.readHits(entries);
      if (!hits) continue;
      hits.at(-1)!.isLast = entries.length === scanned.length && scanned.length < search.limit;
      return hits;
    }
  }

  /** Undefined if a segment has been removed since the entries were found. */
  private async readHits(entries: readonly IndexEntry[]): Promise<Hit[] | undefined> {
    // Neighbouring entries may lead to one record of timers.
    const isFirst = (entry: IndexEntry, index: number): boolean =>
      index === 0 || entry.position !== entries[index - 1]!.position;
    const records = await this.store.read(entries.filter(isFirst));
    if (records.includes("removed")) return undefined;
    const hits: Hit[] = [];
    for (let index = 0, read = -1; index < entries.length; index++) {
      const entry = entries[index]!;
      const { major, minor, byteLength } = entry;
      if (isFirst(entry, index)) read++;
      if (!sameRank(hits.at(-1), entry)) hits.push({ major, minor, records: [], damaged: false, isLast: false });
      const record = records[read]!;
      const hit = hits.at(-1)!;
      if (typeof record === "string") {
        hit.damaged = true;
        (hit.damagedSizes ??= []).push(byteLength);
      } else hit.records.push(record);
    }
    return hits;
  }

  /** Where the first runs lie that overlap `[from, until)`. */
  async locateRuns(topic: TopicState, queue: number, span: RunSpan): Promise<IndexEntry[]> {
    const search = runSearch(topic, queue, span);
    return withinBounds(await this.scan(search.term, search.from, search.limit), search);
  }

  /** Reads what `locateRuns` has found. Undefined if it has to be located again. */
  async readRuns(
    topic: TopicState,
    queue: number,
    entries: readonly IndexEntry[],
    until: number,
  ): Promise<FoundRuns | undefined> {
    const hits = await this.readHits(entries);
    return hits && runsIn(hits, topic, queue, until);
  }

  /** Whether an intact copy of this indexed record lies further on in the log. */
  async hasLaterCopy(record: Buffer, position: number): Promise<boolean> {
    const { term, rank } = firstEntryOf(record);
    const entries = await this.scan(term, rank, 1, rank.major);
    const later = entries.filter((entry) => entry.position > position && entry.byteLength === record.length);
    return later.length > 0 && (await this.store.read(later)).some((other) => isCopyOf(other, record));
  }

  /** The first runs that overlap `[from, until)`. */
  async runs(topic: TopicState, queue: number, from: number, until: number, bytesMax: number): Promise<FoundRuns> {
    const limit = Math.min(Math.ceil(bytesMax / 2048), 256);
    return runsIn(await this.search(runSearch(topic, queue, { from, until, limit, bytesMax })), topic, queue, until);
  }

  /** Reads as many of the rising `offsets` as `bytesMax` allows, and at least one. One that is gone maps to undefined. */
  async messagesAt(
    topic: TopicState,
    queue: number,
    offsets: readonly number[],
    bytesMax: number,
  ): Promise<Map<number, StoredMessage | undefined>> {
    const found = new Map<number, StoredMessage | undefined>();
    let cursor: RunCursor | undefined;
    let bytes = 0;
    for (const offset of offsets) {
      if (found.has(offset)) continue;
      if (!cursor || offset >= runEnd(cursor.run)) {
        if (bytes >= bytesMax) break;
        const run = (await this.runs(topic, queue, offset, offset + 1, 1)).runs.find((one) => runEnd(one) > offset);
        cursor = run && new RunCursor(run);
        bytes += run?.record.length ?? 0;
      }
      found.set(offset, cursor?.take(offset));
    }
    return found;
  }

  async messageAt(topic: TopicState, queue: number, offset: number): Promise<StoredMessage | undefined> {
    return (await this.messagesAt(topic, queue, [offset], 1)).get(offset);
  }

  /** The first messages with this order key in `[from, until)`. The search goes on at `next`. */
  async messagesOfKey(
    topic: TopicState,
    queue: number,
    key: string,
    span: { from: number; until: number; limit: number },
  ): Promise<{ messages: StoredMessage[]; next: number; damaged: boolean }> {
    const { from, until, limit } = span;
    const hits = await this.search({
      term: terms.orderKey(topic.id, key, topic.takesMovedKeys(queue) ? queue : 0),
      from: { major: from, minor: 0 },
      limit: Math.min(limit, 64),
      bytesMax: 512 * 1024,
      reachMajor: until - 1,
    });
    const messages: StoredMessage[] = [];
    let damaged = false;
    for (const hit of hits) {
      damaged ||= hit.records.length === 0;
      const run = runOf(hit, topic, queue);
      for (const message of run ? messagesMentioning(run, key) : []) {
        if (message.offset < from || message.offset >= until || orderKeyOf(message) !== key) continue;
        if (messages.push(message) === limit) return { messages, next: message.offset + 1, damaged };
      }
    }
    const last = hits.at(-1);
    return { messages, next: !last || last.isLast ? until : Math.min(until, last.major + 1), damaged };
  }

  /** The first offset from `lowest` on that was stored at or after the time, or the queue's committed end. */
  async offsetAt(
    topic: TopicState,
    queue: number,
    timeMs: number,
    lowest: "earliest" | "heldFrom" = "earliest",
  ): Promise<number> {
    const { committedNext, clockSteps } = topic.queue(queue);
    let start = topic.queue(queue)[lowest];
    let offset: number | undefined;
    for (const end of clockSteps) {
      offset ??= await this.bisect(topic, queue, timeMs, start, end);
      start = Math.max(start, end);
    }
    if (offset === undefined && committedNext > 0) {
      const from = { major: Math.max(0, Math.min(Math.ceil(timeMs), RANK_MAX)), minor: 0 };
      offset = (await this.scan(terms.time(topic.id, queue), from, 1))[0]?.minor;
      // By time, runs from before a step lie among those after it.
      if (offset !== undefined && offset < (clockSteps.at(-1) ?? 0))
        offset = await this.bisect(topic, queue, timeMs, start, committedNext);
    }
    return Math.max(topic.queue(queue)[lowest], Math.min(offset ?? Infinity, committedNext));
  }

  /** The first offset stored at or after the time among `[start, end)`, which are in time order. */
  private async bisect(
    topic: TopicState,
    queue: number,
    timeMs: number,
    start: number,
    end: number,
  ): Promise<number | undefined> {
    let low = start;
    let storedAtMs: number | undefined;
    for (let high = end; low < high;) {
      const middle = Math.floor((low + high) / 2);
      const [entry] = await this.scan(terms.offset(topic.id, queue), { major: middle, minor: 0 }, 1, end - 1);
      if (entry && entry.minor < timeMs) low = entry.major + 1;
      else {
        high = middle;
        storedAtMs = entry?.minor;
      }
    }
    return storedAtMs !== undefined && this.credited(storedAtMs) >= timeMs ? low : undefined;
  }

  /** When the first message from this offset on was stored, or Infinity. */
  async timeAt(topic: TopicState, queue: number, offset: number): Promise<number> {
    const [entry] = await this.scan(terms.offset(topic.id, queue), { major: offset, minor: 0 }, 1);
    return entry ? this.credited(entry.minor) : Infinity;
  }

  async byId({ epoch, serial }: SerialId): Promise<IdHits> {
    const [hit] = await this.search({ term: terms.id(epoch), from: { major: serial, minor: 0 }, limit: 1 });
    if (!hit || hit.minor > serial) return { enqueued: undefined, events: [], damaged: false };
    const run = hit.records
      .filter(isRun)
      .map(readRun)
      .flatMap(denseRuns)
      .find(({ firstSerial, count }) => serial >= firstSerial && serial < firstSerial + count);
    return {
      enqueued: run && {
        topicId: run.topicId,
        message: new RunCursor(run).take(run.firstOffset + serial - run.firstSerial),
      },
      events: hit.records.filter((record) => !isRun(record)).map((record) => eventFor(record, serial)),
      damaged: hit.damaged,
    };
  }

  /** The first dead letters numbered `from` or more, live or not. A damaged one is there without its `letter`. */
  async deadLetters(
    groupId: string,
    from: number,
    limit: number,
  ): Promise<{ number: number; letter?: DeadLetterStored }[]> {
    const search = { term: terms.deadLetter(groupId), from: { major: from, minor: 0 }, limit, bytesMax: 1024 * 1024 };
    return (await this.search(search)).map(({ major: number, records: [record] }) => {
      const event = record && decodeEvent(record);
      return event?.case === "deadLetter" ? { number, letter: event.value } : { number };
    });
  }

  /** A failed message: from its dead letter if it has one, since the queue may have dropped it. */
  async failedMessage(
    topic: TopicState,
    groupId: string,
    queue: number,
    failure: { offset: number; deadLetter: number },
  ): Promise<StoredMessage | undefined> {
    const [found] = failure.deadLetter > 0 ? await this.deadLetters(groupId, failure.deadLetter, 1) : [];
    if (found?.letter?.number === failure.deadLetter) return heldMessage(found.letter.held!, failure.offset);
    return this.messageAt(topic, queue, failure.offset);
  }
}
