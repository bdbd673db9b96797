/** What the consumers of one port share. */
import { GantryError } from "../../../../common/model/errors.js";
import { untilLed } from "../../failures.js";
import type { FrontContext } from "../service.js";
import type { ClientLists } from "./client-lists.js";

/** Counts things of one kind for the whole port. */
export class Allowance {
  private used: number = 0;

  constructor(
    private readonly max: number,
    private readonly things: string,
  ) {}

  /** Throws at the limit. */
  check(): void {
    if (this.used < this.max) return;
    throw new GantryError("BROKER_BUSY", `This broker has ${this.max} ${this.things}, which is the limit.`, {
      hint: "Spread the consumers over more brokers.",
      retryable: true,
    });
  }

  add(count: number): void {
    this.used += count;
  }

  take(): void {
    this.check();
    this.used++;
  }
}

export interface ConsumerContext extends FrontContext {
  readonly lists: ClientLists;
  /** One for each client's part in a group, and one for each of its topics. */
  readonly members: Allowance;
  /** What is remembered of single queues and single leases. */
  readonly entries: Allowance;
}

/** Repeats a call through a change of leader, for this long at most. */
export function throughFailover<Result>(
  context: FrontContext,
  limitMs: number,
  call: () => Promise<Result>,
): Promise<Result> {
  return untilLed(context.clock, (waitedMs: number): boolean => waitedMs >= limitMs || context.closed(), call);
}
