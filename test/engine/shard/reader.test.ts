import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { create, fromBinary, type MessageInitShape } from "@bufbuild/protobuf";
import { afterEach, describe, expect, test, vi } from "vitest";
import { FetchRequestSchema, Offsets } from "../../../gen/gantry/peer/v1/offsets_pb.js";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { ReadRequestSchema, ReadResponseSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import { RecordFinder } from "../../../src/engine/shard/record-finder.js";
import type { RunSupply } from "../../../src/engine/shard/reader/run-feed.js";
import { RunReader } from "../../../src/engine/shard/reader/run-reader.js";
import { TurnQueue, type TurnTaker } from "../../../src/engine/shard/reader/turn-queue.js";
import { Fifo } from "../../../src/common/util/fifo.js";
import { ManualClock } from "../../support/manual-clock.js";
import { bodyOf, type ShardHarness } from "../../support/shard-harness.js";
import { seededRandom } from "../../support/simulated-disk.js";
import { follow, range, useShards } from "./helpers.js";

const KIB = 1024;
const MIB = KIB * KIB;
const open = useShards();

afterEach(() => void vi.restoreAllMocks());

const label = (topic: TopicDefinition, queue: number, offset: number | bigint) =>
  `<${topic.settings!.name}/${queue}/${offset}>`;

/** Sends messages whose bodies name their place. */
class Writer {
  private readonly counts = new Map<string, number>();
  bytes = 0;

  constructor(private readonly h: ShardHarness) {}

  count(topic: TopicDefinition, queue: number) {
    return this.counts.get(label(topic, queue, 0)) ?? 0;
  }

  async send(topic: TopicDefinition, queues: readonly number[], size: number) {
    const messages = queues.map((queue) => {
      const offset = this.count(topic, queue);
      this.counts.set(label(topic, queue, 0), offset + 1);
      this.bytes += size;
      return { queue, body: label(topic, queue, offset).padEnd(size) };
    });
    await this.h.send(topic, messages);
  }

  /** Each round puts one message in every queue of every topic. */
  async interleave(topics: readonly TopicDefinition[], rounds: number, size: number) {
    for (let round = 0; round < rounds; round++)
      await Promise.all(topics.map((topic) => this.send(topic, range(topic.queueShards.length), size)));
  }
}

/** A read that moves when it is told to, and checks that each queue's messages and gaps follow each other exactly. */
class Reading {
  readonly next = new Map<number, number>();
  readonly gaps: string[] = [];
  count = 0;
  isDone = false;
  private readonly abort = new AbortController();
  private readonly responses: AsyncIterator<Buffer>;

  constructor(
    h: ShardHarness,
    readonly topic: TopicDefinition,
    init: MessageInitShape<typeof ReadRequestSchema> = {},
  ) {
    const request = create(ReadRequestSchema, { reportStarts: true, ...init });
    this.responses = h.shard.read(topic, request, this.abort.signal)[Symbol.asyncIterator]();
  }

  async step() {
    const { done, value } = await this.responses.next();
    if (done) return void (this.isDone = true);
    const { starts, gaps, messages } = fromBinary(ReadResponseSchema, value);
    for (const [queue, offset] of Object.entries(starts[0]?.start ?? {})) this.next.set(Number(queue), Number(offset));
    for (const { queue, offset, count, error } of gaps) {
      expect(Number(offset)).toBe(this.next.get(queue));
      this.next.set(queue, Number(offset + count));
      this.gaps.push(`${error!.code} ${label(this.topic, queue, offset)} ${count}`);
    }
    for (const message of messages) {
      const expected = label(this.topic, message.queue, this.next.get(message.queue)!);
      if (bodyOf(message).trimEnd() !== expected) expect(bodyOf(message).trimEnd()).toBe(expected);
      this.next.set(message.queue, Number(message.offset) + 1);
      this.count++;
    }
  }

  async finish() {
    while (!this.isDone) await this.step();
    return this;
  }

  async stop() {
    this.abort.abort();
    await this.responses.return?.();
  }
}

const topicsOf = (h: ShardHarness, count: number, queues: number) =>
  Promise.all(range(count).map((index) => h.topic({ name: `t${index}`, queues })));

/** Lets the budget's timers run, and checks its bound all the while. */
async function whileTimePasses<Result>(h: ShardHarness, work: Promise<Result>, stepMs = 20): Promise<Result> {
  let isOver = false;
  const result = work.finally(() => (isOver = true));
  result.catch(() => undefined);
  while (!isOver) {
    expect(h.budget.measure().usedBytes).toBeLessThanOrEqual(h.budget.bytesMax * 1.3);
    await h.clock.advance(stepMs);
  }
  return result;
}

describe("what is read", () => {
  test("a backlog of many topics and queues is read once, in the order of the log", async () => {
    const h = await open({ disk: "real", segmentBytes: MIB });
    const topics = await topicsOf(h, 40, 10);
    const writer = new Writer(h);
    await writer.interleave(topics, 12, KIB);
    await h.restart();
    const lookups = vi.spyOn(RecordFinder.prototype, "locateRuns");
    const readings = await Promise.all(topics.map((topic) => new Reading(h, topic).finish()));
    expect(readings.map(({ count }) => count)).toEqual(topics.map(() => 120));
    expect(h.budget.measure().readBytes).toBeLessThan(2.5 * writer.bytes);
    expect(lookups.mock.calls.length).toBeLessThan(2 * 400);
    expect(h.budget.measure().usedBytes).toBe(0);
  });

  test("a batch is not evicted and read again because gathering it takes long", async () => {
    const h = await open({ segmentBytes: 8 * MIB, budgetBytes: 8 * MIB });
    const topics = await topicsOf(h, 60, 1);
    const writer = new Writer(h);
    await writer.interleave(topics, 20, 10 * KIB);
    await h.restart();
    let lateMs = 0;
    const nowMs = h.clock.monotonicMs.bind(h.clock);
    vi.spyOn(h.clock, "monotonicMs").mockImplementation(() => nowMs() + lateMs);
    const { onward } = RecordFinder.prototype;
    vi.spyOn(RecordFinder.prototype, "onward").mockImplementation(function (this: RecordFinder, ...args) {
      lateMs += 200;
      return onward.apply(this, args);
    });
    await whileTimePasses(h, Promise.all(topics.map((topic) => new Reading(h, topic).finish())), 1);
    expect(h.budget.measure().readBytes).toBeLessThan(2 * writer.bytes);
  });

  test("a lone sparse topic reads only its records", async () => {
    const h = await open({ segmentBytes: 4 * MIB });
    const [sparse, dense] = (await topicsOf(h, 2, 1)) as [TopicDefinition, TopicDefinition];
    const writer = new Writer(h);
    for (let round = 0; round < 20; round++) {
      await writer.send(sparse, [0], KIB);
      await writer.send(dense, [0], 400 * KIB);
    }
    await h.restart();
    expect((await new Reading(h, sparse).finish()).count).toBe(20);
    expect(h.budget.measure().readBytes).toBeLessThan(2 * 20 * KIB);
  });

  test("new messages reach many consumers from one copy, without the Index", async () => {
    const h = await open({ segmentBytes: 256 * KIB });
    const topic = await h.topic({ queues: 4 });
    const followers = await Promise.all(range(30).map(() => follow(h, topic)));
    const lookups = vi.spyOn(RecordFinder.prototype, "locateRuns");
    const writer = new Writer(h);
    await writer.interleave([topic], 25, 5 * KIB);
    await h.clock.idle();
    expect(followers.map(({ messages }) => messages.length)).toEqual(followers.map(() => 100));
    expect(h.budget.measure().readBytes).toBeLessThan(1.1 * writer.bytes);
    expect(lookups.mock.calls.length).toBe(0);
  });

  test("a scan gets past damage, and past a record larger than any step", async () => {
    const h = await open({ disk: "real", segmentBytes: 8 * MIB });
    const topics = await topicsOf(h, 2, 50);
    const writer = new Writer(h);
    await writer.interleave(topics, 3, 300);
    await writer.send(topics[1]!, [0], 2 * MIB);
    await writer.interleave(topics, 3, 300);
    await h.restart();
    await h.stop();
    const path = join(
      h.directory,
      readdirSync(h.directory).find((name) => name.endsWith(".log"))!,
    );
    const bytes = readFileSync(path);
    bytes[bytes.indexOf("<t0/17/1>") + 20]! ^= 1;
    // The length in a fragment's header, which a scan follows without checking it.
    const header = bytes.indexOf("<t0/30/4>") - 60;
    bytes.fill(0x7f, header + 4, header + 6);
    writeFileSync(path, bytes);
    await h.start();
    const [first, second] = await Promise.all(topics.map((topic) => new Reading(h, topic).finish()));
    // A damaged header also hides the rest of its unit from the Index.
    const hidden = range(first!.gaps.length - 1, 30).map((queue) => `DATA_DAMAGED <t0/${queue}/4> 1`);
    expect(first!.gaps.sort()).toEqual(["DATA_DAMAGED <t0/17/1> 1", ...hidden]);
    expect([first!.count + first!.gaps.length, second!.count, second!.gaps]).toEqual([300, 301, []]);
    expect(hidden.length).toBeGreaterThan(0);
  });
});

describe("the budget", () => {
  test("a consumer that cancels its only request while it holds its whole share is served again", async () => {
    const h = await open({ budgetBytes: 256 * KIB });
    const topic = await h.topic({ name: "t", queues: 2 });
    await new Writer(h).interleave([topic], 1, 100 * KIB);
    const opened = vi.spyOn(RunReader.prototype, "open");
    await whileTimePasses(h, new Reading(h, topic).finish());
    const supplies: RunSupply[] = [];
    const feed = (opened.mock.contexts[0] as RunReader).open(opened.mock.calls[0]![0], {
      turn: (some) => void supplies.push(...some),
      reclaim: () => undefined,
    });
    const supplied = (count: number) =>
      whileTimePasses(
        h,
        vi.waitUntil(() => supplies.length === count, 30_000),
      );
    feed.request({ queue: 0, from: 0 });
    await supplied(1);
    const again = { queue: 0, from: 0 };
    feed.request(again);
    feed.cancel(again);
    feed.release(supplies[0]!.runs[0]!);
    feed.request({ queue: 1, from: 0 });
    await supplied(2);
    expect(supplies[1]).toMatchObject({ request: { queue: 1 }, next: 1 });
    feed.close();
  });

  test("stalled consumers neither exceed it nor starve the others, and go on where they stopped", async () => {
    const h = await open({ segmentBytes: 4 * MIB, budgetBytes: 2 * MIB });
    const topics = await topicsOf(h, 13, 2);
    await new Writer(h).interleave(topics, 4, 200 * KIB);
    await h.restart();
    const stalled = topics.slice(1).map((topic) => new Reading(h, topic));
    await whileTimePasses(h, Promise.all(stalled.map((reading) => reading.step().then(() => reading.step()))));
    expect((await whileTimePasses(h, new Reading(h, topics[0]!).finish())).count).toBe(8);
    expect(h.budget.measure().reclaims).toBeGreaterThan(0);
    await whileTimePasses(h, Promise.all(stalled.map((reading) => reading.finish())));
    expect(stalled.map(({ count }) => count)).toEqual(stalled.map(() => 8));
    expect(h.budget.measure()).toMatchObject({ usedBytes: 0, waitingReads: 0 });
  });

  test("a backlog that is fetched by offset is not kept for the group's dispatcher, which scans no queue", async () => {
    const h = await open({ segmentBytes: 8 * MIB });
    const topic = await h.topic({ queues: 1 });
    const ref = await h.group(topic, { name: "g" });
    await new Writer(h).interleave([topic], 80, 100 * KIB);
    await h.join(ref, { retriesOnly: true });
    for (let offset = 0; offset < 80;) {
      const read = { offset, member: "m", maxMessages: 4, maxBytes: MIB, waitMs: 1000 };
      const request = create(FetchRequestSchema, { group: "g", read });
      offset = (await h.shard.administer(Offsets.method.fetch, ref, request)).fetched!.next;
    }
    expect(h.budget.measure().usedBytes).toBeLessThan(4 * MIB);
  });

  test("what was read ahead for a queue's last member is let go when another takes the queue", async () => {
    const h = await open({ segmentBytes: 8 * MIB });
    const topic = await h.topic({ queues: 1 });
    const ref = await h.group(topic, { name: "g" });
    await new Writer(h).interleave([topic], 20, 20 * KIB);
    await h.join(ref, { retriesOnly: true });
    const fetch = async (member: string, offset: number) => {
      const read = { offset, member, maxMessages: 1, maxBytes: MIB, waitMs: offset < 20 ? 1000 : 0 };
      await h.shard.administer(Offsets.method.fetch, ref, create(FetchRequestSchema, { group: "g", read }));
      await h.clock.idle();
      return h.budget.holders.size;
    };
    expect(await fetch("first", 0)).toBe(1);
    await h.clock.advance(200);
    expect(await fetch("second", 20)).toBe(0);
  });

  test("nothing is read or sent while responses have no room", async () => {
    const h = await open();
    let resume = () => undefined as void;
    const room = { hasRoom: false, bytes: 0, stalledBytes: 0, aborted: 0 };
    h.budget.watchResponses(Object.assign(room, { onRoom: (listener: () => void) => void (resume = listener) }));
    const topic = await h.topic();
    await h.send(topic, ["a", "b"]);
    const reading = await follow(h, topic);
    expect([reading.messages.length, h.budget.measure().readBytes]).toEqual([0, 0]);
    room.hasRoom = true;
    resume();
    await h.clock.idle();
    expect(reading.messages.length).toBe(2);
  });

  test("a shard that stops gives back all that it held", async () => {
    const h = await open({ segmentBytes: MIB });
    const topics = await topicsOf(h, 3, 4);
    await new Writer(h).interleave(topics, 40, 8 * KIB);
    for (const reading of topics.map((topic) => new Reading(h, topic))) await reading.step().then(() => reading.step());
    expect(h.budget.measure().usedBytes).toBeGreaterThan(0);
    await h.restart();
    expect([h.budget.measure().usedBytes, h.budget.holders.size]).toEqual([0, 0]);
  });
});

const SEEDS = Number(process.env.READER_SEEDS ?? 4);

test.each(range(SEEDS, 1))("every read is exact while sends, retention and cleaning go on, seed %i", async (seed) => {
  const random = seededRandom(seed);
  const below = (limit: number) => Math.floor(random() * limit);
  const pick = <Item>(items: readonly Item[]) => items[below(items.length)]!;
  const budgetBytes = pick([2, 4, 64]) * MIB;
  const h = await open({ ...(seed % 3 === 0 && { disk: "real" }), seed, segmentBytes: 128 * KIB, budgetBytes });
  const topics = await Promise.all(
    range(5).map((index) =>
      h.topic({ name: `t${index}`, queues: pick([1, 3, 40, 150]), ...(index >= 3 && { maxBytes: 100_000n }) }),
    ),
  );
  const writer = new Writer(h);
  const send = (topic = pick(index(topics))) => {
    const size = pick([30, 30, 700, 9000, 9000, 150 * KIB]);
    const count = 1 + below(Math.min(100, (100 * KIB) / size));
    return writer.send(
      topic,
      range(count).map(() => below(topic.queueShards.length)),
      size,
    );
  };
  // The topics with a limit on size get most, so that segments die and their live runs are carried forward.
  const index = (all: TopicDefinition[]) => [...all, ...all.slice(3), ...all.slice(3)];
  for (let count = 0; count < 40; count++) await send();
  await h.restart();

  const readings: { reading: Reading; busy: Promise<unknown> | undefined }[] = [];
  for (let step = 0; step < 250; step++) {
    const action = below(10);
    if (action < 3) await send();
    else if (action === 3) await h.clock.advance(pick([1, 60, 1000]));
    else if (action === 4 || readings.length === 0)
      readings.push({ reading: new Reading(h, pick(topics), { follow: true }), busy: undefined });
    else {
      const one = pick(readings);
      one.busy ??= one.reading.step().then(() => (one.busy = undefined));
      if (action === 5) await h.clock.idle();
    }
  }
  const isAtEnd = ({ topic, next }: Reading) =>
    topic.queueShards.every((_, queue) => next.get(queue) === writer.count(topic, queue));
  // A read that waits at the end needs one more message to finish its step.
  for (const topic of topics) await send(topic);
  const finished = readings.map(async ({ reading, busy }) => {
    for (await busy; !isAtEnd(reading);) await reading.step();
    await reading.stop();
  });
  await whileTimePasses(h, Promise.all(finished));
  for (const { reading } of readings) {
    const isTrimmed = reading.topic.settings!.maxBytes! > 0n;
    expect(reading.gaps.filter((gap) => !(isTrimmed && gap.startsWith("OFFSET_OUT_OF_RANGE")))).toEqual([]);
  }
  await vi.waitFor(() => expect(h.budget.measure().usedBytes).toBe(0));
});

test("a topic with many groups delays another by one turn, and I/O is handled between slices", async () => {
  const clock = new ManualClock();
  let nowMs = 0;
  vi.spyOn(clock, "monotonicMs").mockImplementation(() => nowMs);
  const turns = new TurnQueue(clock, () => true);
  const order: string[] = [];
  const taker = (name: string): TurnTaker => ({ isQueued: false, takeTurn: () => void (order.push(name), nowMs++) });
  const [busy, quiet] = [new Fifo<TurnTaker>(), new Fifo<TurnTaker>()];
  for (const _ of range(100)) turns.add(taker("busy"), busy);
  turns.add(taker("quiet"), quiet);
  clock.after(0, () => order.push("I/O"));
  await clock.idle();
  expect([order.length, order.indexOf("quiet")]).toEqual([102, 1]);
  expect(order.indexOf("I/O")).toBeLessThan(10);
});
