// The folder that `gantry tls init` writes and `--tls-dir` reads: a private authority, and certificates that it signed.
import { X509Certificate } from "node:crypto";
import { existsSync } from "node:fs";
import { mkdir, rename, rm, writeFile } from "node:fs/promises";
import { isIP } from "node:net";
import { join } from "node:path";
import { domainToASCII } from "node:url";
import { invalid } from "../../common/model/check.js";
import { quote } from "../../common/model/errors.js";
import { CERTIFICATE_DAYS, createAuthority, issueCertificate, type KeyPair } from "../../common/rpc/certificates.js";
import { parseCertificates } from "../../common/rpc/server/tls/server-tls.js";
import { readKeyFile } from "../../common/rpc/server/tls/watched-files.js";
import { quotePath } from "../../engine/log/disk/storage-errors.js";

const AUTHORITY = "ca";
/** Every certificate has them, for probes, port mappings and commands on the node itself. */
const LOOPBACK_HOSTS = ["localhost", "127.0.0.1", "::1"];
/** Clients take a wildcard only as the first of three or more labels. */
const HOST_NAME = /^(\*\.(?=.+\..))?[\w-]{1,63}(\.[\w-]{1,63})*$/;

export interface CertificateRequest {
  readonly hosts: readonly string[];
  /** Names the files, and is the certificate's common name. Default "node". */
  readonly name?: string | undefined;
  readonly days?: number | undefined;
  /** Replaces the certificate of this name, if there is one. */
  readonly renew?: boolean | undefined;
}

export interface WrittenCertificate {
  readonly ca: string;
  readonly caKey: string;
  readonly cert: string;
  readonly key: string;
  readonly hosts: readonly string[];
  readonly expiresAt: Date;
  readonly newAuthority: boolean;
}

function pathsOf(directory: string, name: string): KeyPair {
  return { cert: join(directory, `${name}.pem`), key: join(directory, `${name}.key`) };
}

/** The files that a node uses. The authority's key is not among them. */
export function nodeFiles(directory: string): { cert: string; key: string; ca: string } {
  return { ...pathsOf(directory, "node"), ca: pathsOf(directory, AUTHORITY).cert };
}

function parseHost(text: string): string {
  const bare = text.trim().replace(/^\[(.*)\]$|\.$/, "$1");
  if (isIP(bare) !== 0 && !bare.includes("%")) return bare;
  const name = /[/\\?#]/.test(bare) ? "" : domainToASCII(bare);
  if (HOST_NAME.test(name) && name.length <= 253 && isIP(name) === 0) return name;
  throw invalid(
    `${quote(text)} is not a host name or an IP address.`,
    "Write it with no scheme or port, such as broker-a, 10.0.0.1 or *.gantry.example.com.",
  );
}

async function writePair(paths: KeyPair, pair: KeyPair, replace: boolean): Promise<void> {
  for (const [part, mode] of [
    ["key", 0o600],
    ["cert", 0o644],
  ] as const) {
    // A running server reads these files, so they are replaced atomically.
    const path = replace ? `${paths[part]}.new` : paths[part];
    if (replace) await rm(path, { force: true });
    await writeFile(path, pair[part], { flag: "wx", mode, flush: true });
    if (replace) await rename(path, paths[part]);
  }
}

/** The authority's file may list others too, while one takes over from another. */
async function issueWithStored(paths: KeyPair, issue: (authorityKey: string) => KeyPair): Promise<KeyPair> {
  const hint = "Use the folder in which gantry tls init made the authority, or a new folder for a new authority.";
  const missing = [paths.cert, paths.key].find((path) => !existsSync(path));
  if (missing) throw invalid(`The authority's ${quotePath(missing)} is missing.`, hint);
  const file = { flag: "The authority", path: paths.cert };
  const authorities = parseCertificates(file, await readKeyFile(file));
  const key = await readKeyFile({ ...file, path: paths.key });
  try {
    const pair = issue(key);
    const issued = new X509Certificate(pair.cert);
    if (authorities.some((one) => issued.checkIssued(one) && issued.verify(one.publicKey))) return pair;
  } catch {
    // The file is not a key, and the error below fits that too.
  }
  throw invalid(`${quotePath(paths.cert)} and its key are not an authority that gantry tls init made.`, hint);
}

/** Makes the authority too, if the folder has none. It never replaces an authority. */
export async function writeCertificate(directory: string, request: CertificateRequest): Promise<WrittenCertificate> {
  const { name = "node", days = CERTIFICATE_DAYS, renew = false } = request;
  if (!/^\w[\w.-]{0,63}$/.test(name) || name.toLowerCase() === AUTHORITY) {
    throw invalid(
      `${quote(name)} cannot name a certificate.`,
      'Use 1 to 64 letters, digits, ".", "_" or "-", but not "ca".',
    );
  }
  const hosts = [...new Set([...request.hosts.map(parseHost), ...LOOPBACK_HOSTS])];
  const [authority, own] = [pathsOf(directory, AUTHORITY), pathsOf(directory, name)];
  const taken = [own.cert, own.key].find((path) => existsSync(path));
  if (taken && !renew) {
    const hint = "Nothing was changed. Replace it with --renew, or add another certificate with --name NAME.";
    throw invalid(`${quotePath(taken)} exists already.`, hint);
  }
  // Clients that trust the certificate being renewed would not trust a new authority.
  const newAuthority = !renew && !existsSync(authority.cert) && !existsSync(authority.key);
  const created = newAuthority ? createAuthority() : undefined;
  const issue = (authorityKey: string): KeyPair => issueCertificate(authorityKey, name, hosts, days);
  const pair = created ? issue(created.key) : await issueWithStored(authority, issue);
  try {
    await mkdir(directory, { recursive: true, mode: 0o700 });
    if (created) await writePair(authority, created, false);
    await writePair(own, pair, renew);
  } catch (caught) {
    const { code } = caught as NodeJS.ErrnoException;
    throw invalid(`Cannot write to ${quotePath(directory)} (${code}).`, "Name a folder that this user may write to.");
  }
  const expiresAt = new Date(new X509Certificate(pair.cert).validTo);
  return { ca: authority.cert, caKey: authority.key, ...own, hosts, expiresAt, newAuthority };
}
