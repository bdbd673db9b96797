// What each setting is called and what it does. The command builds its flags from this without loading the schema.
import { DEFAULTS } from "../model/limits.js";

export interface Setting {
  /** How help names its value. */
  readonly value: string;
  readonly help: string;
  /** As a user would write it. */
  readonly default?: string;
}

export const SETTINGS = {
  data: { value: "dir", help: "where messages are stored", default: "./gantry-data" },
  listen: { value: "host:port", help: "the address to take calls on; port 0 picks one", default: DEFAULTS.address },
  advertise: { value: "host:port", help: "the address that clients are told to use, if it is another" },
  segmentSize: { value: "size", help: "the size of each file of the log", default: "16MiB" },
  shards: { value: "n", help: "how many logs a new data directory spreads its queues over" },
  autoCreateTopics: { value: "true|false", help: "create a topic on its first use", default: "true" },
  logLevel: { value: "level", help: "debug, info, warn, error or silent", default: "info" },
  logFormat: { value: "format", help: "text, json, or auto: text on a terminal", default: "auto" },
} as const satisfies Record<string, Setting>;

export type SettingName = keyof typeof SETTINGS;

/** The settings of each server command. */
export const COMMAND_SETTINGS = {
  serve: ["data", "listen", "advertise", "segmentSize", "shards", "autoCreateTopics", "logLevel", "logFormat"],
} as const satisfies Record<string, readonly SettingName[]>;

export type ServerCommand = keyof typeof COMMAND_SETTINGS;

export function flagOf(name: string): string {
  return `--${name.replace(/[A-Z]/g, "-$&").toLowerCase()}`;
}

export function variableOf(name: string): string {
  return `GANTRY_${name.replace(/[A-Z]/g, "_$&").toUpperCase()}`;
}
