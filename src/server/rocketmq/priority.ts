import { LIMITS } from "../../common/model/limits.js";

/** RocketMQ's priorities have no top, and it takes any beyond a topic's highest for that one. */
export function toPriority(priority: number): number {
  return Math.min(Math.max(0, priority), LIMITS.priority);
}
