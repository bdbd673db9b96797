/**
 * Names in RocketMQ's terms and in Gantry's. A classic client writes its namespace into each name, as "shop%orders",
 * or sends it in a field. Either way that is Gantry's "shop.orders". RocketMQ's names never contain a dot.
 */
import { hash } from "node:crypto";
import { LIMITS } from "../../../common/model/limits.js";
import { checkName } from "../../../common/model/names.js";
import type { Principal } from "../../api/access/access.js";
import type { Namespaces } from "../namespaces.js";

/** Every front goes by one name, so that a queue keeps its name whichever front a client uses. */
export const BROKER_NAME = "gantry";
export const CLUSTER_NAME = "DefaultCluster";
export const REPLY_TOPIC: string = `${CLUSTER_NAME}_REPLY_TOPIC`;
export const RETRY_PREFIX = "%RETRY%";
export const DEAD_LETTER_PREFIX = "%DLQ%";

const CLIENT_ID_HASH_CHARACTERS = 8;

/** The client's name for the group whose retry topic this is. Undefined for any other topic. */
export function groupOfRetryTopic(clientTopic: string): string | undefined {
  return clientTopic.startsWith(RETRY_PREFIX) ? clientTopic.slice(RETRY_PREFIX.length) : undefined;
}

/** Where a consumer sends its reply to a request. Its client puts the namespace in front. */
export function isReplyTopic(clientTopic: string): boolean {
  return clientTopic.slice(clientTopic.lastIndexOf("%") + 1) === REPLY_TOPIC;
}

/** A client id such as "10.0.0.9@988#2782813", as a legal name of a member or a producer. Two ids never share one. */
export function nameOfClient(clientId: string): string {
  const readable = clientId
    .slice(0, LIMITS.nameCharacters - CLIENT_ID_HASH_CHARACTERS - 1)
    .replace(/^\W|[^\w.-]/g, "_");
  return `${readable}_${hash("sha256", clientId).slice(0, CLIENT_ID_HASH_CHARACTERS)}`;
}

/** The namespace, which may be empty, and the rest of the name in Gantry's spelling. */
function split(namespace: string, clientName: string): [string, string] {
  const name = clientName.includes("%") ? clientName.replaceAll("%", ".") : clientName;
  const end = namespace === "" ? clientName.indexOf("%") : -1;
  return end > 0 ? [name.slice(0, end), name.slice(end + 1)] : [namespace, name];
}

/** `namespace` is the request's field, and is mostly empty. */
export class Names {
  constructor(private readonly namespaces: Namespaces) {}

  topicOf(principal: Principal, namespace: string, clientName: string): string {
    const [prefix, name] = split(namespace, clientName);
    const topic = this.namespaces.topicOf(principal, prefix, { name, resourceNamespace: "" });
    checkName("topic", topic);
    return topic;
  }

  groupOf(namespace: string, clientName: string): string {
    const [prefix, name] = split(namespace, clientName);
    const group = this.namespaces.qualify(prefix, name);
    checkName("group", group);
    return group;
  }

  clientNameOf(namespace: string, name: string): string {
    const prefix = `${namespace}.`;
    return (namespace !== "" && name.startsWith(prefix) ? name.slice(prefix.length) : name).replaceAll(".", "%");
  }
}
