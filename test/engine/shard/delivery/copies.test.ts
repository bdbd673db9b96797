import { expect, onTestFinished, test, vi } from "vitest";
import { Order } from "../../../../gen/gantry/v1/group_pb.js";
import { CopyPool } from "../../../../src/engine/shard/reader/copy-pool.js";
import { FailureMemory } from "../../../../src/engine/state/groups/failure-memory.js";
import { offsetsOf, setUp, times } from "./setting.js";

const MIB = 1024 * 1024;

test.each([Order.KEY, Order.QUEUE])(
  "stuck groups keep their copies within the broker's budget, order %i",
  async (order) => {
    const { harness, clock, topic, ref, send } = await setUp({ order }, {}, { budgetBytes: 4 * MIB });
    const { copies } = harness.budget;
    await send(times(60, () => ({ orderKey: "key", body: Buffer.alloc(30_000) })));
    const members = [await harness.pull(ref, { maxMessages: 10 })];
    const aloneBytes = copies.bytes;
    expect(aloneBytes).toBeGreaterThan(copies.bytesMax / 16);
    expect(harness.budget.measure().usedBytes).toBeGreaterThanOrEqual(aloneBytes);
    for (const name of times(15, (index) => `g${index}`)) {
      members.push(await harness.pull(await harness.group(topic, { name, order }), { maxMessages: 10 }));
      expect(copies.bytes).toBeLessThanOrEqual(copies.bytesMax);
    }
    for (let round = 0; round < 50 && members.some(({ received }) => received.length < 60); round++) {
      for (const member of members) await harness.drain(member);
      await clock.advance(200);
    }
    for (const member of members) {
      expect(offsetsOf(member.received)).toEqual(times(60, (offset) => offset));
      member.leave();
    }
    await clock.idle();
    expect(harness.budget.measure().usedBytes).toBe(0);
  },
);

test("the smallest shares of very many groups do not add up to more than the pool", () => {
  const pool = new CopyPool(MIB);
  const accounts = times(1000, () => pool.open(() => undefined));
  for (const account of accounts) account.hold(account.allowedBytes);
  expect(pool.bytes).toBe(MIB);
});

test.each([{ rateLimit: 100 }, { maxInFlight: 5 }])(
  "a group with %o retries a message that is larger than its share of copies",
  async (limits) => {
    const { harness, clock, ref, send } = await setUp(limits, {}, { budgetBytes: MIB });
    const member = await harness.pull(ref);
    await send([{ body: Buffer.alloc(harness.budget.copies.bytesMax + 1) }]);
    await clock.advance(1000);
    await member.nack(member.holding, { delayMs: 10 });
    await clock.advance(1000);
    expect(offsetsOf(member.received)).toEqual([0, 0]);
  },
);

test.each([0, 5])(
  "a large retry gets its permit while another queue has a backlog of priority %i",
  async (priority) => {
    const { harness, clock, ref, send } = await setUp({ rateLimit: 10 }, { queues: 2 }, { budgetBytes: MIB });
    const member = await harness.pull(ref);
    await send([{ queue: 0, body: Buffer.alloc(harness.budget.copies.bytesMax + 1) }]);
    await clock.advance(1000);
    await member.nack(member.holding, { delayMs: 1000 });
    await send(times(200, () => ({ queue: 1, priority, body: "small" })));
    for (let round = 0; round < 100; round++) {
      await clock.advance(100);
      await member.ack(member.holding);
    }
    expect(member.received.filter(({ queue }) => queue === 0)).toHaveLength(2);
  },
);

test.each([{ rateLimit: 1 }, { maxInFlight: 1 }])(
  "a group with %o retries a large message whose every read outlasts a permit",
  async (limits) => {
    const { harness, clock, ref, send } = await setUp(limits, {}, { budgetBytes: MIB });
    const { budget } = harness;
    const member = await harness.pull(ref);
    // As if other groups' reads were ahead of each one, and pushed it out of the cache.
    const [admit, unpin] = [budget.admit.bind(budget), budget.unpin.bind(budget)];
    budget.unpin = (block, count) => {
      if (block.untakenRuns === 0) budget.evict(block);
      unpin(block, count);
    };
    await send([{ body: Buffer.alloc(3 * MIB) }]);
    await clock.advance(1000);
    budget.admit = (bytes, start) => void clock.after(3100, () => admit(bytes, start));
    await member.nack(member.holding, { delayMs: 10 });
    for (let round = 0; round < 100; round++) await clock.advance(100);
    expect(offsetsOf(member.received)).toEqual([0, 0]);
  },
);

test("a stalled queue does not read its large next message over and over", async () => {
  const { harness, clock, ref, send, backlog } = await setUp({}, {}, { budgetBytes: MIB });
  const member = await harness.pull(ref);
  await send(["small"]);
  await member.ack(member.holding);
  const shortage = vi.spyOn(FailureMemory.prototype, "shortage", "get").mockReturnValue("too many failures");
  onTestFinished(() => shortage.mockRestore());
  await send([{ body: Buffer.alloc(3 * MIB) }]);
  await clock.advance(1000);
  const { readBytes } = harness.budget;
  await clock.advance(2000);
  expect(await backlog()).toMatchObject({ ready: 1n, stalled: "too many failures" });
  expect(harness.budget.readBytes).toBe(readBytes);
  shortage.mockRestore();
  await clock.advance(1000);
  expect(offsetsOf(member.received)).toEqual([0, 1]);
});
