// The settings that say which etcd a cluster's metadata is in, and how to reach it.
import { badValue, parseAddress } from "./config-values.js";

export const DEFAULT_ETCD_PREFIX = "/gantry";

export const ETCD_SETTINGS = {
  etcd: { value: "host:port,…", help: "the members of the etcd that holds the metadata" },
  etcdPrefix: { value: "path", help: `where in etcd the cluster's keys are; ${DEFAULT_ETCD_PREFIX} unless given` },
  etcdUser: { value: "name", help: "the user to log in to etcd as" },
  etcdPasswordFile: { value: "file", help: "holds that user's password; or set GANTRY_ETCD_PASSWORD" },
  etcdCa: { value: "file", help: "turns TLS to etcd on, and trusts this authority (PEM)" },
  etcdCert: { value: "file", help: "the client certificate to show to etcd (PEM)" },
  etcdKey: { value: "file", help: "that certificate's private key (PEM)" },
} as const;

export const ETCD_FILES = ["etcdPasswordFile", "etcdCa", "etcdCert", "etcdKey"] as const;
export const ETCD = ["etcd", "etcdPrefix", "etcdUser", ...ETCD_FILES] as const;

export type EtcdSettings = { readonly etcd: readonly string[]; readonly allowPlaintext?: boolean | undefined } & {
  readonly [Name in Exclude<(typeof ETCD)[number], "etcd"> | "etcdPassword" | "clusterKey"]?: string | undefined;
};

/** Takes URLs too, as etcd's own tools print them. */
export function parseEtcdEndpoints(text: string): string[] {
  return text.split(",").map((one: string): string => {
    if (one.includes("@")) throw badValue("…@…", "holds a password", "Use --etcd-user and --etcd-password-file.");
    const [, scheme = "", address = ""] = /^(https?:\/\/)?(.*?)\/?$/is.exec(one.trim())!;
    return scheme.toLowerCase() + parseAddress(address);
  });
}

export function parseEtcdPrefix(text: string): string {
  const prefix = text.trim().replace(/\/+$/, "");
  if (/^[!-~]{1,200}$/.test(prefix)) return prefix;
  throw badValue(text, "is not a key prefix", "Use 1 to 200 ASCII characters and no space, such as /gantry/staging.");
}

/** Undefined without --etcd. The password is never a flag, since anyone may list a machine's command lines. */
export function etcdSettingsOf(
  config: Omit<EtcdSettings, "etcd"> & { readonly etcd?: readonly string[] | undefined },
  environment: Readonly<Record<string, string | undefined>>,
): EtcdSettings | undefined {
  return config.etcd && { ...config, etcd: config.etcd, etcdPassword: environment.GANTRY_ETCD_PASSWORD || undefined };
}
