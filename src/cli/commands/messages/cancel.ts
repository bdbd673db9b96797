import type { Command } from "commander";
import { quote } from "../../../common/model/errors.js";
import { counted } from "../../../common/util/count-text.js";
import { type ClientOptions, addClientOptions, commandLine, withClient } from "../../client.js";
import { type ConfirmOptions, confirm } from "../../output/confirm.js";
import { CommandError, UsageError } from "../../errors.js";
import { addExamples, nonEmpty, yesOption } from "../../options.js";
import { printJson, printResult } from "../../output/output.js";

type CancelOptions = ClientOptions & ConfirmOptions & { lookupKey?: string };

async function cancelByKey(topic: string, lookupKey: string, options: CancelOptions): Promise<void> {
  await confirm(options, `drop every delayed message of ${topic} with the lookup key ${quote(lookupKey)} for good`);
  const count = await withClient(options, (client) => client.producer().cancelDelayed(topic, { lookupKey }));
  if (count > 0) return printResult(options, { lookupKey, count }, `Cancelled ${counted(count, "delayed message")}.`);
  if (options.json) await printJson({ lookupKey, count });
  const next = commandLine(options, "find", topic, "--lookup-key", lookupKey);
  throw new CommandError(`No pending delayed message has that key. See whether one was enqueued with: ${next}`);
}

async function cancel(topic: string, id: string | undefined, options: CancelOptions): Promise<void> {
  if ((id === undefined) === (options.lookupKey === undefined)) throw new UsageError("Give an id or --lookup-key.");
  if (id === undefined) return cancelByKey(topic, options.lookupKey!, options);
  await confirm(options, `drop the delayed message ${id} for good`);
  const cancelled = await withClient(options, (client) => client.producer().cancelDelayed(topic, id));
  if (cancelled) return printResult(options, { id, cancelled }, `Cancelled ${id}. It will never be delivered.`);
  if (options.json) await printJson({ id, cancelled });
  const next = commandLine(options, "find", topic, "--id", id);
  throw new CommandError(`Too late: ${id} has already been enqueued. See where it stands with: ${next}`);
}

export function registerCancel(program: Command): void {
  const command = program
    .command("cancel")
    .description("Cancel delayed messages before they are due")
    .argument("<topic>")
    .argument("[id]", "as send printed it")
    .option("--lookup-key <key>", "in place of an id: all that have this lookup key", nonEmpty)
    .addOption(yesOption({ asks: true }))
    .action(cancel);
  addExamples(
    addClientOptions(command),
    "gantry cancel reminders 000000000001000000000007",
    "gantry cancel timeouts --lookup-key order-17",
  );
}
