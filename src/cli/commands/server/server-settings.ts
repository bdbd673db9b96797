// The flags of the commands that take a server's settings.
import type { Command } from "commander";
import {
  type Config,
  type ServerCommand,
  defaultOf,
  flagOf,
  serverSettingOf,
  settingsTakenBy,
  variableOf,
} from "../../../server/config/config-settings.js";
import { SWITCH } from "../../../server/config/setting-types.js";
import { GantryError } from "../../../common/model/errors.js";
import { UsageError } from "../../errors.js";

export type Flags = Record<string, string | boolean | undefined>;

export function addConfigOption(command: Command): Command {
  return command.option("-c, --config <file>", "read settings from a YAML or JSON file (env: GANTRY_CONFIG)");
}

/** Values stay text here: `loadConfig` checks them, as it does those from the environment and the file. */
export function addSettingOptions(command: Command, name: ServerCommand): Command {
  addConfigOption(command);
  for (const key of settingsTakenBy(name)) {
    const { type, help } = serverSettingOf(key);
    const isSwitch = type === SWITCH;
    const byDefault = defaultOf(name, key);
    const notes = [byDefault && `default: ${byDefault}`, `env: ${variableOf(key)}`].filter(Boolean);
    const value = isSwitch ? `[${type.placeholder}]` : `<${type.placeholder}>`;
    command.option(`${flagOf(key)} ${value}`, `${help} (${notes.join(", ")})`);
    if (isSwitch) command.option(flagOf(key).replace("--", "--no-"), `the same as ${flagOf(key)} false`);
  }
  return command;
}

export async function readSettings<Name extends ServerCommand>(name: Name, given: Flags): Promise<Config<Name>> {
  const { loadConfig } = await import("../../../server/config/config.js");
  const flags = Object.fromEntries(Object.entries(given).map(([key, value]) => [key, value?.toString()]));
  return loadConfig(name, { flags, environment: process.env }).catch(asUsageError);
}

export async function readDataDirectory({ data, config }: { data?: string; config?: string }): Promise<string> {
  const { loadDataDirectory } = await import("../../../server/config/config.js");
  return loadDataDirectory({ flags: { data, config }, environment: process.env }).catch(asUsageError);
}

function asUsageError(error: unknown): never {
  throw error instanceof GantryError ? new UsageError(error.message) : error;
}
