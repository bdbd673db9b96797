import type { Command } from "commander";
import { formatSize } from "../../../common/model/quantities.js";
import type { Routing, Topic, TopicSettings, TopicSummary } from "../../../client/index.js";
import { quote } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { UNKNOWN } from "../../output/findings.js";
import { TOPIC_SETTINGS } from "../../../common/model/settings.js";
import { type ClientOptions, addClientOptions, commandLine, withClient } from "../../client.js";
import { type ConfirmOptions, confirm, confirmAll } from "../../output/confirm.js";
import { UsageError } from "../../errors.js";
import { addVerb, choice, integer, nonEmpty, yesOption } from "../../options.js";
import { fields, note, printResult, table } from "../../output/output.js";
import { addSettingFlags, settingFields, settingsFromFlags } from "../setting-flags.js";
import { topicUpdateLosses } from "../update-losses.js";
import { rebalance } from "./rebalance.js";
import { counted } from "../../../common/util/count-text.js";

interface TopicOptions extends ClientOptions, ConfirmOptions {
  routing?: Routing | "broadcast";
}

function settingsOf(options: TopicOptions): Omit<TopicSettings, "name"> {
  const routing = options.routing === "broadcast" ? "single" : options.routing;
  return { ...settingsFromFlags(TOPIC_SETTINGS, options), routing };
}

function topicFields(topic: Topic): Record<string, string> {
  const routing = topic.broker ? `${topic.routing}, on ${topic.broker}` : topic.routing;
  return { Topic: topic.name, ...settingFields(TOPIC_SETTINGS, { ...topic, routing, broker: undefined }) };
}

async function create(name: string, options: TopicOptions): Promise<void> {
  const topic = await withClient(options, ({ admin }) => admin.createTopic({ name, ...settingsOf(options) }));
  const queues = counted(topic.queues, "queue");
  const line = topic.created
    ? `Created topic ${name} with ${queues}.`
    : `Topic ${name} already exists, with ${queues}.`;
  const singleNote = `Its routing is single: there is one replica, on broker ${topic.broker}.`;
  await printResult(options, topic, line, topic.routing === "single" ? singleNote : []);
  if (options.routing !== "broadcast") return;
  if (options.json) note(singleNote);
  note("--routing broadcast means single. To give every consumer every message, create a group with --mode broadcast.");
}

async function list(options: TopicOptions & { search?: string }): Promise<void> {
  const { search } = options;
  const topics: TopicSummary[] = [];
  await withClient(options, async ({ admin }) => {
    for await (const topic of admin.listTopicSummaries({ search, pageSize: LIMITS.pageSize })) topics.push(topic);
  });
  if (topics.length === 0 && !options.json) {
    if (search) return note("No name matches.");
    return note(`There are no topics yet. Create one with: ${commandLine(options, "topic", "create", "NAME")}`);
  }
  const rows = topics.map((topic) => [
    topic.name,
    topic.queues,
    topic.routing,
    topic.replication,
    topicFields(topic).Retention,
    topic.figures?.messages ?? UNKNOWN,
    topic.figures ? formatSize(topic.figures.bytes) : UNKNOWN,
    topic.groups,
  ]);
  await printResult(
    options,
    topics,
    table(["TOPIC", "QUEUES", "ROUTING", "REPLICATION", "RETENTION", "MESSAGES", "SIZE", "GROUPS"], rows),
  );
}

async function describe(name: string, options: TopicOptions): Promise<void> {
  const [topic, groups] = await withClient(
    options,
    async ({ admin }) => [await admin.describeTopic(name), await admin.listGroups({ topic: name })] as const,
  );
  const { queues, delayed, undecided } = topic.status;
  const jumps = queues.flatMap(({ queue, jumps }) =>
    jumps.map(({ fromOffset, toOffset, cause, at }) => [queue, fromOffset, toOffset, cause, at.toISOString()]),
  );
  const omittedJumps = queues.reduce((sum, queue) => sum + (queue.omittedJumps ?? 0), 0);
  const groupNames = groups.map((group) => group.name);
  await printResult(
    options,
    { ...topic, groups: groupNames },
    fields({
      ...topicFields(topic),
      Messages: queues.reduce((sum, queue) => sum + queue.messages, 0),
      Size: formatSize(queues.reduce((sum, queue) => sum + queue.bytes, 0)),
      Delayed: delayed,
      "Half messages": undecided,
      Groups: groupNames.join(", ") || "none",
    }),
    "",
    table(
      ["QUEUE", "SHARD", "EARLIEST", "NEXT", "MESSAGES", "SIZE"],
      queues.map(({ queue, shard, earliestOffset, nextOffset, messages, bytes }) => [
        queue,
        shard,
        earliestOffset,
        nextOffset,
        messages,
        formatSize(bytes),
      ]),
    ),
    ...(jumps.length > 0
      ? [
          "",
          "Messages may have been lost where offsets jumped:",
          table(["QUEUE", "FROM", "TO", "CAUSE", "TIME"], jumps),
        ]
      : []),
    omittedJumps > 0 ? `… and ${counted(omittedJumps, "older jump")}.` : [],
  );
}

async function update(name: string, options: TopicOptions): Promise<void> {
  const settings = settingsOf(options);
  if (Object.values(settings).every((value) => value === undefined)) {
    throw new UsageError("Name a setting to change, such as --retention 7d. See: gantry topic update --help");
  }
  const topic = await withClient(options, async ({ admin }) => {
    if (!options.yes) await confirmAll(options, await topicUpdateLosses(admin, name, settings));
    return admin.updateTopic({ name, ...settings });
  });
  await printResult(options, topic, fields(topicFields(topic)));
}

async function purge(name: string, options: TopicOptions): Promise<void> {
  await confirm(options, `remove every message of topic ${quote(name)}, also those that groups still need`);
  const result = await withClient(options, ({ admin }) => admin.purgeTopic(name));
  await printResult(options, result, `Purged ${counted(result.purged, "message")} from ${name}.`);
}

async function remove(name: string, options: TopicOptions): Promise<void> {
  await confirm(options, `delete topic ${quote(name)} with its messages and its groups`);
  await withClient(options, ({ admin }) => admin.deleteTopic(name));
  await printResult(options, { name, deleted: true }, `Deleted topic ${name}.`);
}

/** `--routing` also takes "broadcast" as another word for "single". */
function addSettingOptions(command: Command): Command {
  const routing = addSettingFlags(command, TOPIC_SETTINGS).options.find(({ long }) => long === "--routing");
  routing?.argParser(choice("cluster", "single", "broadcast"));
  return command;
}

export function registerTopic(program: Command): void {
  const topic = program.command("topic").alias("topics").description("Create, inspect and remove topics");
  const verb = addVerb.bind(undefined, topic);

  addSettingOptions(
    verb(
      "create <name>",
      "Create a topic; doing it again with the same settings succeeds",
      "create orders --queues 16 --retention 7d",
    ),
  )
    .alias("add")
    .action(create);
  verb("list", "List topics", "list --json")
    .alias("ls")
    .option("--search <text>", "only those whose name has this text", nonEmpty)
    .action(list);
  verb("describe <name>", "Show a topic's settings, and what each queue holds", "describe orders")
    .aliases(["info", "show"])
    .action(describe);
  addSettingOptions(
    verb("update <name>", "Change the settings given", "update orders --retention forever --max-bytes 10GiB"),
  )
    .alias("edit")
    .addOption(yesOption({ asks: true }))
    .action(update);
  verb("rebalance <name>", "Spread a topic's order keys over today's shards and queues", "rebalance orders --dry-run")
    .option("--queues <count>", "how many queues it is to have; by default, enough to use every shard", integer)
    .option("--dry-run", "only say what would be done")
    .addOption(yesOption({ asks: false }))
    .action(rebalance);
  verb("purge <name>", "Remove every enqueued message; offsets go on", "purge orders --yes")
    .addOption(yesOption({ asks: true }))
    .action(purge);
  verb("delete <name>", "Remove a topic with its messages and groups", "delete orders --yes")
    .alias("rm")
    .addOption(yesOption({ asks: true }))
    .action(remove);
  topic.commands.forEach(addClientOptions);
}
