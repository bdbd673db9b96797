import { LIMITS } from "../../common/model/limits.js";

/** RocketMQ accepts any priority, and treats one above a topic's highest as the highest. Gantry does the same. */
export function toPriority(priority: number): number {
  return Math.min(Math.max(0, priority), LIMITS.priority);
}
