/** `retry` and `skip` for the damaged messages that hold an ordered group up. */
import type { Selection } from "../../../../gen/gantry/v1/group_pb.js";
import type { GroupState } from "../../state/groups/groups.js";
import { compileSelection } from "../../state/groups/selection.js";
import { DAMAGE_ERROR } from "../delivery/dispatch/damage-holds.js";
import type { Memberships } from "../delivery/memberships.js";
import type { Needs } from "../parts.js";

/** Has the chosen messages read again. If they are skipped and still damaged, they then count as missed. */
export function actOnDamage(
  { state, logger, memberships }: Needs<"state" | "logger"> & { memberships: Memberships },
  group: GroupState,
  selection: Selection,
  action: "retry" | "skip",
): number {
  const selector = compileSelection(selection, state.shard);
  // An id or a filter can only be matched against a message that can be read.
  if (selector.matches) return 0;
  let count = 0;
  for (const [member, subscription] of group.subscriptions) {
    const holds = memberships.damageOf(subscription);
    const chosen = (holds?.list() ?? []).filter(({ queue, key = "", start }) =>
      selector.mayMatch({ member, queue, offset: start, orderKey: key, error: DAMAGE_ERROR }),
    );
    for (const damage of chosen) {
      const { queue, key, start, end } = damage;
      count += key === undefined ? end - start : 1;
      if (action === "retry") continue;
      holds!.skip(damage);
      const place = { topic: group.settings.topic, group: group.settings.name, queue, from: start, through: end - 1 };
      logger.warn(place, "Damaged messages were skipped");
    }
    if (chosen.length > 0) memberships.dispatcherOf(subscription)?.rereadDamaged();
  }
  return count;
}
