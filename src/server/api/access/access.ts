import type { PeerCertificate } from "node:tls";
import { create } from "@bufbuild/protobuf";
import { Right as Granted, type Rule, RuleSchema } from "../../../../gen/gantry/v1/access_pb.js";
import type { GantryError } from "../../../common/model/errors.js";
import type { ResponseStream } from "../../../cluster/routing/response-stream.js";
import type { UnsecuredCallers } from "./unsecured-callers.js";
import type { Resource, Right } from "../../../common/model/access/rights.js";

/** Who is calling. Only `AccessRules` makes one. */
export interface Principal {
  readonly name: string;
  /** The id of the credential that it presented. Never a secret. */
  readonly credential?: string;
}

/** A caller without a credential, where that is allowed. A stored principal may have this name, so compare the object. */
export const ANONYMOUS: Principal = { name: "anonymous" };

/** The name of whoever presents the cluster key. No stored principal can have this name. */
export const CLUSTER_KEY_NAME = "(cluster key)";

export type { Resource, Right };

export const ANY_TOPIC: Resource = { anyTopic: true };

/** What a caller has presented. A token takes precedence over a certificate. */
export interface Credentials {
  readonly token?: string | undefined;
  /** Only one that TLS has verified. */
  readonly certificate?: PeerCertificate | undefined;
}

/** Identifies callers for the fronts, and checks the caller's right before every operation. */
export interface AccessRules {
  /** False on a server without authentication, where everybody is ANONYMOUS and may do everything. */
  readonly enforced: boolean;
  /** Set while authentication is being rolled out: who may still come without a credential, as ANONYMOUS. */
  readonly admitsAnonymous?: "anyone" | "clients" | undefined;
  /** Who still comes without TLS or a credential. */
  readonly unsecured?: UnsecuredCallers | undefined;
  /** Throws UNAUTHENTICATED to refuse. */
  identify(credentials: Credentials): Principal;
  /** The same for an access key. `isSignatureValid` checks the caller's signature, in constant time. */
  identifyAccessKey(id: string, isSignatureValid: (secret: string) => boolean): Principal;
  /** Throws UNAUTHENTICATED if the credential has been revoked or has expired since. So do `check` and `allows`. */
  rulesOf(principal: Principal): readonly Rule[];
  /** Throws PERMISSION_DENIED to refuse. */
  check(principal: Principal, right: Right, resource: Resource): void;
  /** Whether `check` would pass. */
  allows(principal: Principal, right: Right, resource: Resource): boolean;
  /**
   * Calls `lost` once, when the credential is revoked or expires, or the principal no longer has what it `needs`.
   * `lost` is never called synchronously. Returns the function that ends the watch.
   */
  watch(principal: Principal, lost: (error: GantryError) => void, needs?: Permission): () => void;
}

export interface Permission {
  readonly right: Right;
  readonly resource: Resource;
}

export const CLUSTER_ADMIN: Rule = create(RuleSchema, { right: Granted.ADMIN, cluster: true });

/** The rules of a server without authentication. */
export const OPEN_ACCESS: AccessRules = {
  enforced: false,
  identify: (): Principal => ANONYMOUS,
  identifyAccessKey: (): Principal => ANONYMOUS,
  rulesOf: (): Rule[] => [CLUSTER_ADMIN],
  check: (): void => undefined,
  allows: (): boolean => true,
  watch: () => (): void => undefined,
};

/** Checks now, and ends the stream if the check stops holding. */
export function checkWhileOpen(
  access: AccessRules,
  principal: Principal,
  needs: Permission,
  responses: ResponseStream,
): void {
  access.check(principal, needs.right, needs.resource);
  responses.onClose(access.watch(principal, (error: GantryError): void => responses.end(error), needs));
}

/** The token in an `authorization` header. A header of another kind gives one that matches nothing. */
export function bearerToken(header: string | undefined): string | undefined {
  return header?.replace(/^\s*bearer\s+/i, "").trim() || undefined;
}
