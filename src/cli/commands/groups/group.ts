import type { Command } from "commander";
import type { Group, GroupSummary } from "../../../client/index.js";
import { addClientOptions, commandLine, withClient } from "../../client.js";
import { confirm, confirmAll } from "../../output/confirm.js";
import { CommandError, UsageError } from "../../errors.js";
import {
  type FilterOptions,
  addVerb,
  addFilterOptions,
  integer,
  nonEmpty,
  positiveInteger,
  refuseOffset,
  start,
  yesOption,
} from "../../options.js";
import { note, printListing, printResult, table } from "../../output/output.js";
import type { Start } from "../../time.js";
import { aimFinding, UNKNOWN } from "../../output/findings.js";
import { LIMITS } from "../../../common/model/limits.js";
import { describeSeek, explainLeftAlone } from "../../../common/model/reports/outcomes.js";
import { BLOCKER_HEADINGS, blockerRow, GROUP_FLAGS, reportLines, settingLines, totalsOf } from "./group-report.js";
import {
  type GroupOptions,
  type SelectionOptions,
  addSelectionOptions,
  addTopicOption,
  describeGroupName,
  describeSelection,
  requireSelection,
  selectionOf,
  withGroup,
} from "./group-selection.js";
import { addSettingFlags, settingsFromFlags } from "../setting-flags.js";
import { groupUpdateLosses } from "../update-losses.js";
import { counted } from "../../../common/util/count-text.js";

interface SettingOptions extends GroupOptions, FilterOptions {
  from?: Start;
}

interface SeekOptions extends GroupOptions {
  to: Start;
  queue?: number;
  dryRun?: boolean;
}

function settingsOf(options: SettingOptions): Partial<Group> {
  const { tags, filter, from } = options;
  if (typeof from === "number") {
    throw new UsageError(
      "A group starts at earliest, latest or a time. For an offset, create it and run: gantry group seek",
    );
  }
  return { ...settingsFromFlags(GROUP_FLAGS, options), tags, filter, from };
}

async function create(name: string, options: SettingOptions & { topic: string }): Promise<void> {
  const settings = { ...settingsOf(options), name, topic: options.topic };
  const group = await withClient(options, ({ admin }) => admin.createGroup(settings));
  const line = group.created
    ? `Created ${describeGroupName(group)}.`
    : `The ${describeGroupName(group)} already exists.`;
  await printResult(options, group, line);
}

async function list(options: GroupOptions & { search?: string }): Promise<void> {
  const { topic, search } = options;
  const groups: GroupSummary[] = [];
  await withClient(options, async ({ admin }) => {
    for await (const group of admin.listGroupSummaries({ topic, search, pageSize: LIMITS.pageSize }))
      groups.push(group);
  });
  if (groups.length === 0 && !options.json) {
    const next = commandLine(options, "group", "create", "NAME", "--topic", topic ?? "TOPIC");
    return note(search ? "No name matches." : `There are no groups yet. Create one with: ${next}`);
  }
  const rows = groups.map(({ name, topic, mode, order, paused, tags, filter, figures, findings }) => [
    name,
    topic,
    mode,
    order,
    paused ? "paused" : "active",
    figures?.backlog ?? UNKNOWN,
    figures?.members ?? UNKNOWN,
    findings.map(({ label }) => label.toLowerCase()).join(", "),
    [tags.length > 0 && `tags ${tags.join(",")}`, filter].filter(Boolean).join("; "),
  ]);
  await printResult(
    options,
    groups.map((group) => ({ ...group, findings: group.findings.map((finding) => aimFinding(finding, options)) })),
    table(["GROUP", "TOPIC", "MODE", "ORDER", "STATE", "BACKLOG", "MEMBERS", "HEALTH", "FILTER"], rows),
  );
}

function blockers(name: string, options: GroupOptions & { search?: string; count?: number }): Promise<void> {
  return withGroup(name, options, ({ admin }, group) =>
    printListing(options, admin.listBlockers({ ...group, search: options.search, pageSize: LIMITS.pageSize }), {
      headings: BLOCKER_HEADINGS,
      row: blockerRow,
      json: (blocker) => blocker,
      empty: `Nothing ${options.search ? "that matches " : ""}blocks ${describeGroupName(group)}.`,
    }),
  );
}

function describe(name: string, options: GroupOptions): Promise<void> {
  return withGroup(name, options, async ({ admin }, named) => {
    const group = await admin.describeGroup(named);
    const findings = group.findings.map((finding) => aimFinding(finding, options));
    await printResult(
      options,
      { ...group, totals: totalsOf(group.status.queues), findings },
      reportLines(group, findings, commandLine(options, "group", "blockers", name, "--topic", group.topic)),
    );
  });
}

function update(name: string, options: SettingOptions): Promise<void> {
  const settings = settingsOf(options);
  if (Object.values(settings).every((value) => value === undefined)) {
    throw new UsageError("Name a setting to change, such as --max-attempts 5. See: gantry group update --help");
  }
  return withGroup(name, options, async ({ admin }, named) => {
    if (!options.yes) await confirmAll(options, groupUpdateLosses(await admin.describeGroup(named), settings));
    const group = await admin.updateGroup({ ...settings, ...named });
    await printResult(options, group, settingLines(group));
  });
}

function seek(name: string, options: SeekOptions): Promise<void> {
  const { to, queue, dryRun = false } = options;
  if (queue === undefined) refuseOffset("--to", to);
  return withGroup(name, options, async ({ admin }, group) => {
    const preview = !dryRun && !options.yes ? await admin.seekGroup({ ...group, to, queue, dryRun: true }) : [];
    if (!dryRun) await confirm(options, `move ${describeGroupName(group)}, which ${describeSeek(preview)}`);
    const moves = await admin.seekGroup({ ...group, to, queue, dryRun });
    await printResult(
      options,
      { dryRun, moves },
      table(
        ["QUEUE", "FROM", "TO"],
        moves.map((move) => [move.queue, move.fromOffset, move.toOffset]),
      ),
      `This ${describeSeek(moves)}.`,
      dryRun ? "Nothing was moved: this is a dry run." : `Moved ${describeGroupName(group)}.`,
    );
  });
}

function pause(name: string, options: GroupOptions): Promise<void> {
  return withGroup(name, options, async ({ admin }, group) =>
    printResult(options, await admin.pauseGroup(group), `Paused ${describeGroupName(group)}.`),
  );
}

function resume(name: string, options: GroupOptions): Promise<void> {
  return withGroup(name, options, async ({ admin }, group) =>
    printResult(options, await admin.resumeGroup(group), `Resumed ${describeGroupName(group)}.`),
  );
}

function retry(name: string, options: SelectionOptions): Promise<void> {
  return withGroup(name, options, async ({ admin }, group) => {
    const result = await admin.retryMessages(selectionOf(group, options));
    await printResult(
      options,
      result,
      `Retrying ${counted(result.retried, "message")} now.${explainLeftAlone(result.retried, result.running)}`,
    );
  });
}

function skip(name: string, options: SelectionOptions): Promise<void> {
  requireSelection(options);
  return withGroup(name, options, async ({ admin }, group) => {
    const selection = selectionOf(group, options);
    await confirm(
      options,
      `give up on ${describeSelection(options, "failed messages")} in ${describeGroupName(group)}`,
    );
    const result = await admin.skipMessages(selection);
    await printResult(
      options,
      result,
      `Skipped ${counted(result.skipped, "message")}.${explainLeftAlone(result.skipped, result.running)}`,
    );
  });
}

function remove(name: string, options: GroupOptions): Promise<void> {
  return withGroup(name, options, async ({ admin }, group) => {
    await confirm(options, `delete ${describeGroupName(group)} with its progress and its dead letters`);
    await admin.deleteGroup(group);
    await printResult(options, { ...group, deleted: true }, `Deleted ${describeGroupName(group)}.`);
  });
}

function removeMember(name: string, options: GroupOptions & { member: string }): Promise<void> {
  const { member } = options;
  return withGroup(name, options, async ({ admin }, group) => {
    const words = `member ${member} of ${describeGroupName(group)}`;
    await confirm(options, `delete ${words} with its progress, and stop holding messages for it`);
    const { deleted } = await admin.deleteMember({ ...group, member });
    if (!deleted) {
      const next = commandLine(options, "group", "describe", name, "--topic", group.topic);
      throw new CommandError(`There is no ${words}. See its members with: ${next}`);
    }
    await printResult(options, { ...group, member, deleted }, `Deleted ${words}.`);
  });
}

function addSettingOptions(command: Command): Command {
  return addSettingFlags(addFilterOptions(command, { clears: command.name() === "update" }), GROUP_FLAGS);
}

export function registerGroup(program: Command): void {
  const group = program.command("group").alias("groups").description("Create, inspect and steer consumer groups");
  const verb = addVerb.bind(undefined, group);
  const change = (usage: string, asks: boolean, description: string, ...examples: string[]): Command =>
    addTopicOption(verb(usage, description, ...examples)).addOption(yesOption({ asks }));

  addSettingOptions(
    verb(
      "create <name>",
      "Create a group; doing it again with the same settings succeeds",
      "create billing --topic orders --max-attempts 5 --backoff 1s,10s,1m",
      `create eu-audit --topic orders --filter "region = 'eu'" --from latest`,
    )
      .alias("add")
      .requiredOption("-t, --topic <topic>", "the topic that it subscribes to", nonEmpty)
      .option("--from <start>", "earliest (default), latest, or a time", start),
  ).action(create);
  verb("list", "List groups, with their backlog and health", "list --topic orders")
    .alias("ls")
    .option("-t, --topic <topic>", "only this topic's", nonEmpty)
    .option("--search <text>", "only those whose name, or whose topic's, has this text", nonEmpty)
    .action(list);
  addTopicOption(
    verb("describe <name>", "Show the backlog and the members, and say why the group is stuck", "describe billing"),
  )
    .aliases(["info", "show", "status"])
    .action(describe);
  addTopicOption(
    verb("blockers <name>", "List the messages that hold up a key or a queue", "blockers billing --search declined"),
  )
    .option("--search <text>", "only those whose order key or last error has this text", nonEmpty)
    .option("-n, --count <n>", "list at most this many", positiveInteger)
    .action(blockers);
  addSettingOptions(
    change(
      "update <name>",
      true,
      "Change the settings given, while members run",
      "update billing --max-attempts 3",
      'update billing --tags "" --filter ""',
    ),
  )
    .alias("edit")
    .action(update);
  change(
    "seek <name>",
    true,
    "Move the group, to replay or to skip messages",
    'seek billing --to "1h ago" --dry-run',
    "seek billing --queue 3 --to 120 --yes",
  )
    .requiredOption("--to <start>", "earliest, latest, a time, or with --queue an offset", start)
    .option("-q, --queue <n>", "move only this queue", integer)
    .option("--dry-run", "show the moves and make none")
    .action(seek);
  change("pause <name>", false, "Stop handing out messages", "pause billing").action(pause);
  change("resume <name>", false, "Hand out messages again", "resume billing").action(resume);
  addSelectionOptions(
    change(
      "retry <name>",
      false,
      "Try failed messages again now, dead letters that block included",
      "retry billing --order-key order-17",
    ),
  ).action(retry);
  addSelectionOptions(
    change(
      "skip <name>",
      true,
      "Give up on failed messages, so that those behind them go on",
      "skip billing --queue 3 --offset 120",
    ),
    { destroys: true },
  ).action(skip);
  change("delete <name>", true, "Remove a group with its progress and dead letters", "delete billing --yes")
    .alias("rm")
    .action(remove);
  change("delete-member <name>", true, "Forget a broadcast member that is away", "delete-member cache --member pod-7")
    .requiredOption("--member <name>", "the member's name", nonEmpty)
    .action(removeMember);
  group.commands.forEach(addClientOptions);
}
