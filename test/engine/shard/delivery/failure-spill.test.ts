import { create } from "@bufbuild/protobuf";
import { expect, onTestFinished, test, vi } from "vitest";
import { QueueChangeSchema } from "../../../../gen/gantry/store/v1/records_pb.js";
import { FindMessagesRequestSchema } from "../../../../gen/gantry/v1/admin_pb.js";
import { DeliveryState, Order } from "../../../../gen/gantry/v1/group_pb.js";
import { Edge } from "../../../../gen/gantry/v1/message_pb.js";
import { FailureMemory, FailureTotals } from "../../../../src/engine/state/groups/failure-memory.js";
import { packOffsets, unpackOffsets } from "../../../../src/engine/state/groups/packed-offsets.js";
import { QueueProgress } from "../../../../src/engine/state/groups/queue-progress.js";
import { RecordFinder } from "../../../../src/engine/shard/record-finder.js";
import { LIMITS } from "../../../../src/common/model/limits.js";
import { bodyOf, type GroupInit, type HarnessOptions, select, type TopicInit } from "../../../support/shard-harness.js";
import { damage } from "../helpers.js";
import { firstPage, offsetsOf, setUp, times } from "./setting.js";

const HOUR = 3_600_000;
/** More than a queue can keep in memory. */
const COUNT = 12_000;
const sorted = (offsets: number[]) => offsets.toSorted((a, b) => a - b);

/** Every `step`th message has failed once. Those of the nth batch of 1,000 have the error "batch n". */
async function outage(step = 1, group: GroupInit = {}, topicInit: TopicInit = {}, options: HarnessOptions = {}) {
  const setting = await setUp({ order: Order.NONE, backoffMs: [BigInt(HOUR)], ...group }, topicInit, options);
  const { harness, clock, topic, ref, send } = setting;
  await send(times(COUNT * step, (index) => ({ body: `${index}`, orderKey: `k${index % 7}` })));
  const member = await harness.pull(ref, { maxMessages: 1000 });
  for (let batch = 0; member.held.size > 0; batch++) {
    const { holding } = member;
    await member.ack(holding.filter(({ offset }) => Number(offset) % step !== 0));
    const failing = holding.filter(({ offset }) => Number(offset) % step === 0);
    await member.nack(failing, { error: `batch ${batch}` });
    await clock.advance(1);
  }
  const standing = async (offset: number) => {
    const request = create(FindMessagesRequestSchema, { by: { case: "at", value: { offset: BigInt(offset) } } });
    return (await harness.shard.find(topic, request, firstPage)).messages[0]!.standings[0]!;
  };
  const drain = async () => {
    const next = await harness.pull(ref, { maxMessages: 1000 });
    await clock.advance(1000);
    return harness.drain(next);
  };
  member.leave();
  return { ...setting, standing, drain };
}

test.each([1, 2])("with one in %i failing, each comes back once, on time, after restarts", async (step) => {
  const { harness, clock, backlog, standing, drain } = await outage(step);
  for (const restart of [() => harness.powerCut(), () => harness.restart()]) {
    await restart();
    expect(await backlog()).toMatchObject({ retrying: BigInt(COUNT), ready: 0n, offset: 0n, stalled: "" });
    expect(await standing(2)).toMatchObject({ state: DeliveryState.RETRYING, attempts: 1, error: "batch 0" });
  }
  await clock.jump(HOUR - 60_000);
  expect(await drain()).toEqual([]);
  await harness.restart();
  await clock.jump(60_000);
  const again = await drain();
  expect(sorted(offsetsOf(again))).toEqual(times(COUNT, (index) => index * step));
  expect(again.every(({ attempt }) => attempt === 2)).toBe(true);
  await harness.powerCut();
  expect(await backlog()).toMatchObject({ retrying: 0n, offset: BigInt(COUNT * step) });
});

test("skip and retry reach spilled failures, and only the chosen ones", async () => {
  const { harness, ref, backlog, standing, drain } = await outage();
  expect(await harness.shard.skip(ref, select({ queue: 0, offset: 5n }))).toBe(1);
  expect(await standing(5)).toMatchObject({ state: DeliveryState.SKIPPED, attempts: 1, error: "batch 0" });
  const ofKey = times(COUNT, Number).filter((offset) => offset % 7 === 3);
  expect(await harness.shard.retry(ref, select({ orderKey: "k3" }))).toBe(ofKey.length);
  expect(sorted(offsetsOf(await drain()))).toEqual(ofKey);
  await harness.powerCut();
  const left = COUNT - 1 - ofKey.length;
  expect(await harness.shard.retry(ref, select())).toBe(left);
  expect(await backlog()).toMatchObject({ retrying: BigInt(left), skipped: 1n, stalled: "" });
  expect(await drain()).toHaveLength(left);
});

test("a seek and a purge end spilled failures", async () => {
  const sought = await outage();
  const ref = await sought.harness.seek(sought.ref, { place: { case: "edge", value: Edge.LATEST } });
  expect(await sought.backlog(ref)).toMatchObject({ retrying: 0n, offset: BigInt(COUNT) });
  expect(await sought.standing(2)).toMatchObject({ state: DeliveryState.PASSED_BY_SEEK });
  const purged = await outage();
  await purged.harness.shard.purgeTopic(purged.topic);
  expect(await purged.backlog()).toMatchObject({ retrying: 0n, missed: BigInt(COUNT) });
});

test("spilled failures and their messages outlast retention and cleaning", async () => {
  const { harness, clock, topic, send, drain } = await outage(
    2,
    {},
    { retentionMs: 60_000n },
    { segmentBytes: 128 * 1024 },
  );
  await clock.jump(HOUR / 2);
  await send(times(200, () => "x".repeat(1000)));
  await drain();
  await clock.advance(30_000);
  expect(await harness.read(topic, { from: { place: { case: "edge", value: Edge.EARLIEST } } })).toHaveLength(200);
  expect(harness.logs.some(({ fields }) => Number(fields.carriedBytes) > 0)).toBe(true);
  await harness.powerCut();
  await clock.jump(HOUR / 2);
  const again = await drain();
  expect(sorted(again.map((message) => Number(bodyOf(message))))).toEqual(times(COUNT, (index) => index * 2));
  expect(harness.logs.filter(({ level }) => level === "error")).toEqual([]);
});

test("more dead letters than memory holds are redriven while no member is there", async () => {
  const { harness, clock, topic, ref, backlog, drain } = await outage(1, { maxAttempts: 1 });
  await harness.shard.purgeTopic(topic);
  let token = "";
  do {
    const response = await harness.shard.redriveDeadLetters(ref, select(), token);
    expect(response.left).toBe(0n);
    await clock.advance(1);
    token = response.nextPageToken;
  } while (token !== "");
  await harness.restart();
  expect(await backlog()).toMatchObject({ ready: BigInt(COUNT), retrying: 0n, dead: 0n });
  const again = await drain();
  expect(sorted(again.map((message) => Number(bodyOf(message))))).toEqual(times(COUNT, Number));
  expect(again.every(({ attempt }) => attempt === 1)).toBe(true);
});

test("a damaged page loses none of its messages", async () => {
  const { harness, clock, drain } = await outage();
  await harness.stop();
  damage(harness.simulated, Buffer.from(Float64Array.of(2, 3, 4).buffer));
  await harness.start();
  await clock.jump(HOUR);
  expect(sorted(offsetsOf(await drain()))).toEqual(times(COUNT, Number));
  expect(harness.logs.filter(({ text }) => text.includes("record of failed messages is damaged"))).toHaveLength(1);
});

test("format version 1 pauses the queue instead, until the version rises", async () => {
  const { harness, clock, backlog } = await outage(1, {}, {}, { formatVersion: 1 });
  expect((await backlog()).stalled).toContain("retry");
  harness.formatVersion = 2;
  await clock.advance(2000);
  expect((await backlog()).stalled).toBe("");
});

test("the limit on memory is for all of a broker's shards", () => {
  const broker = new FailureTotals();
  const shards = times(2, () => new FailureTotals());
  const [large, other] = shards.map((shard) => new FailureMemory(shard));
  large!.bytes = LIMITS.failureBytes * 0.6;
  for (const shard of shards) shard.countTowards(broker);
  expect(large!.shortage).toBe("");
  other!.bytes = LIMITS.failureBytes * 0.3;
  expect([large!.shortage !== "", other!.shortage !== ""]).toEqual([true, false]);
  shards[1]!.countTowards(undefined);
  expect(large!.shortage).toBe("");
});

test("a group has memory for as many blocked keys as its default 8 queues take", () => {
  const memory = new FailureMemory(new FailureTotals());
  const progress = new QueueProgress(memory);
  const key = crypto.randomUUID();
  const failure = { offset: 0, orderKey: key, error: "x".repeat(120) };
  progress.apply(create(QueueChangeSchema, { failures: [failure], parked: [{ key, from: 1, through: 1, count: 1 }] }));
  memory.bytes *= 8 * LIMITS.failuresPerQueue;
  expect(memory.shortage).toBe("");
});

test("the runs that were read for retries do not fill the cache", async () => {
  const { harness, clock, ref, send } = await setUp({ backoffMs: [1000n] });
  for (let batch = 0; batch < 24; batch++) await send(times(10, () => "x".repeat(100_000)));
  const member = await harness.pull(ref, { maxMessages: 10 });
  while (member.held.size > 0) await member.nack(member.holding).then(() => clock.idle());
  await clock.advance(1000);
  expect((await harness.drain(member)).filter(({ attempt }) => attempt === 2)).toHaveLength(240);
  expect(harness.budget.measure().usedBytes).toBeLessThan(12 * 1024 * 1024);
});

test("a redrive to a member with room reads each dead letter once", async () => {
  const { harness, clock, ref, send } = await setUp({ maxAttempts: 1 });
  await send(times(100, String));
  const member = await harness.pull(ref, { maxMessages: 100 });
  await member.nack(member.holding);
  await clock.advance(1000);
  const reads = vi.spyOn(RecordFinder.prototype, "deadLetters");
  onTestFinished(() => reads.mockRestore());
  await harness.shard.redriveDeadLetters(ref, select(), "");
  await clock.idle();
  expect(member.holding.map(bodyOf)).toEqual(times(100, String));
  expect(reads).toHaveBeenCalledTimes(1);
});

test("packed offsets keep every offset, in about a byte for a scattered one", () => {
  for (const offsets of [[0], [0, 1, 2, 9, 2 ** 47, 2 ** 47 + 1], times(1000, (index) => index * 3)])
    expect(unpackOffsets(packOffsets(offsets))).toEqual(offsets);
  expect(packOffsets(times(1000, (index) => index * 2))).toHaveLength(1000);
});
