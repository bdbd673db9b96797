/** Makes credentials, and finds the one that a caller has presented. */
import { createHash, randomBytes, timingSafeEqual } from "node:crypto";
import type { PeerCertificate } from "node:tls";
import { create } from "@bufbuild/protobuf";
import {
  type CredentialRecord,
  CredentialRecordSchema,
  type PrincipalRecord,
} from "../../../../gen/gantry/store/v1/principals_pb.js";
import { type CreateCredentialRequest, type Credential, CredentialKind } from "../../../../gen/gantry/v1/access_pb.js";
import { randomId } from "../../../common/model/ids.js";
import { idOfToken } from "../../../common/model/access/tokens.js";

const SECRET_BYTES = 24;

/** A slow hash would add nothing: the secrets are random, and too long to guess. */
export function hashSecret(secret: string): Buffer {
  return createHash("sha256").update(secret).digest();
}

export function isSameHash(a: Uint8Array, b: Uint8Array): boolean {
  return a.length === b.length && timingSafeEqual(a, b);
}

export function newCredential(
  { principal, kind, note, certificateName, expiresInMs }: CreateCredentialRequest,
  nowMs: number,
): { record: CredentialRecord; secret: string } {
  const id = randomId();
  const createdAtMs = BigInt(Math.floor(nowMs));
  const expiresAtMs = expiresInMs && createdAtMs + expiresInMs;
  const credential = { id, principal, kind, note, certificateName, createdAtMs, expiresAtMs };
  const record = create(CredentialRecordSchema, { credential });
  if (kind === CredentialKind.CERTIFICATE) return { record, secret: "" };
  const secret = randomBytes(SECRET_BYTES).toString("hex");
  if (kind === CredentialKind.ACCESS_KEY) return { record: { ...record, secret }, secret };
  const token = `gantry_${id}_${secret}`;
  return { record: { ...record, tokenHash: hashSecret(token) }, secret: token };
}

/** Node quotes an alternative name that has a comma in it, and escapes the comma, so no name can pose as two. */
export function namesOfCertificate({ subject, subjectaltname = "" }: PeerCertificate): string[] {
  const alternatives = subjectaltname
    .split(", ")
    .flatMap((entry) => /^(?:DNS|URI|email):([^"]+)$/.exec(entry)?.[1] ?? []);
  return [...new Set([...[subject?.CN ?? []].flat(), ...alternatives])];
}

/** The credentials that expire, or have expired. The earliest comes first. */
export function expiring(principals: ReadonlyMap<string, PrincipalRecord>): Credential[] {
  return [...principals.values()]
    .flatMap(({ credentials }) => credentials.flatMap(({ credential }) => (credential!.expiresAtMs ? credential! : [])))
    .sort((a: Credential, b: Credential): number => Number(a.expiresAtMs - b.expiresAtMs));
}

/** All principals' credentials, as of one moment. */
export class CredentialIndex {
  readonly byId: Map<string, CredentialRecord> = new Map();
  private readonly byCertificateName: Map<string, CredentialRecord[]> = new Map();

  constructor(principals: Iterable<PrincipalRecord>) {
    for (const { credentials } of principals) {
      for (const record of credentials) {
        const { id, kind, certificateName } = record.credential!;
        this.byId.set(id, record);
        if (kind !== CredentialKind.CERTIFICATE) continue;
        this.byCertificateName.set(certificateName, [...this.ofCertificateName(certificateName), record]);
      }
    }
  }

  ofToken(token: string): CredentialRecord | undefined {
    const record = this.byId.get(idOfToken(token) ?? "");
    return record && isSameHash(record.tokenHash, hashSecret(token)) ? record : undefined;
  }

  /** There are several only if two nodes added the name at the same moment. */
  ofCertificateName(name: string): CredentialRecord[] {
    return this.byCertificateName.get(name) ?? [];
  }
}
