/**
 * Puts the check of the caller's right, and the audit, in front of a service's operations. Both come from the method's
 * rule in its .proto file, so an operation cannot forget either, and every front gets them.
 */
import type { DescMethod, DescService, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import { MethodRule_Right, MethodRule_Scope } from "../../../../gen/gantry/v1/options_pb.js";
import { GantryError, invariant } from "../../../common/model/errors.js";
import { effectOf, ruleOf } from "../../../common/model/method-rules.js";
import { type AccessRules, ANY_TOPIC, type Permission, type Principal, type Resource, type Right } from "./access.js";
import type { Audit } from "./audit.js";

type Reply<Method extends Pick<DescMethod, "output">> = MessageInitShape<Method["output"]>;

/** One operation for each of a service's unary methods, under the method's name. */
export type Operations<Service extends DescService, Methods extends Service["method"] = Service["method"]> = {
  readonly [Name in keyof Methods as Methods[Name]["methodKind"] extends "unary" ? Name : never]: (
    principal: Principal,
    request: MessageShape<Methods[Name]["input"]>,
  ) => Reply<Methods[Name]> | Promise<Reply<Methods[Name]>>;
};

export type Operation = (principal: Principal, request: object) => unknown;

/** A request names a topic or a group either directly, or inside the settings that it carries. */
interface NamingRequest {
  readonly topic?: string | { name: string };
  readonly group?: string | { topic: string; name: string };
}

const RIGHTS: Partial<Record<MethodRule_Right, Right>> = {
  [MethodRule_Right.INSPECT]: "inspect",
  [MethodRule_Right.SEND]: "send",
  [MethodRule_Right.CONSUME]: "consume",
  [MethodRule_Right.ADMIN]: "admin",
};

function resourceOf(scope: MethodRule_Scope, request: NamingRequest): Resource {
  const topic = typeof request.topic === "object" ? request.topic.name : request.topic;
  const { group } = request;
  switch (scope) {
    case MethodRule_Scope.TOPIC:
      return { topic };
    case MethodRule_Scope.GROUP:
      return typeof group === "object" ? { topic: group.topic, group: group.name } : { topic, group };
    case MethodRule_Scope.ANY_TOPIC:
      return topic ? { topic } : ANY_TOPIC;
    default:
      return {};
  }
}

/** What a caller needs in order to make this call. */
export function permissionOf(method: DescMethod, request: object): Permission {
  const rule = ruleOf(method);
  const right = RIGHTS[rule.right];
  invariant(right, "a method declares no right that a principal can have", { method: method.name });
  return { right, resource: resourceOf(rule.scope, request) };
}

function authorizeOne(method: DescMethod, run: Operation, access: AccessRules, audit: Audit): Operation {
  const rule = ruleOf(method);
  if (!access.enforced || rule.right === MethodRule_Right.AUTHENTICATED) return run;
  const checked: Operation = (principal, request) => {
    const { right, resource } = permissionOf(method, request);
    access.check(principal, right, resource);
    return run(principal, request);
  };
  if (rule.audit === "") return checked;
  return async (principal, request) => {
    const call = { operation: rule.audit, principal, request, isDryRun: effectOf(method, request) === "read" };
    try {
      const response = await checked(principal, request);
      audit.logSuccess(call, response);
      return response;
    } catch (caught) {
      audit.logFailure(call, GantryError.from(caught));
      throw caught;
    }
  };
}

export function authorize<Service extends DescService>(
  service: Service,
  operations: Operations<Service>,
  access: AccessRules,
  audit: Audit,
): Operations<Service> {
  const byName = operations as Readonly<Record<string, Operation>>;
  const entries = service.methods
    .filter(({ methodKind }: DescMethod): boolean => methodKind === "unary")
    .map((method: DescMethod) => [method.localName, authorizeOne(method, byName[method.localName]!, access, audit)]);
  return Object.fromEntries(entries) as Operations<Service>;
}
