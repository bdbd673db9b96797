/** Who is calling. */
export interface Principal {
  readonly name: string;
}

export const ANONYMOUS: Principal = { name: "anonymous" };

/** "inspect" sees settings and counts, and no message. */
export type Right = "send" | "consume" | "inspect" | "admin";

/** What a call touches. With no field set, the whole cluster. */
export interface Resource {
  readonly topic?: string;
  readonly group?: string;
  readonly transactionGroup?: string;
  /** The id of a half message. */
  readonly transaction?: string;
  /** The handles of members whose leases are settled. */
  readonly members?: readonly string[];
}

/** Every operation asks this before it acts. */
export interface AccessRules {
  /** Throws PERMISSION_DENIED to refuse. */
  check(principal: Principal, right: Right, resource: Resource): void;
}

/** The rules of a server without authentication. */
export const OPEN_ACCESS: AccessRules = { check: (): void => undefined };
