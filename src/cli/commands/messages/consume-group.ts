// `consume --group`. A message is acknowledged only after it has been written to stdout.
import type { Client, Delivery } from "../../../client/index.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { isPattern } from "../../../common/model/topic-patterns.js";
import { commandLine } from "../../client.js";
import { IdleTimer } from "./idle-timer.js";
import { formatMessages } from "../../output/message-output.js";
import { refuseOffset } from "../../options.js";
import { note, write } from "../../output/output.js";
import { SETTLE_MS, interruptSignal } from "../../stop-signal.js";
import { type ConsumeFlags, noteWaiting, Warnings } from "./consume-shared.js";

const BATCH_MESSAGES = 1000;
/** After a failed write: time to store the acknowledgements of what was written before it. */
const HAND_BACK_MS = 500;

/** Says that an existing group ignores `--from`. Otherwise the user would wait for a replay that never comes. */
async function noteIgnoredStart(client: Client, topic: string, name: string, options: ConsumeFlags): Promise<void> {
  try {
    const { mode } = await client.admin.describeGroup({ topic, name });
    if (mode === "broadcast" && options.member === undefined) return;
  } catch (error) {
    if (error instanceof GantryError && error.code.endsWith("_NOT_FOUND")) return;
    throw error;
  }
  const seek = commandLine(options, "group", "seek", name, "--topic", topic, "--to", "START");
  note(`Group ${name} exists, so it goes on from its own place and ignores --from. To move it: ${seek}`);
}

function isMissing(client: Client, topic: string): Promise<boolean> {
  return client.admin.describeTopic(topic).then(
    () => false,
    (error: unknown) => {
      if (error instanceof GantryError && error.code === "TOPIC_NOT_FOUND") return true;
      throw error;
    },
  );
}

function emitCopy(topic: string, { emit, body, tag, orderKey, lookupKeys, properties, priority }: Delivery): void {
  emit(topic, { body, tag, orderKey, lookupKeys, properties, priority });
}

/** Returning from the handler acknowledges its batch, so it returns only once the batch is written. */
export async function consumeGroup(
  client: Client,
  topic: string | string[],
  group: string,
  options: ConsumeFlags,
): Promise<void> {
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
      if (options.emit !== undefined) for (const message of messages) emitCopy(options.emit, message);
      await write(formatMessages(messages, options));
      idle.restart();
    } catch (error) {
      failure ??= error as Error;
      // Throwing would cost the messages an attempt. A batch that is still running at close is released without one.
      consumer.close({ timeoutMs: HAND_BACK_MS }).catch(() => undefined);
      await consumer.closed;
      throw error;
    }
  };
  const from = refuseOffset("--from", options.from);
  if (from !== undefined && typeof topic === "string") await noteIgnoredStart(client, topic, group, options);
  const newTopics: string[] = [];
  for (const name of [topic].flat()) if (!isPattern(name) && (await isMissing(client, name))) newTopics.push(name);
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
      // Until the consumer has joined, an error is either temporary or ends the command by itself.
      onError(error, message) {
        // The topic of --emit refused a copy. It would refuse the others too, and make dead letters of them all.
        if (message && error instanceof GantryError && error.code !== "LEASE_LOST") {
          failure ??= error;
          finished.abort();
        } else if (joined && !failure) warnings.hear(error);
      },
    },
    printBatch,
  );
  // If stdout is still blocked after SETTLE_MS, the unwritten batch goes back to the group at no cost in attempts.
  interruptSignal().addEventListener(
    "abort",
    () => void consumer.close({ timeoutMs: SETTLE_MS }).catch(() => undefined),
  );
  try {
    // The consumer may close, on --count or a signal, before it has joined on every broker.
    joined = await consumer.ready.then(
      () => true,
      () => false,
    );
    if (joined) {
      // A missing topic may only mean that no sender has started yet, but its name may also be mistyped.
      for (const name of newTopics)
        note(`warning: Topic ${quote(name)} did not exist, and has been created. Check its name.`);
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
