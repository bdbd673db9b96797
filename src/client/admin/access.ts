import { GantryError } from "../../common/model/errors.js";
import * as wire from "../../../gen/gantry/v1/access_pb.js";
import { idOfToken } from "../../common/model/access/tokens.js";
import { pages } from "./pages.js";
import {
  checkFields,
  flag,
  integer,
  named,
  oneOf,
  type FieldRule,
  type Rules,
  text,
  uint64,
  wrongType,
} from "../../common/model/check.js";
import type { Connection } from "../connection/connection.js";
import type * as sdk from "../types.js";

const { method } = wire.Access;
const principalName = named("principal");

// These three are in the order of their protobuf enums, which start at 1.
const RIGHTS: readonly sdk.Right[] = ["inspect", "send", "consume", "admin"];
const KINDS: readonly sdk.Credential["kind"][] = ["token", "access-key", "certificate"];
const REQUIREMENTS = ["off", "optional", "required"] as const;

const RATES = ["messagesPerSecond", "bytesPerSecond"] as const;
const RULE_RULES: Rules<sdk.Rule> = { right: oneOf(...RIGHTS), topic: text, group: text, cluster: flag };
const CREDENTIAL_RULES: Rules<sdk.CredentialSettings> = {
  principal: principalName,
  note: text,
  expiresInMs: integer(1),
};

const ruleList: FieldRule = (value: unknown, field: string): void => {
  if (!Array.isArray(value)) throw wrongType(field, "an array of rules", value);
  for (const rule of value as sdk.Rule[]) {
    checkFields("a rule", rule, RULE_RULES, ["right"]);
    // The server would read an empty group as every group.
    if (rule.group === "") throw wrongType("group", "a name or a prefix", "", "Leave it out for every group.");
  }
};

function rulesToProto(rules: readonly sdk.Rule[] = []): (Omit<sdk.Rule, "right"> & { right: wire.Right })[] {
  return rules.map((rule: sdk.Rule) => ({ ...rule, right: RIGHTS.indexOf(rule.right) + 1 }));
}

function ruleFromProto({ right, topic, group, cluster }: wire.Rule): sdk.Rule {
  return { right: RIGHTS[right - 1]!, ...(cluster ? { cluster } : { topic }), ...(group && { group }) };
}

function credentialFromProto(credential: wire.Credential): sdk.Credential {
  const { id, kind, principal, createdAtMs, expiresAtMs, note, certificateName } = credential;
  const optional = {
    ...(note && { note }),
    ...(certificateName && { certificateName }),
    ...(expiresAtMs > 0n && { expiresAt: new Date(Number(expiresAtMs)) }),
  };
  return { id, kind: KINDS[kind - 1]!, principal, createdAt: new Date(Number(createdAtMs)), ...optional };
}

function principalFromProto({ name, rules, credentials, quota }: wire.Principal): sdk.Principal {
  const principal: sdk.Principal = {
    name,
    rules: rules.map(ruleFromProto),
    credentials: credentials.map(credentialFromProto),
  };
  for (const rate of RATES) if (quota?.[rate]) (principal.quota ??= {})[rate] = Number(quota[rate]);
  return principal;
}

export class GantryAccess implements sdk.Access {
  constructor(private readonly connection: Connection) {}

  async createPrincipal(
    asked: { name: string; rules?: sdk.Rule[] },
    options?: sdk.CallOptions,
  ): Promise<sdk.Principal> {
    checkFields("the principal", asked, { name: principalName, rules: ruleList }, ["name"]);
    const request = { name: asked.name, rules: rulesToProto(asked.rules) };
    const { principal } = await this.connection.call(method.createPrincipal, request, options);
    return principalFromProto(principal!);
  }

  async *listPrincipals(options?: sdk.CallOptions): AsyncIterable<sdk.Principal> {
    const listing = pages(this.connection, method.listPrincipals, {}, options);
    for await (const { principals } of listing) yield* principals.map(principalFromProto);
  }

  async describePrincipal(name: string, options?: sdk.CallOptions): Promise<sdk.Principal> {
    principalName(name, "The principal's name");
    const { principal } = await this.connection.call(method.describePrincipal, { name }, options);
    return principalFromProto(principal!);
  }

  async updatePrincipal(
    change: { name: string; grant?: sdk.Rule[]; revoke?: sdk.Rule[] },
    options?: sdk.CallOptions,
  ): Promise<sdk.Principal> {
    checkFields("the change", change, { name: principalName, grant: ruleList, revoke: ruleList }, ["name"]);
    const request = { name: change.name, grant: rulesToProto(change.grant), revoke: rulesToProto(change.revoke) };
    return principalFromProto((await this.connection.call(method.updatePrincipal, request, options)).principal!);
  }

  async setQuota(change: { name: string } & sdk.Quota, options?: sdk.CallOptions): Promise<sdk.Principal> {
    const rules = { name: principalName, messagesPerSecond: uint64, bytesPerSecond: uint64 };
    checkFields("the quota", change, rules, ["name"]);
    const [messagesPerSecond, bytesPerSecond] = RATES.map((rate) =>
      change[rate] === undefined ? undefined : BigInt(change[rate]),
    );
    const request = { name: change.name, messagesPerSecond, bytesPerSecond };
    const { principal } = await this.connection.call(method.updatePrincipal, request, options);
    return principalFromProto(principal!);
  }

  async deletePrincipal(name: string, options?: sdk.CallOptions): Promise<void> {
    principalName(name, "The principal's name");
    await this.connection.call(method.deletePrincipal, { name }, options);
  }

  async createToken(
    settings: sdk.CredentialSettings,
    options?: sdk.CallOptions,
  ): Promise<sdk.Credential & { token: string }> {
    checkFields("the token's settings", settings, CREDENTIAL_RULES, ["principal"]);
    const [credential, token] = await this.create(wire.CredentialKind.TOKEN, settings, options);
    return { ...credential, token };
  }

  async createAccessKey(
    settings: sdk.CredentialSettings,
    options?: sdk.CallOptions,
  ): Promise<sdk.Credential & { secret: string }> {
    checkFields("the access key's settings", settings, CREDENTIAL_RULES, ["principal"]);
    const [credential, secret] = await this.create(wire.CredentialKind.ACCESS_KEY, settings, options);
    return { ...credential, secret };
  }

  async addCertificate(
    settings: sdk.CredentialSettings & { certificateName: string },
    options?: sdk.CallOptions,
  ): Promise<sdk.Credential> {
    const rules = { ...CREDENTIAL_RULES, certificateName: text };
    checkFields("the certificate's settings", settings, rules, ["principal", "certificateName"]);
    return (await this.create(wire.CredentialKind.CERTIFICATE, settings, options))[0];
  }

  async revokeCredential(id: string, options?: sdk.CallOptions): Promise<sdk.Credential> {
    text(id, "The credential's id");
    // If the caller passes a token, only its id is sent.
    const request = { id: idOfToken(id) ?? id };
    const { credential } = await this.connection.call(method.revokeCredential, request, options);
    return credentialFromProto(credential!);
  }

  async listUnsecuredCallers(
    query: { withinMs?: number } = {},
    options?: sdk.CallOptions,
  ): Promise<sdk.UnsecuredReport> {
    checkFields("the query", query, { withinMs: uint64 });
    const request = { withinMs: BigInt(query.withinMs ?? 0) };
    const report = await this.connection.call(method.listUnsecuredCallers, request, options);
    return {
      tls: REQUIREMENTS[report.tls - 1]!,
      credential: REQUIREMENTS[report.credential - 1]!,
      callers: report.callers.map(({ host, lacksTls, via, open, lastSeenAtMs }) => ({
        host,
        lacks: lacksTls ? "tls" : "credential",
        via,
        open,
        lastSeenAt: new Date(Number(lastSeenAtMs)),
      })),
      since: new Date(Number(report.sinceMs)),
      overflowed: report.overflowed,
    };
  }

  async whoAmI(options?: sdk.CallOptions): Promise<{ name: string; rules: sdk.Rule[] }> {
    const { principal } = await this.connection.call(method.whoAmI, {}, options);
    const { name, rules } = principalFromProto(principal!);
    return { name, rules };
  }

  private async create(
    kind: wire.CredentialKind,
    settings: sdk.CredentialSettings,
    options: sdk.CallOptions | undefined,
  ): Promise<[sdk.Credential, string]> {
    const expiresInMs = BigInt(settings.expiresInMs ?? 0);
    const created = await this.connection.call(method.createCredential, { ...settings, kind, expiresInMs }, options);
    // A server of release 0.1.0 ignores the expiry. Adding a certificate's name again gives the credential that it has.
    if (expiresInMs > 0n && created.credential!.expiresAtMs === 0n) {
      if (created.secret !== "") await this.revokeCredential(created.credential!.id, options);
      throw new GantryError("FORMAT_UNSUPPORTED", "The server did not give the credential an expiry.", {
        hint: "Upgrade every node. If this certificate name was added before, revoke that first.",
      });
    }
    return [credentialFromProto(created.credential!), created.secret];
  }
}
