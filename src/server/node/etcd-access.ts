// From the etcd settings to a connection. Loaded only by the commands that are given --etcd.
import { createSecureContext } from "node:tls";
import { X509Certificate } from "node:crypto";
import type { Clock } from "../../common/util/clock.js";
import { invalid } from "../../common/model/check.js";
import type { Store } from "../../cluster/nameserver/store/store.js";
import { type EtcdAccess, EtcdClient } from "../../cluster/nameserver/etcd/etcd-client.js";
import { EtcdElection } from "../../cluster/nameserver/etcd/etcd-election.js";
import { checkCarriesSecrets } from "../../common/rpc/plaintext.js";
import { readKeyFile } from "../../common/rpc/server/tls/watched-files.js";
import { quotePath } from "../../engine/log/disk/storage-errors.js";
import { DEFAULT_ETCD_PREFIX } from "../config/config-settings.js";
import type { EtcdSettings } from "../config/etcd-settings.js";

async function readLogin({
  etcdUser: user,
  etcdPasswordFile,
  etcdPassword,
}: EtcdSettings): Promise<EtcdAccess["login"]> {
  const hint = "Give --etcd-user, and its password in --etcd-password-file or GANTRY_ETCD_PASSWORD.";
  let password = etcdPassword;
  if (etcdPasswordFile !== undefined) {
    password = await readKeyFile({ flag: "--etcd-password-file", path: etcdPasswordFile });
    if (password === "" || password.includes("\n"))
      throw invalid(
        `${quotePath(etcdPasswordFile)} must hold one line.`,
        "Put etcd's password in it, and nothing else.",
      );
  }
  if (user !== undefined && password !== undefined) return { user, password };
  if (user === undefined && password === undefined) return undefined;
  throw invalid(user === undefined ? "etcd's password is given without a user." : "etcd's user has no password.", hint);
}

async function readTls({ etcd, etcdCa, etcdCert, etcdKey }: EtcdSettings): Promise<EtcdAccess["tls"]> {
  if (!etcd.some((one: string): boolean => one.startsWith("https://")) && !(etcdCa ?? etcdCert ?? etcdKey))
    return undefined;
  if (etcd.some((one: string): boolean => one.startsWith("http://")))
    throw invalid("--etcd has an http:// address, though TLS is asked for.", "Write https://, or HOST:PORT alone.");
  if (!etcdCert !== !etcdKey) throw invalid("--etcd-cert and --etcd-key go together.", "Give both, or neither.");
  const read = async (flag: string, path: string | undefined): Promise<Buffer | undefined> =>
    path === undefined ? undefined : Buffer.from(await readKeyFile({ flag, path }));
  const ca = await read("--etcd-ca", etcdCa);
  const cert = await read("--etcd-cert", etcdCert);
  const key = await read("--etcd-key", etcdKey);
  let flags = "--etcd-ca";
  try {
    if (ca) new X509Certificate(ca);
    flags = "--etcd-cert and --etcd-key";
    return { context: createSecureContext({ ca, cert, key }) };
  } catch (caught) {
    const hint = "Give certificates in PEM, and the certificate's own key, without a passphrase.";
    throw invalid(`Cannot use ${flags}: ${(caught as Error).message}.`, hint);
  }
}

/** Throws if `secret` would cross the network to etcd without TLS. */
async function checkEtcdCarries(settings: EtcdSettings, secret: string): Promise<void> {
  const transport = { tls: await readTls(settings), allowPlaintext: settings.allowPlaintext };
  const remedy = "Give etcd TLS, and name its authority with --etcd-ca.";
  for (const address of endpointsOf(settings)) checkCarriesSecrets(address, transport, secret, remedy);
}

/** Call it before principals are written to etcd or read from it. */
export function checkEtcdCarriesPrincipals(settings: EtcdSettings): Promise<void> {
  return checkEtcdCarries(settings, "The metadata, with the secrets of access keys,");
}

function endpointsOf({ etcd }: EtcdSettings): string[] {
  return etcd.map((one: string): string => one.replace(/^https?:\/\//, ""));
}

/** `address` is that of a name server. Without one, the election is seized. */
export async function openElection(
  settings: EtcdSettings,
  address: string | undefined,
  clock: Clock,
): Promise<EtcdElection> {
  const [tls, login] = [await readTls(settings), await readLogin(settings)];
  if (login) await checkEtcdCarries(settings, "etcd's password");
  if (settings.clusterKey !== undefined) await checkEtcdCarriesPrincipals(settings);
  const etcd = new EtcdClient({ endpoints: endpointsOf(settings), tls, login });
  return new EtcdElection({ etcd, prefix: settings.etcdPrefix ?? DEFAULT_ETCD_PREFIX, address, clock });
}

/** Deposes the active name server, if there is one, and keeps the store until `release`. */
export async function seizeEtcdStore(
  settings: EtcdSettings,
  clock: Clock,
): Promise<{ store: Store; release: () => Promise<void> }> {
  const election = await openElection(settings, undefined, clock);
  const release = (): Promise<void> => election.close();
  try {
    const store = await new Promise<Store>((elected, failed): void =>
      election.start({ elected, failed, deposed: (): void => undefined, members: (): void => undefined }),
    );
    return { store, release };
  } catch (caught) {
    await release();
    throw caught;
  }
}
