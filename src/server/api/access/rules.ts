/** What rules mean, and which are well formed. */
import { create } from "@bufbuild/protobuf";
import { Right as Granted, RightSchema, type Rule, RuleSchema } from "../../../../gen/gantry/v1/access_pb.js";
import { matchesPattern } from "../../../common/model/access/caller.js";
import { quote } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { Resource, Right } from "./access.js";
import { checkCount, checkEnum, invalidField } from "../checks.js";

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

export function isSameRule(a: Rule, b: Rule): boolean {
  return a.right === b.right && a.topic === b.topic && a.group === b.group && a.cluster === b.cluster;
}

export function distinctRules(rules: readonly Rule[]): Rule[] {
  return rules.filter((rule: Rule, at: number): boolean => rules.findIndex((one) => isSameRule(one, rule)) === at);
}

function checkPattern(field: string, pattern: string): void {
  if (pattern.length <= LIMITS.nameCharacters + 1 && /^(\*|\w[\w.-]*\*?)$/.test(pattern)) return;
  const problem = pattern === "" ? "it is missing" : `${quote(pattern)} is not a name or a prefix`;
  throw invalidField(field, problem, 'Write a name such as "orders", a prefix such as "orders.*", or "*" for all.');
}

function checkRule(field: string, { right, topic, group, cluster }: Rule): Rule {
  checkEnum(`${field}.right`, RightSchema, right);
  if (right === Granted.UNSPECIFIED) throw invalidField(`${field}.right`, "it is missing", "Say what the rule grants.");
  if (!cluster) checkPattern(`${field}.topic`, topic);
  else if (topic !== "" || group !== "" || right === Granted.SEND || right === Granted.CONSUME) {
    throw invalidField(
      `${field}.cluster`,
      "it takes only admin or inspect, and no topic or group",
      'For every topic, use "*".',
    );
  }
  if (group !== "") checkPattern(`${field}.group`, group);
  if (group !== "" && right === Granted.SEND) {
    throw invalidField(`${field}.group`, "sending has nothing to do with groups", "Leave it out.");
  }
  return create(RuleSchema, { right, topic, group, cluster });
}

export function checkRules(field: string, rules: readonly Rule[]): Rule[] {
  checkCount(field, rules.length, LIMITS.rulesPerPrincipal, "rules");
  return distinctRules(rules.map((rule: Rule): Rule => checkRule(field, rule)));
}
