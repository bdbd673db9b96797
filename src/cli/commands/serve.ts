import { once } from "node:events";
import type { Command } from "commander";
import {
  COMMAND_SETTINGS,
  SETTINGS,
  type ServerCommand,
  type Setting,
  flagOf,
  variableOf,
} from "../../app/config-settings.js";
import type { Config } from "../../app/config.js";
import { GantryError } from "../../model/errors.js";
import { commandLine } from "../client.js";
import { UsageError } from "../errors.js";
import { addExamples } from "../options.js";
import { print } from "../output.js";
import { stopSignal } from "../stop-signal.js";

type Flags = Record<string, string | boolean | undefined>;

/** Values stay text here: the schema checks them, as it does those from the environment and the file. */
function addSettingOptions(command: Command, name: ServerCommand): Command {
  command.option("-c, --config <file>", "read settings from a YAML or JSON file (env: GANTRY_CONFIG)");
  for (const key of COMMAND_SETTINGS[name]) {
    const setting: Setting = SETTINGS[key];
    const isSwitch = setting.value === "true|false";
    const notes = [setting.default && `default: ${setting.default}`, `env: ${variableOf(key)}`].filter(Boolean);
    const value = isSwitch ? `[${setting.value}]` : `<${setting.value}>`;
    command.option(`${flagOf(key)} ${value}`, `${setting.help} (${notes.join(", ")})`);
    if (isSwitch) command.option(flagOf(key).replace("--", "--no-"), `the same as ${flagOf(key)} false`);
  }
  return command;
}

async function readSettings<Name extends ServerCommand>(name: Name, given: Flags): Promise<Config<Name>> {
  const { loadConfig } = await import("../../app/config.js");
  const flags = Object.fromEntries(Object.entries(given).map(([key, value]) => [key, value?.toString()]));
  return loadConfig(name, { flags, environment: process.env }).catch((error: unknown) => {
    throw error instanceof GantryError ? new UsageError(error.message) : error;
  });
}

function welcome(address: string, data: string): string[] {
  const server = address.replace(/^(0\.0\.0\.0|\[::\]):/, "127.0.0.1:");
  // Whoever came through npm may have no `gantry` on the path.
  const npx = ["start", "npx"].includes(process.env.npm_lifecycle_event ?? "") ? "npx " : "";
  return [
    `Gantry is listening on ${address}, with its data in ${data}`,
    "Try it from another terminal:",
    `  ${npx}${commandLine({ server }, "send", "orders", "hello")}`,
    `  ${npx}${commandLine({ server }, "consume", "orders", "--group", "billing", "--count", 1)}`,
  ];
}

async function serve(flags: Flags): Promise<void> {
  const stop = stopSignal();
  const { data, listen, advertise, segmentSize, shards, autoCreateTopics, logLevel, logFormat } = await readSettings(
    "serve",
    flags,
  );
  const [{ createLogger }, { startServer }] = await Promise.all([
    import("../../app/logging.js"),
    import("../../app/server.js"),
  ]);
  const logger = createLogger({ level: logLevel, format: logFormat });
  const server = await startServer({
    data,
    listen,
    advertise,
    segmentBytes: segmentSize,
    shards,
    autoCreateTopics,
    logger,
  });
  logger.info({ address: server.address, data }, "Started");
  // The broker serves whether or not anyone reads its stdout.
  print(welcome(server.address, data)).catch(() => undefined);
  if (!stop.aborted) await once(stop, "abort");
  logger.info({ signal: stop.reason }, "Stopping");
  await server.close();
  logger.info({}, "Stopped");
}

export function registerServe(program: Command): void {
  const command = program.command("serve").description("Run a broker and its name server in one process").action(serve);
  addExamples(
    addSettingOptions(command, "serve"),
    "gantry serve",
    "gantry serve --data /var/lib/gantry --listen 0.0.0.0:7440",
    "gantry serve --config gantry.yaml",
  );
}
