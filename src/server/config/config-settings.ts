/**
 * The one table of server settings. The keys of the config file, the flags and their help, the GANTRY_ variables, the
 * options of `startServer`, and the types that the server's code reads all follow from it. To add a setting, add a row
 * here and read it where it takes effect.
 */
import { DEFAULTS } from "../../common/model/limits.js";
import * as types from "./setting-types.js";

/** `move` is `gantry metadata move`. */
export type ServerCommand = "serve" | "nameserver" | "broker" | "move";

export type SettingTaker = ServerCommand | "startServer";

interface Row {
  readonly help: string;
  /** The commands' default, as a user would write it. */
  readonly default?: string;
  /** Where a command has another default. With null, that command needs the setting to be given. */
  readonly defaultIn?: { readonly [Command in ServerCommand]?: string | null };
  /** It has no default, and must be given. */
  readonly required?: true;
  /**
   * A blank value counts as unset. A template with a missing value leaves a blank, so this is only for settings whose
   * default cannot open the wrong directory, join the wrong cluster or turn a protection off.
   */
  readonly mayBeBlank?: true;
  /** Its name in the options of `startServer` and of the server's code, where that is not the setting's name. */
  readonly option?: string;
}

export type ServerSetting = Row &
  (
    | { readonly type: types.SettingType<unknown>; readonly takenBy: readonly ServerCommand[] }
    | { readonly type: types.OptionType<unknown>; readonly takenBy: readonly SettingTaker[] }
  );

export const DEFAULT_ETCD_PREFIX = "/gantry";

const COMMANDS = ["serve", "nameserver", "broker"] as const;
const SERVERS = [...COMMANDS, "startServer"] as const;
const BROKERS = ["serve", "broker", "startServer"] as const;
const ETCD_CLIENTS = ["nameserver", "move"] as const;

/** In the order of the help. A row's comment is what an editor shows for that option of `startServer`. */
export const SETTINGS = {
  name: {
    type: types.BROKER_NAME,
    takenBy: ["broker"],
    help: "the broker's name, which stays with its data directory",
    required: true,
  },
  /** Where messages are stored. Default: a temporary directory, which `close` removes. */
  data: {
    type: types.DIRECTORY,
    takenBy: [...SERVERS, "move"],
    help: "where its data is stored",
    default: "./gantry-data",
    defaultIn: { nameserver: null, broker: null },
  },
  nameserver: {
    type: types.listOf("host:port,…", types.PEER_ADDRESS),
    takenBy: ["broker"],
    help: "the name servers to register with",
    required: true,
    option: "nameServers",
  },

  etcd: {
    type: types.listOf("host:port,…", types.ETCD_ENDPOINT),
    takenBy: ETCD_CLIENTS,
    help: "the members of the etcd that holds the metadata",
  },
  etcdPrefix: {
    type: types.ETCD_PREFIX,
    takenBy: ETCD_CLIENTS,
    help: `where in etcd the cluster's keys are; ${DEFAULT_ETCD_PREFIX} unless given`,
  },
  etcdUser: { type: types.NAME, takenBy: ETCD_CLIENTS, help: "the user to log in to etcd as" },
  etcdPasswordFile: {
    type: types.FILE,
    takenBy: ETCD_CLIENTS,
    help: "holds that user's password; or set GANTRY_ETCD_PASSWORD",
  },
  etcdCa: { type: types.FILE, takenBy: ETCD_CLIENTS, help: "turns TLS to etcd on, and trusts this authority (PEM)" },
  etcdCert: { type: types.FILE, takenBy: ETCD_CLIENTS, help: "the client certificate to show to etcd (PEM)" },
  etcdKey: { type: types.FILE, takenBy: ETCD_CLIENTS, help: "that certificate's private key (PEM)" },

  /** HOST:PORT. Default: a free port on 127.0.0.1. */
  listen: {
    type: types.LISTEN_ADDRESS,
    takenBy: SERVERS,
    help: "the address to take calls on; port 0 picks one",
    default: DEFAULTS.address,
    defaultIn: { broker: null },
    mayBeBlank: true,
  },
  /** The HOST:PORT that clients are told to use. Default: whichever address they reached the server by. */
  advertise: {
    type: types.ADVERTISED_ADDRESS,
    takenBy: SERVERS,
    help: "the address that clients and brokers are told to use, if it is another",
    mayBeBlank: true,
  },
  zone: {
    type: types.ZONE,
    takenBy: ["serve", "broker"],
    help: "where it runs, such as a rack; a shard's replicas are spread over zones",
  },
  /** HOST:PORT for RocketMQ's gRPC clients; port 0 picks one. Default: no gateway. */
  rocketmq: {
    type: types.LISTEN_ADDRESS,
    takenBy: BROKERS,
    help: "opens a gateway for RocketMQ 5's gRPC clients on this address",
    mayBeBlank: true,
  },
  /** HOST:PORT that RocketMQ's classic clients take for their name server; port 0 picks one. Default: none. */
  rocketmqRemoting: {
    type: types.LISTEN_ADDRESS,
    takenBy: BROKERS,
    help: "opens a name server and broker for RocketMQ's classic clients on this address",
    mayBeBlank: true,
  },
  /** The HOST:PORT that those clients are told to use. Default: the address at which each reached the server. */
  rocketmqRemotingAdvertise: {
    type: types.ADVERTISED_ADDRESS,
    takenBy: BROKERS,
    help: "the address that those clients are told to use, behind a port mapping or a load balancer",
    mayBeBlank: true,
  },
  /** RocketMQ namespaces whose topics keep their plain names. Default: "orders" in "shop" is "shop.orders". */
  rocketmqIgnoreNamespaces: {
    type: types.NAMES,
    takenBy: BROKERS,
    help: "RocketMQ namespaces whose topics get no prefix, with commas",
  },
  segmentSize: {
    type: types.SEGMENT_SIZE,
    takenBy: BROKERS,
    help: "the size of each file of the log",
    default: "16MiB",
    mayBeBlank: true,
    option: "segmentBytes",
  },
  /** How many logs a new data directory spreads its queues over. Default 1. */
  shards: {
    type: types.integer(1, 64),
    takenBy: ["serve", "startServer"],
    help: "how many logs a new data directory spreads its queues over",
    mayBeBlank: true,
  },
  cores: {
    type: types.CORE_COUNT,
    takenBy: ["serve", "broker"],
    help: "how many cores to spread shards and connections over, with a worker process for each; 1 unless given",
    mayBeBlank: true,
  },
  replicas: {
    type: types.REPLICA_COUNT,
    takenBy: ["serve", "nameserver"],
    help: "how many replicas a shard has once there are enough brokers; 3 unless given",
  },
  /** HOST:PORT for the console, /metrics and probes; port 0 picks one. Default: no HTTP port. */
  http: {
    type: types.HTTP_ADDRESS,
    takenBy: SERVERS,
    help: "the address of the console, /metrics and probes; auto is the port after --listen, and off is none",
    default: "auto",
  },
  httpHosts: {
    type: types.listOf("names", types.HOST_NAME),
    takenBy: COMMANDS,
    help: "more host names that browsers may reach the console by, with commas",
    mayBeBlank: true,
  },
  /** The other sites whose pages may call the API on the HTTP port, such as "https://shop.example.com". Default: none. */
  httpOrigins: {
    type: types.ORIGINS,
    takenBy: SERVERS,
    help: "the origins whose pages may call the API on the HTTP port, with commas; none unless given",
    mayBeBlank: true,
  },

  /** The file that holds the cluster key. Turns authentication on. It is made if it is absent. */
  clusterKey: {
    type: types.FILE,
    takenBy: SERVERS,
    help: "turns authentication on, with the key that all nodes share; see gantry token bootstrap",
  },
  /** A folder as `gantry tls init` writes it, in place of `tlsCert`, `tlsKey` and `tlsCa`. It is made if it is absent. */
  tlsDir: { type: types.DIRECTORY, takenBy: SERVERS, help: "turns TLS on, with the files that gantry tls init writes" },
  /** A PEM file with the server's certificate, then any intermediates. Turns TLS on, for every listener. */
  tlsCert: { type: types.FILE, takenBy: SERVERS, help: "turns TLS on, with this certificate (PEM)" },
  tlsKey: { type: types.FILE, takenBy: SERVERS, help: "the certificate's private key (PEM)" },
  tlsCa: {
    type: types.FILE,
    takenBy: SERVERS,
    help: "the authority that signs the certificates of clients and other nodes (PEM)",
  },
  /** Rejects clients that show no certificate signed by `tlsCa`. Default false. */
  tlsRequireClientCert: { type: types.SWITCH, takenBy: SERVERS, help: "reject clients without a certificate" },
  /** A step of turning TLS on in a running cluster. Ports take plaintext too. With "accept", nodes are dialled without TLS. */
  tlsRollout: {
    type: types.oneOf("accept|present", ["accept", "present"]),
    takenBy: SERVERS,
    help: "while TLS is being turned on: take plaintext too; accept also dials in plaintext",
  },
  /**
   * A step of turning authentication on in a running cluster. Callers without a credential may do all but manage
   * principals. With "accept" this node presents no key to others, and with "clients" it requires theirs.
   */
  authRollout: {
    type: types.oneOf("accept|present|clients", ["accept", "present", "clients"]),
    takenBy: SERVERS,
    help: "while authentication is being turned on: admit callers without a credential too",
  },
  /** Allows an address that others can reach although authentication is off. Default false. */
  insecure: {
    type: types.SWITCH,
    takenBy: SERVERS,
    help: "listen beyond this machine with authentication off",
    mayBeBlank: true,
  },
  /** Lets tokens and the cluster key travel beyond loopback without TLS. Default false. */
  allowPlaintext: {
    type: types.SWITCH,
    takenBy: [...SERVERS, "move"],
    help: "let tokens, keys and passwords leave this machine without TLS",
  },

  /** Creates a topic on its first use. Default true. */
  autoCreateTopics: {
    type: types.SWITCH,
    takenBy: SERVERS,
    help: "create a topic on its first use",
    default: "true",
    defaultIn: { nameserver: "false", broker: "false" },
  },
  logLevel: {
    type: types.oneOf("level", ["debug", "info", "warn", "error", "silent"]),
    takenBy: COMMANDS,
    help: "debug, info, warn, error or silent",
    default: "info",
    mayBeBlank: true,
  },
  logFormat: {
    type: types.oneOf("format", ["auto", "text", "json"]),
    takenBy: COMMANDS,
    help: "text, json, or auto: text on a terminal",
    default: "auto",
    mayBeBlank: true,
  },
} as const satisfies Record<string, ServerSetting>;

type Table = typeof SETTINGS;

export type SettingName = keyof Table;

type ValueOf<Name extends SettingName> = ReturnType<Table[Name]["type"]["parse"]>;

type OptionName<Name extends SettingName> = Table[Name] extends { option: infer Option extends string } ? Option : Name;

type NamesTakenBy<Taker extends SettingTaker> = {
  [Name in SettingName]: [Taker & Table[Name]["takenBy"][number]] extends [never] ? never : Name;
}[SettingName];

type NamesWith<Shape> = { [Name in SettingName]: Table[Name] extends Shape ? Name : never }[SettingName];

/** These settings as optional options. The first half keeps the rows' comments, which a renamed key loses. */
export type Options<Names extends SettingName = SettingName> = {
  -readonly [Name in keyof Table as Name extends Exclude<Names, NamesWith<{ option: string }>> ? Name : never]?:
    ValueOf<Name> | undefined;
} & {
  [Name in NamesWith<{ option: string }> as Name extends Names ? OptionName<Name> : never]?: ValueOf<Name> | undefined;
};

export type OptionsOf<Taker extends SettingTaker> = Options<NamesTakenBy<Taker>>;

/** A command's settings once they are read. Those that have a default or are required are always there. */
export type Config<Command extends ServerCommand> = OptionsOf<Command> & {
  [
    Name in NamesTakenBy<Command> & NamesWith<{ default: string } | { required: true }> as OptionName<Name>
  ]: ValueOf<Name>;
};

export const SETTING_NAMES = Object.keys(SETTINGS) as readonly SettingName[];

export function serverSettingOf(name: SettingName): ServerSetting {
  return SETTINGS[name];
}

export function settingsTakenBy(taker: SettingTaker): SettingName[] {
  return SETTING_NAMES.filter((name) => serverSettingOf(name).takenBy.some((one) => one === taker));
}

export function defaultOf(command: ServerCommand, name: SettingName): string | undefined {
  const { defaultIn, default: usual } = serverSettingOf(name);
  return defaultIn?.[command] === null ? undefined : (defaultIn?.[command] ?? usual);
}

export function optionOf(name: SettingName): string {
  return serverSettingOf(name).option ?? name;
}

export function flagOf(name: string): string {
  return `--${name.replace(/[A-Z]/g, "-$&").toLowerCase()}`;
}

export function variableOf(name: string): string {
  return `GANTRY_${name.replace(/[A-Z]/g, "_$&").toUpperCase()}`;
}
