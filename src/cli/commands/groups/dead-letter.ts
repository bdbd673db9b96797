import type { Command } from "commander";
import { addClientOptions } from "../../client.js";
import { confirm } from "../../output/confirm.js";
import { CommandError } from "../../errors.js";
import { messageJson, previewBody } from "../../output/message-output.js";
import { addVerb, positiveInteger, yesOption } from "../../options.js";
import { printListing, printResult, table } from "../../output/output.js";
import { formatAge, shorten } from "../../output/text.js";
import {
  type SelectionOptions,
  addSelectionOptions,
  addTopicOption,
  describeGroupName,
  describeSelection,
  requireSelection,
  selectionOf,
  withGroup,
} from "./group-selection.js";
import { counted } from "../../../common/util/count-text.js";

const BODY_CHARACTERS_MAX = 30;
const ERROR_CHARACTERS_MAX = 80;

function list(name: string, options: SelectionOptions & { count?: number }): Promise<void> {
  return withGroup(name, options, ({ admin }, group) => {
    const selection = selectionOf(group, options);
    return printListing(options, admin.listDeadLetters(selection), {
      headings: [
        "ID",
        "QUEUE",
        "OFFSET",
        "ORDER KEY",
        "MEMBER",
        "ATTEMPTS",
        "DEAD FOR",
        "BLOCKING",
        "BODY",
        "LAST ERROR",
      ],
      row: ({ message, member, attempts, diedAt, blocking, error }) => [
        message.id,
        message.queue,
        message.offset,
        message.orderKey,
        member,
        attempts,
        formatAge(diedAt),
        blocking ? "yes" : "no",
        previewBody(message.body, BODY_CHARACTERS_MAX),
        shorten(error, ERROR_CHARACTERS_MAX),
      ],
      json: ({ message, ...rest }) => ({ ...messageJson(message), ...rest }),
      empty: `The ${describeGroupName(group)} has no ${selection.all ? "" : "such "}dead letters.`,
    });
  });
}

function count(name: string, options: SelectionOptions): Promise<void> {
  return withGroup(name, options, async ({ admin }, group) => {
    const result = await admin.countDeadLetters(selectionOf(group, options));
    const rows = result.errors.map(({ error, count }) => [count, error]);
    const errors = rows.length > 0 ? table(["COUNT", "LAST ERROR"], rows) : [];
    const damage = result.damaged ? " Damage on disk hides others that may match. To list it, run: gantry verify" : "";
    await printResult(options, result, errors, `${counted(result.count, "dead letter")} in all.${damage}`);
  });
}

function redrive(name: string, options: SelectionOptions): Promise<void> {
  return withGroup(name, options, async ({ admin }, group) => {
    const result = await admin.redriveDeadLetters(selectionOf(group, options));
    await printResult(
      options,
      result,
      `Redrove ${counted(result.redriven, "dead letter")} to ${describeGroupName(group)}.`,
    );
    if (result.left === 0) return;
    throw new CommandError(
      `${counted(result.left, "dead letter")} stayed, because a queue holds as many retries as it may. ` +
        "Run this again once members have worked those off.",
    );
  });
}

function purge(name: string, options: SelectionOptions): Promise<void> {
  requireSelection(options);
  return withGroup(name, options, async ({ admin }, group) => {
    const selection = selectionOf(group, options);
    if (!options.yes) {
      const size = counted((await admin.countDeadLetters(selection)).count, "message");
      await confirm(
        options,
        `remove ${describeSelection(options, "dead letters")} in ${describeGroupName(group)} (${size})`,
      );
    }
    const result = await admin.purgeDeadLetters(selection);
    await printResult(options, result, `Purged ${counted(result.purged, "dead letter")}.`);
  });
}

export function registerDeadLetter(program: Command): void {
  const deadLetter = program
    .command("dead-letter")
    .aliases(["dead-letters", "dlq"])
    .description("List, redrive and purge the messages that a group gave up on");
  const verb = (usage: string, description: string, example: string): Command =>
    addTopicOption(addVerb(deadLetter, usage, description, example));

  verb("list <group>", "List dead letters, each with its last error", "list billing --error-contains timeout")
    .alias("ls")
    .option("-n, --count <n>", "list at most this many", positiveInteger)
    .action(list);
  verb("count <group>", "Count dead letters by their last error", "count billing").action(count);
  verb("redrive <group>", "Deliver dead letters to their group again", "redrive billing --order-key order-17")
    .addOption(yesOption({ asks: false }))
    .action(redrive);
  verb("purge <group>", "Remove dead letters; sequences that they blocked go on", "purge billing --tags test --yes")
    .addOption(yesOption({ asks: true }))
    .action(purge);
  for (const command of deadLetter.commands)
    addClientOptions(addSelectionOptions(command, { destroys: command.name() === "purge" }));
}
