import { LIMITS } from "../../../common/model/limits.js";

const NONE = -1;

/** Sorts the messages of a batch by queue, and allocates nothing for a message or a queue. Use it within one tick. */
export class QueueOrder {
  /** The queues that have messages, in the order of their first. */
  readonly queues: number[] = [];
  private readonly firsts: Int32Array = new Int32Array(LIMITS.queuesPerTopic).fill(NONE);
  private readonly lasts: Int32Array = new Int32Array(LIMITS.queuesPerTopic);
  private readonly nexts: Int32Array = new Int32Array(LIMITS.batchMessages);

  clear(): void {
    for (const queue of this.queues) this.firsts[queue] = NONE;
    this.queues.length = 0;
  }

  add(index: number, queue: number): void {
    if (this.firsts[queue] === NONE) {
      this.firsts[queue] = index;
      this.queues.push(queue);
    } else this.nexts[this.lasts[queue]!] = index;
    this.lasts[queue] = index;
    this.nexts[index] = NONE;
  }

  firstIn(queue: number): number {
    return this.firsts[queue]!;
  }

  /** The next message of the same queue, or -1. */
  after(index: number): number {
    return this.nexts[index]!;
  }
}
