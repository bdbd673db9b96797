import { afterEach, expect, test, vi } from "vitest";
import { Order } from "../../../../gen/gantry/v1/group_pb.js";
import { Backlog } from "../../../../src/engine/shard/delivery/dispatch/backlog.js";
import { Rereads } from "../../../../src/engine/shard/delivery/dispatch/rereads.js";
import { bodyOf, select } from "../../../support/shard-harness.js";
import { keyed, offsetsOf, ofKey, setUp, times } from "./setting.js";

afterEach(() => void vi.restoreAllMocks());

test("a second member sees nothing of a key until the first has acknowledged", async () => {
  const { harness, ref, send } = await setUp();
  await send(keyed("k", 2));
  const first = await harness.pull(ref, { maxMessages: 10 });
  const second = await harness.pull(ref, { maxMessages: 10 });
  expect([first.received.map(bodyOf), second.received]).toEqual([["k/0"], []]);
  await first.ack();
  await harness.clock.idle();
  expect([...first.holding, ...second.holding].map(bodyOf)).toEqual(["k/1"]);
});

test("in queue order unrelated keys wait for each other, and other queues do not", async () => {
  const { harness, ref, send } = await setUp({ order: Order.QUEUE }, { queues: 2 });
  await send([0, 0, 1, 1].map((queue, index) => ({ queue, body: `m${index}` })));
  const member = await harness.pull(ref, { maxMessages: 10 });
  expect(member.holding.map(bodyOf).sort()).toEqual(["m0", "m2"]);
  await member.nack(member.holding.filter(({ queue }) => queue === 0));
  expect((await harness.drain(member)).map(bodyOf)).toEqual(["m2", "m3"]);
});

test("a failure withdraws the messages behind it, and all come again in order", async () => {
  const { harness, clock, ref, send } = await setUp();
  await send(keyed("k", 4));
  const member = await harness.pull(ref, { maxMessages: 10, keepsSequence: true });
  const [first, second, ...behind] = member.holding;
  await member.ack([first!]);
  await member.nack([second!]);
  expect(member.withdrawn).toEqual(behind.map(({ lease }) => lease));
  await clock.advance(1000);
  const again = await harness.drain(member);
  expect(again.map(({ offset, attempt }) => [offset, attempt])).toEqual([
    [1n, 2],
    [2n, 1],
    [3n, 1],
  ]);
});

test("an acknowledgement out of turn does not count", async () => {
  const { harness, ref, send } = await setUp();
  await send(keyed("k", 3));
  const member = await harness.pull(ref, { maxMessages: 10, keepsSequence: true });
  expect(await member.ack([member.holding[1]!])).toHaveLength(1);
  expect(offsetsOf(await harness.drain(member))).toEqual([0, 1, 2]);
});

test("a failing key with a long backlog holds up only itself, in bounded memory, and resumes in order", async () => {
  const { harness, ref, send, describe } = await setUp({ backoffMs: [3_600_000n] });
  const count = 30_000;
  await send([...keyed("bad", count), ...keyed("good", 3)]);
  const admit = vi.spyOn(Backlog.prototype, "add");
  let member = await harness.pull(ref, { maxMessages: 100, keepsSequence: true });
  await member.nack(member.holding.slice(0, 1), { error: "card declined" });
  expect((await harness.drain(member)).map(bodyOf)).toEqual(["good/0", "good/1", "good/2"]);
  expect(admit.mock.calls.length).toBeLessThan(200);
  admit.mockRestore();

  await harness.powerCut();
  member = await harness.pull(ref, { maxMessages: 5000, keepsSequence: true });
  await send([{ orderKey: "good", body: "later" }]);
  expect((await harness.drain(member)).map(bodyOf)).toEqual(["later"]);
  expect(await describe()).toMatchObject({
    queues: [{ ready: 0n, blocked: BigInt(count - 1), retrying: 1n, offset: 0n, stalled: "" }],
    blockers: [{ orderKey: "bad", error: "card declined", attempts: 1, waiting: BigInt(count - 1) }],
  });

  await harness.shard.retry(ref, select({ orderKey: "bad" }));
  expect(offsetsOf(await harness.drain(member)).join()).toBe(times(count, (index) => index).join());
});

test("what a member held behind many failing keys does not crowd out the healthy ones", async () => {
  const { harness, ref, send } = await setUp({ backoffMs: [3_600_000n] });
  await send(times(20, (key) => keyed(`bad${key}`, 1000)).flat());
  const greedy = await harness.pull(ref, { maxMessages: 20_000, keepsSequence: true });
  const plain = await harness.pull(ref, { maxMessages: 10 });
  await harness.shard.settle([], { kind: "release", leavingMembers: [greedy.membership.handle] });
  await greedy.nack();
  await send([...keyed("slow", 10), "other"]);
  expect(plain.holding.map(bodyOf)).toEqual(["slow/0", "other"]);
});

test.each([false, true])("a slow hot key does not starve the others (keeps sequence: %s)", async (keepsSequence) => {
  const { harness, clock, ref, send } = await setUp();
  await send([...keyed("hot", 20_000), ...times(3, (key) => ({ orderKey: `cold${key}` }))]);
  const member = await harness.pull(ref, { maxMessages: 1000, concurrency: 4, keepsSequence });
  for (let step = 0; step < 5; step++) {
    await clock.advance(100);
    await member.ack(ofKey("hot", member.holding).slice(0, 1));
  }
  expect(member.holding.filter(({ orderKey }) => orderKey !== "hot")).toHaveLength(3);
});

test("many healthy keys are waited for through a hiccup, and not read a second time", async () => {
  const { harness, clock, ref, send } = await setUp();
  await send(times(30_000, (index) => ({ orderKey: `k${index % 500}` })));
  const refills = vi.spyOn(Rereads.prototype, "supplyKey");
  const member = await harness.pull(ref, { maxMessages: 4000, concurrency: 1000, keepsSequence: true });
  await clock.advance(1000);
  expect(await harness.drain(member)).toHaveLength(30_000);
  expect(refills).not.toHaveBeenCalled();
});

test.each([0, 1])("a lone member of concurrency %i gets offset order, also after a hand-back", async (concurrency) => {
  const { harness, ref, send } = await setUp();
  await send(times(600, (index) => ({ orderKey: index % 3 ? `k${index % 7}` : "" })));
  const first = await harness.pull(ref, { maxMessages: 200, concurrency, keepsSequence: true });
  await first.ack(first.holding.slice(0, 5));
  first.leave();
  const second = await harness.pull(ref, { maxMessages: 200, concurrency, keepsSequence: true });
  expect(offsetsOf(await harness.drain(second))).toEqual(times(595, (index) => index + 5));
});

test("a member that joins soon has a fair share of the keys", async () => {
  const { harness, clock, ref, send } = await setUp();
  await send(times(8000, (index) => ({ orderKey: `k${index % 20}` })));
  const options = { maxMessages: 100, concurrency: 16, keepsSequence: true };
  const members = [await harness.pull(ref, options)];
  const work = async (rounds: number) => {
    const done = members.map(() => 0);
    for (let round = 0; round < rounds; round++) {
      for (const [index, member] of members.entries()) {
        const heads = member.holding.filter((one) => ofKey(one.orderKey, member.holding)[0] === one).slice(0, 16);
        done[index]! += heads.length;
        await member.ack(heads);
      }
      await clock.advance(20);
    }
    return done;
  };
  await work(20);
  members.push(await harness.pull(ref, options));
  await work(10);
  const [old, joined] = (await work(20)) as [number, number];
  expect(joined / (old + joined)).toBeGreaterThan(0.35);
  expect(old / (old + joined)).toBeGreaterThan(0.35);
});

test("a member with room for one message is served from every queue in turn, however often it is woken", async () => {
  const { harness, clock, ref, send } = await setUp({}, { queues: 2 });
  await send(times(20, (index) => ({ queue: index % 2 })));
  const member = await harness.pull(ref);
  for (let step = 0; step < 9; step++) {
    member.membership.wake();
    await clock.idle();
    await member.ack();
  }
  await clock.idle();
  expect(member.received.filter(({ queue }) => queue === 0)).toHaveLength(5);
});
