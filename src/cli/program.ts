import { readFileSync } from "node:fs";
import { Command } from "commander";
import { flagOf } from "../server/config/config-settings.js";
import { registerBench } from "./commands/bench/command.js";
import { clientOptions } from "./client.js";
import { registerRequest } from "./commands/messages/request.js";
import { registerCancel } from "./commands/messages/cancel.js";
import { registerCluster } from "./commands/cluster/cluster.js";
import { registerConsume } from "./commands/messages/consume.js";
import { registerCredentials } from "./commands/access/credential.js";
import { registerDataCommands } from "./commands/server/data.js";
import { registerDeadLetter } from "./commands/groups/dead-letter.js";
import { registerDefinitions } from "./commands/definitions/commands.js";
import { registerFind } from "./commands/messages/find.js";
import { registerGroup } from "./commands/groups/group.js";
import { registerMetadata } from "./commands/server/metadata.js";
import { registerPrincipal } from "./commands/access/principal.js";
import { registerSend } from "./commands/messages/send.js";
import { registerServe } from "./commands/server/serve.js";
import { registerTls } from "./commands/access/tls.js";
import { registerTopic } from "./commands/topics/topic.js";
import { registerTransaction } from "./commands/messages/transaction.js";
import { UsageError } from "./errors.js";
import { addExamples } from "./options.js";
import { printable } from "../common/util/printable.js";

function readVersion(): string {
  // This file runs from dist/src/cli, or in development from src/cli.
  const root = new URL(import.meta.url.endsWith(".ts") ? "../../" : "../../../", import.meta.url);
  return (JSON.parse(readFileSync(new URL("package.json", root), "utf8")) as { version: string }).version;
}

/** Lets `gantry --server X topic list` mean `gantry topic list --server X`. */
function acceptClientOptionsFirst(program: Command): void {
  for (const option of clientOptions()) {
    option.envVar = undefined;
    program.addOption(option.hideHelp());
  }
  program.hook("preAction", (_, command) => {
    for (const [name, value] of Object.entries(program.opts())) {
      if (!command.options.some((option) => option.attributeName() === name)) {
        const words = command.parent === program ? command.name() : `${command.parent!.name()} ${command.name()}`;
        throw new UsageError(`"${words}" does not take ${flagOf(name)}. See: gantry ${words} --help`);
      }
      if (command.getOptionValueSource(name) !== "cli") command.setOptionValueWithSource(name, value, "cli");
    }
  });
}

function formatUsageError(text: string): string {
  // Our parsers' messages quote the value themselves.
  const once = text.replace(
    /^error: option '[^']*?(--[\w-]+)[^']*' (?:argument|value) '.*?' (from env '\w+' )?is invalid\. (?=")/s,
    "error: $1 $2",
  );
  return once.split("\n").map(printable).join("\n");
}

export function createProgram(): Command {
  const program = new Command("gantry")
    .description("A durable message broker, and its client.")
    .version(readVersion())
    .enablePositionalOptions()
    .exitOverride()
    .showHelpAfterError("Add --help for usage and examples.")
    .configureHelp({
      subcommandTerm: (command) =>
        [
          command.name(),
          ...command.registeredArguments.map((argument) =>
            argument.required ? `<${argument.name()}>` : `[${argument.name()}]`,
          ),
        ].join(" "),
    })
    .configureOutput({ outputError: (text, write) => write(formatUsageError(text)) });
  acceptClientOptionsFirst(program);

  for (const register of [
    registerServe,
    registerSend,
    registerConsume,
    registerRequest,
    registerFind,
    registerCancel,
    registerTopic,
    registerGroup,
    registerDeadLetter,
    registerTransaction,
    registerDefinitions,
    registerCluster,
    registerMetadata,
    registerPrincipal,
    registerCredentials,
    registerTls,
    registerDataCommands,
    registerBench,
  ]) {
    register(program);
  }
  return addExamples(
    program,
    "gantry serve",
    'gantry send orders "hello"',
    "gantry consume orders --group billing --count 1",
    "gantry group describe billing",
  );
}
