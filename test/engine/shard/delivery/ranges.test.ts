import { afterEach, expect, test, vi } from "vitest";
import { Order } from "../../../../gen/gantry/v1/group_pb.js";
import type { Delivery } from "../../../../src/common/model/shard-api.js";
import { Backlog } from "../../../../src/engine/shard/delivery/dispatch/backlog.js";
import { LeaseTable } from "../../../../src/engine/shard/delivery/dispatch/members/lease-table.js";
import type { RecordingMember } from "../../../support/shard-harness.js";
import { offsetsOf, setUp, times } from "./setting.js";

afterEach(() => void vi.restoreAllMocks());

function deliveriesOf(member: RecordingMember): () => Delivery[] {
  const deliver = vi.spyOn(member, "deliver");
  return () => deliver.mock.calls.map(([delivery]) => delivery);
}

test("a lone member's keyed messages are leased by the run, with no state for any key until one fails", async () => {
  const { harness, ref, send } = await setUp();
  await send(times(5000, (index) => ({ orderKey: `k${index % 2500}` })));
  const leases = vi.spyOn(LeaseTable.prototype, "add");
  const sequences = vi.spyOn(Backlog.prototype, "sequenceOf");
  const member = await harness.pull(ref, { maxMessages: 5000, keepsSequence: true });
  await member.ack(member.holding.slice(0, 100));
  expect([member.received.length, sequences.mock.calls.length]).toEqual([5000, 0]);
  expect(leases.mock.calls.length).toBeLessThan(5);

  await member.nack(member.holding.slice(0, 1));
  expect(member.withdrawn).toEqual([member.received[2600]!.lease]);
});

test("messages that were sent one by one share leases, and a slow member with enough keys needs no state for them", async () => {
  const { harness, ref, send } = await setUp();
  for (let index = 0; index < 60; index++) await send([{ orderKey: `k${index % 10}` }]);
  const leases = vi.spyOn(LeaseTable.prototype, "add");
  const sequences = vi.spyOn(Backlog.prototype, "sequenceOf");
  const member = await harness.pull(ref, { maxMessages: 1000, concurrency: 10, keepsSequence: true });
  expect([offsetsOf(member.holding), sequences.mock.calls.length]).toEqual([times(20, (offset) => offset), 0]);
  expect(leases.mock.calls.length).toBeLessThan(5);

  await member.nack(member.holding.slice(3, 4));
  expect(member.withdrawn).toEqual([member.received[13]!.lease]);
});

test.each([Order.KEY, Order.QUEUE, Order.NONE])(
  "a lost member's messages go out all at once, in order %i",
  async (order) => {
    const { harness, ref, send } = await setUp({ order });
    await send(times(400, (index) => ({ orderKey: `k${index % 40}` })));
    const held: number[] = [];
    for (let loss = 0; loss < 4; loss++) {
      const member = await harness.pull(ref, { maxMessages: 1000, keepsSequence: true });
      expect(offsetsOf(member.holding)).toEqual(times(member.held.size, (offset) => offset));
      held.push(member.held.size);
      member.leave("lost");
    }
    expect(held).toEqual([400, 400, 200, 100]);
    const done = await harness.drain(await harness.pull(ref, { maxMessages: 1000, keepsSequence: true }));
    expect(done.map(({ attempt }) => attempt)).toEqual(times(400, () => 1));
  },
);

test("a member is asked for its prefetched messages only while another is idle, and does not get them back", async () => {
  const { harness, clock, ref, send } = await setUp();
  await send(times(8, String));
  const busy = await harness.pull(ref, { maxMessages: 100, concurrency: 1 });
  const deliveries = deliveriesOf(busy);
  await clock.advance(5000);
  expect([busy.held.size, deliveries()]).toEqual([8, []]);

  const idle = await harness.pull(ref, { maxMessages: 100, concurrency: 1 });
  expect(deliveries()).toMatchObject([{ recall: true }]);
  await busy.release(busy.holding.slice(1));
  await clock.idle();
  expect([busy.held.size, idle.held.size]).toEqual([1, 7]);
  await clock.advance(5000);
  expect(deliveries()).toHaveLength(1);
});

test("dead letters are logged as a summary", async () => {
  const { harness, clock, ref, send, backlog } = await setUp();
  await send(times(3000, String));
  const member = await harness.pull(ref, { maxMessages: 100 });
  for (; member.held.size > 0; await clock.idle()) await member.nack(member.holding, { giveUp: true, error: "down" });
  await clock.advance(30_000);
  expect(await backlog()).toMatchObject({ dead: 3000n });
  expect(harness.logs.flatMap(({ level, fields }) => (level === "warn" ? fields : []))).toMatchObject([
    { count: 100 },
    { count: 2900, error: "down" },
  ]);
});
