/** One call for the next messages of a queue: it gathers them from a cursor, and waits if there are none. */
import {
  type Fetched,
  type FetchedRun,
  FetchedRunSchema,
  FetchedSchema,
  type QueueRead,
} from "../../../../gen/gantry/peer/v1/offsets_pb.js";
import { deliveryOptionsOf, expiryOf } from "../../../common/model/encoding/delivery-options.js";
import { varintBytes } from "../../../common/model/encoding/wire.js";
import { retainBuffer } from "../../../common/util/buffer-pool.js";
import type { Clock } from "../../../common/util/clock.js";
import { stretchesOf } from "../../state/jumps.js";
import { hasDeliveryOptions, type StoredMessage } from "../../state/records/run.js";
import type { TopicState } from "../../state/topics.js";
import type { QueueCursor } from "./queue-cursor.js";

/** How long past its time a call waits for messages that exist, and are being read. */
const READ_MS = 2000;

/** What a group, or the lack of one, means for a fetch. */
export interface FetchRules {
  /** Asked before each look. Where the consumer has to start again, if it does. */
  movedTo(next: number): number | undefined;
  isPaused(): boolean;
  /** The first offset from this one on that is worth reading. */
  skip(offset: number): number;
  /** Up to where every message from this one on is wanted and permitted, so that none needs a look. */
  takesAllUntil(offset: number): number;
  wants(message: StoredMessage): boolean;
  /** Asked last, for each message. False if the group's limits hold it back. */
  permits(offset: number): boolean;
  /** How long a call waits for a permit even if its time is up. A permit goes only to a call that waits for it. */
  readonly permitWaitMs: number;
  /** These were wanted, but their time to live has passed. */
  expired(offsets: readonly number[]): void;
  /** Whether the consumer may go past these damaged messages. */
  passesDamage(start: number, end: number): boolean;
}

export class Fetch {
  count: number = 0;
  next: number;
  private readonly runs: FetchedRun[] = [];
  private readonly expired: number[] = [];
  private bytes: number = 0;
  /** The first message of the run that is being gathered, and where its offsets and its bytes end. */
  private first: StoredMessage | undefined;
  private runEnd: number = 0;
  private runBytesEnd: number = 0;
  /** Set once the group's limits have held a message back. */
  private permitDeadlineMs: number | undefined;

  constructor(
    private readonly clock: Clock,
    private readonly topic: TopicState,
    private readonly cursor: QueueCursor,
    private readonly read: QueueRead,
    private readonly rules: FetchRules,
  ) {
    this.next = read.offset;
  }

  async run(waitMs: number): Promise<Fetched> {
    const { clock, cursor, rules } = this;
    const deadlineMs = clock.monotonicMs() + waitMs;
    for (;;) {
      if (cursor.source.error) throw cursor.source.error;
      const movedTo = rules.movedTo(this.next);
      if (movedTo !== undefined) return this.answer(movedTo, true);
      const needsRead = !rules.isPaused() && this.gather();
      if (this.expired.length > 0) rules.expired(this.expired.splice(0));
      if (this.count > 0) return this.answer(this.next, false);
      if (needsRead) cursor.ask();
      const isReading = needsRead && this.next < this.topic.queue(cursor.queue).committedNext;
      const endMs = Math.max(deadlineMs + (isReading ? READ_MS : 0), this.permitDeadlineMs ?? deadlineMs);
      const leftMs = endMs - clock.monotonicMs();
      if (leftMs <= 0) return this.answer(this.next, false);
      const timer = clock.after(leftMs, (): void => cursor.wake?.());
      await new Promise<void>((resolve) => (cursor.wake = resolve));
      cursor.wake = undefined;
      timer.cancel();
    }
  }

  /** True if it stopped where the cursor has not read yet. */
  private gather(): boolean {
    const { cursor, rules } = this;
    const { earliest, committedNext, jumps } = this.topic.queue(cursor.queue);
    this.next = Math.max(this.next, Math.min(earliest, committedNext));
    while (this.count < this.read.maxMessages) {
      const found = cursor.at((this.next = rules.skip(this.next)));
      if (found === undefined) return true;
      if (typeof found === "number") {
        for (const { start, end, jump } of stretchesOf(jumps, this.next, found)) {
          if (!jump && !rules.passesDamage(start, end)) return this.stopAtDamage();
          this.next = end;
        }
        continue;
      }
      if (this.count > 0 && this.bytes + found.end - found.start > this.read.maxBytes) break;
      // A message's bytes are those of its run.
      const mayExpire = hasDeliveryOptions({ record: found.bytes });
      const until = mayExpire ? found.offset : rules.takesAllUntil(found.offset);
      if (until > found.offset) this.add(found, until);
      else if (!rules.wants(found)) this.next++;
      else if (mayExpire && this.hasExpired(found)) this.expired.push(this.next++);
      else if (rules.permits(found.offset)) this.add(found, found.offset + 1);
      else return this.stopForPermit();
    }
    return false;
  }

  private stopForPermit(): boolean {
    this.permitDeadlineMs ??= this.clock.monotonicMs() + this.rules.permitWaitMs;
    return false;
  }

  /** The next call reads it again, in case it has been repaired. */
  private stopAtDamage(): boolean {
    this.cursor.restartAt(this.next);
    return false;
  }

  /** Adds the message, and as many as fit of those that follow it in its run, below `until`. */
  private add(message: StoredMessage, until: number): void {
    const { bytes, start, offset } = message;
    const { maxMessages, maxBytes } = this.read;
    if (this.first && (this.first.bytes !== bytes || this.runEnd !== offset)) this.endRun();
    const last = this.cursor.lastThatFits(Math.min(until, offset + maxMessages - this.count), maxBytes - this.bytes);
    // The cursor lets go of a run as soon as it has passed it.
    if (!this.first) retainBuffer(bytes);
    this.first ??= message;
    this.runEnd = this.next = last.offset + 1;
    this.runBytesEnd = last.end;
    this.count += this.next - offset;
    this.bytes += last.end - start;
  }

  private hasExpired(message: StoredMessage): boolean {
    return expiryOf(deliveryOptionsOf(message), message.storedAtMs) <= this.clock.wallMs();
  }

  private endRun(): void {
    if (!this.first) return;
    const { bytes, start, end, offset: firstOffset, storedAtMs, epoch, serial: firstSerial } = this.first;
    const messages = bytes.subarray(start - varintBytes(end - start), this.runBytesEnd);
    const count = this.runEnd - firstOffset;
    this.runs.push({
      $typeName: FetchedRunSchema.typeName,
      firstOffset,
      storedAtMs,
      epoch,
      firstSerial,
      messages,
      count,
    });
    this.first = undefined;
  }

  private answer(next: number, isMoved: boolean): Fetched {
    const { earliest, committedNext: end } = this.topic.queue(this.cursor.queue);
    this.endRun();
    return { $typeName: FetchedSchema.typeName, runs: this.runs, next, earliest, end, isMoved };
  }
}
