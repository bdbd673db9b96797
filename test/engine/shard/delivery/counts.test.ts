import { expect, test } from "vitest";
import { Mode, Order } from "../../../../gen/gantry/v1/group_pb.js";
import { Edge } from "../../../../gen/gantry/v1/message_pb.js";
import { select } from "../../../support/shard-harness.js";
import { keyed, setUp, times } from "./setting.js";

const tagged = (count: number) =>
  times(count, (index) => ({ orderKey: "k", tag: index % 2 ? "odd" : "even", body: "" }));

test("messages behind a blocked key are blocked, also those sent while no member is there", async () => {
  const { harness, ref, send, backlog, describe } = await setUp();
  await send(keyed("k", 3000));
  const member = await harness.pull(ref, { maxMessages: 2 });
  await member.nack(member.holding, { giveUp: true });
  expect(await backlog()).toMatchObject({ ready: 0n, blocked: 2999n, dead: 1n });
  member.leave();
  await send([...keyed("k", 20_000), ...keyed("other", 7)]);
  expect(await backlog()).toMatchObject({ ready: 7n, blocked: 22_999n });
  await harness.restart();
  expect((await describe()).blockers).toMatchObject([{ waiting: 22_999n }]);
  await harness.shard.skip(ref, select());
  expect(await backlog()).toMatchObject({ ready: 23_006n, blocked: 0n });
});

test("messages in flight behind a retry are not counted as blocked too", async () => {
  const { harness, ref, send, backlog } = await setUp({ backoffMs: [0n] });
  await send(keyed("k", 1));
  const member = await harness.pull(ref, { maxMessages: 4, keepsSequence: true });
  await member.nack(member.holding.slice(0, 1));
  await send([...keyed("k", 9), ...keyed("other", 7)]);
  expect(member.holding.map(({ orderKey }) => orderKey)).toEqual(["k", "k", "k", "k"]);
  expect(await backlog()).toMatchObject({ inFlight: 4n, blocked: 6n, ready: 7n });
});

test("in queue order a failure blocks the whole queue, and in no order nothing", async () => {
  for (const [order, counts] of [
    [Order.QUEUE, { ready: 0n, blocked: 2n }],
    [Order.NONE, { ready: 2n, blocked: 0n }],
  ] as const) {
    const { harness, ref, send, backlog } = await setUp({ order });
    await send(keyed("k", 3));
    const member = await harness.pull(ref);
    await harness.updateGroup(ref, { paused: true });
    await member.nack();
    expect(await backlog()).toMatchObject({ ...counts, retrying: 1n });
  }
});

test("a change of filter changes what counts as waiting behind a key, also after a restart", async () => {
  const { harness, ref, send, backlog } = await setUp();
  await send(tagged(101));
  const member = await harness.pull(ref, { maxMessages: 2 });
  await member.nack(member.holding, { giveUp: true });
  await harness.updateGroup(ref, { filter: { tags: ["odd"] } });
  expect(await backlog()).toMatchObject({ ready: 0n, blocked: 50n });
  await harness.restart();
  await harness.shard.skip(ref, select());
  expect(await backlog()).toMatchObject({ ready: 50n, blocked: 0n, missed: 0n });
  const next = await harness.pull(ref);
  await next.ack();
  expect(await backlog()).toMatchObject({ ready: 48n, inFlight: 1n });
  expect(await harness.drain(next)).toHaveLength(49);
  expect(await backlog()).toMatchObject({ ready: 0n, missed: 0n });
});

test("what a trim takes from behind a key counts as missed at once", async () => {
  const { harness, clock, ref, send, backlog } = await setUp({}, { maxAgeMs: 10_000n });
  await send(keyed("k", 41));
  await clock.advance(6000);
  await send(keyed("k", 60));
  const member = await harness.pull(ref, { maxMessages: 2 });
  await member.nack(member.holding, { giveUp: true });
  await clock.advance(6000);
  expect(await backlog()).toMatchObject({ ready: 0n, blocked: 60n, missed: 40n });
  await harness.shard.skip(ref, select());
  expect(await harness.drain(member)).toHaveLength(60);
  expect(await backlog()).toMatchObject({ ready: 0n, blocked: 0n, missed: 40n });
});

test("what a trim has taken from behind a key stays counted after a seek", async () => {
  const { harness, clock, ref, send, backlog } = await setUp({}, { maxAgeMs: 10_000n });
  await send(keyed("k", 41));
  await clock.advance(6000);
  await send(keyed("k", 60));
  await (await harness.pull(ref, { maxMessages: 2 })).nack(undefined, { giveUp: true });
  await clock.advance(6000);
  await harness.seek(ref, { place: { case: "edge", value: Edge.LATEST } });
  expect(await backlog()).toMatchObject({ ready: 0n, missed: 40n });
});

test("a broadcast group with too many rows to list has all its members counted", async () => {
  const { harness, ref, send, clock } = await setUp({ mode: Mode.BROADCAST }, { queues: 1000 });
  await send(times(3, (queue) => ({ queue, body: "" })));
  for (let index = 0; index < 40; index++) (await harness.join(ref, { name: `pod-${index}` })).leave();
  const describing = harness.shard.describeGroup(ref);
  await clock.advance(1);
  const { queues, members } = await describing;
  expect([members.length, queues.length, queues.reduce((sum, { ready }) => sum + ready, 0n)]).toEqual([40, 1000, 120n]);
});
