/** Makes X.509 certificates (RFC 5280). Node can read them but not make one, and this takes only a few DER values. */
import {
  createHash,
  createPrivateKey,
  createPublicKey,
  generateKeyPairSync,
  type KeyObject,
  randomBytes,
  sign,
  X509Certificate,
} from "node:crypto";
import { isIP } from "node:net";

/** In PEM form. */
export interface KeyPair {
  readonly cert: string;
  readonly key: string;
}

const TAG = {
  boolean: 0x01,
  integer: 0x02,
  bits: 0x03,
  bytes: 0x04,
  oid: 0x06,
  text: 0x0c,
  utcTime: 0x17,
  time: 0x18,
  list: 0x30,
  set: 0x31,
  keyId: 0x80,
  dnsName: 0x82,
  ipAddress: 0x87,
  version: 0xa0,
  extensions: 0xa3,
};

const OID = {
  commonName: "550403",
  ecdsaWithSha256: "2a8648ce3d040302",
  subjectKeyId: "551d0e",
  keyUsage: "551d0f",
  alternativeNames: "551d11",
  basicConstraints: "551d13",
  authorityKeyId: "551d23",
  extendedKeyUsage: "551d25",
  serverAuth: "2b06010505070301",
  clientAuth: "2b06010505070302",
};

/** A bit string starts with the count of its unused bits. */
const KEY_USAGE = { digitalSignature: [7, 0x80], certificateSigning: [2, 0x04] };
const DAY_MS = 86_400_000;
/** The default and the most. A certificate that runs out stops a cluster, and its key is easily replaced sooner. */
export const CERTIFICATE_DAYS: number = 3650;
const AUTHORITY_DAYS = 2 * CERTIFICATE_DAYS;
const TRUE = der(TAG.boolean, [0xff]);

function der(tag: number, ...parts: (Buffer | number[])[]): Buffer {
  const body = Buffer.concat(parts.map((part) => Buffer.from(part)));
  const size = body.length;
  const digits = [size >> 16, (size >> 8) & 0xff, size & 0xff].slice(size > 0xffff ? 0 : size > 0xff ? 1 : 2);
  return Buffer.concat([Buffer.from(size < 0x80 ? [tag, size] : [tag, 0x80 + digits.length, ...digits]), body]);
}

function oid(name: keyof typeof OID): Buffer {
  return der(TAG.oid, Buffer.from(OID[name], "hex"));
}

function extension(name: keyof typeof OID, value: Buffer, critical: boolean = false): Buffer {
  return der(TAG.list, oid(name), critical ? TRUE : [], der(TAG.bytes, value));
}

function distinguishedName(commonName: string): Buffer {
  return der(TAG.list, der(TAG.set, der(TAG.list, oid("commonName"), der(TAG.text, Buffer.from(commonName)))));
}

/** Years before 2050 must be written with two digits. */
function time(atMs: number): Buffer {
  const text = new Date(atMs).toISOString().replace(/[-:T]|\.\d+/g, "");
  return text < "2050" ? der(TAG.utcTime, Buffer.from(text.slice(2))) : der(TAG.time, Buffer.from(text));
}

function ipv6Bytes(address: string): Buffer {
  // A URL spells every address in groups of hex digits, also one that ends in IPv4's notation.
  const halves = new URL(`http://[${address}]`).hostname.slice(1, -1).split("::");
  const [head = "", tail = ""] = halves.map((half) => half.replace(/(\w+):?/g, (_, group) => group.padStart(4, "0")));
  return Buffer.from(head + tail.padStart(32 - head.length, "0"), "hex");
}

function alternativeName(host: string): Buffer {
  if (isIP(host) === 0) return der(TAG.dnsName, Buffer.from(host));
  return der(TAG.ipAddress, isIP(host) === 4 ? host.split(".").map(Number) : ipv6Bytes(host));
}

function publicKeyInfo(privateKey: KeyObject): Buffer {
  return createPublicKey(privateKey).export({ type: "spki", format: "der" });
}

function keyId(privateKey: KeyObject): Buffer {
  return createHash("sha256").update(publicKeyInfo(privateKey)).digest().subarray(0, 20);
}

/** The name follows from the key, so the key is all that issuing needs, and no two authorities share a name. */
function authorityName(privateKey: KeyObject): string {
  return `Gantry authority ${keyId(privateKey).toString("hex", 0, 8)}`;
}

function newKey(): KeyObject {
  return generateKeyPairSync("ec", { namedCurve: "P-256" }).privateKey;
}

function certify(name: string, key: KeyObject, issuerKey: KeyObject, days: number, extensions: Buffer[]): KeyPair {
  const algorithm = der(TAG.list, oid("ecdsaWithSha256"));
  const keyIds = [
    extension("subjectKeyId", der(TAG.bytes, keyId(key))),
    extension("authorityKeyId", der(TAG.list, der(TAG.keyId, keyId(issuerKey)))),
  ];
  const signed = der(
    TAG.list,
    der(TAG.version, der(TAG.integer, [2])),
    der(TAG.integer, [1], randomBytes(15)),
    algorithm,
    distinguishedName(authorityName(issuerKey)),
    // Valid from yesterday, for machines whose clocks are behind.
    der(TAG.list, time(Date.now() - DAY_MS), time(Date.now() + days * DAY_MS)),
    distinguishedName(name),
    publicKeyInfo(key),
    der(TAG.extensions, der(TAG.list, ...extensions, ...keyIds)),
  );
  const signature = der(TAG.bits, [0], sign("sha256", signed, issuerKey));
  return {
    cert: new X509Certificate(der(TAG.list, signed, algorithm, signature)).toString(),
    key: key.export({ type: "pkcs8", format: "pem" }).toString(),
  };
}

/** A new authority, which can sign certificates but no further authorities. */
export function createAuthority(): KeyPair {
  const key = newKey();
  return certify(authorityName(key), key, key, AUTHORITY_DAYS, [
    extension("basicConstraints", der(TAG.list, TRUE, der(TAG.integer, [0])), true),
    extension("keyUsage", der(TAG.bits, KEY_USAGE.certificateSigning), true),
  ]);
}

/** A new key and its certificate, good for a server and for a client. `authorityKey` is from `createAuthority`. */
export function issueCertificate(authorityKey: string, name: string, hosts: readonly string[], days: number): KeyPair {
  return certify(name, newKey(), createPrivateKey(authorityKey), days, [
    extension("basicConstraints", der(TAG.list), true),
    extension("keyUsage", der(TAG.bits, KEY_USAGE.digitalSignature), true),
    extension("extendedKeyUsage", der(TAG.list, oid("serverAuth"), oid("clientAuth"))),
    extension("alternativeNames", der(TAG.list, ...hosts.map(alternativeName))),
  ]);
}
