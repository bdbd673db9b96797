import { expect, test } from "vitest";
import { OnDeadLetter, Order } from "../../../../gen/gantry/v1/group_pb.js";
import { Edge } from "../../../../gen/gantry/v1/message_pb.js";
import { LIMITS } from "../../../../src/common/model/limits.js";
import { bodyOf, select } from "../../../support/shard-harness.js";
import { firstPage, keyed, offsetsOf, setUp, times } from "./setting.js";

test("a nack, a timeout and a crash lead promptly to one dead letter, of that group alone", async () => {
  const { harness, clock, topic, ref, send, backlog } = await setUp({ maxAttempts: 3, backoffMs: [0n] });
  const other = await harness.group(topic, { name: "audit" });
  await send([{ body: "pay", tag: "t", orderKey: "k", properties: { region: "eu" } }]);
  let member = await harness.pull(ref);
  const { id } = member.received[0]!;
  await member.nack();
  await harness.powerCut();
  member = await harness.pull(ref);
  await clock.advance(30_000);
  expect(member.received.map(({ attempt }) => attempt)).toEqual([2, 3]);
  member.leave("lost");
  member = await harness.pull(ref);
  expect(member.holding).toMatchObject([{ attempt: 3 }]);
  member.leave("lost");
  await clock.idle();
  expect((await harness.shard.listDeadLetters(ref, select(), firstPage)).deadLetters).toMatchObject([
    { attempts: 3, blocking: true, message: { id, tag: "t", orderKey: "k", properties: { region: "eu" } } },
  ]);
  expect(await backlog(other)).toMatchObject({ ready: 1n, dead: 0n });
  expect((await harness.pull(other)).holding).toMatchObject([{ id, attempt: 1 }]);
});

test("a power cut at any point of giving up leaves the message to be tried again, or one dead letter", async () => {
  const outcomes = new Set<bigint>();
  for (let operation = 1; operation <= 8; operation++) {
    const { harness, ref, send, backlog } = await setUp();
    await send(["a"]);
    const member = await harness.pull(ref);
    harness.simulated.cutAtOperation(operation);
    const confirmed = await member.nack(member.holding, { giveUp: true }).then(Boolean, () => false);
    await harness.powerCut();
    harness.failures.length = 0;
    const { ready, retrying, dead } = await backlog();
    expect([ready + dead, retrying]).toEqual([1n, 0n]);
    if (confirmed) expect(dead).toBe(1n);
    outcomes.add(dead);
  }
  expect(outcomes.size).toBe(2);
});

test.each([
  ["redrive", ["k/0", "k/1"]],
  ["retry", ["k/0", "k/1"]],
  ["skip", ["k/1"]],
  ["purge", ["k/1"]],
  ["continue", ["k/1"]],
] as const)("a dead letter blocks its key, through a restart, until: %s", async (remedy, expected) => {
  const { harness, ref, send, describe } = await setUp();
  await send(keyed("k", 2));
  const first = await harness.pull(ref);
  await first.nack(first.holding, { giveUp: true, error: "no such account" });
  await harness.restart();
  const member = await harness.pull(ref);
  expect(member.received).toEqual([]);
  expect((await describe()).blockers).toMatchObject([{ dead: true, error: "no such account", waiting: 1n }]);
  if (remedy === "redrive") await harness.shard.redriveDeadLetters(ref, select(), "");
  else if (remedy === "purge") await harness.shard.purgeDeadLetters(ref, select(), "");
  else if (remedy === "continue") await harness.updateGroup(ref, { onDeadLetter: OnDeadLetter.CONTINUE });
  else await harness.shard[remedy](ref, select({ id: first.received[0]!.id }));
  expect((await harness.drain(member)).map(bodyOf)).toEqual(expected);
  expect(await describe()).toMatchObject({ blockerCount: 0n, queues: [{ dead: remedy === "continue" ? 1n : 0n }] });
});

test("dead letters outlive a purge and a restart, and come back with their id and offset", async () => {
  const { harness, clock, topic, ref, send } = await setUp();
  await send(["a", { body: "b", orderKey: "k" }]);
  const first = await harness.pull(ref, { maxMessages: 2 });
  await first.nack(first.holding, { giveUp: true });
  await harness.shard.purgeTopic(topic);
  await clock.advance(5000);
  await harness.restart();
  expect((await harness.shard.redriveDeadLetters(ref, select(), "")).redriven).toBe(2n);
  await harness.powerCut();
  const facts = (messages: typeof first.received) =>
    messages.map((one) => [one.id, one.offset, one.attempt, bodyOf(one)]);
  expect(facts(await harness.drain(await harness.pull(ref)))).toEqual(facts(first.received));
});

test("dead letters are chosen by key, filter and error, and listed in pages", async () => {
  const { harness, ref, send } = await setUp({ order: Order.NONE });
  await send(times(30, (index) => ({ orderKey: `k${index % 3}`, tag: index % 2 ? "odd" : "even" })));
  const member = await harness.pull(ref, { maxMessages: 30 });
  await member.nack(member.holding.slice(0, 10), { giveUp: true, error: "timeout" });
  await member.nack(member.holding, { giveUp: true, error: "refused" });
  const list = async (selection: Parameters<typeof select>[0]) => {
    const offsets: number[] = [];
    let token = "";
    do {
      const page = await harness.shard.listDeadLetters(ref, select(selection), { size: 2, token });
      offsets.push(...offsetsOf(page.deadLetters.map(({ message }) => message!)));
      token = page.nextPageToken;
    } while (token);
    return offsets;
  };
  expect(await list({ orderKey: "k0", filter: { tags: ["odd"] } })).toEqual([3, 9, 15, 21, 27]);
  expect((await harness.shard.purgeDeadLetters(ref, select({ errorContains: "fuse" }), "")).purged).toBe(20n);
  expect(await list({ all: true })).toEqual(times(10, (index) => index));
});

test("a dead letter is left alone while a seek has its message on the way again", async () => {
  const { harness, ref, send } = await setUp();
  await send(["a"]);
  const member = await harness.pull(ref, { maxMessages: 5 });
  await member.nack(member.holding, { giveUp: true });
  const moved = await harness.seek(ref, { place: { case: "edge", value: Edge.EARLIEST } });
  await harness.clock.idle();
  expect(await harness.shard.redriveDeadLetters(moved, select(), "")).toMatchObject({ redriven: 0n, left: 1n });
  expect(await harness.drain(member)).toHaveLength(1);
});

test("at the bound on failures that block keys a queue pauses visibly, also after a restart, and then resumes", async () => {
  const { harness, ref, send, backlog } = await setUp({ backoffMs: [3_600_000n] });
  const count = LIMITS.failuresPerQueue;
  await send(times(count, (index) => ({ orderKey: `k${index}` })));
  const first = await harness.pull(ref, { maxMessages: count });
  await first.nack(first.holding, { error: "e".repeat(LIMITS.errorBytes) });
  await send(times(5, String));
  const paused = {
    ready: 5n,
    inFlight: 0n,
    retrying: BigInt(count),
    stalled: expect.stringContaining("retry") as string,
  };
  expect(await backlog()).toMatchObject(paused);
  await harness.powerCut();
  const member = await harness.pull(ref, { maxMessages: 10 });
  expect(await backlog()).toMatchObject(paused);
  await harness.shard.skip(ref, select({ queue: 0, offset: 3n }));
  expect(await harness.drain(member)).toHaveLength(5);
  expect(await backlog()).toMatchObject({ stalled: "", skipped: 1n });
});

test("at the bound on parked keys a queue pauses visibly, also after a restart, and then resumes", async () => {
  const { harness, ref, send, backlog } = await setUp({ backoffMs: [3_600_000n] });
  const count = LIMITS.parkedKeysPerQueue;
  await send(times(2 * count, (index) => ({ orderKey: `k${Math.floor(index / 2)}` })));
  const first = await harness.pull(ref, { maxMessages: 2 * count });
  await first.nack();
  first.leave();
  await harness.shard.skip(ref, select());
  await harness.restart();
  await send(["new"]);
  expect(await backlog()).toMatchObject({
    ready: BigInt(count + 1),
    stalled: expect.stringContaining("keys") as string,
  });
  expect(await harness.drain(await harness.pull(ref, { maxMessages: 1000 }))).toHaveLength(count + 1);
  expect(await backlog()).toMatchObject({ ready: 0n, stalled: "" });
});
