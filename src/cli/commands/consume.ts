import { type Command, Option } from "commander";
import { formatDuration } from "../../app/config-values.js";
import type { Client, Delivery, Gap, GroupMode, GroupOrder, Message, ReadOptions } from "../../client/index.js";
import { GantryError, quote } from "../../model/errors.js";
import { BatchWriter } from "../batch-writer.js";
import { type ClientOptions, addClientOptions, commandLine, withClient } from "../client.js";
import { CommandError, UsageError } from "../errors.js";
import { IdleTimer } from "../idle-timer.js";
import { type MessageFormat, formatMessages } from "../message-output.js";
import {
  type FilterOptions,
  addExamples,
  addFilterOptions,
  choice,
  duration,
  integer,
  nonEmpty,
  positiveInteger,
  refuseOffset,
  start,
} from "../options.js";
import { note, write } from "../output.js";
import { stopSignal } from "../stop-signal.js";
import { counted } from "../text.js";
import type { Start } from "../time.js";

interface ConsumeOptions extends ClientOptions, FilterOptions, MessageFormat {
  group?: string;
  queue?: number;
  from?: Start;
  until?: Start;
  count?: number;
  idle?: number;
  follow?: boolean;
  preferReplica?: string;
  member?: string;
  mode?: GroupMode;
  order?: GroupOrder;
}

const BATCH_MESSAGES = 1000;
/** After a failed write: time to store the acknowledgements of what was written before it. */
const HAND_BACK_MS = 500;
const PROBE_MS = 1000;
const WARNING_INTERVAL_MS = 10_000;

/** Reports trouble that the SDK rides through, without flooding the screen. */
class Warnings {
  private lastAtMs: number | undefined;
  private pending: NodeJS.Immediate | undefined;

  readonly hear: (error: Error) => void = (error) => {
    if (this.lastAtMs !== undefined && performance.now() - this.lastAtMs < WARNING_INTERVAL_MS) return;
    this.lastAtMs = performance.now();
    // The SDK also reports a fatal error here. The command then ends with it before this turn is over.
    this.pending = setImmediate(() => note(`warning: ${error.message}`));
  };

  dropPending(): void {
    clearImmediate(this.pending);
  }

  /** A quiet topic and a server that has gone look alike to `--idle`, but only the first is success. */
  async requireServer(client: Client, topic: string): Promise<void> {
    if (this.lastAtMs !== undefined) await client.admin.describeTopic(topic, { timeoutMs: PROBE_MS });
  }
}

function noteWaiting({ idle }: ConsumeOptions): void {
  if (!process.stderr.isTTY) return;
  note(
    `Waiting for messages. Ctrl-C stops${idle === undefined ? "" : `, and so does ${formatDuration(idle)} without one`}.`,
  );
}

/** Someone who expects a replay would otherwise wait for it in vain. */
async function noteIgnoredStart(client: Client, topic: string, name: string, options: ConsumeOptions): Promise<void> {
  try {
    await client.admin.describeGroup({ topic, name });
  } catch (error) {
    if (error instanceof GantryError && error.code.endsWith("_NOT_FOUND")) return;
    throw error;
  }
  const seek = commandLine(options, "group", "seek", name, "--topic", topic, "--to", "START");
  note(`Group ${name} exists, so it goes on from its own place and ignores --from. To move it: ${seek}`);
}

/** Returning from the handler acknowledges its batch, so it returns only once the batch is written. */
async function consumeGroup(client: Client, topic: string, group: string, options: ConsumeOptions): Promise<void> {
  const { tags, filter, member, mode, order } = options;
  const warnings = new Warnings();
  const finished = new AbortController();
  const idle = new IdleTimer(options.idle, () => finished.abort());
  let failure: Error | undefined;
  let started = false;
  let joined = false;

  const printBatch = async (messages: Delivery[]): Promise<void> => {
    started = true;
    idle.pause();
    try {
      await write(formatMessages(messages, options));
      idle.restart();
    } catch (error) {
      failure ??= error as Error;
      // Throwing would cost the messages an attempt. A batch that is still running at close is handed back free.
      consumer.close({ timeoutMs: HAND_BACK_MS }).catch(() => undefined);
      await consumer.closed;
      throw error;
    }
  };
  const from = refuseOffset("--from", options.from);
  if (from !== undefined) await noteIgnoredStart(client, topic, group, options);
  const consumer = client.consumeBatches(
    {
      topic,
      group,
      tags,
      filter,
      member,
      mode,
      order,
      from,
      limit: options.count,
      batchSize: BATCH_MESSAGES,
      signal: finished.signal,
      // Until it has joined, trouble either passes or ends the command with its own error.
      onError: (error) => joined && !failure && warnings.hear(error),
    },
    printBatch,
  );
  stopSignal().addEventListener("abort", () => finished.abort());
  try {
    // It may close, by its count or a signal, before it has joined on every broker.
    joined = await consumer.ready.then(
      () => true,
      () => false,
    );
    if (joined) {
      if (options.count === undefined) noteWaiting(options);
      if (!started) idle.restart();
    }
    await consumer.closed;
  } catch (error) {
    warnings.dropPending();
    throw failure ?? error;
  } finally {
    idle.pause();
  }
  if (failure) throw failure;
  await warnings.requireServer(client, topic);
}

/** The reads to make, in order. What is there already is read first, so that `--idle` can never cut it short. */
async function planReads(client: Client, topic: string, options: ConsumeOptions): Promise<Partial<ReadOptions>[]> {
  const { from, until, queue, count, idle } = options;
  const follow = options.follow ?? (until === undefined && (count !== undefined || idle !== undefined));
  // A reader may start before the first sender. A read, even an empty one, creates the topic if the server allows.
  if (follow) await client.read({ topic, from: "latest" })[Symbol.asyncIterator]().next();
  // Also makes sure of the server and the topic, so that later trouble is worth riding through.
  const ends = await client.admin.findOffsets({ topic, at: "latest" });
  if (!follow || idle === undefined || until !== undefined) return [{ from, until, follow }];
  const end = queue === undefined ? ends : ends[queue];
  return [...(from === "latest" ? [] : [{ from, until: end }]), { from: end, follow }];
}

/** A mistyped name would otherwise pass for a broker without a copy, and the leaders would be read. */
async function chooseReplica(client: Client, name: string | undefined): Promise<string | boolean> {
  if (name === undefined) return false;
  const names = (await client.admin.describeCluster()).brokers.map((broker) => broker.name);
  if (names.includes(name)) return name;
  if (name.toLowerCase() === "any") return true;
  throw new CommandError(
    `There is no broker ${quote(name)}. Give --prefer-replica one of: ${[...names, "any"].join(", ")}`,
  );
}

async function readTopic(client: Client, topic: string, options: ConsumeOptions): Promise<void> {
  const { queue, tags, filter } = options;
  const preferReplica = await chooseReplica(client, options.preferReplica);
  const warnings = new Warnings();
  const finished = new AbortController();
  const idle = new IdleTimer(options.idle, () => finished.abort());
  const output = new BatchWriter<Message>(
    (messages) => formatMessages(messages, options),
    () => finished.abort(),
  );
  stopSignal().addEventListener("abort", () => finished.abort());
  let printed = 0;
  let missing = 0;
  const onGap = (gap: Gap): void => {
    if (gap.error.code === "OFFSETS_JUMPED") return note(`warning: ${gap.error.reason}`);
    missing += gap.count;
    note(
      `warning: queue ${gap.queue} lacks ${counted(gap.count, "message")} from offset ${gap.offset}: ${gap.error.message}`,
    );
  };

  try {
    for (const plan of await planReads(client, topic, options)) {
      if (finished.signal.aborted || printed === options.count) break;
      if (plan.follow && options.count === undefined) noteWaiting(options);
      if (plan.follow) idle.restart();
      const request = { topic, queue, tags, filter, preferReplica, ...plan, signal: finished.signal, onGap };
      for await (const message of client.read({ ...request, onError: warnings.hear })) {
        if (!output.add(message, message.body.length)) {
          idle.pause();
          await output.flush();
        }
        if (++printed === options.count) break;
        if (plan.follow) idle.restart();
      }
    }
  } finally {
    idle.pause();
    await output.flush();
  }
  if (missing > 0) throw new CommandError(`${counted(missing, "message")} could not be read: see the warnings above.`);
  await warnings.requireServer(client, topic);
}

async function consume(topic: string, options: ConsumeOptions): Promise<void> {
  const { group } = options;
  if (group !== undefined && (options.queue !== undefined || options.until !== undefined)) {
    throw new UsageError("--queue and --until only read. Leave --group out, or move the group with: gantry group seek");
  }
  if (group !== undefined && options.preferReplica !== undefined) {
    throw new UsageError("--prefer-replica only reads. Leave --group out: a group is served by the leaders.");
  }
  if (group === undefined && (options.member ?? options.mode ?? options.order)) {
    throw new UsageError("--member, --mode and --order need --group.");
  }
  if (options.queue === undefined) {
    refuseOffset("--from", options.from);
    refuseOffset("--until", options.until);
  }
  await withClient(options, (client) =>
    group === undefined ? readTopic(client, topic, options) : consumeGroup(client, topic, group, options),
  );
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
    .argument("<topic>")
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
    .option("--prefer-replica <broker|any>", "read this broker's in-sync copies, or any follower's", nonEmpty)
    .addOption(new Option("--raw", "print no line end after a body").conflicts("json"));
  addFilterOptions(command)
    .option("--member <name>", "this member's name; a broadcast group keeps progress under it", nonEmpty)
    .option("--mode <mode>", "what the group must be: shared or broadcast", choice("shared", "broadcast"))
    .option("--order <order>", "what the group must have: key, queue or none", choice("key", "queue", "none"))
    .action(consume);
  addExamples(
    addClientOptions(command),
    "gantry consume orders --group billing --count 10",
    'gantry consume orders --from "5m ago" --follow',
    "gantry consume orders --queue 3 --from 120 --count 1 --json",
    `gantry consume orders --tags payment --filter "region = 'eu'"`,
  );
}
