import type { Command } from "commander";
import { type ClientOptions, addClientOptions, commandLine, withClient } from "../../client.js";
import { type ConfirmOptions, confirm } from "../../output/confirm.js";
import { CommandError } from "../../errors.js";
import { addExamples, yesOption } from "../../options.js";
import { printJson, printResult } from "../../output/output.js";

async function cancel(topic: string, id: string, options: ClientOptions & ConfirmOptions): Promise<void> {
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
    .description("Cancel a delayed message before it is due")
    .argument("<topic>")
    .argument("<id>", "as send printed it")
    .addOption(yesOption({ asks: true }))
    .action(cancel);
  addExamples(addClientOptions(command), "gantry cancel reminders 000000000001000000000007");
}
