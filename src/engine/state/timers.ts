/**
 * How far a shard's timers have fired. The timers themselves are entries of the Index, in due order, so they take no
 * memory. A wheel is one such sequence with a cursor. A timer cannot be added behind a cursor, so a new wheel begins
 * when the clock steps back.
 */
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { DelayCancelled, Delayed, TimersFired, TimersLost } from "../../../gen/gantry/store/v1/records_pb.js";
import { TimersSectionSchema } from "../../../gen/gantry/store/v1/snapshot_pb.js";

export interface Slot {
  readonly wheel: number;
  readonly dueAtMs: number;
  readonly number: number;
}

export interface Wheel {
  /** Every timer up to here has fired or was cancelled. */
  cursor: Slot;
  lastDueAtMs: number;
}

export class Timers {
  /** Oldest first. */
  readonly wheels: Map<number, Wheel> = new Map();
  private newest: number = 0;
  private lastNumber: number = 0;
  private readonly pendingByTopic: Map<string, number> = new Map();

  /** The number of pending timers, in all topics. */
  size: number = 0;

  pending(topicId: string): number {
    return this.pendingByTopic.get(topicId) ?? 0;
  }

  /** The slots of the next timers to be written, due at these times. */
  slotsFor(dueTimesMs: readonly number[]): Slot[] {
    const firedToMs = this.wheels.get(this.newest)?.cursor.dueAtMs ?? 0;
    const wheel = dueTimesMs.some((dueAtMs) => dueAtMs < firedToMs) ? this.newest + 1 : this.newest;
    return dueTimesMs.map((dueAtMs, index) => ({ wheel, dueAtMs, number: this.lastNumber + index + 1 }));
  }

  isAhead({ wheel, dueAtMs, number }: Slot): boolean {
    const cursor = this.wheels.get(wheel)?.cursor;
    return cursor !== undefined && (dueAtMs === cursor.dueAtMs ? number > cursor.number : dueAtMs > cursor.dueAtMs);
  }

  applyDelayed({ held, slot }: Delayed): void {
    const { wheel: wheelNumber, dueAtMs, number } = slot!;
    const wheel = this.wheels.get(wheelNumber) ?? {
      cursor: { wheel: wheelNumber, dueAtMs: 0, number: 0 },
      lastDueAtMs: 0,
    };
    wheel.lastDueAtMs = Math.max(wheel.lastDueAtMs, dueAtMs);
    this.wheels.set(wheelNumber, wheel);
    this.newest = wheelNumber;
    this.lastNumber = number;
    this.count(held!.topicId, 1);
  }

  applyCancelled({ topicId }: DelayCancelled): void {
    this.count(topicId, -1);
  }

  applyFired({ through, enqueued }: TimersFired): void {
    const wheel = this.wheels.get(through!.wheel);
    if (wheel) wheel.cursor = through!;
    for (const [topicId, count] of Object.entries(enqueued)) this.count(topicId, -count);
    for (const [number, { cursor, lastDueAtMs }] of this.wheels) {
      if (number !== this.newest && cursor.dueAtMs > lastDueAtMs) this.wheels.delete(number);
    }
  }

  applyLost({ counts }: TimersLost): void {
    for (const [topicId, count] of Object.entries(counts)) this.count(topicId, -count);
  }

  get hasPending(): boolean {
    return this.pendingByTopic.size > 0;
  }

  dropTopic(topicId: string): void {
    this.count(topicId, -this.pending(topicId));
  }

  save(): Uint8Array {
    const wheels = [...this.wheels.values()];
    const section = create(TimersSectionSchema, {
      cursors: wheels.map(({ cursor: { wheel, dueAtMs, number } }) => ({ wheel, dueAtMs, number })),
      lastDueAtMs: wheels.map(({ lastDueAtMs }) => lastDueAtMs),
      lastNumber: this.lastNumber,
      pending: Object.fromEntries(this.pendingByTopic),
    });
    return toBinary(TimersSectionSchema, section);
  }

  restore(section: Uint8Array): void {
    const { cursors, lastDueAtMs, lastNumber, pending } = fromBinary(TimersSectionSchema, section);
    for (const [index, cursor] of cursors.entries()) {
      this.wheels.set(cursor.wheel, { cursor, lastDueAtMs: lastDueAtMs[index]! });
      this.newest = cursor.wheel;
    }
    this.lastNumber = lastNumber;
    for (const [topicId, count] of Object.entries(pending)) this.count(topicId, count);
  }

  private count(topicId: string, change: number): void {
    const count = this.pending(topicId) + change;
    this.size += Math.max(count, 0) - this.pending(topicId);
    if (count > 0) this.pendingByTopic.set(topicId, count);
    else this.pendingByTopic.delete(topicId);
  }
}
