/**
 * How far a shard's timers have fired. The timers themselves are entries of the Index, in due order, so they take no
 * memory. A wheel is one such sequence with a cursor. Each topic has its own, so that none waits for another's timers;
 * in format version 1 they all share one. A timer cannot be added behind a cursor, so a new wheel begins when the clock
 * steps back.
 */
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { DelayCancelled, Delayed, TimersFired, TimersLost } from "../../../gen/gantry/store/v1/records_pb.js";
import { TimersSectionSchema } from "../../../gen/gantry/store/v1/snapshot_pb.js";

export interface Due {
  readonly wheel: number;
  readonly dueAtMs: number;
}

export interface Slot extends Due {
  readonly number: number;
}

/** In place of a topic's id, for a wheel that all topics share. */
export const SHARED = "";

export interface Wheel {
  readonly owner: string;
  /** Every timer up to here has fired or was cancelled. */
  cursor: Slot;
  lastDueAtMs: number;
}

export class Timers {
  /** Oldest first. */
  readonly wheels: Map<number, Wheel> = new Map();
  /** By owner, oldest first. Only the last gains timers. */
  private readonly byOwner: Map<string, Wheel[]> = new Map();
  private lastWheel: number = -1;
  lastNumber: number = 0;
  private readonly pendingByTopic: Map<string, number> = new Map();

  /** The number of pending timers, in all topics. */
  size: number = 0;

  pending(topicId: string): number {
    return this.pendingByTopic.get(topicId) ?? 0;
  }

  /** The wheels that may hold a topic's timers, oldest first. For `SHARED`, every wheel. */
  wheelsOf(owner: string): Wheel[] {
    if (owner === SHARED) return [...this.wheels.values()];
    return [...(this.byOwner.get(SHARED) ?? []), ...(this.byOwner.get(owner) ?? [])];
  }

  gainsTimers(wheel: Wheel): boolean {
    return this.byOwner.get(wheel.owner)?.at(-1) === wheel;
  }

  /** The wheel for each owner's new timers, given when the first of them is due. */
  wheelsFor(firstDueAtMs: ReadonlyMap<string, number>): Map<string, Due> {
    const wheels = new Map<string, Due>();
    let { lastWheel } = this;
    for (const [owner, dueAtMs] of firstDueAtMs) {
      const cursor = this.byOwner.get(owner)?.at(-1)?.cursor;
      wheels.set(owner, { wheel: cursor && dueAtMs >= cursor.dueAtMs ? cursor.wheel : ++lastWheel, dueAtMs });
    }
    return wheels;
  }

  isAhead({ wheel, dueAtMs, number }: Slot): boolean {
    const cursor = this.wheels.get(wheel)?.cursor;
    return cursor !== undefined && (dueAtMs === cursor.dueAtMs ? number > cursor.number : dueAtMs > cursor.dueAtMs);
  }

  applyDelayed({ held, slot, hasOwnWheel, following }: Delayed): void {
    const { wheel: wheelNumber, dueAtMs, number } = slot!;
    const owner = hasOwnWheel ? held!.topicId : SHARED;
    const wheel =
      this.wheels.get(wheelNumber) ??
      this.add({ owner, cursor: { wheel: wheelNumber, dueAtMs: 0, number: 0 }, lastDueAtMs: 0 });
    wheel.lastDueAtMs = Math.max(wheel.lastDueAtMs, dueAtMs);
    this.lastNumber = number + following.length;
    this.count(held!.topicId, 1 + following.length);
  }

  applyCancelled({ topicId }: DelayCancelled): void {
    this.count(topicId, -1);
  }

  applyFired({ through, enqueued }: TimersFired): void {
    for (const [topicId, count] of Object.entries(enqueued)) this.count(topicId, -count);
    const fired = this.wheels.get(through!.wheel);
    if (!fired) return;
    fired.cursor = through!;
    this.remove(fired.owner, (wheel) => !this.gainsTimers(wheel) && wheel.cursor.dueAtMs > wheel.lastDueAtMs);
  }

  applyLost({ counts }: TimersLost): void {
    for (const [topicId, count] of Object.entries(counts)) this.count(topicId, -count);
  }

  get hasPending(): boolean {
    return this.pendingByTopic.size > 0;
  }

  dropTopic(topicId: string): void {
    this.count(topicId, -this.pending(topicId));
    this.remove(topicId, () => true);
  }

  save(): Uint8Array {
    const wheels = [...this.wheels.values()];
    const section = create(TimersSectionSchema, {
      cursors: wheels.map(({ cursor: { wheel, dueAtMs, number } }) => ({ wheel, dueAtMs, number })),
      lastDueAtMs: wheels.map(({ lastDueAtMs }) => lastDueAtMs),
      lastNumber: this.lastNumber,
      pending: Object.fromEntries(this.pendingByTopic),
      topicIds: wheels.some(({ owner }) => owner !== SHARED) ? wheels.map(({ owner }) => owner) : [],
      wheelCount: this.lastWheel + 1,
    });
    return toBinary(TimersSectionSchema, section);
  }

  restore(section: Uint8Array): void {
    const { cursors, lastDueAtMs, lastNumber, pending, topicIds, wheelCount } = fromBinary(
      TimersSectionSchema,
      section,
    );
    this.lastWheel = wheelCount - 1;
    for (const [index, cursor] of cursors.entries())
      this.add({ owner: topicIds[index] ?? SHARED, cursor, lastDueAtMs: lastDueAtMs[index]! });
    this.lastNumber = lastNumber;
    for (const [topicId, count] of Object.entries(pending)) this.count(topicId, count);
  }

  private add(wheel: Wheel): Wheel {
    this.wheels.set(wheel.cursor.wheel, wheel);
    this.byOwner.set(wheel.owner, [...(this.byOwner.get(wheel.owner) ?? []), wheel]);
    this.lastWheel = Math.max(this.lastWheel, wheel.cursor.wheel);
    return wheel;
  }

  private remove(owner: string, isOver: (wheel: Wheel) => boolean): void {
    const wheels = this.byOwner.get(owner) ?? [];
    for (const { cursor } of wheels.filter(isOver)) this.wheels.delete(cursor.wheel);
    const left = wheels.filter(({ cursor }) => this.wheels.has(cursor.wheel));
    if (left.length > 0) this.byOwner.set(owner, left);
    else this.byOwner.delete(owner);
  }

  private count(topicId: string, change: number): void {
    const count = this.pending(topicId) + change;
    this.size += Math.max(count, 0) - this.pending(topicId);
    if (count > 0) this.pendingByTopic.set(topicId, count);
    else this.pendingByTopic.delete(topicId);
  }
}
