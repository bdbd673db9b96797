import { type Clock, sleep } from "../../../common/util/clock.js";

const TURN_MS = 5;

/** Cuts long work into short turns of the event loop. */
export class Pacer {
  private startedMs: number;

  constructor(private readonly clock: Clock) {
    this.startedMs = clock.monotonicMs();
  }

  isTurnOver(): boolean {
    return this.clock.monotonicMs() - this.startedMs >= TURN_MS;
  }

  async nextTurn(): Promise<void> {
    await sleep(this.clock, 0);
    this.startedMs = this.clock.monotonicMs();
  }
}
