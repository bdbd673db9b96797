import { GantryError } from "../../../common/model/errors.js";
import { type Clock, sleep } from "../../../common/util/clock.js";

const TURN_MS = 5;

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
    await sleep(this.clock, 0);
    this.startedMs = this.clock.monotonicMs();
  }
}

export function answerInTime<Answer>(
  clock: Clock,
  waitMs: number,
  who: string,
  answer: Promise<Answer>,
): Promise<Answer> {
  return new Promise((resolve, reject): void => {
    const timer = clock.after(waitMs, (): void =>
      reject(new GantryError("UNAVAILABLE", `${who} did not answer in time.`, { retryable: true })),
    );
    answer.then(resolve, reject).finally(() => timer.cancel());
  });
}
