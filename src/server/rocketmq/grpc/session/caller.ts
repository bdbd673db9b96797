import { createHmac, timingSafeEqual } from "node:crypto";
import type { AccessRules, Principal } from "../../../api/access/access.js";
import { GantryError } from "../../../../common/model/errors.js";
import type { CallerKind } from "../../../../common/rpc/server/limits/admission.js";
import type { CallInfo } from "../../../../common/rpc/server/server-stream.js";
import { authenticate } from "../../authenticate.js";
import type { ClientTopic, Namespaces } from "../../namespaces.js";

export interface GatewayCaller {
  readonly principal: Principal;
  /** The only link between a client's Telemetry stream and its other calls. Empty if it sent none. */
  readonly clientId: string;
  /** HOST:PORT of its connection. */
  readonly peer: string;
  /** Empty if it sent none. */
  readonly namespace: string;
  /** Gantry's name for a topic that this caller names. */
  readonly topicOf: (topic: ClientTopic | undefined) => string;
}

const CLIENT_ID_CHARACTERS_MAX = 256;
/** The Go client appends "//Rocketmq" to the key. */
const AUTHORIZATION = /^MQv2-HMAC-SHA1 +Credential=([^,/]+)[^,]*,.*\bSignature=([0-9a-f]{40}) *$/i;
const AUTHORIZATION_CHARACTERS_MAX = 512;

function header({ metadata }: CallInfo, name: string): string {
  return metadata.get(name)[0]?.toString() ?? "";
}

/** The signature covers the date alone. Its age is not checked: three of the four clients write local time as UTC. */
function verifySignature(access: AccessRules, call: CallInfo): Principal {
  const match = AUTHORIZATION.exec(header(call, "authorization").slice(0, AUTHORIZATION_CHARACTERS_MAX));
  if (!match) {
    throw new GantryError("UNAUTHENTICATED", "This server needs an access key, and the call is not signed with one.", {
      hint: "Give the client an access key and its secret as session credentials.",
    });
  }
  const date = header(call, "x-mq-date-time");
  const signature = Buffer.from(match[2]!, "hex");
  return access.identifyAccessKey(match[1]!, (secret: string): boolean =>
    timingSafeEqual(createHmac("sha1", secret).update(date).digest(), signature),
  );
}

/**
 * Clients expect a refusal inside the response, so the handler gives it. Until then the call has the unauthenticated
 * limits.
 */
export function callerKindOf(access: AccessRules, call: CallInfo): CallerKind {
  try {
    authenticate(access, verifySignature, call);
    return "client";
  } catch {
    return "unauthenticated";
  }
}

export function identify(access: AccessRules, namespaces: Namespaces, call: CallInfo): GatewayCaller {
  const principal = authenticate(access, verifySignature, call);
  const namespace = header(call, "x-mq-namespace");
  return {
    principal,
    peer: call.getPeer(),
    clientId: header(call, "x-mq-client-id").slice(-CLIENT_ID_CHARACTERS_MAX),
    namespace,
    topicOf: (topic) => namespaces.topicOf(principal, namespace, topic),
  };
}
