// What each setting is called and what it does. The command builds its flags from this without loading the schema.
import { DEFAULTS } from "../../common/model/limits.js";
import { ETCD, ETCD_SETTINGS } from "./etcd-settings.js";

export interface Setting {
  /** How help names its value. */
  readonly value: string;
  readonly help: string;
  /** As a user would write it. */
  readonly default?: string;
}

export const SETTINGS = {
  name: { value: "name", help: "the broker's name, which stays with its data directory" },
  data: { value: "dir", help: "where its data is stored", default: "./gantry-data" },
  listen: { value: "host:port", help: "the address to take calls on; port 0 picks one", default: DEFAULTS.address },
  http: {
    value: "host:port",
    help: "the address of the console, /metrics and probes; auto is the port after --listen, and off is none",
    default: "auto",
  },
  httpHosts: { value: "names", help: "more host names that browsers may reach the console by, with commas" },
  nameserver: { value: "host:port,…", help: "the name servers to register with" },
  ...ETCD_SETTINGS,
  advertise: { value: "host:port", help: "the address that clients and brokers are told to use, if it is another" },
  zone: { value: "name", help: "where it runs, such as a rack; a shard's copies are spread over zones" },
  replicas: { value: "n|all", help: "how many copies a shard has once there are enough brokers; 3 unless given" },
  rocketmq: { value: "host:port", help: "opens a gateway for RocketMQ 5's gRPC clients on this address" },
  rocketmqIgnoreNamespaces: { value: "names", help: "RocketMQ namespaces whose topics get no prefix, with commas" },
  segmentSize: { value: "size", help: "the size of each file of the log", default: "16MiB" },
  shards: { value: "n", help: "how many logs a new data directory spreads its queues over" },
  autoCreateTopics: { value: "true|false", help: "create a topic on its first use", default: "true" },
  clusterKey: {
    value: "file",
    help: "turns authentication on, with the key that all nodes share; see gantry token bootstrap",
  },
  tlsDir: { value: "dir", help: "turns TLS on, with the files that gantry tls init writes" },
  tlsCert: { value: "file", help: "turns TLS on, with this certificate (PEM)" },
  tlsKey: { value: "file", help: "the certificate's private key (PEM)" },
  tlsCa: { value: "file", help: "the authority that signs the certificates of clients and other nodes (PEM)" },
  tlsRequireClientCert: { value: "true|false", help: "turn away clients without a certificate" },
  insecure: { value: "true|false", help: "listen beyond this machine with authentication off" },
  allowPlaintext: { value: "true|false", help: "let tokens, keys and passwords leave this machine without TLS" },
  logLevel: { value: "level", help: "debug, info, warn, error or silent", default: "info" },
  logFormat: { value: "format", help: "text, json, or auto: text on a terminal", default: "auto" },
} as const satisfies Record<string, Setting>;

export type SettingName = keyof typeof SETTINGS;

export const SHARDS_MAX = 64;

/** A multiple of 8 KiB, from 64 KiB to 1 GiB. */
export function isSegmentSize(bytes: number): boolean {
  return bytes % 2 ** 13 === 0 && bytes >= 2 ** 16 && bytes <= 2 ** 30;
}

export const SECURITY_FILES = ["clusterKey", "tlsDir", "tlsCert", "tlsKey", "tlsCa"] as const;
export const SECURITY = [...SECURITY_FILES, "tlsRequireClientCert", "insecure", "allowPlaintext"] as const;
const GATEWAY = ["rocketmq", "rocketmqIgnoreNamespaces"] as const;
const COMMON = ["http", "httpHosts", ...SECURITY, "autoCreateTopics", "logLevel", "logFormat"] as const;

/** The settings of each server command. */
export const COMMAND_SETTINGS = {
  serve: ["data", "listen", "advertise", "zone", ...GATEWAY, "segmentSize", "shards", "replicas", ...COMMON],
  nameserver: ["data", ...ETCD, "listen", "advertise", "replicas", ...COMMON],
  move: ["data", ...ETCD, "allowPlaintext"],
  broker: ["name", "data", "nameserver", "listen", "advertise", "zone", ...GATEWAY, "segmentSize", ...COMMON],
} as const satisfies Record<string, readonly SettingName[]>;

export type ServerCommand = keyof typeof COMMAND_SETTINGS;

/** Where a command departs from a setting's own default. Undefined means that it must be given. */
const COMMAND_DEFAULTS: Record<ServerCommand, Partial<Record<SettingName, string | undefined>>> = {
  serve: {},
  move: {},
  nameserver: { data: undefined, autoCreateTopics: "false" },
  broker: { data: undefined, listen: undefined, autoCreateTopics: "false" },
};

export function defaultOf(command: ServerCommand, name: SettingName): string | undefined {
  return name in COMMAND_DEFAULTS[command] ? COMMAND_DEFAULTS[command][name] : (SETTINGS[name] as Setting).default;
}

export function flagOf(name: string): string {
  return `--${name.replace(/[A-Z]/g, "-$&").toLowerCase()}`;
}

export function variableOf(name: string): string {
  return `GANTRY_${name.replace(/[A-Z]/g, "_$&").toUpperCase()}`;
}
