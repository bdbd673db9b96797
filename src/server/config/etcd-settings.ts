// The settings that say which etcd holds a cluster's metadata, and how to reach it.
import { type Options, SETTING_NAMES, type SettingName } from "./config-settings.js";

export const ETCD_SETTING_NAMES: readonly SettingName[] = SETTING_NAMES.filter((name) => name.startsWith("etcd"));

type EtcdOptions = Options<Extract<SettingName, `etcd${string}`> | "allowPlaintext" | "clusterKey">;

export type EtcdSettings = EtcdOptions & { etcd: readonly string[]; etcdPassword?: string | undefined };

/** Undefined without --etcd. The password is never a flag, since anyone may list a machine's command lines. */
export function etcdSettingsOf(
  config: EtcdOptions,
  environment: Readonly<Record<string, string | undefined>>,
): EtcdSettings | undefined {
  return config.etcd && { ...config, etcd: config.etcd, etcdPassword: environment.GANTRY_ETCD_PASSWORD || undefined };
}
