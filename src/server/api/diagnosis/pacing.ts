import { GantryError } from "../../../common/model/errors.js";
import type { Clock } from "../../../common/util/clock.js";

const TURN_MS = 5;
/** A frozen shard must not keep a caller from hearing about the others. */
const ANSWER_MS_MAX = 5000;

/** Cuts long work into short turns of the event loop. */
export class TurnTaker {
  private startedMs: number;

  constructor(private readonly clock: Clock) {
    this.startedMs = clock.monotonicMs();
  }

  isOver(): boolean {
    return this.clock.monotonicMs() - this.startedMs >= TURN_MS;
  }

  async next(): Promise<void> {
    await new Promise<void>((resolve) => this.clock.after(0, resolve));
    this.startedMs = this.clock.monotonicMs();
  }
}

export function answerInTime<Answer>(clock: Clock, shard: number, answer: Promise<Answer>): Promise<Answer> {
  return new Promise((resolve, reject): void => {
    const timer = clock.after(ANSWER_MS_MAX, (): void =>
      reject(new GantryError("UNAVAILABLE", `Shard ${shard} did not answer in time.`, { retryable: true })),
    );
    answer.then(resolve, reject).finally(() => timer.cancel());
  });
}
