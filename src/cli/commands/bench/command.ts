import { type Command, Option } from "commander";
import { formatSize } from "../../../common/model/quantities.js";
import { LIMITS } from "../../../common/model/limits.js";
import { addClientOptions, type ClientOptions, withClient } from "../../client.js";
import { CommandError, UsageError } from "../../errors.js";
import { addExamples, integer, positiveInteger, size } from "../../options.js";
import { note, printResult } from "../../output/output.js";
import { interruptSignal } from "../../stop-signal.js";
import { BODY_BYTES_MIN } from "./payloads.js";
import { formatResult } from "./report.js";
import type { BenchSettings } from "./run-bench.js";
import { counted } from "../../../common/util/count-text.js";

const MIB = 1024 * 1024;
/** Checking what was consumed takes a byte for each message. */
const MESSAGES_MAX = 100_000_000;
const KEYS_MAX = 10_000_000;
const IN_FLIGHT_MAX = 65_536;
const IN_FLIGHT_BYTES_MAX = 128 * MIB;
const TOPICS_MAX = 1000;
const USUAL = { topics: 1, queues: 8, keys: 0 };
const REALISTIC = { topics: 100, queues: 4, keys: 100_000 };
const SINGLES_MAX = 1000;
/** After a signal: time for a fully loaded server to remove the scratch topic. */
const CLEAN_UP_MS = 5000;

interface BenchOptions extends ClientOptions {
  realistic?: boolean;
  topics?: number;
  size?: number;
  count?: number;
  queues?: number;
  keys?: number;
  inFlight?: number;
  concurrency?: number;
}

export function registerBench(program: Command): void {
  const command = program
    .command("bench")
    .summary("Measure a server's rates and latencies")
    .description(
      "Measure a server's rates and latencies through the SDK, and check that what was consumed is what was sent. " +
        "It loads the server fully, on scratch topics that it removes.",
    )
    .option("--size <size>", "the size of each body; default 1KiB", size)
    .addOption(
      new Option(
        "--realistic",
        "JSON of mixed sizes with a tag, keys and properties; sets 100 topics of 4 queues, and 100,000 order keys",
      ).conflicts("size"),
    )
    .option("--topics <n>", "spread the messages over this many topics; default 1", positiveInteger)
    .option("--count <n>", "how many messages to send and consume; default 200,000, or 256MiB", positiveInteger)
    .option("--queues <n>", "each topic's queues; default 8", positiveInteger)
    .option("--keys <n>", "spread the messages over this many order keys; default none", integer)
    .option("--in-flight <n>", "how many sends are unanswered at a time; default 4,096, or 16MiB", positiveInteger)
    .option("--concurrency <n>", "how many handlers run at a time; default 64", positiveInteger)
    .action(bench);
  addExamples(
    addClientOptions(command),
    "gantry bench",
    "gantry bench --realistic",
    "gantry bench --size 100B --count 1000000 --keys 10000 --json",
  );
}

function settingsOf(options: BenchOptions): BenchSettings {
  const bodyBytes = within("--size", options.size ?? 1024, BODY_BYTES_MIN, LIMITS.bodyBytes);
  const fitting = (bytes: number, most: number): number => Math.min(most, Math.floor(bytes / bodyBytes));
  const messages = within("--count", options.count ?? fitting(256 * MIB, 200_000), 1, MESSAGES_MAX);
  const inFlightMax = fitting(IN_FLIGHT_BYTES_MAX, IN_FLIGHT_MAX);
  const usual = options.realistic ? REALISTIC : USUAL;
  const topics = within("--topics", options.topics ?? usual.topics, 1, TOPICS_MAX);
  return {
    messages,
    realistic: options.realistic ?? false,
    bodyBytes,
    topics,
    queues: within("--queues", options.queues ?? usual.queues, 1, LIMITS.queuesPerTopic),
    // Rounded up, so that each key stays in one topic.
    keys: topics * Math.ceil(within("--keys", options.keys ?? usual.keys, 0, KEYS_MAX) / topics),
    inFlight: within("--in-flight", options.inFlight ?? fitting(16 * MIB, 4096), 1, inFlightMax),
    concurrency: within("--concurrency", options.concurrency ?? 64, 1, LIMITS.pullMessages),
    singles: Math.min(SINGLES_MAX, Math.ceil(messages / 10)),
  };
}

function within(flag: string, value: number, least: number, most: number): number {
  if (value >= least && value <= most) return value;
  throw new UsageError(`${flag} ${value} is out of range. Use ${least} to ${most}.`);
}

async function bench(options: BenchOptions): Promise<void> {
  const settings = settingsOf(options);
  const signal = interruptSignal(CLEAN_UP_MS);
  const { runBench } = await import("./run-bench.js");
  const onPhase = (phase: string): void => {
    if (process.stderr.isTTY) note(`${phase}…`);
  };
  try {
    const result = await withClient(options, (client) => runBench(client, settings, { signal, onPhase }));
    const keys = settings.keys > 0 ? `, with ${counted(settings.keys, "order key")}` : "";
    const load = `${counted(settings.messages, "message")} of ${settings.realistic ? "JSON" : formatSize(settings.bodyBytes)}`;
    const topics = settings.topics > 1 ? ` in each of ${counted(settings.topics, "topic")}` : "";
    await printResult(
      options,
      result,
      `${load} on ${counted(settings.queues, "queue")}${topics}${keys}`,
      "",
      formatResult(result),
    );
  } catch (error) {
    if (!signal.aborted || error !== signal.reason) throw error;
    throw new CommandError("The benchmark was interrupted. Its topics are removed.");
  }
}
