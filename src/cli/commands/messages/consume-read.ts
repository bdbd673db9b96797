// `consume` without a group.
import type { Client, Gap, Message, ReadOptions } from "../../../client/index.js";
import { quote } from "../../../common/model/errors.js";
import { BatchWriter } from "../../output/batch-writer.js";
import { CommandError } from "../../errors.js";
import { IdleTimer } from "./idle-timer.js";
import { formatMessages } from "../../output/message-output.js";
import { note } from "../../output/output.js";
import { interruptSignal } from "../../stop-signal.js";
import { type ConsumeFlags, noteWaiting, Warnings } from "./consume-shared.js";
import { counted } from "../../../common/util/count-text.js";

/** The reads to make, in order. What is there already is read first, so that `--idle` can never cut it short. */
async function planReads(client: Client, topic: string, options: ConsumeFlags): Promise<Partial<ReadOptions>[]> {
  const { from, until, queue, count, idle } = options;
  const follow = options.follow ?? (until === undefined && (count !== undefined || idle !== undefined));
  // This call also proves that the server and the topic exist, so later errors are worth retrying.
  const ends = await client.admin.findOffsets({ topic, at: "latest" });
  if (!follow || idle === undefined || until !== undefined) return [{ from, until, follow }];
  const end = queue === undefined ? ends : ends[queue];
  return [...(from === "latest" ? [] : [{ from, until: end }]), { from: end, follow }];
}

/** Refuses an unknown broker. The SDK would take it for one that has no replica, and read the leaders instead. */
async function chooseReplica(client: Client, name: string | undefined): Promise<string | boolean> {
  if (name === undefined) return false;
  const names = (await client.admin.describeCluster()).brokers.map((broker) => broker.name);
  if (names.includes(name)) return name;
  if (name.toLowerCase() === "any") return true;
  throw new CommandError(
    `There is no broker ${quote(name)}. Give --prefer-replica one of: ${[...names, "any"].join(", ")}`,
  );
}

export async function readTopic(client: Client, topic: string, options: ConsumeFlags): Promise<void> {
  const { queue, tags, filter } = options;
  const preferReplica = await chooseReplica(client, options.preferReplica);
  const warnings = new Warnings();
  const finished = new AbortController();
  const idle = new IdleTimer(options.idle, () => finished.abort());
  const output = new BatchWriter<Message>(
    (messages) => formatMessages(messages, options),
    () => finished.abort(),
  );
  interruptSignal().addEventListener("abort", () => finished.abort());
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
