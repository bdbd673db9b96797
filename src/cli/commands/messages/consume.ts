import { type Command, Option } from "commander";
import { isPattern, TopicPatterns } from "../../../common/model/topic-patterns.js";
import { addClientOptions, withClient } from "../../client.js";
import { UsageError } from "../../errors.js";
import {
  addExamples,
  addFilterOptions,
  choice,
  duration,
  integer,
  nonEmpty,
  positiveInteger,
  refuseOffset,
  start,
} from "../../options.js";
import type { ConsumeFlags } from "./consume-shared.js";

async function consume(given: string, options: ConsumeFlags): Promise<void> {
  const { group } = options;
  const topic = given.includes(",") || isPattern(given) ? given.split(",").map((one) => one.trim()) : given;
  if (group === undefined && typeof topic !== "string")
    throw new UsageError("Several topics, or a pattern, need --group.");
  if (group !== undefined && (options.queue !== undefined || options.until !== undefined)) {
    throw new UsageError("--queue and --until only read. Leave --group out, or move the group with: gantry group seek");
  }
  if (group !== undefined && options.preferReplica !== undefined) {
    throw new UsageError("--prefer-replica only reads. Leave --group out: a group is served by the leaders.");
  }
  if (group === undefined && (options.member ?? options.mode ?? options.order)) {
    throw new UsageError("--member, --mode and --order need --group.");
  }
  if (options.emit !== undefined && (group === undefined || new TopicPatterns([topic].flat()).matches(options.emit))) {
    throw new UsageError("--emit needs --group, and another topic than the one that is consumed.");
  }
  if (options.queue === undefined) {
    refuseOffset("--from", options.from);
    refuseOffset("--until", options.until);
  }
  await withClient(options, async (client) => {
    if (group === undefined) return (await import("./consume-read.js")).readTopic(client, given, options);
    return (await import("./consume-group.js")).consumeGroup(client, topic, group, options);
  });
}

export function registerConsume(program: Command): void {
  const command = program
    .command("consume")
    .alias("sub")
    .summary("Print a topic's messages, alone or as a member of a group")
    .description(
      "Print one body a line. With --group, each message is acknowledged once it is written, and the command waits " +
        "for more. Without it nothing changes, and the command ends with the topic unless --count, --idle or --follow " +
        "makes it wait.",
    )
    .argument("<topic>", 'with --group, also a pattern such as "orders.*", or several with commas between')
    .option("-g, --group <name>", "consume as a member of this group, which is created if it is new", nonEmpty)
    .option("-n, --count <n>", "stop after this many messages", positiveInteger)
    .option("--idle <duration>", "stop after this long without a message", duration)
    .option("-f, --follow", "wait for new messages")
    .option("-q, --queue <n>", "read only this queue", integer)
    .option(
      "--from <start>",
      "earliest (default), latest, a time, or with --queue an offset; a group that exists ignores it",
      start,
    )
    .option("--until <start>", "stop before this place", start)
    .option("--prefer-replica <broker|any>", "read this broker's in-sync replicas, or any follower's", nonEmpty)
    .addOption(new Option("--raw", "print no line end after a body").conflicts("json"));
  addFilterOptions(command)
    .option(
      "--emit <topic>",
      "with --group: also send each message there, exactly once, as it is acknowledged",
      nonEmpty,
    )
    .option("--member <name>", "this member's name; a broadcast group keeps progress under it", nonEmpty)
    .option("--mode <mode>", "what the group must be: shared or broadcast", choice("shared", "broadcast"))
    .option("--order <order>", "what the group must have: key, queue or none", choice("key", "queue", "none"))
    .action(consume);
  addExamples(
    addClientOptions(command),
    "gantry consume orders --group billing --count 10",
    "gantry consume orders --group archive --emit orders-archive",
    'gantry consume "orders.*,refunds" --group audit --json',
    'gantry consume orders --from "5m ago" --follow',
    "gantry consume orders --queue 3 --from 120 --count 1 --json",
    `gantry consume orders --tags payment --filter "region = 'eu'"`,
  );
}
