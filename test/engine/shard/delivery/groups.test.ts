import { create } from "@bufbuild/protobuf";
import { expect, onTestFinished, test, vi } from "vitest";
import { Mode, OnDeadLetter } from "../../../../gen/gantry/v1/group_pb.js";
import { Edge, PositionSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { DueHeap } from "../../../../src/common/util/due-heap.js";
import { bodyOf, select, ShardHarness } from "../../../support/shard-harness.js";
import { firstPage, keyed, offsetsOf, setUp, times } from "./setting.js";

const latest = { place: { case: "edge", value: Edge.LATEST } } as const;

test("messages that a hard limit removes free their slots, and are counted as missed", async () => {
  const { harness, clock, ref, send, backlog } = await setUp({}, { maxAgeMs: 2000n });
  await send(times(10, () => "old"));
  const member = await harness.pull(ref, { maxMessages: 10 });
  await clock.advance(4000);
  expect(member.withdrawn).toHaveLength(10);
  await send(["new"]);
  expect(member.holding.map(bodyOf)).toEqual(["new"]);
  expect(await backlog()).toMatchObject({ missed: 10n, inFlight: 1n, ready: 0n });
});

test("a hard limit that cuts into a blocked key counts what it took, and the rest goes on", async () => {
  const { harness, clock, ref, send, backlog } = await setUp({ backoffMs: [3_600_000n] }, { maxAgeMs: 5000n });
  await send(keyed("k", 4));
  const member = await harness.pull(ref);
  await member.nack();
  await clock.advance(3000);
  await send(keyed("k", 2));
  await clock.advance(4000);
  expect(offsetsOf(await harness.drain(member))).toEqual([4, 5]);
  expect(await backlog()).toMatchObject({ missed: 4n, ready: 0n, retrying: 0n });
});

test.each([false, true])(
  "a group from the latest gets all that follows its creation (restart: %s)",
  async (restart) => {
    const { harness, topic, send } = await setUp();
    await send(times(10, () => "before"));
    const { group } = await harness.group(topic, { name: "late", start: latest });
    const grown = await harness.updateTopic(topic, { queues: 2 });
    await harness.send(
      grown,
      [0, 1].map((queue) => ({ queue, body: `q${queue}` })),
    );
    if (restart) await harness.powerCut();
    expect((await harness.drain(await harness.pull({ topic: grown, group }))).map(bodyOf).sort()).toEqual(["q0", "q1"]);
  },
);

test("messages that the filter passes over are no backlog, whatever their properties", async () => {
  const { harness, ref, send, backlog } = await setUp({ filter: { sql: "amount > 100" } });
  const member = await harness.pull(ref);
  const match = { properties: { amount: "101" } };
  const others = [{}, { properties: { amount: "lots" } }, { properties: { amount: "7" } }];
  await send([match, ...times(100_000, (index) => others[index % 3]!)]);
  await member.ack();
  expect(await backlog()).toMatchObject({ ready: 0n, offset: 100_001n, oldestStoredAtMs: 0n });
  await send([match]);
  expect(offsetsOf(member.received)).toEqual([0, 100_001]);
});

test("a new filter applies while members run, also when the clock has stepped back", async () => {
  const { harness, clock, ref, send } = await setUp({ filter: { tags: ["a"] } });
  const member = await harness.pull(ref, { maxMessages: 10 });
  await send([{ tag: "a" }, { tag: "b" }]);
  clock.stepWall(-3_600_000);
  await harness.updateGroup(ref, { filter: { tags: ["b"] } });
  await send([{ tag: "a" }, { tag: "b" }]);
  expect(offsetsOf(member.received)).toEqual([0, 3]);
  expect(member.changes).toMatchObject([{ filter: { tags: ["b"] } }]);
  // A caller that still has the old version does not bring the old filter back.
  member.leave();
  const outdated = await harness.pull(ref, { maxMessages: 10 });
  await send([{ tag: "a" }]);
  expect(offsetsOf(outdated.received)).toEqual([3]);
});

test("a paused group hands out nothing, and still takes acknowledgements", async () => {
  const { harness, ref, send, backlog } = await setUp();
  await send(["a", "b"]);
  const member = await harness.pull(ref);
  const paused = await harness.updateGroup(ref, { paused: true });
  await member.ack();
  expect(await backlog()).toMatchObject({ ready: 1n, inFlight: 0n });
  await harness.updateGroup(paused, { paused: false });
  expect((await harness.drain(member)).map(bodyOf)).toEqual(["b"]);
});

test("a seek by time can be previewed, voids leases, and is carried out once", async () => {
  const { harness, clock, ref, send, backlog } = await setUp();
  await send(["a", "b"]);
  await clock.advance(1000);
  const to = { place: { case: "timeMs", value: BigInt(clock.wallMs()) } } as const;
  await send(["c", "d"]);
  const member = await harness.pull(ref);
  expect(await harness.shard.previewSeek(ref, create(PositionSchema, to), [])).toMatchObject([
    { fromOffset: 0n, toOffset: 2n },
  ]);
  expect(member.withdrawn).toEqual([]);
  const moved = await harness.seek(ref, to);
  expect(await member.ack(member.received.slice(0, 1))).toHaveLength(1);
  expect(await backlog()).toMatchObject({ offset: 2n, oldestStoredAtMs: to.place.value });
  await member.ack();
  await harness.powerCut();
  const updated = await harness.updateGroup(moved, { maxAttempts: 5 });
  expect((await harness.drain(await harness.pull(updated))).map(bodyOf)).toEqual(["d"]);
});

test("deleting a group or its topic ends its members' streams", async () => {
  const { harness, topic, ref } = await setUp();
  const members = [await harness.pull(ref), await harness.pull(await harness.group(topic, { name: "audit" }))];
  await harness.shard.dropGroup(ref.group.id);
  await harness.shard.dropTopic(topic.id);
  expect(members.map(({ ended }) => ended?.code)).toEqual(["GROUP_NOT_FOUND", "TOPIC_NOT_FOUND"]);
});

test("each named broadcast member gets every message, with its own progress and dead letters", async () => {
  const { harness, ref, send, describe } = await setUp({ mode: Mode.BROADCAST });
  await send(["a", "b"]);
  const ann = await harness.pull(ref, { name: "ann" });
  const bob = await harness.pull(ref, { name: "bob" });
  await ann.ack();
  await bob.nack(bob.holding, { giveUp: true });
  await harness.powerCut();
  expect((await describe()).members).toMatchObject([{ name: "ann", connected: false }, { name: "bob" }]);
  expect((await harness.shard.listDeadLetters(ref, select(), firstPage)).deadLetters).toMatchObject([
    { member: "bob" },
  ]);
  await harness.shard.redriveDeadLetters(ref, select(), "");
  expect(offsetsOf(await harness.drain(await harness.pull(ref, { name: "ann" })))).toEqual([1]);
  expect(offsetsOf(await harness.drain(await harness.pull(ref, { name: "bob" })))).toEqual([0, 1]);
});

test("an unnamed broadcast member starts at the latest message, and is forgotten when it goes", async () => {
  const { harness, ref, send, describe } = await setUp({ mode: Mode.BROADCAST });
  await send(["before"]);
  const members = [await harness.pull(ref), await harness.pull(ref)];
  await send(["after"]);
  expect(members.map(({ received }) => received.map(bodyOf))).toEqual([["after"], ["after"]]);
  members[0]!.leave("lost");
  expect((await describe()).members).toHaveLength(1);
  await harness.powerCut();
  expect(await describe()).toMatchObject({ members: [], queues: [] });
});

test("a named broadcast member is forgotten after its time away, and a connected one never", async () => {
  const { harness, clock, ref, describe } = await setUp({ mode: Mode.BROADCAST, maxIdleMs: 10_000n });
  await harness.pull(ref, { name: "here" });
  (await harness.pull(ref, { name: "away" })).leave();
  await clock.advance(9000);
  expect((await describe()).members).toHaveLength(2);
  await clock.advance(2000);
  expect((await describe()).members).toMatchObject([{ name: "here" }]);
});

test("a group that continues passes over a damaged message and counts it, wherever it waits", async () => {
  const { harness, ref, send, backlog } = await setUp({ backoffMs: [3_600_000n], onDeadLetter: OnDeadLetter.CONTINUE });
  const large = (mark: string, orderKey: string) => ({ orderKey, body: mark.padStart(20_000).padEnd(40_000) });
  for (const message of [large("FAILED", "a"), large("first", "b"), large("PARKED", "b"), large("last", "b")]) {
    await send([message]);
  }
  const first = await harness.pull(ref, { maxMessages: 5 });
  await first.nack();
  first.leave();
  await send([large("UNSEEN", "c")]);
  await send([large("sound", "c")]);
  await harness.stop();
  const disk = harness.simulated;
  for (const path of disk.paths()) {
    for (const at of ["FAILED", "PARKED", "UNSEEN"].map((mark) => disk.getFile(path).indexOf(mark))) {
      if (at >= 0) disk.flipBit(path, at * 8);
    }
  }
  await harness.start();
  await harness.shard.retry(ref, select());
  const received = await harness.drain(await harness.pull(ref));
  expect(received.map((message) => bodyOf(message).trim()).sort()).toEqual(["first", "last", "sound"]);
  expect(await backlog()).toMatchObject({ missed: 3n, ready: 0n, retrying: 0n });
});

test("a waiting retry is queued once, however often its group changes", async () => {
  const { harness, ref, send } = await setUp({ backoffMs: [3_600_000n] });
  await send(["a"]);
  await (await harness.pull(ref)).nack();
  const push = vi.spyOn(DueHeap.prototype, "push");
  onTestFinished(() => push.mockRestore());
  await harness.updateGroup(ref, { maxAttempts: 5 });
  expect(push).not.toHaveBeenCalled();
});

test("progress, a retry and a parked key survive a restart on real files", async () => {
  const harness = await ShardHarness.open({ disk: "real" });
  onTestFinished(() => harness.close());
  const ref = await harness.group(await harness.topic());
  await harness.send(ref.topic, keyed("k", 4));
  const options = { maxMessages: 10, keepsSequence: true };
  const first = await harness.pull(ref, options);
  await expect.poll(() => first.held.size).toBe(4);
  await first.ack(first.holding.slice(0, 1));
  await first.nack(first.holding.slice(0, 1));
  await harness.restart();
  const second = await harness.pull(ref, options);
  await harness.clock.advance(1000);
  await expect.poll(() => second.holding).toMatchObject([{ offset: 1n, attempt: 2 }]);
  await second.ack();
  await expect.poll(() => offsetsOf(second.holding)).toEqual([2, 3]);
});
