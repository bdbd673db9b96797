import type { Logger } from "../../../common/util/logger.js";
import type { Subscription } from "../../state/groups/groups.js";
import type { Damage } from "./dispatch/damage-holds.js";

export function logDamage(logger: Logger, { group }: Subscription, damage: Damage, isHeld: boolean): void {
  const { topic, name } = group.settings;
  const place = { topic, group: name, queue: damage.queue, from: damage.start, through: damage.end - 1 };
  const outcome = isHeld
    ? "hold the group up until they are repaired or skipped. For the command, run: gantry group describe"
    : "are passed over, and counted as missed";
  logger.error(place, `Damaged messages ${outcome}`);
}
