import type { Command } from "commander";
import type { FindQuery, FoundMessage, Standing } from "../../../client/index.js";
import { quote } from "../../../common/model/errors.js";
import { formatDuration } from "../../../common/model/quantities.js";
import { type ClientOptions, addClientOptions, commandLine, withClient } from "../../client.js";
import { CommandError, UsageError } from "../../errors.js";
import { messageJson, previewBody } from "../../output/message-output.js";
import { addExamples, integer, nonEmpty, positiveInteger, time } from "../../options.js";
import { type Cell, fields, print, printResult, table } from "../../output/output.js";
import { formatWait } from "../../output/text.js";

interface FindOptions extends ClientOptions, Omit<FindQuery, "topic" | "pageSize"> {
  count?: number;
}

const BODY_CHARACTERS_MAX = 1000;

function standingRow({ group, member, state, attempts, retryAt, error }: Standing): Cell[] {
  const wait = { retrying: "retrying in", deferred: "deferred for" }[state as string];
  const label = wait && retryAt ? `${wait} ${formatWait(retryAt)}` : state.replaceAll("-", " ");
  return [member ? `${group} (${member})` : group, label, attempts, error];
}

function standingLines(
  { message, state, standings, standingsCut, dueAt }: FoundMessage,
  options: FindOptions,
): string[] {
  if (state === "delayed") {
    const due = dueAt ? ` until ${dueAt.toISOString()}, in ${formatWait(dueAt)}` : "";
    return [`It is delayed${due}. To cancel it: ${commandLine(options, "cancel", message.topic, message.id)}`];
  }
  if (state === "undecided") {
    return [
      `It is a half message with no outcome. To commit it: ${commandLine(options, "transaction", "commit", message.id)}`,
    ];
  }
  if (standings.length === 0) return ["The topic has no groups."];
  const lines = table(["GROUP", "STATE", "FAILED ATTEMPTS", "LAST ERROR"], standings.map(standingRow));
  if (standings.some((standing) => standing.state === "unknown"))
    lines.push("Unknown: the group is done with it, but an older release or damage has left no record of how.");
  return standingsCut ? [...lines, "There are more groups and members than can be shown."] : lines;
}

function foundLines(found: FoundMessage, options: FindOptions): string[] {
  const { id, queue, offset, storedAt, tag, orderKey, lookupKeys, properties, idempotencyKey, body } = found.message;
  const { priority, ttlMs } = found.message;
  const described = fields({
    Id: id,
    Place: offset === undefined ? `queue ${queue}` : `queue ${queue}, offset ${offset}`,
    Stored: storedAt.toISOString(),
    Priority: priority || undefined,
    // The time to live of a delayed or half message starts when the message is enqueued.
    Expires:
      ttlMs &&
      (offset === undefined
        ? `${formatDuration(ttlMs)} after it is enqueued`
        : new Date(storedAt.getTime() + ttlMs).toISOString()),
    Tag: tag,
    "Order key": orderKey,
    "Lookup keys": lookupKeys.join(", "),
    Properties: Object.entries(properties)
      .map((pair) => pair.join("="))
      .join(", "),
    "Idempotency key": idempotencyKey,
    "Reply by": found.message.replyBy?.toISOString(),
    Body: previewBody(body, BODY_CHARACTERS_MAX),
  });
  return [...described, ...standingLines(found, options).map((line) => `  ${line}`)];
}

async function find(topic: string, options: FindOptions): Promise<void> {
  const { id, lookupKey, orderKey, queue, offset, delayed, since, until, search } = options;
  const ways = [id, lookupKey, orderKey, queue, lookupKey === undefined ? delayed : undefined].filter(
    (way) => way !== undefined,
  );
  if (ways.length !== 1 || (queue === undefined) !== (offset === undefined)) {
    throw new UsageError("Give exactly one of --lookup-key, --order-key, --id, --delayed, or --queue with --offset.");
  }
  if ((since ?? until) && (lookupKey ?? orderKey) === undefined) {
    throw new UsageError("--since and --until need --lookup-key or --order-key.");
  }
  await withClient(options, async ({ admin }) => {
    let count = 0;
    const query: FindQuery = { topic, id, lookupKey, orderKey, queue, offset, delayed, since, until, search };
    for await (const found of admin.findMessages(query)) {
      const { message, ...rest } = found;
      if (count > 0 && !options.json) await print("");
      await printResult(options, { ...messageJson(message), ...rest }, foundLines(found, options));
      if (++count === options.count) break;
    }
    if (count > 0) return;
    if (delayed && !search && !lookupKey) throw new CommandError(`${quote(topic)} has no pending delayed message.`);
    throw new CommandError(
      `No message of ${quote(topic)} matches. Keys must match exactly, and old messages expire, processed or not. Dead letters outlive them: see gantry dead-letter list.`,
    );
  });
}

export function registerFind(program: Command): void {
  const command = program
    .command("find")
    .description("Look messages up, and see where they stand in each group")
    .argument("<topic>")
    .option("--lookup-key <key>", "those with this lookup key", nonEmpty)
    .option("-k, --order-key <key>", "those with this order key", nonEmpty)
    .option("--id <id>", "the one with this id, also if it is delayed or a half message", nonEmpty)
    .option("-q, --queue <n>", "with --offset, the one at that place", integer)
    .option("--offset <n>", "its offset in that queue", integer)
    .option("--delayed", "every pending delayed message, or with --lookup-key those that have it")
    .option("--since <time>", "with a key: stored at or after this time", time)
    .option("--until <time>", "with a key: stored before this time", time)
    .option("--search <text>", "of those, only the ones whose id, tag, keys or body have this text", nonEmpty)
    .option("-n, --count <n>", "show at most this many", positiveInteger)
    .action(find);
  addExamples(
    addClientOptions(command),
    "gantry find orders --lookup-key invoice-81",
    'gantry find orders --order-key order-17 --since "1h ago"',
    "gantry find orders --queue 3 --offset 120 --json",
  );
}
