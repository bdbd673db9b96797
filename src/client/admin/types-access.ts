import type { CallOptions } from "../messages/types.js";

/** How a client secures its connections. Certificates and keys are PEM text, not paths. */
export interface TlsOptions {
  /** The authorities to trust. Default: Node's own list. */
  ca?: string | Uint8Array;
  /** The client's certificate, for mutual TLS. */
  cert?: string | Uint8Array;
  /** That certificate's private key. */
  key?: string | Uint8Array;
  /** The name that servers' certificates must have. Default: the host that is dialled. */
  serverName?: string;
}

/** "inspect" sees settings and counts, and no message. Every right includes it, and "admin" includes them all. */
export type Right = "inspect" | "send" | "consume" | "admin";

/** Grants one right, on a `topic` or on the `cluster`. */
export interface Rule {
  right: Right;
  /** A name, or a prefix followed by `*`. */
  topic?: string;
  /** Narrows the rule to these groups of the topic: a name, or a prefix followed by `*`. */
  group?: string;
  /** Every topic and group, and the cluster's brokers and principals. With "admin" or "inspect". */
  cluster?: boolean;
}

/** A way to prove that one is a principal. It holds nothing secret. */
export interface Credential {
  id: string;
  kind: "token" | "access-key" | "certificate";
  principal: string;
  createdAt: Date;
  /** From then on it is refused. Absent if it never expires. */
  expiresAt?: Date;
  note?: string;
  /** For a certificate: the name that it must have. */
  certificateName?: string;
}

/** How fast a principal may send through each node. */
export interface Quota {
  messagesPerSecond?: number;
  /** Counts messages as they are encoded. */
  bytesPerSecond?: number;
}

/** A user or a program that may call the server. */
export interface Principal {
  name: string;
  rules: Rule[];
  credentials: Credential[];
  quota?: Quota;
}

/** The principal that a new credential is for. */
export interface CredentialSettings {
  principal: string;
  /** What it is for. */
  note?: string;
  /** How long it lasts. Then its calls are refused and its streams end. Default: for ever. */
  expiresInMs?: number;
}

/** Who has come to one node without TLS or a credential, while those are being rolled out. */
export interface UnsecuredReport {
  /** Callers are listed only for what is "optional". */
  tls: "off" | "optional" | "required";
  credential: "off" | "optional" | "required";
  /** The most recent first. `open` counts connections without TLS, or streams without a credential. */
  callers: { host: string; lacks: "tls" | "credential"; via: string; open: number; lastSeenAt: Date }[];
  /** When the node started. */
  since: Date;
  /** It has forgotten some callers, because there were too many. */
  overflowed: boolean;
}

/** Manages principals, their rules and their credentials. That needs admin on the cluster. */
export interface Access {
  /** Succeeds if the principal exists with the same rules. */
  createPrincipal(principal: { name: string; rules?: Rule[] }, options?: CallOptions): Promise<Principal>;
  /** In the order of their names. */
  listPrincipals(options?: CallOptions): AsyncIterable<Principal>;
  describePrincipal(name: string, options?: CallOptions): Promise<Principal>;
  /** Adds and removes rules in one step. Each to revoke must be one of its rules. Streams that lose their right end. */
  updatePrincipal(change: { name: string; grant?: Rule[]; revoke?: Rule[] }, options?: CallOptions): Promise<Principal>;
  /** Changes the rates that are given. 0 removes one. Producers past a quota are slowed. */
  setQuota(change: { name: string } & Quota, options?: CallOptions): Promise<Principal>;
  /** Also revokes its credentials. */
  deletePrincipal(name: string, options?: CallOptions): Promise<void>;
  /** The token is given only this once. */
  createToken(settings: CredentialSettings, options?: CallOptions): Promise<Credential & { token: string }>;
  /** For RocketMQ's clients, whose access key is the `id`. The secret is given only this once. */
  createAccessKey(settings: CredentialSettings, options?: CallOptions): Promise<Credential & { secret: string }>;
  /** Client certificates with this common name or alternative name then stand for the principal. */
  addCertificate(
    settings: CredentialSettings & { certificateName: string },
    options?: CallOptions,
  ): Promise<Credential>;
  /** Revokes a credential of any kind, and ends the streams that were opened with it. */
  revokeCredential(id: string, options?: CallOptions): Promise<Credential>;
  /** Asks one node, so connect to each with `direct: false`. `withinMs` leaves out callers that have been gone for longer. */
  listUnsecuredCallers(query?: { withinMs?: number }, options?: CallOptions): Promise<UnsecuredReport>;
  /** The name and rules that this client's own credential gives it. */
  whoAmI(options?: CallOptions): Promise<{ name: string; rules: Rule[] }>;
}
