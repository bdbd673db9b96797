import { GantryError, quote } from "../../../common/model/errors.js";
import type { GroupState } from "../../state/groups/groups.js";

export function atShardLimit(shard: number, limit: number, things: string): GantryError {
  return new GantryError("BROKER_BUSY", `Shard ${shard} has ${limit} ${things}, which is the limit.`, {
    hint: "Use fewer groups or queues, or add brokers.",
    retryable: true,
  });
}

/** A commit would settle messages that are leased to others, so a group has one kind of member at a time. */
export function mixedMembers({ settings }: GroupState, present: "offsets" | "leases"): GantryError {
  const [offsets, leases] = ["commit offsets", "acknowledge each message"];
  const [theirs, asked] = present === "offsets" ? [offsets, leases] : [leases, offsets];
  const reason = `The members of group ${quote(settings.name)} ${theirs}, so it takes none that ${asked}.`;
  return new GantryError("GROUP_MISMATCH", reason, { hint: "Stop those members first, or use another group." });
}
