/**
 * Which keys of a rebalanced topic a subscription may start in their new queues: those that it has finished in the old
 * ones. Until the old queues' shards have answered, that is none. A seek takes it back, and so voids their answers.
 */
import { hashOfKey } from "../../../../common/model/messages/key-hash.js";
import type { Subscription } from "../../../state/groups/groups.js";
import type { TopicState } from "../../../state/topics.js";

/** The hashes of the keys that must wait. */
export type Awaited = ReadonlySet<number> | "any";

const NONE: ReadonlySet<number> = new Set();

export class MovedKeys {
  /** By step. */
  private readonly answers: Map<number, { seekVersion: number; awaited: Awaited }> = new Map();

  constructor(private readonly subscription: Subscription) {}

  get seekVersion(): number {
    return this.subscription.group.definition.seek?.version ?? 0;
  }

  ofStep(step: number): Awaited {
    const answer = this.answers.get(step);
    return answer?.seekVersion === this.seekVersion ? answer.awaited : "any";
  }

  ofQueue({ definition: { keySteps } }: TopicState, queue: number): Awaited {
    if (keySteps.length === 0) return NONE;
    const step = keySteps.findIndex(({ from, to }) => queue >= from && queue < to);
    return step < 0 ? NONE : this.ofStep(step);
  }

  learn(step: number, seekVersion: number, awaited: Awaited): void {
    this.answers.set(step, { seekVersion, awaited });
  }
}

export function awaitsSome(awaited: Awaited): boolean {
  return awaited === "any" || awaited.size > 0;
}

export function awaitsKey(awaited: Awaited, key: string): boolean {
  return awaited === "any" || (awaited.size > 0 && awaited.has(hashOfKey(key)));
}
