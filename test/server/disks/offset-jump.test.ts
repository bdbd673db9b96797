import { create, toBinary } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { TopicDefinitionSchema } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { JumpCause, TopicStatusSchema } from "../../../gen/gantry/v1/topic_pb.js";
import { LIMITS } from "../../../src/common/model/limits.js";
import { describeTopic } from "../../../src/engine/shard/queries/reports.js";
import { ShardState } from "../../../src/engine/state/shard-state.js";
import { TopicState } from "../../../src/engine/state/topics.js";
import { jumpDistance, markLoss } from "../../../src/engine/shard/accepted-loss.js";
import { RANK_MAX } from "../../../src/engine/log/log-store.js";
import { bodies, codeOf, copyOf, DAY, find, offsets, SECOND, useShards } from "../../engine/shard/helpers.js";

const open = useShards();

/** A shard that has lost the last two of its five messages, and has been forced to lead. */
async function forced() {
  const h = await open();
  const topic = await h.topic({ retentionMs: BigInt(DAY) });
  const ref = await h.group(topic);
  await h.send(topic, ["a", "b", "c"]);
  const stale = await copyOf(h.simulated);
  await h.send(topic, ["lost", "lost"]);
  const { epoch } = h.shard;
  await h.stop();
  h.disk = stale;
  await h.start(epoch);
  const backlog = async () => (await h.shard.describeGroup(ref)).queues[0];
  const queue = async () => (await h.shard.describeTopic(topic)).queues[0]!;
  return { h, topic, ref, epoch, backlog, queue };
}

test("a forced leader jumps once, and says so after any restart", async () => {
  const { h, topic, epoch, queue } = await forced();
  const before = await queue();
  expect(before).toMatchObject({ messages: 3n, jumps: [{ fromOffset: 3n, cause: JumpCause.FORCED_LEADER }] });
  expect(before.nextOffset).toBeGreaterThanOrEqual(1e9);
  for (const stop of [() => h.cutPower(), () => h.stop()]) {
    await stop();
    await h.start(epoch);
    expect(await queue()).toEqual(before);
  }
  expect(await h.send(topic, ["d"])).toMatchObject([{ offset: Number(before.nextOffset) }]);
});

test("a group goes on across the jump, counts only messages, and can seek back over it", async () => {
  const { h, topic, ref, backlog } = await forced();
  expect(await backlog()).toMatchObject({ ready: 3n });
  await h.send(topic, ["d"]);
  expect(await backlog()).toMatchObject({ ready: 4n });
  const member = await h.pull(ref);
  expect(bodies(await h.drain(member))).toEqual(["a", "b", "c", "d"]);
  expect(await backlog()).toMatchObject({ ready: 0n, missed: 0n });
  member.leave();
  const moved = await h.seek(ref, { place: { case: "offsets", value: { queues: { 0: 4n } } } });
  expect(await backlog()).toMatchObject({ ready: 1n });
  expect(bodies(await h.drain(await h.pull(moved)))).toEqual(["d"]);
});

test("a read reports the jump as a gap, also to one who had seen a lost message", async () => {
  const { h, topic, queue } = await forced();
  const { nextOffset } = await queue();
  const from = { place: { case: "offsets" as const, value: { queues: { 0: 5n } } } };
  expect((await h.readResponses(topic, { start: from })).flatMap(({ gaps }) => gaps)).toMatchObject([
    { offset: 5n, count: nextOffset - 5n, error: { code: "OFFSETS_JUMPED" } },
  ]);
  await h.send(topic, ["d"]);
  expect(offsets(await h.read(topic))).toEqual([0, 1, 2, Number(nextOffset)]);
  expect(await codeOf(find(h, topic, { by: { case: "at", value: { offset: 4n } } }))).toBe("OFFSETS_JUMPED");
});

test("a purge across the jump counts only messages", async () => {
  const { h, topic, backlog, queue } = await forced();
  await h.send(topic, ["d"]);
  expect(await h.shard.purgeTopic(topic)).toBe(4);
  expect([await backlog(), await queue()]).toMatchObject([
    { ready: 0n, missed: 4n },
    { messages: 0n, jumps: [] },
  ]);
});

test("a marked directory jumps past what an earlier start from the same files gave out", async () => {
  const h = await open();
  const topic = await h.topic();
  await h.send(topic, ["a"]);
  await h.stop();
  await markLoss(h.disk, h.directory, JumpCause.RESTORE);
  const backup = h.simulated;
  const given: number[] = [];
  for (const body of ["first", "second"]) {
    h.disk = await copyOf(backup);
    await h.start();
    await h.restart();
    given.push(...(await h.send(topic, [body, body])).map(({ offset }) => offset));
    expect((await h.shard.describeTopic(topic)).queues[0]!.jumps).toMatchObject([{ cause: JumpCause.RESTORE }]);
    await h.stop();
    await h.clock.advance(SECOND);
  }
  expect(given[2]).toBeGreaterThan(given[1]!);
});

test("a second forced leader jumps past the first, though its log is newer and never saw that", async () => {
  const h = await open();
  const topic = await h.topic();
  await h.send(topic, ["a"]);
  const older = await copyOf(h.simulated);
  await h.clock.advance(10 * SECOND);
  await h.send(topic, ["b"]);
  const newer = await copyOf(h.simulated);
  const given: number[] = [];
  let earlier = 0;
  for (const disk of [older, newer]) {
    const { epoch } = h.shard;
    await h.stop();
    h.disk = disk;
    await h.start(epoch, earlier);
    earlier = epoch;
    given.push((await h.send(topic, ["after"]))[0]!.offset);
  }
  expect(given[1]).toBeGreaterThan(given[0]!);
});

test("no jump uses up the offsets", () => {
  expect(5 + jumpDistance(5, 0, Date.UTC(2200, 0))).toBeLessThan(RANK_MAX - 3e13);
});

test.each([2027, 2031, 2056])("in %i an empty replica still jumps past one that jumped a minute before", (year) => {
  const nowMs = Date.UTC(year, 6);
  expect(jumpDistance(0, 0, nowMs + 60_000) - jumpDistance(0, 0, nowMs)).toBe(60 * 250_000);
});

test("a topic with the most queues lists only its newest jumps, so that its description fits a response", () => {
  const queueShards = Array<number>(LIMITS.queuesPerTopic).fill(0);
  const far = 2 ** 52;
  const jumps = Array.from({ length: 20 }, (_, at) => ({
    start: far + 10 * at,
    end: far + 10 * at + 9,
    cause: JumpCause.RESTORE,
    timeMs: Date.now(),
  }));
  const topic = new TopicState(create(TopicDefinitionSchema, { id: "0".repeat(16), queueShards }));
  topic.ownQueues = [...queueShards.keys()];
  for (const queue of topic.ownQueues)
    Object.assign(topic.use(queue), { earliest: far, next: far + 200, bytes: far, jumps });

  const status = describeTopic(new ShardState(0), topic);
  expect(toBinary(TopicStatusSchema, status).length).toBeLessThan(LIMITS.responseBytes);
  const { jumps: listed, omittedJumps, messages } = status.queues.at(-1)!;
  expect(listed.map(({ fromOffset }) => Number(fromOffset) - far)).toEqual([160, 170, 180, 190]);
  expect({ omittedJumps, messages }).toEqual({ omittedJumps: 16, messages: 20n });
});
