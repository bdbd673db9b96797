/** Who is signed in. The console offers only what that principal may do; it is the server that enforces it. */
import { Access, type Principal } from "../../../gen/gantry/v1/access_pb.js";
import { grants, type Resource, type Right } from "../../common/model/access/rights.js";
import { call } from "./api.js";

let caller: Principal | undefined;

export async function loadCaller(): Promise<Principal> {
  return (caller = (await call(Access.method.whoAmI, {})).principal!);
}

/** An empty resource is the cluster. */
export function may(right: Right, resource: Resource = {}): boolean {
  return !!caller?.rules.some((rule) => grants(rule, right, resource));
}

/** A rule that is narrowed to some groups gives no right to create a topic. */
export function mayCreateTopics(): boolean {
  return !!caller?.rules.some((rule) => rule.group === "" && grants(rule, "admin", { anyTopic: true }));
}

/** Whether a group of some name may be created in the topic, or without one in any topic. */
export function mayCreateGroups(topic: string | undefined): boolean {
  // A rule's pattern for groups matches itself, so it stands for the names that the rule covers.
  return !!caller?.rules.some((rule) =>
    grants(rule, "admin", topic ? { topic, group: rule.group } : { anyTopic: true }),
  );
}
