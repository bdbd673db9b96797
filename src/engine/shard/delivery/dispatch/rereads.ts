/** Gets back the bytes of messages that the scan has gone past: those that wait, and those of parked keys. */
import type { Failure } from "../../../../../gen/gantry/store/v1/records_pb.js";
import type { RangeSet } from "../../../../common/util/range-set.js";
import { runEnd, type StoredMessage } from "../../../state/records/run.js";
import type { RunRequest, RunSupply } from "../../reader/run-feed.js";
import type { Agenda } from "./agenda.js";
import type { Backlog } from "./backlog.js";
import { loadMessage, loadRun } from "./run-layout.js";
import type { Scope } from "./scope.js";
import type { Parking, Sequence } from "./sequence.js";
import type { KeyRead, LetterRead } from "./steps.js";

const READS_AT_ONCE = 16;
const READ_OFFSETS_MAX = 2048;
const READ_LETTERS_MAX = 512;
const REFILLS_AT_ONCE = 4;
const REFILL_MESSAGES = { usual: 512, crowded: 4 };

/** The answer to a `KeyRead`. The search goes on at `next`. */
export interface KeyMessages {
  readonly messages: readonly StoredMessage[];
  readonly next: number;
  readonly damaged: boolean;
}

export class Rereads {
  /** Queues whose first ready message has to be read, and the list that it is on. */
  private readonly wanted: Map<Backlog, RangeSet> = new Map();
  private readonly reads: Map<RunRequest | LetterRead, Backlog> = new Map();
  private readonly reading: Set<Backlog> = new Set();
  /** The pending queues whose message has been read before, and was dropped for lack of room. */
  private readonly dropped: Set<Backlog> = new Set();
  private readonly refills: Map<KeyRead, { backlog: Backlog; sequence: Sequence; parking: Parking }> = new Map();

  constructor(
    private readonly scope: Scope,
    private readonly agenda: Agenda<Backlog>,
  ) {}

  /** The highest priority of the parked messages that are being read. */
  get awaitedPriority(): number {
    const refills = [...this.refills.values()];
    return Math.max(0, ...refills.map(({ sequence, parking }) => sequence.boost?.priorityAt(parking.next) ?? 0));
  }

  get awaitsDropped(): boolean {
    return this.dropped.size > 0;
  }

  want(backlog: Backlog, list: RangeSet, wasDropped: boolean): void {
    if (wasDropped) this.dropped.add(backlog);
    // The most urgent list asks first. The read puts the queue back on the agenda for the others.
    if (!this.isPending(backlog)) this.wanted.set(backlog, list);
  }

  isPending(backlog: Backlog): boolean {
    return this.wanted.has(backlog) || this.reading.has(backlog);
  }

  start(): void {
    for (const [backlog, list] of this.wanted) {
      if (this.reads.size >= READS_AT_ONCE) break;
      this.wanted.delete(backlog);
      if (list.isEmpty) {
        this.dropped.delete(backlog);
        this.resume(backlog);
      } else this.read(backlog, list);
    }
    while (this.refills.size < REFILLS_AT_ONCE && this.agenda.refills.size > 0) {
      const refill = this.agenda.refills.shift()!;
      const { backlog, sequence, parking } = refill;
      if (sequence.parking !== parking) continue;
      const until = parking.through + 1;
      const from = Math.min(Math.max(parking.next, backlog.scan.source.heldFrom), until);
      const limit = backlog.isCrowded ? REFILL_MESSAGES.crowded : REFILL_MESSAGES.usual;
      const read = { queue: backlog.queue, key: sequence.key, from, until, limit };
      this.refills.set(read, refill);
      this.scope.output.emit({ kind: "readKey", read });
    }
  }

  /** Copies what is wanted. The runs are still the caller's to release. */
  supplyRuns({ request, runs, next }: RunSupply): void {
    const backlog = this.finish(request);
    if (!backlog) return;
    let offset = request.from;
    for (const run of runs) {
      this.loseReady(backlog, offset, run.firstOffset);
      const loaded = loadRun(run);
      for (offset = Math.max(offset, run.firstOffset); offset < runEnd(run); offset++) {
        const message = backlog.waiting.get(offset);
        if (message) backlog.keepCopy(message, loaded, offset === request.from);
      }
    }
    this.loseReady(backlog, offset, next);
  }

  /** `found` has at least the first of the read's offsets. One that is gone maps to undefined. */
  supplyLetters(read: LetterRead, found: ReadonlyMap<number, StoredMessage | undefined>): void {
    const backlog = this.finish(read);
    if (!backlog) return;
    for (const [offset, stored] of found) {
      const message = backlog.waiting.get(offset);
      if (message && stored) backlog.keepCopy(message, loadMessage(stored), offset === read.failures[0]!.offset);
      else if (message && backlog.isListed(message)) backlog.lose(message);
    }
  }

  supplyKey(read: KeyRead, { messages, next, damaged }: KeyMessages): void {
    const { backlog, sequence, parking } = this.refills.get(read)!;
    this.refills.delete(read);
    parking.isRefilling = false;
    // A seek or a failure has parked the key afresh, or a trim has ended its parking.
    if (sequence.parking !== parking) return;
    const { queue, key, from } = read;
    const passing = messages.filter(this.scope.subscription.group.passes);
    sequence.isFiltered ||= passing.length < messages.length;
    if (damaged || (next > parking.through && comesUpShort(backlog, sequence, parking.loadedCount + passing.length))) {
      if (!this.scope.mayPass({ queue, key, start: from, end: next })) return;
      this.scope.output.change(queue).missSome(key, from, next);
    }
    parking.next = Math.max(parking.next, next);
    for (const stored of passing) {
      const loaded = loadMessage(stored);
      const priority = this.scope.priorityAt(loaded.layout, stored.offset);
      backlog.keepCopy(backlog.add(stored.offset, sequence, { isParked: true, priority }), loaded);
      parking.loadedCount++;
    }
    backlog.review(sequence);
  }

  private read(backlog: Backlog, list: RangeSet): void {
    const { output } = this.scope;
    const { queue, waiting } = backlog;
    const from = list.nextPresent(0);
    const { failure, sequence } = waiting.get(from)!;
    this.reading.add(backlog);
    if (failure?.deadLetter) {
      const read = { queue, failures: redrivenIn(backlog, list) };
      this.reads.set(read, backlog);
      return output.emit({ kind: "readLetters", read });
    }
    const lastBehind = sequence?.waiting.at(sequence.waiting.size - 1)?.offset ?? from;
    const request = { queue, from, until: Math.min(from + READ_OFFSETS_MAX, Math.max(list.end, lastBehind + 1)) };
    this.reads.set(request, backlog);
    output.emit({ kind: "requestRuns", request });
  }

  private finish(read: RunRequest | LetterRead): Backlog | undefined {
    const backlog = this.reads.get(read)!;
    this.reads.delete(read);
    this.reading.delete(backlog);
    this.dropped.delete(backlog);
    if (backlog.state === "closed") return undefined;
    this.resume(backlog);
    return backlog;
  }

  private resume(backlog: Backlog): void {
    backlog.relist();
    backlog.schedule();
  }

  /** The queue does not have these offsets. A message that is behind another is given up only when its turn comes. */
  private loseReady(backlog: Backlog, start: number, end: number): void {
    for (let offset = start; offset < end; offset++) {
      const message = backlog.waiting.get(offset);
      if (message && !message.copy && !message.failure?.deadLetter && backlog.isListed(message)) backlog.lose(message);
    }
  }
}

/** The first redriven messages on the list. */
function redrivenIn({ waiting }: Backlog, list: RangeSet): Failure[] {
  const failures: Failure[] = [];
  let offset = list.nextPresent(0);
  for (let count = 0; count < READ_LETTERS_MAX && offset < Infinity; count++) {
    const { failure, copy } = waiting.get(offset)!;
    if (failure?.deadLetter && (count === 0 || !copy)) failures.push(failure);
    offset = list.nextPresent(offset + 1);
  }
  return failures;
}

/** An Index that was rebuilt from a damaged log does not know what it lacks, but the count of parked messages does. */
function comesUpShort({ scan }: Backlog, { key, isFiltered }: Sequence, foundCount: number): boolean {
  const stored = scan.progress.parked.get(key);
  if (!stored || stored.cut || stored.refiltered || isFiltered) return false;
  return stored.count > foundCount;
}
