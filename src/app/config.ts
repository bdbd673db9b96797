// One schema for a server's settings. A flag wins over the environment, and that over the file.
import { homedir } from "node:os";
import { dirname, resolve } from "node:path";
import { z } from "zod";
import { GantryError, quote } from "../model/errors.js";
import { checkName } from "../model/names.js";
import { readConfigFile } from "./config-file.js";
import { matchName, nearName, suggestName } from "./config-names.js";
import {
  COMMAND_SETTINGS,
  SECURITY_FILES,
  SETTINGS,
  type ServerCommand,
  type SettingName,
  defaultOf,
  flagOf,
  variableOf,
} from "./config-settings.js";
import { badValue, parseAddress, parseBoolean, parseChoice, parseInteger, parseSize } from "./config-values.js";
import { ETCD, ETCD_FILES, parseEtcdEndpoints, parseEtcdPrefix } from "./etcd-settings.js";

const PATHS: readonly SettingName[] = ["data", ...SECURITY_FILES];
const UNIT_BYTES = 8 * 1024;
const SEGMENT_BYTES_MIN = 64 * 1024;
const SEGMENT_BYTES_MAX = 2 ** 30;
const SHARDS_MAX = 64;
const REPLICAS_MAX = 1024;

/** Every source gives text, so one parser for each setting serves them all. */
function parsed<Value>(parse: (text: string) => Value): z.ZodType<Value, string> {
  return z.string().transform((text, context) => {
    try {
      return parse(text);
    } catch (error) {
      if (!(error instanceof GantryError)) throw error;
      context.addIssue({ code: "custom", message: error.message });
      return z.NEVER;
    }
  });
}

function parsePath(text: string): string {
  if (text.trim() === "" || text.includes("\0")) throw badValue(text, "is not a path", "Name a file or directory.");
  return text.replace(/^~(?=$|[/\\])/, homedir);
}

function parseSegmentSize(text: string): number {
  const bytes = parseSize(text);
  if (bytes % UNIT_BYTES === 0 && bytes >= SEGMENT_BYTES_MIN && bytes <= SEGMENT_BYTES_MAX) return bytes;
  throw badValue(text, "cannot be a segment's size", "Use a multiple of 8KiB from 64KiB to 1GiB, such as 16MiB.");
}

function parseBrokerName(text: string): string {
  checkName("broker", text.trim());
  return text.trim();
}

function parseZone(text: string): string {
  if (/^[\w./-]{1,127}$/.test(text.trim())) return text.trim();
  throw badValue(text, "is not a zone's name", 'Use 1 to 127 letters, digits, ".", "_", "/" or "-".');
}

function parseDialable(text: string): string {
  const address = parseAddress(text);
  if (!/:0+$/.test(address)) return address;
  throw badValue(text, "cannot be dialled", "Give a port above 0.");
}

function parseReplicas(text: string): number {
  if (/^all$/i.test(text.trim())) return Infinity;
  if (/\d/.test(text)) return parseInteger(text, 1, REPLICAS_MAX);
  throw badValue(text, "is not a number of copies", "Write a number such as 3, or all for one on every broker.");
}

function parseHttp(text: string): string {
  if (/^(off|false|no|none)$/i.test(text.trim())) return "off";
  return /^auto$/i.test(text.trim()) ? "auto" : parseAddress(text);
}

function parseHostName(text: string): string {
  if (/^[\w.-]{1,253}$/.test(text.trim())) return text.trim();
  throw badValue(text, "is not a host name", "Write it with no scheme or port, such as gantry.example.com.");
}

const schema = z.strictObject({
  name: parsed(parseBrokerName),
  data: parsed(parsePath),
  listen: parsed(parseAddress),
  http: parsed(parseHttp),
  httpHosts: parsed((text) => text.split(",").map(parseHostName)).optional(),
  nameserver: parsed((text) => text.split(",").map(parseDialable)),
  etcd: parsed(parseEtcdEndpoints).optional(),
  etcdPrefix: parsed(parseEtcdPrefix).optional(),
  etcdUser: parsed((text) => text.trim()).optional(),
  etcdPasswordFile: parsed(parsePath).optional(),
  etcdCa: parsed(parsePath).optional(),
  etcdCert: parsed(parsePath).optional(),
  etcdKey: parsed(parsePath).optional(),
  advertise: parsed(parseDialable).optional(),
  zone: parsed(parseZone).optional(),
  replicas: parsed(parseReplicas).optional(),
  rocketmq: parsed(parseAddress).optional(),
  segmentSize: parsed(parseSegmentSize),
  shards: parsed((text) => parseInteger(text, 1, SHARDS_MAX)).optional(),
  autoCreateTopics: parsed(parseBoolean),
  clusterKey: parsed(parsePath).optional(),
  tlsCert: parsed(parsePath).optional(),
  tlsKey: parsed(parsePath).optional(),
  tlsCa: parsed(parsePath).optional(),
  tlsRequireClientCert: parsed(parseBoolean).optional(),
  insecure: parsed(parseBoolean).optional(),
  logLevel: parsed((text) => parseChoice(text, ["debug", "info", "warn", "error", "silent"] as const)),
  logFormat: parsed((text) => parseChoice(text, ["auto", "text", "json"] as const)),
} satisfies Record<SettingName, z.ZodType>);

export type Config<Command extends ServerCommand> = Pick<
  z.output<typeof schema>,
  (typeof COMMAND_SETTINGS)[Command][number]
>;

export interface ConfigSources {
  /** By setting name. `config` names the file. */
  readonly flags: Readonly<Record<string, string | undefined>>;
  readonly environment: Readonly<Record<string, string | undefined>>;
}

interface Given {
  readonly text: string;
  readonly origin: string;
  /** What a relative path starts from. Default: the working directory. */
  readonly base?: string;
}

type Layer = Map<SettingName, Given>;

function layerOf(
  names: readonly SettingName[],
  textOf: (name: SettingName) => string | undefined,
  originOf: (name: SettingName) => string,
): Layer {
  const layer: Layer = new Map();
  for (const name of names) {
    const text = textOf(name);
    if (text !== undefined) layer.set(name, { text, origin: originOf(name) });
  }
  return layer;
}

async function fileLayer(names: readonly SettingName[], path: string): Promise<Layer> {
  const layer: Layer = new Map();
  for (const { key, text, origin } of await readConfigFile(path)) {
    const name = matchName(key, names);
    if (!name) {
      const hint = suggestName(key, names);
      throw new GantryError("INVALID_ARGUMENT", `${origin}: there is no setting ${quote(key)}.`, { hint });
    }
    if (layer.has(name)) {
      throw new GantryError("INVALID_ARGUMENT", `${origin}: ${name} is set twice.`, { hint: "Keep one of them." });
    }
    // A blank `data` is refused: with the default, a broker would start on an empty directory as if all were lost.
    // So is a blank key or certificate, which would leave the server open.
    if (text === undefined && !PATHS.includes(name)) continue;
    layer.set(name, { text: text ?? "", origin: `${origin}, ${name}`, base: dirname(path) });
  }
  return layer;
}

/** Only near misses are errors: container platforms add variables such as GANTRY_PORT by themselves. */
function refuseMisspeltVariables(environment: ConfigSources["environment"]): void {
  // Too many ordinary words, such as HOME, MODE and HOST, are a near miss of these.
  const settings = Object.keys(SETTINGS).filter((name) => !["name", "zone", "http"].includes(name));
  const known = [...settings, "config", "server", "token"];
  // The second is what Kubernetes sets for a service called gantry-etcd.
  known.push("etcdPassword", "etcdPort");
  for (const variable of Object.keys(environment)) {
    const meant = variable.startsWith("GANTRY_") && nearName(variable.slice("GANTRY_".length), known);
    if (!meant || variableOf(meant) === variable || variable === "GANTRY_TLS") continue;
    throw new GantryError("INVALID_ARGUMENT", `The environment variable ${quote(variable)} is not a setting.`, {
      hint: `Did you mean ${variableOf(meant)}?`,
    });
  }
}

/** A name server has a data directory or etcd. GANTRY_DATA gives way, since an image may set it for every command. */
function usesEtcd(given: Layer): boolean {
  const hint = "A name server keeps its metadata in --data or in --etcd. To change over, run: gantry metadata move";
  const stray = given.has("etcd") ? "data" : ETCD.find((name) => given.has(name));
  const origin = stray && given.get(stray)?.origin;
  if (!origin || origin === variableOf("data")) return given.has("etcd");
  throw new GantryError("INVALID_ARGUMENT", `${origin} is given ${stray === "data" ? "with" : "without"} --etcd.`, {
    hint,
  });
}

export async function loadConfig<Command extends ServerCommand>(
  command: Command,
  { flags, environment }: ConfigSources,
): Promise<Config<Command>> {
  const names: readonly SettingName[] = COMMAND_SETTINGS[command];
  refuseMisspeltVariables(environment);
  const file = flags.config ?? (environment.GANTRY_CONFIG || undefined);
  const given: Layer = new Map([
    ...layerOf(names, (name) => defaultOf(command, name), String),
    ...(file === undefined ? [] : await fileLayer(names, file)),
    ...layerOf(names, (name) => environment[variableOf(name)] || undefined, variableOf),
    ...layerOf(names, (name) => flags[name], flagOf),
  ]);

  const diskless = command === "nameserver" &&
    usesEtcd(given) && {
      data: z
        .any()
        .optional()
        .transform(() => undefined),
    };
  const result = z
    .strictObject({ ...Object.fromEntries(names.map((name) => [name, schema.shape[name]])), ...diskless })
    .safeParse(Object.fromEntries([...given].map(([name, { text }]) => [name, text])));
  if (!result.success) {
    const problems = result.error.issues.map(({ path, message }) => {
      const name = path[0] as SettingName;
      return given.has(name) ? `${given.get(name)!.origin}: ${message}` : `${flagOf(name)} is required.`;
    });
    throw new GantryError("INVALID_ARGUMENT", problems.join(" "));
  }
  const config: Record<string, unknown> = result.data;
  for (const name of [...PATHS, ...ETCD_FILES]) {
    if (typeof config[name] === "string") config[name] = resolve(given.get(name)?.base ?? "", config[name]);
  }
  return config as Config<Command>;
}
