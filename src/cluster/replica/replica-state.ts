/**
 * The states of a replica, and the moves between them. `Replica` is the only code that moves.
 *
 *   closed ⇄ idle ⇄ following
 *             ⇅
 *          starting → serving → handing-over        (the four leading states; each may also return to idle)
 *             ⇅
 *          waiting
 */
import { GantryError, quote } from "../../common/model/errors.js";
import type { ShardApi } from "../../common/model/shard-api.js";
import type { Timer } from "../../common/util/clock.js";
import type { ShardEngine } from "../../engine/shard/shard-engine.js";
import type { Follower } from "./follower/follower.js";
import type { Leader } from "./leader/leader.js";

interface Open {
  readonly engine: ShardEngine;
}

/** What the four leading states share. It lasts for one epoch. */
export interface Leading extends Open {
  readonly leader: Leader;
}

export type ReplicaState =
  /** The log is not open: it is being recovered, truncated or replaced, or it has failed. */
  | { readonly kind: "closed" }
  /** The log is open and takes no writes. Damage is repaired in this state. */
  | (Open & { readonly kind: "idle" })
  | (Open & { readonly kind: "following"; readonly follower: Follower })
  /** It has taken an epoch, and takes no calls until the epoch's first record is committed. */
  | (Leading & { readonly kind: "starting" })
  | (Leading & { readonly kind: "serving"; readonly api: ShardApi; readonly metadataSync: Timer })
  /** It refuses calls, because nothing can commit until one of these followers returns. */
  | (Leading & { readonly kind: "waiting"; readonly brokers: readonly string[] })
  /** It refuses calls, lets its last writes commit, and names its successor. */
  | (Leading & { readonly kind: "handing-over" });

type Kind = ReplicaState["kind"];

export const NEXT_STATES: Readonly<Record<Kind, readonly Kind[]>> = {
  closed: ["idle"],
  idle: ["closed", "following", "starting"],
  following: ["idle"],
  starting: ["serving", "waiting", "idle"],
  serving: ["handing-over", "waiting", "idle"],
  waiting: ["starting", "waiting", "idle"],
  "handing-over": ["starting", "waiting", "idle"],
};

/** The error for a call that reaches a replica which does not serve. */
export function notServing(shard: number, state: ReplicaState, failure?: GantryError): GantryError {
  const unavailable = (what: string, hint?: string): GantryError =>
    new GantryError("UNAVAILABLE", `Shard ${shard} ${what}`, { hint: hint || "Try again shortly.", retryable: true });
  switch (state.kind) {
    case "starting":
      return unavailable("is starting a new epoch.");
    case "handing-over":
      return unavailable("is changing its leader.");
    case "waiting":
      return unavailable(
        `needs a second in-sync replica, and is waiting for broker ${state.brokers.map(quote).join(" and ")}.`,
        "Bring a broker back. To see which are down, run: gantry cluster status",
      );
    default:
      if (!failure) return unavailable("is not ready.");
      return unavailable(`is being reopened after a failure: ${failure.reason}`, failure.hint);
  }
}
