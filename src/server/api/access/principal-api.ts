import { create, type MessageInitShape } from "@bufbuild/protobuf";
import {
  type CredentialRecord,
  type PrincipalRecord,
  PrincipalRecordSchema,
} from "../../../../gen/gantry/store/v1/principals_pb.js";
import {
  type CreateCredentialRequest,
  type CreatePrincipalRequest,
  type Credential,
  CredentialKind,
  CredentialKindSchema,
  type DeletePrincipalRequest,
  type DescribePrincipalRequest,
  type ListPrincipalsRequest,
  type ListUnsecuredCallersRequest,
  type ListUnsecuredCallersResponseSchema,
  Requirement,
  type Principal as PrincipalInfo,
  PrincipalSchema,
  type Quota,
  QuotaSchema,
  type RevokeCredentialRequest,
  type Rule,
  type UpdatePrincipalRequest,
} from "../../../../gen/gantry/v1/access_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { checkName } from "../../../common/model/names.js";
import { idOfToken } from "../../../common/model/access/tokens.js";
import type { PrincipalRecords } from "../../../cluster/nameserver/metadata/principals.js";
import { invalidPageToken } from "../../../cluster/routing/merge-pages.js";
import { ANONYMOUS, type Principal } from "./access.js";
import { checkCount, checkEnum, checkFormat, checkKey, checkPage, checkRange, invalidField } from "../checks.js";
import type { ApiContext } from "../context.js";
import { CredentialIndex, newCredential } from "./credentials.js";
import { fillPage, namesFrom } from "../admin/listing.js";
import { checkRules, distinctRules, isSameRule } from "./rules.js";
import { describeRule } from "../../../common/model/access/rights.js";

const TOKEN_PREFIX = "principal/";
const LIFETIME_MS_MAX = 100 * 366 * 86_400_000;

/** A record without its hashes and secrets. Clients get no other form. */
function describe({ name, rules, credentials, quota }: PrincipalRecord): PrincipalInfo {
  return create(PrincipalSchema, { name, rules, quota, credentials: credentials.map(({ credential }) => credential!) });
}

function recordOf(records: PrincipalRecords, name: string): PrincipalRecord {
  checkName("principal", name);
  const record = records.get(name);
  if (record) return record;
  throw new GantryError("PRINCIPAL_NOT_FOUND", `Principal ${quote(name)} does not exist.`, {
    hint: `Create it with: gantry principal create ${name}`,
  });
}

function rulesNotIn(rules: readonly Rule[], others: readonly Rule[]): Rule[] {
  return rules.filter((rule: Rule): boolean => !others.some((other: Rule): boolean => isSameRule(rule, other)));
}

function changedQuota(known: Quota | undefined, request: UpdatePrincipalRequest): Quota | undefined {
  const { messagesPerSecond = known?.messagesPerSecond, bytesPerSecond = known?.bytesPerSecond } = request;
  checkRange("messages_per_second", messagesPerSecond);
  checkRange("bytes_per_second", bytesPerSecond);
  return messagesPerSecond || bytesPerSecond ? create(QuotaSchema, { messagesPerSecond, bytesPerSecond }) : undefined;
}

function checkCredential({ kind, note, certificateName, expiresInMs }: CreateCredentialRequest): void {
  checkRange("expires_in_ms", expiresInMs, 0, LIFETIME_MS_MAX);
  checkEnum("kind", CredentialKindSchema, kind);
  if (kind === CredentialKind.UNSPECIFIED) throw invalidField("kind", "it is missing", "Ask for a token, for example.");
  checkKey("note", note);
  checkKey("certificate_name", certificateName);
  if ((kind === CredentialKind.CERTIFICATE) === (certificateName !== "")) return;
  const hint = "Give a certificate's common name or alternative name, and none for the other kinds.";
  throw invalidField("certificate_name", certificateName === "" ? "it is missing" : "this kind has none", hint);
}

/** The operations of the Access service. */
export class PrincipalApi {
  constructor(private readonly context: ApiContext) {}

  async createPrincipal(
    caller: Principal,
    request: CreatePrincipalRequest,
  ): Promise<{ principal: PrincipalInfo; created: boolean }> {
    this.requireAuthentication(caller);
    const { name } = request;
    checkName("principal", name);
    const rules = checkRules("rules", request.rules);
    return this.context.directory.principals.change((records: PrincipalRecords) => {
      const known = records.get(name);
      const record = known ?? create(PrincipalRecordSchema, { name, rules });
      const [differing] = [...rulesNotIn(record.rules, rules), ...rulesNotIn(rules, record.rules)];
      if (differing) {
        const reason = `Principal ${quote(name)} exists with other rules: they differ in ${describeRule(differing)}.`;
        throw new GantryError("PRINCIPAL_EXISTS", reason, { hint: "Change them with: gantry principal grant|revoke" });
      }
      if (!known) checkCount("principals", records.size + 1, LIMITS.principals, "principals");
      return { result: { principal: describe(record), created: !known }, put: known ? [] : [record] };
    });
  }

  listPrincipals(
    caller: Principal,
    request: ListPrincipalsRequest,
  ): { principals: PrincipalInfo[]; nextPageToken: string } {
    this.requireAuthentication(caller);
    const { size, token } = checkPage(request);
    if (token !== "" && !token.startsWith(TOKEN_PREFIX)) throw invalidPageToken(token);
    const all = this.principalsFrom(token.slice(TOKEN_PREFIX.length));
    const { items, nextPageToken } = fillPage(
      PrincipalSchema,
      all,
      size,
      ({ name }: PrincipalInfo) => TOKEN_PREFIX + name,
    );
    return { principals: items, nextPageToken };
  }

  describePrincipal(caller: Principal, { name }: DescribePrincipalRequest): { principal: PrincipalInfo } {
    this.requireAuthentication(caller);
    return { principal: describe(recordOf(this.context.directory.principals.records, name)) };
  }

  async updatePrincipal(caller: Principal, request: UpdatePrincipalRequest): Promise<{ principal: PrincipalInfo }> {
    this.requireAuthentication(caller);
    const [grant, revoke] = [checkRules("grant", request.grant), checkRules("revoke", request.revoke)];
    return this.context.directory.principals.change((records: PrincipalRecords) => {
      const known = recordOf(records, request.name);
      // Succeeding would leave an operator who mistyped the rule to believe that the right is gone.
      const [absent] = rulesNotIn(revoke, known.rules);
      if (absent) {
        const hint = `See its rules with: gantry principal describe ${known.name}`;
        throw invalidField("revoke", `principal ${quote(known.name)} has no rule ${describeRule(absent)}`, hint);
      }
      const quota = changedQuota(known.quota, request);
      const record = { ...known, quota, rules: distinctRules([...rulesNotIn(known.rules, revoke), ...grant]) };
      checkCount("grant", record.rules.length, LIMITS.rulesPerPrincipal, "rules");
      return { result: { principal: describe(record) }, put: [record] };
    });
  }

  async deletePrincipal(caller: Principal, { name }: DeletePrincipalRequest): Promise<Record<string, never>> {
    this.requireAuthentication(caller);
    return this.context.directory.principals.change((records) => ({ result: {}, remove: [recordOf(records, name)] }));
  }

  async createCredential(
    caller: Principal,
    request: CreateCredentialRequest,
  ): Promise<{ credential: Credential; secret: string }> {
    const { directory, clock } = this.context;
    this.requireAuthentication(caller);
    checkCredential(request);
    // A node of an earlier release would accept the credential for ever.
    if (request.expiresInMs > 0n) checkFormat(directory, "A credential that expires");
    const { record, secret } = newCredential(request, clock.wallMs());
    return directory.principals.change((records: PrincipalRecords) => {
      const known = recordOf(records, request.principal);
      const taken = new CredentialIndex(records.values()).ofCertificateName(request.certificateName)[0]?.credential;
      if (taken?.principal === known.name) return { result: { credential: taken, secret } };
      if (taken) {
        const hint = `Revoke that first, with: gantry certificate revoke ${taken.id}`;
        throw invalidField("certificate_name", `it already names principal ${quote(taken.principal)}`, hint);
      }
      const credentials = [...known.credentials, record];
      checkCount("credentials", credentials.length, LIMITS.credentialsPerPrincipal, "credentials");
      return { result: { credential: record.credential!, secret }, put: [{ ...known, credentials }] };
    });
  }

  async revokeCredential(caller: Principal, request: RevokeCredentialRequest): Promise<{ credential: Credential }> {
    this.requireAuthentication(caller);
    const id = idOfToken(request.id) ?? request.id.toLowerCase();
    return this.context.directory.principals.change((records: PrincipalRecords) => {
      const credential = new CredentialIndex(records.values()).byId.get(id)?.credential;
      // The error does not quote the id, because the caller may have pasted a secret.
      if (!credential) {
        throw new GantryError("CREDENTIAL_NOT_FOUND", "No credential has this id.", {
          hint: "It may be revoked already. See the ids with: gantry token list",
        });
      }
      const known = recordOf(records, credential.principal);
      const credentials = known.credentials.filter((one: CredentialRecord): boolean => one.credential!.id !== id);
      return { result: { credential }, put: [{ ...known, credentials }] };
    });
  }

  whoAmI(caller: Principal): { principal: PrincipalInfo } {
    return {
      principal: create(PrincipalSchema, { name: caller.name, rules: [...this.context.access.rulesOf(caller)] }),
    };
  }

  listUnsecuredCallers(
    _: Principal,
    { withinMs }: ListUnsecuredCallersRequest,
  ): MessageInitShape<typeof ListUnsecuredCallersResponseSchema> {
    const { clock } = this.context;
    const { unsecured } = this.context.access;
    const fromMs = withinMs > 0n ? clock.wallMs() - Number(withinMs) : 0;
    const callers = (unsecured?.list() ?? [])
      .filter(({ open, lastSeenAtMs }) => open > 0 || lastSeenAtMs >= fromMs)
      .map(({ host, lacks, via, open, lastSeenAtMs }) => ({
        host,
        via,
        open,
        lacksTls: lacks === "tls",
        lastSeenAtMs: BigInt(Math.floor(lastSeenAtMs)),
      }));
    const { tls = Requirement.OFF, credential = Requirement.OFF } = unsecured?.requirements ?? {};
    const sinceMs = BigInt(Math.floor(unsecured?.sinceMs ?? 0));
    return { callers, tls, credential, sinceMs, overflowed: unsecured?.hasOverflowed };
  }

  /** A server without a cluster key keeps no principals, because anyone could register as a broker and get them. */
  private requireAuthentication(caller: Principal): void {
    if (this.context.access.enforced) {
      if (caller !== ANONYMOUS) return;
      // An anonymous caller could otherwise give itself a credential that still works after the rollout.
      throw new GantryError("UNAUTHENTICATED", "Managing principals needs a credential, also during the rollout.", {
        hint: "Get an admin token with: gantry token bootstrap --cluster-key FILE",
      });
    }
    throw new GantryError("PERMISSION_DENIED", "This server has authentication off, so it keeps no principals.", {
      hint: "Start it with --cluster-key FILE, then run: gantry token bootstrap --cluster-key FILE",
    });
  }

  private *principalsFrom(first: string): Generator<PrincipalInfo> {
    const { records } = this.context.directory.principals;
    for (const name of namesFrom([...records.keys()].sort(), first)) yield describe(records.get(name)!);
  }
}
