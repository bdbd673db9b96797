/** The words for an abandoned group or member, which the server and the console share. */
import type { Abandoned } from "../../../../gen/gantry/v1/group_pb.js";
import { quote } from "../errors.js";
import { counted } from "../../util/count-text.js";

const DAY_MS = 24 * 60 * 60 * 1000;

export function describeAbandoned({ topic, group, member, sinceMs, messages }: Abandoned, nowMs: number): string {
  const days = counted(Math.max(1, Math.floor((nowMs - Number(sinceMs)) / DAY_MS)), "day");
  const where = `${quote(group)} of topic ${quote(topic)}`;
  const absence =
    member === ""
      ? `Group ${where} has had no consumer for ${days}`
      : `Member ${quote(member)} of group ${where} has been away for ${days}`;
  return `${absence}, and keeps ${counted(Number(messages), "message")} on disk.`;
}

export function removalCommand({ topic, group, member }: Pick<Abandoned, "topic" | "group" | "member">): string {
  return member === ""
    ? `gantry group delete ${group} --topic ${topic}`
    : `gantry group delete-member ${group} --topic ${topic} --member ${member}`;
}
