import { Code } from "../../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import type { Group } from "../../../../../gen/gantry/v1/group_pb.js";
import { Refusal } from "../status.js";
import { type Time, toMs } from "../time.js";

/** Refuses a time over the group's limit, which the group would otherwise shorten silently. */
export function checkInvisibleMs(duration: Time | undefined, { name, topic, maxLeaseMs }: Group): number {
  const ms = duration ? toMs(duration) : -1;
  if (ms < 0) throw new Refusal(Code.ILLEGAL_INVISIBLE_TIME, "The invisible time is missing or below 0.");
  if (ms <= maxLeaseMs!) return Math.max(1, ms);
  const remedy = `Raise it with: gantry group update ${name} --topic ${topic} --max-lease DURATION`;
  const problem = `An invisible time of ${ms} ms is over the group's limit of ${maxLeaseMs} ms.`;
  throw new Refusal(Code.ILLEGAL_INVISIBLE_TIME, `${problem} ${remedy}`);
}
