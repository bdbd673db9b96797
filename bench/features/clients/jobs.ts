// What the clients in Node share. ../features.ts describes a job.
import { randomBytes, randomUUID } from "node:crypto";
import { createInterface } from "node:readline";
import { parseWords } from "../../peers/driver.js";
import { fail } from "../../peers/node/ledger.js";
import { DELAY_MS, type Job, ORDER_KEYS } from "../features.js";

export const [address = "", caFile, token] = process.argv.slice(2);

/** Counts a job's messages, and tells when it is over. */
export class Work {
  readonly body: Buffer;
  done: number = 0;
  private begun: number = 0;
  private startedMs: number = performance.now();

  constructor(readonly job: Job) {
    this.body = randomBytes(job.bodyBytes);
  }

  get seconds(): number {
    return (performance.now() - this.startedMs) / 1000;
  }

  restartClock(): void {
    this.startedMs = performance.now();
  }

  /** Counts a body that came. False once the job is over. */
  received(body: { length: number }): boolean {
    if (body.length !== this.job.bodyBytes) fail("A body came back with another size.");
    // Reading the clock costs as much as a delivery.
    return ++this.done < this.job.count && (this.done % 64 > 0 || this.seconds * 1000 < this.job.ms);
  }

  fieldsOf(number: number): { orderKey?: string; idempotencyKey?: string; delayMs?: number } {
    const { field } = this.job;
    if (field === "orderKey") return { orderKey: `key-${number % ORDER_KEYS}` };
    if (field === "idempotencyKey") return { idempotencyKey: randomUUID() };
    return field === "delay" ? { delayMs: DELAY_MS } : {};
  }

  /** `call` gets the numbers of its batch. */
  async repeat(call: (numbers: number[]) => Promise<unknown>): Promise<void> {
    const { callers, batch, count, ms } = this.job;
    const caller = async (): Promise<void> => {
      while (this.begun < count && this.seconds * 1000 < ms) {
        await call(Array.from({ length: batch }, () => this.begun++));
        this.done += batch;
      }
    };
    await Promise.all(Array.from({ length: callers }, caller));
  }
}

export type Operations = Partial<Record<Job["operation"], (work: Work, job: Job) => Promise<void>>>;

export async function serve(operations: Operations): Promise<void> {
  process.on("uncaughtException", fail);
  for await (const line of createInterface({ input: process.stdin })) {
    const work = new Work(parseWords<Job>(line.split(" ")));
    await operations[work.job.operation]!(work, work.job);
    console.log(JSON.stringify({ messages: work.done, seconds: work.seconds }));
  }
  process.exit();
}
