/**
 * Shares the event loop among all that deliver messages in a broker. Topics take turns, and so do the groups of each
 * topic, so a topic with thousands of groups delays another by one turn. After a slice, pending I/O is handled first.
 */
import type { Clock } from "../../../common/util/clock.js";
import { Fifo } from "../../../common/util/fifo.js";

const TURN_MS = 2;
const SLICE_MS = 6;
/** A simulated clock stands still during a slice, so a slice also ends after this many turns. */
const SLICE_TURNS_MAX = 512;

export interface TurnTaker {
  /** Set by the queue. */
  isQueued: boolean;
  /** Must not throw. */
  takeTurn(): void;
}

/** The takers of one topic. They share one place in the round. */
export type Lane = Fifo<TurnTaker>;

export class TurnQueue {
  /** When the current or the last turn began. */
  nowMs: number = 0;
  /** The lanes that are not empty. */
  private readonly lanes: Fifo<Lane> = new Fifo();
  private readonly readers: Fifo<TurnTaker> = new Fifo();
  private isReadersTurn: boolean = true;
  private slice: { readonly endMs: number; turnsLeft: number } | undefined;
  private isRunning: boolean = false;

  /** While `hasRoom` returns false nobody gets a turn. Call `resume` when that may have changed. */
  constructor(
    private readonly clock: Clock,
    private readonly hasRoom: () => boolean,
  ) {}

  get isTurnOver(): boolean {
    return !this.hasRoom() || this.clock.monotonicMs() - this.nowMs >= TURN_MS;
  }

  add(taker: TurnTaker, lane: Lane): void {
    if (taker.isQueued) return;
    taker.isQueued = true;
    if (lane.size === 0) this.lanes.push(lane);
    lane.push(taker);
    this.resume();
  }

  /** Readers get every other turn. So reading goes on during a long round, and each consumer finds a batch in its turn. */
  addReader(reader: TurnTaker): void {
    if (reader.isQueued) return;
    reader.isQueued = true;
    this.readers.push(reader);
    this.resume();
  }

  resume(): void {
    if (this.isRunning || this.lanes.size + this.readers.size === 0) return;
    this.isRunning = true;
    queueMicrotask(this.run);
  }

  private readonly run: () => void = (): void => {
    while (this.lanes.size + this.readers.size > 0 && this.hasRoom()) {
      this.nowMs = this.clock.monotonicMs();
      const slice = (this.slice ??= this.beginSlice());
      if (this.nowMs >= slice.endMs || slice.turnsLeft-- <= 0) break;
      const taker = this.next();
      taker.isQueued = false;
      taker.takeTurn();
    }
    this.isRunning = false;
  };

  private next(): TurnTaker {
    const reader = this.isReadersTurn || this.lanes.size === 0 ? this.readers.shift() : undefined;
    this.isReadersTurn = !reader;
    if (reader) return reader;
    const lane = this.lanes.shift()!;
    const taker = lane.shift()!;
    if (lane.size > 0) this.lanes.push(lane);
    return taker;
  }

  private beginSlice(): NonNullable<TurnQueue["slice"]> {
    this.clock.after(0, (): void => {
      this.slice = undefined;
      if (this.hasRoom()) this.resume();
    });
    return { endMs: this.nowMs + SLICE_MS, turnsLeft: SLICE_TURNS_MAX };
  }
}
