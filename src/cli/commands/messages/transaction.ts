import type { Command } from "commander";
import { type ClientOptions, addClientOptions, withClient } from "../../client.js";
import { type ConfirmOptions, confirm } from "../../output/confirm.js";
import { addExamples, addVerb, nonEmpty, positiveInteger, yesOption } from "../../options.js";
import { registerPrepare } from "./transaction-prepare.js";
import { printListing, printResult } from "../../output/output.js";
import { bodyJson, previewBody } from "../../output/message-output.js";
import { formatAge } from "../../output/text.js";

const BODY_CHARACTERS_MAX = 30;

interface ListOptions extends ClientOptions {
  topic?: string;
  transactionGroup?: string;
  parked?: boolean;
  search?: string;
  count?: number;
}

function list(options: ListOptions): Promise<void> {
  const { topic, transactionGroup, search } = options;
  const query = { topic, transactionGroup, search, parkedOnly: options.parked, withPreviews: true };
  return withClient(options, ({ admin }) =>
    printListing(options, admin.listTransactions(query), {
      headings: ["ID", "TOPIC", "TRANSACTION GROUP", "AGE", "CHECKS", "STATE", "KEY", "BODY"],
      row: ({ id, topic, transactionGroup, preparedAt, checks, parked, preview, others }) => [
        id,
        others ? `${[topic, ...others.topics].join(", ")} (${others.messages + 1} messages)` : topic,
        transactionGroup,
        formatAge(preparedAt),
        checks,
        parked ? "parked" : "undecided",
        preview && (preview.orderKey ?? preview.lookupKeys.join(",")),
        preview && previewBody(preview.body, BODY_CHARACTERS_MAX),
      ],
      json: ({ preview, ...rest }) => ({
        ...rest,
        preview: preview && { ...preview, body: undefined, ...bodyJson(preview.body) },
      }),
      empty: `There are no ${options.parked ? "parked" : "undecided"} transactions.`,
    }),
  );
}

async function commit(id: string, options: ClientOptions): Promise<void> {
  const { queue, offset } = await withClient(options, ({ admin }) => admin.commitTransaction(id));
  const place = offset === undefined ? "it takes its offset when it is due" : `offset ${offset}`;
  await printResult(options, { id, outcome: "commit", queue, offset }, `Committed ${id}: queue ${queue}, ${place}.`);
}

async function rollback(id: string, options: ClientOptions & ConfirmOptions): Promise<void> {
  await confirm(options, `roll back transaction ${id}, and drop its messages for good`);
  await withClient(options, ({ admin }) => admin.rollbackTransaction(id));
  await printResult(options, { id, outcome: "rollback" }, `Rolled back ${id}. It will never be delivered.`);
}

export function registerTransaction(program: Command): void {
  const transaction = program
    .command("transaction")
    .aliases(["transactions", "tx"])
    .description("Prepare and list half messages, and settle them by hand");
  addExamples(transaction, "gantry send orders placed --transaction-group checkout", "gantry transaction list");
  const verb = addVerb.bind(undefined, transaction);

  verb("list", "List half messages that have no outcome", "list --parked")
    .alias("ls")
    .option("-t, --topic <topic>", "only this topic's", nonEmpty)
    .option("--transaction-group <name>", "only this transaction group's", nonEmpty)
    .option("--parked", "only those that are no longer checked, and wait for you")
    .option("--search <text>", "only those whose id, names, tag, keys or first 1,024 bytes have this text", nonEmpty)
    .option("-n, --count <n>", "list at most this many", positiveInteger)
    .action(list);
  registerPrepare(transaction);
  verb("commit <id>", "Make a transaction's messages visible", "commit 000000000001000000000007")
    .addOption(yesOption({ asks: false }))
    .action(commit);
  verb("rollback <id>", "Drop a transaction's messages", "rollback 000000000001000000000007 --yes")
    .addOption(yesOption({ asks: true }))
    .action(rollback);
  transaction.commands.forEach(addClientOptions);
}
