/** Which rules are well formed. */
import { create } from "@bufbuild/protobuf";
import { Right as Granted, RightSchema, type Rule, RuleSchema } from "../../../../gen/gantry/v1/access_pb.js";
import { quote } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { checkCount, checkEnum, invalidField } from "../checks.js";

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
