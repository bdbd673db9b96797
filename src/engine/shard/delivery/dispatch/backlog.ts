/**
 * The messages of one queue that the scan has gone past and that are not settled: which wait for what.
 *
 * A message is in `ready` or `deferred` exactly when it waits, is intact, its backoff is over, and nothing is ahead of it
 * in its sequence. A failure outside any sequence is here only from when it is due; until then only stored progress has it.
 */
import { type Failure, FailureState } from "../../../../../gen/gantry/store/v1/records_pb.js";
import { invariant } from "../../../../common/model/errors.js";
import { Fifo } from "../../../../common/util/fifo.js";
import { RangeSet } from "../../../../common/util/range-set.js";
import type { StoredMessage } from "../../../state/records/run.js";
import type { LeaseTerms } from "./lease-table.js";
import { awaitsKey } from "./moved-keys.js";
import { QueueScan } from "./queue-scan.js";
import { copyMessage, type LoadedRun, loadMessage } from "./run-layout.js";
import type { Scope } from "./scope.js";
import { type Parking, Sequence, Waiting } from "./sequence.js";

/** Past either count, a key's further messages are parked in the log, or the scan waits for a moment. */
const SEQUENCE_WAITING_MAX = 1024;
const WAITING_MAX = 16_384;
/** A sequence that moves faster than this is waited for. A slower one is parked, so that the scan gets past it. */
export const PATIENCE_MS = 250;
/** The fewer messages a key has waiting, the more of the log a refill reads for each, and the longer it is waited for. */
const PATIENCE_MS_MAX = 4000;

/** Stands for each of a backlog's maps until its first entry. Most of 10,000 queues never have one. */
const NONE: Map<never, never> = new Map<never, never>();

function own<Key, Value>(map: Map<Key, Value>): Map<Key, Value> {
  return map === NONE ? new Map() : map;
}

/** Which of a subscription's queues have work, so that a round does not look at the others. And what they all hold. */
export class Agenda {
  /** In the order of their turns. */
  readonly scans: Fifo<Backlog> = new Fifo();
  readonly ready: Set<Backlog> = new Set();
  readonly deferred: Set<Backlog> = new Set();
  /** Leased sequences with waiting messages that their holder might take. */
  readonly flowing: Map<Sequence, Backlog> = new Map();
  readonly refills: Fifo<{ backlog: Backlog; sequence: Sequence; parking: Parking }> = new Fifo();
  waitingCount: number = 0;
  /** How many waiting messages are ready or deferred. */
  readyCount: number = 0;
  copyBytes: number = 0;
  readonly pausedRuns: { bytes: number } = { bytes: 0 };
}

export class Backlog {
  readonly scan: QueueScan;
  /** "paused": the scan's next message cannot go out until something in this queue changes. */
  state: "idle" | "scheduled" | "paused" | "closed" = "idle";
  /** Without key tracking this is empty. */
  sequences: Map<string, Sequence> = NONE;
  /** By offset. */
  waiting: Map<number, Waiting> = NONE;
  readonly ready: RangeSet = new RangeSet();
  /** Ready suspects that no member could take within their limit. */
  readonly deferred: RangeSet = new RangeSet();
  /** The retries that are leased, by offset. */
  retrying: Map<number, Sequence | undefined> = NONE;

  constructor(
    private readonly scope: Scope,
    private readonly agenda: Agenda,
    readonly queue: number,
  ) {
    this.scan = new QueueScan(scope, queue, agenda.pausedRuns);
  }

  get isCrowded(): boolean {
    return this.agenda.waitingCount >= WAITING_MAX || this.agenda.copyBytes >= this.scope.budgetBytes / 2;
  }

  /** Takes up the sequences that stored progress says are held up. */
  restore(): void {
    const { parked, failures } = this.scan.progress;
    for (const { key, from, through } of parked.values())
      this.sequenceOf(key).parking = { next: from, through, loadedCount: 0, isRefilling: false };
    const blocking = [...failures.values()].filter(({ orderKey }) => this.scope.sequenceKey(orderKey) !== undefined);
    for (const failure of blocking.sort((a, b) => a.offset - b.offset)) this.addFailure(failure);
    this.reviewAll();
  }

  /** Gives the scan a turn in the next round. */
  schedule(): void {
    if (this.state === "scheduled" || this.state === "closed") return;
    this.state = "scheduled";
    this.agenda.scans.push(this);
  }

  sequenceOf(key: string): Sequence {
    let sequence = this.sequences.get(key);
    if (!sequence) (this.sequences = own(this.sequences)).set(key, (sequence = new Sequence(key)));
    return sequence;
  }

  /** Retention has removed the message. A redriven one has a copy in its dead letter. */
  isTrimmed(offset: number, failure: Failure | undefined): boolean {
    return offset < this.scan.source.heldFrom && !failure?.deadLetter;
  }

  /** How many suspects a member may hold with this message, or 0 if it is no suspect. */
  suspectLimitAt(offset: number): number {
    const { suspects } = this.scan.progress;
    return !suspects.isEmpty && suspects.has(offset) ? this.scope.findings.suspectLimits.of(this.queue, offset) : 0;
  }

  /** Adds a waiting message at its place in its sequence, and offers it if it is first. */
  add(offset: number, sequence: Sequence | undefined, failure?: Failure, isParked: boolean = false): Waiting {
    const [first, last] = [sequence?.waiting.at(0), sequence?.waiting.at(Math.max(0, sequence.waiting.size - 1))];
    const message = this.append(offset, sequence, failure, isParked);
    if (last && last.offset > offset) sequence!.sortWaiting();
    if (first && first.offset > offset) this.unlist(first);
    this.offer(message);
    return message;
  }

  /** A lease has ended without an outcome. If the message is in a sequence, sort and review that afterwards. */
  addReturned(offset: number, sequence: Sequence | undefined, { failure, isParked }: LeaseTerms): void {
    if (failure) this.retrying.delete(offset);
    const message = this.append(offset, sequence, failure, isParked);
    if (!sequence) this.offer(message);
  }

  addFailure(failure: Failure): void {
    const key = this.scope.sequenceKey(failure.orderKey);
    if (key !== undefined) this.add(failure.offset, this.sequenceOf(key), failure);
    else if (failure.state === FailureState.RETRYING) this.scheduleRetry(failure);
  }

  /** Follows a change that an operator, a trim or dead-lettering made to a stored failure. */
  reconcile(offset: number): void {
    if (this.retrying.has(offset)) return;
    const failure = this.scan.progress.failures.get(offset);
    const message = this.waiting.get(offset);
    if (!message) return failure && this.addFailure(failure);
    if (!failure) return message.failure && this.remove(message);
    message.failure = failure;
    this.offer(message);
  }

  /** The backoff of a stored failure is over. */
  addDue(failure: Failure): void {
    const { offset } = failure;
    if (this.waiting.has(offset)) this.reconcile(offset);
    else if (!this.retrying.has(offset)) this.add(offset, undefined, failure);
  }

  /** Like `addDue`, for a dead letter that has just been read. */
  addRedriven(stored: StoredMessage): void {
    const failure = this.scan.progress.failures.get(stored.offset);
    if (!failure) return;
    this.addDue(failure);
    const message = this.waiting.get(stored.offset);
    if (message) this.keepCopy(message, loadMessage(stored));
  }

  /** Puts a scanned message behind its key. False if the scan should rather wait for that key to move. */
  holdBack(sequence: Sequence, loaded: LoadedRun, offset: number, isAwaited: boolean = false): boolean {
    const { parking, waiting } = sequence;
    let parks: boolean;
    if (parking) parks = offset > parking.through;
    else if (isAwaited || (sequence.isBlocked && !sequence.holder)) parks = true;
    else {
      parks = waiting.size > 0 && (this.isCrowded || waiting.size >= SEQUENCE_WAITING_MAX);
      const patienceMs = Math.min((PATIENCE_MS * SEQUENCE_WAITING_MAX) / waiting.size, PATIENCE_MS_MAX);
      if (parks && this.scope.now.monotonicMs - waiting.at(0)!.sinceMs < patienceMs) return false;
    }
    if (!parks) {
      this.keepCopy(this.add(offset, sequence), loaded);
      return true;
    }
    (sequence.parking ??= { next: offset, through: offset, loadedCount: 0, isRefilling: false }).through = offset;
    this.scope.outbox.change(this.queue).park(sequence.key, offset);
    this.scope.outbox.endAppendIfFull();
    this.considerRefill(sequence);
    return true;
  }

  /** Keeps a waiting message's bytes if there is room, or if it `isNeeded` now. */
  keepCopy(message: Waiting, loaded: LoadedRun, isNeeded: boolean = false): void {
    const { offset } = message;
    const bytes = loaded.layout.bytesBetween(offset, offset + 1);
    if (message.copy || (!isNeeded && this.agenda.copyBytes + bytes > this.scope.budgetBytes)) return;
    message.copy = copyMessage(loaded, offset);
    this.agenda.copyBytes += message.copy.run.record.length;
  }

  dropCopies(): void {
    for (const message of this.waiting.values()) this.dropCopy(message);
    if (this.scan.ownsRuns) this.scan.dropRuns();
  }

  /** A waiting message is being leased. */
  take(message: Waiting): void {
    const { offset, sequence, failure } = message;
    invariant(!sequence || sequence.waiting.shift() === message, "a message was leased out of order");
    this.forget(message);
    if (!failure) return;
    (this.retrying = own(this.retrying)).set(offset, sequence);
    if (sequence) sequence.isRetrying = true;
  }

  defer(offset: number): void {
    this.ready.remove(offset, offset + 1);
    this.deferred.add(offset, offset + 1);
    this.agenda.deferred.add(this);
  }

  /** Records that a message is neither queued nor a failure any more. */
  recordSettled(offset: number, sequence: Sequence | undefined, was: Omit<LeaseTerms, "suspectLimit">): void {
    const { outbox } = this.scope;
    if (was.failure) {
      outbox.change(this.queue).resolved.push(offset);
      this.retrying.delete(offset);
    } else if (was.isParked) {
      outbox.change(this.queue).unpark(sequence!.key, offset + 1, 1, false);
      sequence!.parking!.loadedCount--;
    } else outbox.pass(this.queue, offset, offset + 1);
  }

  clearSuspects(start: number, end: number): void {
    this.scope.outbox.change(this.queue).trusted.add(start, end);
    this.scope.findings.suspectLimits.forget(this.queue, start, end);
  }

  /**
   * A ready message could not be read. A trim has counted its own as missed. A damaged one is counted here, or else it
   * holds its sequence up, and is offered again at the next review.
   */
  lose(message: Waiting): void {
    const { offset, sequence, failure } = message;
    if (this.isTrimmed(offset, failure)) return this.remove(message);
    const damage = { queue: this.queue, key: sequence?.key, start: offset, end: offset + 1 };
    if (!sequence) this.scope.outbox.emit({ kind: "damaged", damage, isHeld: false });
    else if (!this.scope.mayPass(damage)) return this.unlist(message);
    this.recordSettled(offset, sequence, message);
    this.clearSuspects(offset, offset + 1);
    this.scope.outbox.change(this.queue).miss(offset, offset + 1);
    sequence?.removeWaiting(message);
    this.forget(message);
    if (sequence) this.review(sequence);
  }

  /** Drops what a trim has removed, so that nothing waits behind it. No lease may be left on such a message. */
  dropTrimmed(): void {
    const { heldFrom } = this.scan.source;
    const gone = [...this.waiting.values()].filter(({ offset, failure }) => this.isTrimmed(offset, failure));
    for (const message of gone.sort((a, b) => a.offset - b.offset)) this.detach(message);
    for (const { parking } of this.sequences.values())
      if (parking && parking.through < heldFrom) parking.next = parking.through + 1;
    this.reviewAll();
    this.schedule();
  }

  reviewAll(): void {
    for (const sequence of [...this.sequences.values()]) this.review(sequence);
  }

  /** Does whatever a sequence needs after it has changed. */
  review(sequence: Sequence): void {
    const { holder, waiting } = sequence;
    if (!holder && waiting.size > 1 && sequence.isBlocked) this.parkBehindFailure(sequence);
    if (sequence.parking) this.reviewParking(sequence, sequence.parking);
    const first = waiting.at(0);
    if (holder) {
      if (first && holder.options.keepsSequence) this.agenda.flowing.set(sequence, this);
    } else if (first) this.offer(first);
    else if (!sequence.parking) this.sequences.delete(sequence.key);
    if (this.state === "paused") this.schedule();
  }

  /** Forgets everything, for a seek. The caller ends the queue's leases. */
  close(): void {
    this.state = "closed";
    this.scan.dropRuns();
    for (const message of [...this.waiting.values()]) this.forget(message);
    for (const sequence of this.sequences.values()) {
      if (sequence.holder) sequence.removeLeasesFrom(sequence.leased.at(0)!);
      sequence.parking = undefined;
    }
  }

  private append(
    offset: number,
    sequence: Sequence | undefined,
    failure?: Failure,
    isParked: boolean = false,
  ): Waiting {
    invariant(!this.waiting.has(offset), "a message waits twice");
    const message = new Waiting(offset, sequence, failure, isParked, this.scope.now.monotonicMs);
    (this.waiting = own(this.waiting)).set(offset, message);
    this.agenda.waitingCount++;
    sequence?.addWaiting(message);
    return message;
  }

  /** Makes a waiting message ready, now or when its backoff ends, if nothing is ahead of it. */
  private offer(message: Waiting): void {
    const { offset, sequence, failure } = message;
    if (sequence && (sequence.holder || sequence.waiting.at(0) !== message)) return;
    if (failure && failure.state !== FailureState.RETRYING) return;
    if (this.ready.has(offset) || this.deferred.has(offset)) return;
    if (failure && failure.retryAtMs > this.scope.now.wallMs) return this.scheduleRetry(failure);
    this.ready.add(offset, offset + 1);
    this.agenda.ready.add(this);
    this.agenda.readyCount++;
  }

  private unlist({ offset }: Waiting): void {
    const list = this.ready.has(offset) ? this.ready : this.deferred.has(offset) ? this.deferred : undefined;
    if (!list) return;
    list.remove(offset, offset + 1);
    this.agenda.readyCount--;
  }

  private scheduleRetry(failure: Failure): void {
    this.scope.outbox.emit({ kind: "scheduleRetry", queue: this.queue, failure });
  }

  private dropCopy(message: Waiting): void {
    this.agenda.copyBytes -= message.copy?.run.record.length ?? 0;
    message.copy = undefined;
  }

  /** Leaves the message's sequence to the caller. */
  private forget(message: Waiting): void {
    this.unlist(message);
    this.dropCopy(message);
    this.waiting.delete(message.offset);
    this.agenda.waitingCount--;
  }

  private detach(message: Waiting): void {
    if (message.isParked) message.sequence!.parking!.loadedCount--;
    message.sequence?.removeWaiting(message);
    this.forget(message);
  }

  /** Drops a message that stored progress no longer has. */
  private remove(message: Waiting): void {
    this.detach(message);
    this.scope.findings.suspectLimits.forget(this.queue, message.offset, message.offset + 1);
    if (message.sequence) this.review(message.sequence);
  }

  private reviewParking(sequence: Sequence, { loadedCount, next, through }: Parking): void {
    if (loadedCount > 0 || next <= through) return this.considerRefill(sequence);
    sequence.parking = undefined;
    this.scope.outbox.change(this.queue).unpark(sequence.key, next, 0, false);
    // One record cannot say that a key's parking ended and then began again.
    this.scope.outbox.endAppend();
  }

  private considerRefill(sequence: Sequence): void {
    const { parking, waiting } = sequence;
    if (!parking || parking.isRefilling || parking.next > parking.through || !this.scan.isCaughtUp) return;
    if (sequence.isBlocked || waiting.size > (this.isCrowded ? 0 : SEQUENCE_WAITING_MAX / 2)) return;
    if (awaitsKey(this.scope.awaitedIn(this.queue), sequence.key)) return;
    parking.isRefilling = true;
    this.agenda.refills.push({ backlog: this, sequence, parking });
  }

  /** Parks the messages behind a failed one. They may wait for hours, and others need the room. */
  private parkBehindFailure(sequence: Sequence): void {
    const { key, parking } = sequence;
    const [head, ...behind] = sequence.waiting.toArray();
    for (const message of behind) this.dropCopy(message);
    const next = behind[0]!.offset;
    // A parked range can hold only messages of one key that are all still to come, and still in the queue.
    if (key === "" || !this.scan.isCaughtUp || behind.some(({ failure }) => failure)) return;
    if (this.isTrimmed(next, undefined)) return;
    for (const message of behind) {
      if (!message.isParked) this.scope.outbox.change(this.queue).park(key, message.offset);
      this.forget(message);
    }
    sequence.waiting.replace([head!]);
    const through = Math.max(parking?.through ?? 0, behind.at(-1)!.offset);
    sequence.parking = { next, through, loadedCount: 0, isRefilling: false };
  }
}
