// Each takes one safety rule out of the product, to show that the simulation would notice.
import { ReplicaMark } from "../../../src/cluster/replica/replica-mark.js";
import { RepairPolicy } from "../../../src/cluster/replica/repair/repair-policy.js";
import { Follower } from "../../../src/cluster/replica/follower/follower.js";
import { Leader } from "../../../src/cluster/replica/leader/leader.js";
import { Producers } from "../../../src/engine/state/producers.js";
import { FairBudget } from "../../../src/cluster/routing/fair-budget.js";
import { TopicsPull } from "../../../src/server/api/consumer/topics-pull.js";
import { Journal } from "../../../src/engine/shard/journal.js";

/** Runs `original` as if the object had other values in some fields. */
function pretending(self: object, fields: object, original: () => unknown): unknown {
  const real = Object.fromEntries(Object.keys(fields).map((name) => [name, self[name]]));
  Object.assign(self, fields);
  try {
    return original();
  } finally {
    Object.assign(self, real);
  }
}

/** Returns the function that puts the method back. */
function replace<T extends object>(prototype: T, name: string, body: (self: T, original: () => unknown) => unknown) {
  const method = prototype[name];
  if (typeof method !== "function") throw new Error(`There is no method ${name} to replace.`);
  prototype[name] = function (this: T, ...values: unknown[]) {
    return body(this, () => method.apply(this, values));
  };
  return () => void (prototype[name] = method);
}

const committingOn = (fields: (leader: Leader) => object) => () =>
  replace(Leader.prototype, "advance", (leader, original) => pretending(leader, fields(leader), original));

export const MUTANTS: Record<string, () => () => void> = {
  "waiting-for-followers": committingOn((leader) => ({ record: { ...leader["record"], inSync: [] } })),
  "waiting-until-a-smaller-set-is-stored": committingOn((leader) => ({
    record: { ...leader["record"], inSync: leader["proposal"]?.inSync ?? leader["record"].inSync },
  })),
  "waiting-for-a-proposed-replica": committingOn(() => ({ proposal: undefined, joining: new Set() })),
  "confirming-only-what-is-synced": () =>
    replace(Follower.prototype, "append", (follower, original) => {
      original();
      const log = { syncedPosition: follower["engine"].log.endPosition };
      pretending(follower, { engine: { log } }, () => follower["confirm"]());
    }),
  "showing-only-what-is-committed": () =>
    replace(Journal.prototype, "write", (journal, original) => {
      original();
      const publications = journal["publications"];
      for (let at = 0; at < publications.size; at++) {
        const { queue, next, topicId } = publications.at(at)!;
        if (!queue || queue.committedNext >= next) continue;
        queue.committedNext = next;
        for (const watcher of journal["watchers"].get(topicId) ?? [])
          watcher.grew(queue.number, journal["publishedPosition"]);
      }
    }),
  "barring-a-wiped-replica": () =>
    replace(ReplicaMark.prototype, "read", async (mark, original) => {
      await original();
      mark.isComplete = true;
    }),
  "remembering-outboxes": () =>
    replace(Producers.prototype, "judge", (producers, original) => {
      producers["outboxes"].clear();
      return original();
    }),
  "starting-a-later-topic-at-its-first-message": () =>
    replace(TopicsPull.prototype, "laterStart", (pull) => pull["request"].start),
  "sharing-one-budget": () =>
    replace(FairBudget.prototype, "lendToShares", (budget, original) => {
      budget["freeMessages"] = budget["max"].messages;
      original();
    }),
  "repairing-damage": () => replace(RepairPolicy.prototype, "pending", () => []),
};

export async function without(rule: string, work: () => Promise<unknown>): Promise<void> {
  const restore = MUTANTS[rule]!();
  try {
    await work();
  } finally {
    restore();
  }
}
