// Gathers a server's settings. A flag wins over the environment, and that over the file.
import { dirname, resolve } from "node:path";
import { GantryError, quote } from "../../common/model/errors.js";
import { matchName, nearName, suggestName } from "../../common/model/suggest.js";
import {
  type Config,
  SETTINGS,
  SETTING_NAMES,
  type ServerCommand,
  type SettingName,
  defaultOf,
  flagOf,
  optionOf,
  serverSettingOf,
  settingsTakenBy,
  variableOf,
} from "./config-settings.js";
import { ETCD_SETTING_NAMES } from "./etcd-settings.js";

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
  const { readConfigFile } = await import("./config-file.js");
  const layer: Layer = new Map();
  for (const { key, text, isList, origin } of await readConfigFile(path)) {
    const name = matchName(key, names);
    if (!name) {
      const hint = suggestName(key, names);
      throw new GantryError("INVALID_ARGUMENT", `${origin}: there is no setting ${quote(key)}.`, { hint });
    }
    if (layer.has(name)) {
      throw new GantryError("INVALID_ARGUMENT", `${origin}: ${name} is set twice.`, { hint: "Keep one of them." });
    }
    if (isList && !serverSettingOf(name).type.isList) {
      throw new GantryError("INVALID_ARGUMENT", `${origin}: ${name} takes no list.`, { hint: "Give it one value." });
    }
    if (text === undefined && serverSettingOf(name).mayBeBlank) continue;
    layer.set(name, { text: text ?? "", origin: `${origin}, ${name}`, base: dirname(path) });
  }
  return layer;
}

/** Only near misses are errors: container platforms add variables such as GANTRY_PORT by themselves. */
function refuseMisspelledVariables(environment: ConfigSources["environment"]): void {
  // Too many ordinary words, such as HOME, MODE and HOST, are a near miss of these.
  const settings = SETTING_NAMES.filter((name) => !["name", "zone", "http"].includes(name));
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

/** A name server has a data directory or etcd. GANTRY_DATA is ignored beside --etcd, since an image may set it for every command. */
function usesEtcd(given: Layer): boolean {
  const hint = "A name server keeps its metadata in --data or in --etcd. To change over, run: gantry metadata move";
  const stray = given.has("etcd") ? "data" : ETCD_SETTING_NAMES.find((name) => given.has(name));
  const origin = stray && given.get(stray)?.origin;
  if (!origin || origin === variableOf("data")) return given.has("etcd");
  throw new GantryError("INVALID_ARGUMENT", `${origin} is given ${stray === "data" ? "with" : "without"} --etcd.`, {
    hint,
  });
}

function emptyValue(): GantryError {
  return new GantryError("INVALID_ARGUMENT", "it is empty.", { hint: "Give it a value, or remove it." });
}

/** Returns the values by option name. One error lists every mistake. */
function parseAll(names: readonly SettingName[], layer: Layer): Record<string, unknown> {
  const config: Record<string, unknown> = {};
  const problems: string[] = [];
  for (const name of names) {
    const setting = serverSettingOf(name);
    const given = layer.get(name);
    if (!given) {
      if (setting.required || setting.default !== undefined) problems.push(`${flagOf(name)} is required.`);
      continue;
    }
    try {
      if (given.text.trim() === "") throw emptyValue();
      const value = setting.type.parse(given.text);
      config[optionOf(name)] = setting.type.isPath ? resolve(given.base ?? "", value as string) : value;
    } catch (error) {
      if (!(error instanceof GantryError)) throw error;
      problems.push(`${given.origin}: ${error.message}`);
    }
  }
  if (problems.length > 0) throw new GantryError("INVALID_ARGUMENT", problems.join(" "));
  return config;
}

/** What the file, the environment and the flags give, where a later source overrides an earlier one. */
async function gather(names: readonly SettingName[], { flags, environment }: ConfigSources): Promise<Layer> {
  refuseMisspelledVariables(environment);
  const file = flags.config ?? environment.GANTRY_CONFIG;
  if (file === "") {
    const origin = flags.config === undefined ? variableOf("config") : flagOf("config");
    throw new GantryError("INVALID_ARGUMENT", `${origin}: ${emptyValue().message}`);
  }
  const variable = (name: SettingName): string | undefined => {
    const text = environment[variableOf(name)];
    return text === "" && serverSettingOf(name).mayBeBlank ? undefined : text;
  };
  return new Map([
    ...(file === undefined ? [] : await fileLayer(names, file)),
    ...layerOf(names, variable, variableOf),
    ...layerOf(names, (name) => flags[name], flagOf),
  ]);
}

export async function loadConfig<Command extends ServerCommand>(
  command: Command,
  sources: ConfigSources,
): Promise<Config<Command>> {
  const names = settingsTakenBy(command);
  const defaults = layerOf(names, (name) => defaultOf(command, name), String);
  const given: Layer = new Map([...defaults, ...(await gather(names, sources))]);
  const isDiskless = command === "nameserver" && usesEtcd(given);
  return parseAll(isDiskless ? names.filter((name) => name !== "data") : names, given) as Config<Command>;
}

/** The directory that a server with these settings would open. The file may be that of any server command. */
export async function loadDataDirectory(sources: ConfigSources): Promise<string> {
  const given = await gather(SETTING_NAMES, sources);
  // Only `serve` has a default. A broker's or a name server's directory must have been named in some other way.
  const hasDefault = !given.has("etcd") && !given.has("nameserver");
  if (hasDefault && !given.has("data")) given.set("data", { text: SETTINGS.data.default, origin: "data" });
  return parseAll(["data"], given).data as string;
}
