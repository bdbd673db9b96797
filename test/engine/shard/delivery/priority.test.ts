import { expect, onTestFinished, test, vi } from "vitest";
import { OnDeadLetter, Order } from "../../../../gen/gantry/v1/group_pb.js";
import { Outcome } from "../../../../gen/gantry/v1/transaction_pb.js";
import { QueueProgress } from "../../../../src/engine/state/groups/queue-progress.js";
import { bodyOf, type RecordingMember, select, type ShardHarness } from "../../../support/shard-harness.js";
import { TRANSACTION } from "../../../system/simulation/producer.js";
import { keyed, offsetsOf, setUp, times } from "./setting.js";

const backlogOf = (count: number) => times(count, () => "usual");

/** Acknowledges what the member holds, and returns what it gets next. */
async function next(harness: ShardHarness, member: RecordingMember): Promise<string[]> {
  await member.ack();
  await harness.clock.idle();
  return member.holding.map(bodyOf);
}

test("higher priorities go first over all queues, each in the order sent", async () => {
  const { harness, ref, send } = await setUp({}, { queues: 3 });
  await send(times(60, (index) => ({ priority: (index * 7) % 10, queue: index % 3, body: `${index}` })));
  const received = await harness.drain(await harness.pull(ref));
  expect(received.map(({ priority }) => priority)).toEqual(times(60, (index) => 9 - Math.floor(index / 6)));
  const alike = received.filter(({ priority, queue }) => priority === 4 && queue === 1);
  expect(offsetsOf(alike)).toEqual(offsetsOf(alike).toSorted((a, b) => a - b));
});

test("an urgent message is next, also when it was delayed or in a transaction, and after a restart", async () => {
  const { harness, clock, topic, ref, send } = await setUp();
  await send(backlogOf(5000));
  const member = await harness.pull(ref);
  await send([
    { body: "plain", priority: 1 },
    { body: "delayed", priority: 1, delayMs: 500n },
  ]);
  const [half] = await harness.send(topic, [{ body: "half", priority: 1 }], { transaction: TRANSACTION });
  expect(await next(harness, member)).toEqual(["plain"]);
  expect(await next(harness, member)).toEqual(["usual"]);
  await clock.advance(500);
  expect(await next(harness, member)).toEqual(["delayed"]);
  await member.ack();
  await harness.shard.endTransaction(half!, Outcome.COMMIT);
  for (const restart of [() => harness.powerCut(), () => harness.restart()]) {
    await restart();
    expect((await harness.pull(ref)).holding.map(bodyOf)).toEqual(["half"]);
  }
});

test("a full window still takes an urgent message, though not beyond max_messages", async () => {
  const { harness, ref, send } = await setUp();
  await send(backlogOf(100));
  const member = await harness.pull(ref, { concurrency: 1, maxMessages: 11 });
  expect(member.holding).toHaveLength(9);
  await send(times(5, () => ({ body: "urgent", priority: 9 })));
  expect(member.holding.slice(9).map(bodyOf)).toEqual(["urgent", "urgent"]);
});

test("so does a member that has slowed down, and holds far more than its window", async () => {
  const { harness, clock, ref, send } = await setUp();
  await send(backlogOf(2000));
  const member = await harness.pull(ref, { concurrency: 1, maxMessages: 1000 });
  for (let round = 0; round < 3; round++) await next(harness, member);
  expect(member.held.size).toBeGreaterThan(100);
  await clock.advance(2000);
  await send([{ body: "urgent", priority: 1 }]);
  expect(bodyOf(member.holding.at(-1)!)).toBe("urgent");
});

test("it stays ahead of thousands of other retries, and of other redriven messages", async () => {
  const { harness, clock, ref, send } = await setUp({ maxAttempts: 2, backoffMs: [60_000n] });
  await send([...backlogOf(5000), { body: "urgent", priority: 5 }]);
  const failAll = async (giveUp: boolean) => {
    const member = await harness.pull(ref, { maxMessages: 5001 });
    await member.nack(
      member.holding.filter(({ priority }) => priority === 0),
      { giveUp },
    );
    await clock.advance(10);
    await member.nack(member.holding, { giveUp });
    await clock.idle();
    member.leave();
  };
  const first = async () => {
    const member = await harness.pull(ref);
    const { holding } = member;
    member.leave();
    return holding.map(bodyOf);
  };
  await failAll(false);
  await harness.restart();
  await clock.advance(61_000);
  expect(await first()).toEqual(["urgent"]);
  await failAll(true);
  for (let token = ""; (token = (await harness.shard.redriveDeadLetters(ref, select(), token)).nextPageToken);)
    continue;
  expect(await first()).toEqual(["urgent"]);
});

test("a dead letter that blocks its key keeps its priority when it is retried", async () => {
  const { harness, ref, send } = await setUp();
  await send([
    { orderKey: "a", body: "usual" },
    { orderKey: "b", body: "urgent", priority: 5 },
  ]);
  const failing = await harness.pull(ref, { maxMessages: 2 });
  await failing.nack(failing.holding, { giveUp: true });
  failing.leave();
  await harness.shard.retry(ref, select());
  expect((await harness.drain(await harness.pull(ref))).map(bodyOf)).toEqual(["urgent", "usual"]);
});

test.each([
  { order: Order.QUEUE, onDeadLetter: OnDeadLetter.BLOCK },
  { order: Order.QUEUE, onDeadLetter: OnDeadLetter.CONTINUE },
  { order: Order.NONE, onDeadLetter: OnDeadLetter.BLOCK },
])("a redriven urgent message goes out, and its queue goes on: %o", async (settings) => {
  const { harness, ref, send } = await setUp(settings);
  await send([{ body: "urgent", priority: 5 }]);
  const member = await harness.pull(ref);
  await member.nack(member.holding, { giveUp: true });
  await harness.clock.idle();
  await harness.shard.redriveDeadLetters(ref, select(), "");
  await send(["usual"]);
  await harness.clock.idle();
  expect(member.holding.map(bodyOf)).toEqual(["urgent"]);
  expect(await next(harness, member)).toEqual(["usual"]);
});

test("the earlier messages of its key go first, and overtake with it", async () => {
  const { harness, ref, send } = await setUp();
  for (const one of keyed("k", 3)) await send([...times(500, (index) => ({ orderKey: `other-${index}` })), one]);
  await send([
    { orderKey: "k", body: "urgent", priority: 9 },
    { orderKey: "k", body: "later" },
  ]);
  const received = await harness.drain(await harness.pull(ref));
  expect(received.slice(0, 4).map(bodyOf)).toEqual(["k/0", "k/1", "k/2", "urgent"]);
  expect(received.map(bodyOf).indexOf("later")).toBe(1504);
});

test("it waits behind a failure of its key, holds nothing else up, and then goes next", async () => {
  const { harness, clock, ref, send } = await setUp({ backoffMs: [5000n] });
  await send([...keyed("k", 2), ...backlogOf(1000)]);
  const member = await harness.pull(ref);
  await member.nack();
  await send([{ orderKey: "k", body: "urgent", priority: 9 }]);
  expect(await next(harness, member)).toEqual(["usual"]);
  await clock.advance(5000);
  for (const body of ["k/0", "k/1", "urgent", "usual"]) expect(await next(harness, member)).toEqual([body]);
});

test("nothing overtakes in queue order, and a filter holds for urgent messages too", async () => {
  const { harness, topic, ref, send } = await setUp({ order: Order.QUEUE });
  const filtered = await harness.group(topic, { name: "filtered", filter: { tags: ["a"] } });
  await send([{ tag: "a" }, { tag: "b", priority: 9 }, { tag: "a", priority: 3 }]);
  expect(offsetsOf(await harness.drain(await harness.pull(ref)))).toEqual([0, 1, 2]);
  expect(offsetsOf(await harness.drain(await harness.pull(filtered)))).toEqual([2, 0]);
});

test("after a second of being overtaken, lower priorities get one turn in 16", async () => {
  const { harness, clock, ref, send } = await setUp();
  await send([0, 4, 9].flatMap((priority) => times(400, () => ({ priority, body: `${priority}` }))));
  const member = await harness.pull(ref);
  const take = async (count: number) => {
    const bodies: string[] = [];
    while (bodies.length < count) bodies.push(...(await next(harness, member)));
    return ["0", "4", "9"].map((body) => bodies.filter((one) => one === body).length);
  };
  expect(await take(50)).toEqual([0, 0, 50]);
  await clock.advance(1000);
  expect(await take(160)).toEqual([5, 5, 150]);
});

test("many urgent messages among as many others take neither memory nor ranges, and none comes twice", async () => {
  const { harness, ref, send, backlog } = await setUp();
  await send(times(20_000, (index) => ({ priority: index % 2 })));
  const member = await harness.pull(ref, { maxMessages: 500 });
  for (let round = 0; round < 16; round++) await next(harness, member);
  expect(offsetsOf(member.received)).toEqual(times(8500, (index) => 2 * index + 1));
  const saving = vi.spyOn(QueueProgress.prototype, "toChange");
  onTestFinished(() => saving.mockRestore());
  await harness.restart();
  expect(saving.mock.results.at(-1)!.value).toMatchObject({ passed: [], passedBlocks: { length: 4 } });
  expect((await backlog()).ready).toBe(12_000n);
  const rest = await harness.drain(await harness.pull(ref, { maxMessages: 500 }));
  expect(offsetsOf(rest)).toEqual([
    ...times(2000, (index) => 16_001 + 2 * index),
    ...times(10_000, (index) => 2 * index),
  ]);
});
