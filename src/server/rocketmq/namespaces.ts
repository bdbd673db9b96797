/** The topic "orders" of namespace "shop" is Gantry's topic "shop.orders". Groups and transactions go with their topic. */
import type { Resource } from "../../../gen/apache/rocketmq/v2/messaging_pb.js";
import type { AccessRules, Principal } from "../api/access/access.js";
import type { Directory } from "../api/context.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { LIMITS } from "../../common/model/limits.js";

/** A topic as a client names it. */
export type ClientTopic = Pick<Resource, "name" | "resourceNamespace">;

/** Without a dot, so that no two namespaces can spell one topic. */
const NAMESPACE = /^\w[\w-]*$/;
/** Leaves room for the dot and a topic's name. */
const NAMESPACE_CHARACTERS_MAX = LIMITS.nameCharacters - 2;
/** Gateways that knew only earlier formats ignored namespaces. */
const NAMESPACES_FORMAT = 2;

function badNamespace(reason: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", reason, { field: "namespace" });
}

export class Namespaces {
  /** Clients in an `ignored` namespace use Gantry's topics by their plain names. */
  constructor(
    private readonly directory: Pick<Directory, "topic">,
    private readonly access: AccessRules,
    private readonly ignored: readonly string[],
  ) {}

  /** Gantry's name for the topic. Clients send `header` with every call, and fill in the topic's own only for some. */
  topicOf(principal: Principal, header: string, topic: ClientTopic | undefined): string {
    const { name = "", resourceNamespace = "" } = topic ?? {};
    const namespace = header || resourceNamespace;
    if (resourceNamespace !== "" && resourceNamespace !== namespace) {
      const text = `The call names two namespaces, ${quote(header)} and ${quote(resourceNamespace)}. Use a client for each.`;
      throw badNamespace(text);
    }
    const fullName = this.qualify(namespace, name);
    if (fullName !== name && !this.directory.topic(fullName)) this.refuseToStrand(principal, namespace, name);
    return fullName;
  }

  /** The name with its namespace, unless that is empty or ignored. */
  qualify(namespace: string, name: string): string {
    if (namespace === "" || name === "" || this.ignored.includes(namespace)) return name;
    if (namespace.length > NAMESPACE_CHARACTERS_MAX || !NAMESPACE.test(namespace)) {
      const rule = `Use 1 to ${NAMESPACE_CHARACTERS_MAX} letters, digits, "_" or "-", and do not start with "-".`;
      throw badNamespace(`${quote(namespace)} is not a valid namespace. ${rule}`);
    }
    return `${namespace}.${name}`;
  }

  /** An old topic may hold this namespace's messages, and a new, empty one would silently leave them unread. */
  private refuseToStrand(principal: Principal, namespace: string, name: string): void {
    const plain = this.directory.topic(name);
    if (!plain || plain.createdInFormat >= NAMESPACES_FORMAT) return;
    if (!this.access.allows(principal, "inspect", { topic: name })) return;
    throw badNamespace(
      `Topic ${quote(name)} is from before namespaces were kept apart, and may hold messages of namespace ${quote(namespace)}. ` +
        `To go on using it, start the server with --rocketmq-ignore-namespaces ${namespace}. ` +
        `For a separate, empty topic, run: gantry topic create ${namespace}.${name}`,
    );
  }
}
