// Naming a group, and choosing among its failed messages.
import { type Command, Option } from "commander";
import { flagOf } from "../../../server/config/config-settings.js";
import type { Admin, Client, GroupName, Selection } from "../../../client/index.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { type ClientOptions, commandLine, withClient } from "../../client.js";
import type { ConfirmOptions } from "../../output/confirm.js";
import { UsageError } from "../../errors.js";
import { type FilterOptions, integer, nonEmpty, nonEmptyList } from "../../options.js";
import { shellWord } from "../../../common/model/reports/commands.js";

export interface GroupOptions extends ClientOptions, ConfirmOptions {
  topic?: string;
}

export interface SelectionOptions extends GroupOptions, FilterOptions {
  id?: string;
  orderKey?: string;
  queue?: number;
  offset?: number;
  errorContains?: string;
  error?: string;
  member?: string;
  all?: boolean;
}

const NARROWING = ["id", "orderKey", "queue", "offset", "tags", "filter", "errorContains", "error", "member"] as const;

async function findTopic(admin: Admin, name: string, options: GroupOptions): Promise<string> {
  const topics = (await admin.listGroups()).filter((group) => group.name === name).map((group) => group.topic);
  if (topics.length > 1) {
    throw new UsageError(`Several topics have a group ${quote(name)}: ${topics.join(", ")}. Name one with --topic.`);
  }
  if (topics[0] !== undefined) return topics[0];
  throw new GantryError("GROUP_NOT_FOUND", `No topic has a group ${quote(name)}.`, {
    hint: `See the groups with: ${commandLine(options, "group", "list")}`,
  });
}

/** Without `--topic`, the group must be the only one of its name. */
export function withGroup(
  name: string,
  options: GroupOptions,
  use: (client: Client, group: GroupName) => Promise<void>,
): Promise<void> {
  return withClient(options, async (client) =>
    use(client, { name, topic: options.topic ?? (await findTopic(client.admin, name, options)) }),
  );
}

export function addTopicOption(command: Command): Command {
  return command.option("-t, --topic <topic>", "the group's topic; needed if several have such a group", nonEmpty);
}

/** A command that destroys has no default: see `requireSelection`. */
export function addSelectionOptions(command: Command, { destroys = false }: { destroys?: boolean } = {}): Command {
  return command
    .optionsGroup(destroys ? "Which messages (give at least one):" : "Which messages (default: all):")
    .option("--id <id>", "the one with this id", nonEmpty)
    .option("-k, --order-key <key>", "those with this order key", nonEmpty)
    .option("-q, --queue <n>", "those in this queue", integer)
    .option("--offset <n>", "with --queue, the one at this offset", integer)
    .option("--tags <a,b>", "those with one of these tags", nonEmptyList)
    .option("--filter <sql>", "those that meet this condition", nonEmpty)
    .option("--error-contains <text>", "those whose last error has this text", nonEmpty)
    .option("--error <text>", "those whose last error is exactly this")
    .option("--member <name>", "those of this broadcast member", nonEmpty)
    .addOption(new Option("--all", "every one").conflicts([...NARROWING]));
}

/** A forgotten flag must not mean "everything", even with --yes. */
export function requireSelection(options: SelectionOptions): void {
  if (options.all || NARROWING.some((key) => options[key] !== undefined)) return;
  throw new UsageError("Choose the messages, with a flag such as --id or --order-key, or every one with --all.");
}

/** The selection as the user gave it, so that a question shows what it is about. */
export function describeSelection(options: SelectionOptions, noun: string): string {
  const given = NARROWING.filter((key) => options[key] !== undefined);
  if (given.length === 0) return `all ${noun}`;
  return `the ${noun} that match ${given.map((key) => `${flagOf(key)} ${shellWord(String(options[key]))}`).join(" ")}`;
}

export function selectionOf({ name, topic }: GroupName, options: SelectionOptions): Selection {
  if (options.offset !== undefined && options.queue === undefined) {
    throw new UsageError("--offset needs --queue, since each queue has its own offsets.");
  }
  const given = NARROWING.filter((key) => options[key] !== undefined).map((key) => [key, options[key]] as const);
  return { topic, group: name, ...(given.length > 0 ? Object.fromEntries(given) : { all: true }) };
}

export function describeGroupName({ name, topic }: GroupName): string {
  return `group ${name} of ${topic}`;
}
