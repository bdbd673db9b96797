/** The rules of a server with authentication. Until it has principals, only the cluster key is accepted. */
import type { PeerCertificate } from "node:tls";
import type { CredentialRecord } from "../../../../gen/gantry/store/v1/principals_pb.js";
import { CredentialKind, type Rule } from "../../../../gen/gantry/v1/access_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import type { Clock, Timer } from "../../../common/util/clock.js";
import { isName } from "../../../common/model/names.js";
import type { Principals } from "../../../cluster/nameserver/metadata/principals.js";
import {
  type AccessRules,
  ANONYMOUS,
  CLUSTER_ADMIN,
  CLUSTER_KEY_NAME,
  type Permission,
  type Principal,
  type Resource,
  type Right,
  type Credentials,
} from "./access.js";
import { CredentialIndex, expiring, hashSecret, isSameHash, namesOfCertificate } from "./credentials.js";
import { grants } from "../../../common/model/access/rights.js";

/** The caller may be a scraper, a generated client, the SDK or the command. */
const TOKEN_HINT =
  'Send the header "Authorization: Bearer TOKEN". The SDK takes the option token, and gantry takes GANTRY_TOKEN or --token.';

/** The wall clock may step, so a wait for an expiry is cut into parts. */
const EXPIRY_WAIT_MS_MAX = 60_000;

interface Watch {
  readonly principal: Principal;
  readonly needs: Permission | undefined;
  lost(error: GantryError): void;
}

function unauthenticated(reason: string, hint: string = "Ask an administrator for a new one."): GantryError {
  return new GantryError("UNAUTHENTICATED", reason, { hint });
}

function denied({ name }: Principal, { right, resource: { topic, group, anyTopic } }: Permission): GantryError {
  const inGroup = group !== undefined && topic !== undefined;
  const place = anyTopic ? "any topic" : topic === undefined ? "the cluster" : `topic ${quote(topic)}`;
  const reason = `Principal ${quote(name)} has no right to ${right} on ${place}${inGroup ? `, group ${quote(group)}` : ""}.`;
  // The hint gets pasted into a shell, so it grants no more than was asked, and repeats only valid names.
  const flag = (kind: string, value: string = ""): string => `--${kind} ${isName(value) ? value : kind.toUpperCase()}`;
  const scope = place === "the cluster" ? "--cluster" : flag("topic", topic);
  return new GantryError("PERMISSION_DENIED", reason, {
    hint: `An administrator can grant it with: gantry principal grant ${name} ${right} ${scope}${inGroup ? ` ${flag("group", group)}` : ""}`,
  });
}

export class AccessControl implements AccessRules {
  readonly enforced: boolean = true;
  private readonly watches: Set<Watch> = new Set();
  /** The hash of each cluster key, by an id that lasts as long as the key. */
  private clusterKeys: Map<string, Buffer> = new Map();
  private keysSeen: number = 0;
  private principals: Pick<Principals, "records"> = { records: new Map() };
  private index: CredentialIndex | undefined;
  private expiryTimer: Timer | undefined;

  constructor(
    private readonly clock: Clock,
    readonly admitsAnonymous: AccessRules["admitsAnonymous"],
    readonly unsecured: AccessRules["unsecured"],
  ) {}

  setClusterKeys(keys: readonly string[]): void {
    const entryOf = (hash: Buffer): [string, Buffer] => [this.idOfClusterKey(hash) ?? `key-${++this.keysSeen}`, hash];
    this.clusterKeys = new Map(keys.map(hashSecret).map(entryOf));
    this.review();
  }

  /** Returns the function that stops following. */
  follow(principals: Principals): () => void {
    this.principals = principals;
    this.review();
    const unwatch = principals.watch((): void => this.review());
    return (): void => {
      unwatch();
      this.expiryTimer?.cancel();
    };
  }

  identify({ token, certificate }: Credentials): Principal {
    if (token === undefined) {
      try {
        if (certificate) return this.identifyCertificate(certificate);
        throw unauthenticated("This server needs a token or a client certificate.", TOKEN_HINT);
      } catch (caught) {
        // Nodes and clients may have shown a certificate since before it had to name a principal.
        if (this.admitsAnonymous) return ANONYMOUS;
        throw caught;
      }
    }
    const record = this.credentials.ofToken(token);
    if (record) return principalOf(this.unexpired(record));
    const credential = this.idOfClusterKey(hashSecret(token));
    if (credential !== undefined) return { name: CLUSTER_KEY_NAME, credential };
    throw unauthenticated("The token is wrong, or has been revoked.");
  }

  identifyAccessKey(id: string, isSignatureValid: (secret: string) => boolean): Principal {
    const record = this.credentials.byId.get(id);
    if (record?.credential!.kind === CredentialKind.ACCESS_KEY && isSignatureValid(record.secret))
      return principalOf(this.unexpired(record));
    throw unauthenticated("The access key or its secret is missing, wrong or revoked.");
  }

  rulesOf(principal: Principal): readonly Rule[] {
    if (principal === ANONYMOUS && this.admitsAnonymous) return [CLUSTER_ADMIN];
    const { name, credential = "" } = principal;
    if (name === CLUSTER_KEY_NAME && this.clusterKeys.has(credential)) return [CLUSTER_ADMIN];
    const record = this.credentials.byId.get(credential);
    if (record && this.unexpired(record).credential!.principal === name)
      return this.principals.records.get(name)?.rules ?? [];
    throw unauthenticated(`The credential of principal ${quote(name)} has been revoked.`);
  }

  check(principal: Principal, right: Right, resource: Resource): void {
    if (!this.allows(principal, right, resource)) throw denied(principal, { right, resource });
  }

  allows(principal: Principal, right: Right, resource: Resource): boolean {
    return this.rulesOf(principal).some((rule: Rule): boolean => grants(rule, right, resource));
  }

  watch(principal: Principal, lost: (error: GantryError) => void, needs?: Permission): () => void {
    const watch = { principal, needs, lost };
    this.watches.add(watch);
    // The credential may have been revoked since the principal was identified.
    queueMicrotask((): void => this.reviewOne(watch));
    return (): void => void this.watches.delete(watch);
  }

  private get credentials(): CredentialIndex {
    return (this.index ??= new CredentialIndex(this.principals.records.values()));
  }

  private unexpired(record: CredentialRecord): CredentialRecord {
    const { expiresAtMs, principal } = record.credential!;
    if (expiresAtMs === 0n || this.clock.wallMs() < expiresAtMs) return record;
    const time = new Date(Number(expiresAtMs)).toISOString();
    throw unauthenticated(`The credential of principal ${quote(principal)} expired at ${time}.`);
  }

  private idOfClusterKey(hash: Buffer): string | undefined {
    for (const [id, known] of this.clusterKeys) if (isSameHash(known, hash)) return id;
    return undefined;
  }

  private identifyCertificate(certificate: PeerCertificate): Principal {
    // A connection can outlive the certificate that opened it.
    if (Date.parse(certificate.valid_to) < Date.now()) throw unauthenticated("The client certificate has expired.");
    const names = namesOfCertificate(certificate);
    const found = names
      .flatMap((name: string) => this.credentials.ofCertificateName(name))
      .map((record) => principalOf(this.unexpired(record)));
    if (found.length > 0 && found.every(({ name }: Principal): boolean => name === found[0]!.name)) return found[0]!;
    const subject = `The client certificate of ${quote(names.join(", "))}`;
    throw found.length === 0
      ? unauthenticated(`${subject} names no principal.`, "Give a token, or add it with: gantry certificate add")
      : unauthenticated(`${subject} names several principals.`, "Revoke all but one: gantry certificate list");
  }

  private review(): void {
    this.index = undefined;
    this.reviewWatches();
  }

  /** Runs again when the next credential expires. */
  private reviewWatches(): void {
    const nowMs = this.clock.wallMs();
    for (const watch of [...this.watches]) this.reviewOne(watch);
    const next = expiring(this.principals.records).find(({ expiresAtMs }) => expiresAtMs > nowMs);
    this.expiryTimer?.cancel();
    if (!next) return;
    const waitMs = Math.min(Number(next.expiresAtMs) - nowMs, EXPIRY_WAIT_MS_MAX);
    this.expiryTimer = this.clock.after(waitMs, (): void => this.reviewWatches());
  }

  private reviewOne(watch: Watch): void {
    const { principal, needs } = watch;
    try {
      if (needs) this.check(principal, needs.right, needs.resource);
      else this.rulesOf(principal);
    } catch (caught) {
      if (this.watches.delete(watch)) watch.lost(GantryError.from(caught));
    }
  }
}

function principalOf({ credential }: CredentialRecord): Principal {
  return { name: credential!.principal, credential: credential!.id };
}
