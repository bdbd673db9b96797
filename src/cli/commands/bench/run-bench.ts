import { randomBytes } from "node:crypto";
import { type Client, GantryError, type OutgoingMessage } from "../../../client/index.js";
import type { Latency } from "./latency.js";
import { measureConsume, measureEndToEnd, measureSend, type Rate } from "./measure.js";
import { Payloads } from "./payloads.js";

const GROUP = "bench";
/** If the benchmark is killed before it removes its topic, the messages still go. */
const SCRATCH_MAX_AGE_MS = 24 * 60 * 60 * 1000;
const WARM_UP_SHARE = 0.2;

export interface BenchSettings {
  messages: number;
  bodyBytes: number;
  queues: number;
  /** How many order keys the messages take in turn. With 0 they have none. */
  keys: number;
  inFlight: number;
  concurrency: number;
  /** How many messages each of the two one-at-a-time phases sends. */
  singles: number;
}

export interface BenchResult {
  settings: BenchSettings;
  send: Rate & { latency: Latency };
  consume: Rate & { redelivered: number };
  oneAtATime: Rate & { latency: Latency };
  endToEnd: Latency;
}

export interface BenchHooks {
  signal?: AbortSignal;
  /** Called with the name of each phase as it begins. */
  onPhase?(phase: string): void;
}

export async function runBench(client: Client, settings: BenchSettings, hooks: BenchHooks = {}): Promise<BenchResult> {
  const { messages, queues, keys, inFlight, concurrency, singles } = settings;
  const { signal } = hooks;
  const payloads = new Payloads(settings.bodyBytes);
  const messageOf = (number: number): OutgoingMessage =>
    keys > 0 ? { body: payloads.bodyOf(number), orderKey: `key-${number % keys}` } : { body: payloads.bodyOf(number) };

  const sendAndConsume = (count: number, announce: boolean): Promise<Pick<BenchResult, "send" | "consume">> =>
    withScratchTopic(client, queues, async (topic: string) => {
      if (announce) hooks.onPhase?.("send");
      const send = await measureSend(client, { topic, count, inFlight, messageOf, signal });
      if (announce) hooks.onPhase?.("consume");
      const run = { topic, group: GROUP, count, payloads, concurrency, sequences: keys, signal };
      return { send, consume: await measureConsume(client, run) };
    });

  hooks.onPhase?.("warm-up");
  await sendAndConsume(Math.ceil(messages * WARM_UP_SHARE), false);
  const { send, consume } = await sendAndConsume(messages, true);
  hooks.onPhase?.("one at a time");
  const oneAtATime = await withScratchTopic(client, queues, (topic: string) =>
    measureSend(client, { topic, count: singles, inFlight: 1, messageOf, signal }),
  );
  hooks.onPhase?.("end to end");
  const endToEnd = await withScratchTopic(client, queues, (topic: string) =>
    measureEndToEnd(client, { topic, group: GROUP, count: singles, payloads, signal }),
  );
  return { settings, send, consume, oneAtATime, endToEnd };
}

async function withScratchTopic<T>(client: Client, queues: number, use: (topic: string) => Promise<T>): Promise<T> {
  const topic = `gantry-bench-${randomBytes(6).toString("hex")}`;
  await client.admin.createTopic({ name: topic, queues, maxAgeMs: SCRATCH_MAX_AGE_MS });
  let failure: unknown;
  try {
    await client.admin.createGroup({ name: GROUP, topic });
    return await use(topic);
  } catch (error) {
    failure = error;
    throw error;
  } finally {
    await removeScratchTopic(client, topic, failure);
  }
}

/** If this fails too, the error names both the first `failure` and the topic that is left. */
async function removeScratchTopic(client: Client, topic: string, failure: unknown): Promise<void> {
  try {
    await client.admin.deleteTopic(topic);
  } catch (caught) {
    const { code, reason } = GantryError.from(failure instanceof GantryError ? failure : caught);
    const hint = `The benchmark's topic may be left behind. Remove it with: gantry topic delete ${topic}`;
    throw new GantryError(code, reason, { hint, cause: caught });
  }
}
