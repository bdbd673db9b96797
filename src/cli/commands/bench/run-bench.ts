import { randomBytes } from "node:crypto";
import { type Client, GantryError, type OutgoingMessage } from "../../../client/index.js";
import type { Latency } from "./latency.js";
import { measureConsume, measureEndToEnd, measureSend, type Rate } from "./measure.js";
import { RandomPayloads } from "./payloads.js";
import { JsonPayloads, realisticMessage } from "./realistic.js";

const GROUP = "bench";
/** If the benchmark is killed before it removes its topic, the messages still go. */
const SCRATCH_MAX_AGE_MS = 24 * 60 * 60 * 1000;
const WARM_UP_SHARE = 0.2;

export interface BenchSettings {
  messages: number;
  /** JSON of mixed sizes with a tag, a lookup key and properties, instead of random bytes. */
  realistic: boolean;
  /** For realistic messages, about their average. */
  bodyBytes: number;
  topics: number;
  queues: number;
  /** How many order keys the messages take in turn. With 0 they have none. A multiple of `topics`. */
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
  const { messages, realistic, queues, keys, inFlight, concurrency, singles } = settings;
  const { signal } = hooks;
  const payloads = realistic ? new JsonPayloads() : new RandomPayloads(settings.bodyBytes);
  const messageOf = (number: number): OutgoingMessage => {
    const [body, orderKey] = [payloads.bodyOf(number), keys > 0 ? `key-${number % keys}` : undefined];
    return realistic ? realisticMessage(body, orderKey, number) : { body, orderKey };
  };

  const sendAndConsume = (count: number, announce: boolean): Promise<Pick<BenchResult, "send" | "consume">> =>
    withScratchTopics(client, settings.topics, queues, async (topic: string[]) => {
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
  const oneAtATime = await withScratchTopics(client, 1, queues, (topic: string[]) =>
    measureSend(client, { topic, count: singles, inFlight: 1, messageOf, signal }),
  );
  hooks.onPhase?.("end to end");
  const endToEnd = await withScratchTopics(client, 1, queues, ([topic = ""]: string[]) =>
    measureEndToEnd(client, { topic, group: GROUP, count: singles, payloads, signal }),
  );
  return { settings, send, consume, oneAtATime, endToEnd };
}

async function withScratchTopics<T>(
  client: Client,
  count: number,
  queues: number,
  use: (topics: string[]) => Promise<T>,
): Promise<T> {
  const prefix = `gantry-bench-${randomBytes(6).toString("hex")}`;
  const topics: string[] = [];
  let failure: unknown;
  try {
    while (topics.length < count) {
      const topic = `${prefix}-${topics.length}`;
      await client.admin.createTopic({ name: topic, queues, maxAgeMs: SCRATCH_MAX_AGE_MS });
      topics.push(topic);
      await client.admin.createGroup({ name: GROUP, topic });
    }
    return await use(topics);
  } catch (error) {
    failure = error;
    throw error;
  } finally {
    await removeScratchTopics(client, topics, failure);
  }
}

/** If this fails too, the error names both the first `failure` and the topics that are left. */
async function removeScratchTopics(client: Client, topics: string[], failure: unknown): Promise<void> {
  try {
    await Promise.all(topics.map((topic: string) => client.admin.deleteTopic(topic)));
  } catch (caught) {
    const { code, reason } = GantryError.from(failure instanceof GantryError ? failure : caught);
    const others = topics.length > 1 ? `, and likewise up to ${topics.at(-1)}` : "";
    const hint = `The benchmark's topics may be left behind. Remove them with: gantry topic delete ${topics[0]}${others}`;
    throw new GantryError(code, reason, { hint, cause: caught });
  }
}
