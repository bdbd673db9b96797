import { Fifo } from "./fifo.js";

/** Runs tasks in order, but only so many in one turn of the event loop. Tasks must not throw. */
export class Turnstile {
  private readonly waiting: Fifo<() => void> = new Fifo();
  private passedCount: number = 0;

  constructor(private readonly tasksPerTurn: number) {}

  run(task: () => void): void {
    this.waiting.push(task);
    this.admit();
  }

  private admit(): void {
    while (this.waiting.size > 0 && this.passedCount < this.tasksPerTurn) {
      if (this.passedCount++ === 0) setImmediate((): void => this.nextTurn());
      this.waiting.shift()!();
    }
  }

  private nextTurn(): void {
    this.passedCount = 0;
    this.admit();
  }
}
