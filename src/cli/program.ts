import { readFileSync } from "node:fs";
import { Command } from "commander";
import { flagOf } from "../app/config-settings.js";
import { registerBench } from "./bench/command.js";
import { clientOptions } from "./client.js";
import { registerCancel } from "./commands/cancel.js";
import { registerCluster } from "./commands/cluster.js";
import { registerConsume } from "./commands/consume.js";
import { registerCredentials } from "./commands/credential.js";
import { registerDataCommands } from "./commands/data.js";
import { registerDeadLetter } from "./commands/dead-letter.js";
import { registerFind } from "./commands/find.js";
import { registerGroup } from "./commands/group.js";
import { registerMetadata } from "./commands/metadata.js";
import { registerPrincipal } from "./commands/principal.js";
import { registerSend } from "./commands/send.js";
import { registerServe } from "./commands/serve.js";
import { registerTls } from "./commands/tls.js";
import { registerTopic } from "./commands/topic.js";
import { registerTransaction } from "./commands/transaction.js";
import { UsageError } from "./errors.js";
import { addExamples } from "./options.js";
import { printable } from "./text.js";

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
    registerFind,
    registerCancel,
    registerTopic,
    registerGroup,
    registerDeadLetter,
    registerTransaction,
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
