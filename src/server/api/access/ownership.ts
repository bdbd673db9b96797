/** Leases, transactions and producer ids belong to the principal that made them. */
import { createHash } from "node:crypto";
import type { BatchSequence } from "../../../../gen/gantry/v1/producer_pb.js";
import type { Caller } from "../../../common/model/access/caller.js";
import { type AccessRules, ANONYMOUS, type Principal } from "./access.js";
import { topicsWith } from "../../../common/model/access/rights.js";

/** Empty without authentication. */
export function ownerOf(access: AccessRules, principal: Principal): string {
  return access.enforced && principal !== ANONYMOUS ? principal.name : "";
}

/** Undefined without authentication. */
export function callerOf(access: AccessRules, principal: Principal): Caller | undefined {
  if (ownerOf(access, principal) === "") return undefined;
  const rules = access.rulesOf(principal);
  return { name: principal.name, sendTopics: topicsWith(rules, "send"), adminTopics: topicsWith(rules, "admin") };
}

/** Gives each owner producer ids of its own, so that nobody can use up another's batch numbers or read its receipts. */
export function ownSequence(owner: string, sequence: BatchSequence): BatchSequence {
  if (owner === "") return sequence;
  const digest = createHash("sha256").update(sequence.producer).update(owner).digest();
  return { ...sequence, producer: digest.subarray(0, sequence.producer.length) };
}
