/** What rules grant. The server enforces it, and the console goes by it to offer only what a caller may do. */
import { Right as Granted, type Rule } from "../../../../gen/gantry/v1/access_pb.js";
import { quote } from "../errors.js";
import { matchesPattern } from "./caller.js";

/** "inspect" sees settings and counts, and no message. */
export type Right = "send" | "consume" | "inspect" | "admin";

/** What a call touches. With no topic, the whole cluster. */
export interface Resource {
  readonly topic?: string;
  readonly group?: string;
  /** The right on any topic at all will do, because what is touched is the caller's own or is filtered. */
  readonly anyTopic?: true;
}

const GRANTED: Record<Right, Granted> = {
  inspect: Granted.INSPECT,
  send: Granted.SEND,
  consume: Granted.CONSUME,
  admin: Granted.ADMIN,
};

function includes(rule: Rule, right: Right): boolean {
  if (right === "inspect" || rule.right === GRANTED[right]) return true;
  // Administering some of a topic's groups is no right to write to it.
  return rule.right === Granted.ADMIN && (right !== "send" || rule.group === "");
}

export function grants(rule: Rule, right: Right, { topic, group, anyTopic }: Resource): boolean {
  if (!includes(rule, right)) return false;
  if (rule.cluster || anyTopic) return true;
  if (topic === undefined || !matchesPattern(rule.topic, topic)) return false;
  // Whoever consumes in one group can see every message, so may also read without one.
  if (group === undefined) return right !== "admin" || rule.group === "";
  return rule.right !== Granted.SEND && (rule.group === "" || matchesPattern(rule.group, group));
}

/** The patterns of the topics on which the rules grant a right in full. */
export function topicsWith(rules: readonly Rule[], right: "send" | "admin"): string[] {
  return rules
    .filter((rule: Rule): boolean => includes(rule, right) && rule.group === "")
    .map(({ cluster, topic }: Rule): string => (cluster ? "*" : topic));
}

export function describeRule({ right, topic, group, cluster }: Rule): string {
  const place = cluster ? "the cluster" : `topic ${quote(topic)}${group === "" ? "" : `, group ${quote(group)}`}`;
  return `${Granted[right]?.toLowerCase()} on ${place}`;
}
