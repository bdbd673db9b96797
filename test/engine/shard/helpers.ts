import { create, fromBinary, type MessageInitShape } from "@bufbuild/protobuf";
import type { GroupDefinition, TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import {
  FindMessagesRequestSchema,
  type FoundMessage,
  ListTransactionsRequestSchema,
} from "../../../gen/gantry/v1/admin_pb.js";
import { ReadRequestSchema, ReadResponseSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import { BatchSequenceSchema } from "../../../gen/gantry/v1/producer_pb.js";
import { type Transaction, TransactionOptionsSchema } from "../../../gen/gantry/v1/transaction_pb.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { repairShard } from "../../../src/engine/offline/repair-shard.js";
import { verifyShard } from "../../../src/engine/offline/verify-shard.js";
import { afterEach, expect } from "vitest";
import { bodyOf, type HarnessOptions, SHARD_ID, ShardHarness } from "../../support/shard-harness.js";
import { SimulatedDisk } from "../../support/simulated-disk.js";

export const SECOND = 1000;
export const HOUR = 3600 * SECOND;
export const DAY = 24 * HOUR;
export const SEGMENT = 32 * 1024;

/** Returns a function that opens shards. Each is closed after its test, and must not have failed by then. */
export function useShards() {
  const opened: ShardHarness[] = [];
  afterEach(async () => {
    for (const h of opened.splice(0)) {
      await h.close();
      expect(h.failures.filter(({ message }) => !message.includes("simulated") && !message.includes("EIO"))).toEqual(
        [],
      );
    }
  });
  return async (options: HarnessOptions = {}) => {
    opened.push(await ShardHarness.open({ segmentBytes: SEGMENT, ...options }));
    return opened.at(-1)!;
  };
}

export const range = (count: number, from = 0) => Array.from({ length: count }, (_, index) => from + index);
export const bodies = (messages: readonly { body: Uint8Array }[]) => messages.map((one) => bodyOf(one).trimEnd());
export const offsets = (messages: readonly { offset: bigint }[]) => messages.map(({ offset }) => Number(offset));

export function numbered(producer: number, number: number, firstPending = number, resendAgeMs = 0) {
  const id = Buffer.alloc(16);
  id.writeUInt32LE(producer);
  const numbers = { number: BigInt(number), firstPending: BigInt(firstPending), resendAgeMs: BigInt(resendAgeMs) };
  return { sequence: create(BatchSequenceSchema, { producer: id, ...numbers }) };
}

export function half(init: { group?: string; producer?: string; firstCheckMs?: bigint; maxChecks?: number } = {}) {
  const defaults = { group: "shop", producer: "p1", firstCheckMs: 6000n, checkIntervalMs: 30_000n, maxChecks: 15 };
  return { transaction: create(TransactionOptionsSchema, { ...defaults, ...init }) };
}

export async function codeOf(call: Promise<unknown>): Promise<string> {
  return call.then(
    () => "OK",
    (caught: unknown) => GantryError.from(caught).code,
  );
}

/** Every page. */
export async function find(
  h: ShardHarness,
  topic: TopicDefinition,
  init: MessageInitShape<typeof FindMessagesRequestSchema>,
  size = 100,
): Promise<FoundMessage[]> {
  const found: FoundMessage[] = [];
  let token = "";
  do {
    const page = await h.shard.find(topic, create(FindMessagesRequestSchema, init), { size, token });
    expect(page.messages.length).toBeLessThanOrEqual(size);
    found.push(...page.messages);
    token = page.nextPageToken;
  } while (token !== "");
  return found;
}

export async function findBodies(...args: Parameters<typeof find>): Promise<string[]> {
  return bodies((await find(...args)).map(({ message }) => message!));
}

export async function undecided(
  h: ShardHarness,
  init: MessageInitShape<typeof ListTransactionsRequestSchema> = {},
  size = 7,
): Promise<Transaction[]> {
  const found: Transaction[] = [];
  let token = "";
  do {
    const page = await h.shard.listTransactions(create(ListTransactionsRequestSchema, init), { size, token });
    found.push(...page.transactions);
    token = page.nextPageToken;
  } while (token !== "");
  return found;
}

/** The earliest and the next offset. */
export async function span(h: ShardHarness, topic: TopicDefinition, queue = 0): Promise<[number, number]> {
  const { earliestOffset, nextOffset } = (await h.shard.describeTopic(topic)).queues[queue]!;
  return [Number(earliestOffset), Number(nextOffset)];
}

/** Sends about this many segments' worth, in batches of 4 KiB. */
export async function fill(h: ShardHarness, topic: TopicDefinition, segments: number): Promise<void> {
  for (let bytes = 0; bytes < segments * SEGMENT; bytes += 4096)
    await h.send(
      topic,
      range(4).map(() => "".padEnd(1000)),
    );
}

/** Has every segment so far cleaned away, and its live records carried forward. */
export async function churn(h: ShardHarness): Promise<void> {
  const before = files(h.simulated, ".log");
  const topic = await h.topic({ name: "churn" });
  await fill(h, topic, 3);
  await h.shard.dropTopic(topic.id);
  await h.clock.advance(5 * SECOND);
  expect(h.simulated.paths()).not.toContain(before.at(-1));
}

export const files = (disk: SimulatedDisk, ending: string) => disk.paths().filter((path) => path.endsWith(ending));

/** What a kill would leave, less some files. */
export async function copyOf(disk: SimulatedDisk, without: readonly string[] = []): Promise<SimulatedDisk> {
  const copy = new SimulatedDisk({ seed: 1 });
  await copy.makeDirectory("/shard");
  for (const path of disk.paths()) if (!without.includes(path)) copy.setFile(path, disk.getFile(path));
  return copy;
}

/** Starts a read that follows the topic, and gathers what it yields. */
export async function follow(
  h: ShardHarness,
  topic: TopicDefinition,
  init: MessageInitShape<typeof ReadRequestSchema> = {},
) {
  const abort = new AbortController();
  const reading = { ...create(ReadResponseSchema), ended: "", stop: () => abort.abort() };
  const gather = async () => {
    for await (const encoded of h.shard.read(
      topic,
      { ...create(ReadRequestSchema, init), follow: true },
      abort.signal,
    )) {
      const { messages, notices } = fromBinary(ReadResponseSchema, encoded);
      reading.messages.push(...messages);
      reading.notices.push(...notices);
    }
  };
  void codeOf(gather()).then((code) => (reading.ended = code));
  await h.clock.idle();
  return reading;
}

/** Flips a bit in the log's record that holds this text, and returns the file. */
export function damage(disk: SimulatedDisk, text: string | Buffer): string {
  const path = files(disk, ".log").find((one) => disk.getFile(one).includes(text))!;
  disk.flipBit(path, disk.getFile(path).indexOf(text) * 8);
  return path;
}

/** Runs `gantry repair` on the stopped shard. The definitions are those that the name server has. */
export async function repair(
  h: ShardHarness,
  topics: TopicDefinition[],
  groups: GroupDefinition[] = [],
): Promise<void> {
  const shard = { disk: h.disk, clock: h.clock, directory: h.directory, id: SHARD_ID };
  const report = await verifyShard(shard);
  await repairShard({
    ...shard,
    report,
    known: { topics, groups },
    keep: () => Promise.resolve(),
    did: () => undefined,
  });
}
