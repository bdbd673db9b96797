import { finish } from "../../../../src/engine/state/groups/groups-section.js";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { Admin, DeleteMemberRequestSchema } from "../../../../gen/gantry/v1/admin_pb.js";
import { GroupsSectionSchema } from "../../../../gen/gantry/store/v1/snapshot_pb.js";
import { Mode } from "../../../../gen/gantry/v1/group_pb.js";
import { Edge, PositionSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { Groups } from "../../../../src/engine/state/groups/groups.js";
import { LIMITS } from "../../../../src/common/model/limits.js";
import { bodyOf, select } from "../../../support/shard-harness.js";
import { setUp, times } from "./setting.js";

const HOUR = 3_600_000;
const DAY = 24 * HOUR;
const broadcast = { mode: Mode.BROADCAST };

async function scene(...settings: Parameters<typeof setUp>) {
  const parts = await setUp(...settings);
  const { harness, clock, topic, describe } = parts;
  return {
    ...parts,
    /** Lets retention have a round afterwards. */
    async pass(ms: number) {
      await clock.jump(ms);
      await clock.advance(1000);
    },
    kept: async () => Number((await harness.shard.describeTopic(topic)).queues[0]!.messages),
    total: async (count: "ready" | "dead" | "missed") =>
      (await describe()).queues.reduce((sum, row) => sum + Number(row[count]), 0),
  };
}

test("an idle limit counts neither paused time nor downtime, and keeps what it has counted", async () => {
  const { harness, ref, send, pass, kept, total } = await scene({ maxIdleMs: BigInt(10 * HOUR) }, { retentionMs: 1n });
  await send(["a"]);
  await pass(4 * HOUR);
  const paused = await harness.updateGroup(ref, { paused: true });
  await pass(30 * DAY);
  await harness.updateGroup(paused, { paused: false });
  await pass(3 * HOUR);
  for (const stop of [() => harness.stop(), () => harness.cutPower()]) {
    await stop();
    await harness.clock.jump(30 * DAY);
    await harness.start();
    await pass(HOUR);
  }
  expect(await kept()).toBe(1);
  await pass(HOUR);
  expect([await kept(), await total("missed")]).toEqual([0, 1]);
});

test("a broadcast group holds messages for its first member, and then only for its members", async () => {
  const { harness, ref, send, pass, kept, total } = await scene(broadcast);
  await send(["a", "b"]);
  await harness.restart();
  await pass(30 * DAY);
  expect(await total("ready")).toBe(2);
  expect((await harness.drain(await harness.pull(ref, { name: "ann" }))).map(bodyOf)).toEqual(["a", "b"]);
  await harness.restart();
  await pass(0);
  expect(await kept()).toBe(0);
});

test("what a hard limit takes before the first member comes stays counted as missed", async () => {
  const { harness, ref, send, pass, total } = await scene(broadcast, { maxAgeMs: BigInt(HOUR) });
  await send(["a", "b"]);
  await pass(2 * HOUR);
  await harness.pull(ref, { name: "ann" });
  await harness.restart();
  expect(await total("missed")).toBe(2);
});

test("a snapshot from before vacancies gives a broadcast group without members one", async () => {
  const { ref } = await setUp(broadcast);
  const groups = new Groups();
  const saved = create(GroupsSectionSchema, { groups: [{ definition: ref.group, starts: { 0: 5 } }] });
  groups.restore(toBinary(GroupsSectionSchema, saved));
  groups.applyEpoch(1234);
  const { vacancy } = groups.byId.get(ref.group.id)!;
  expect([vacancy?.queue(0).floor, vacancy?.sinceMs]).toEqual([5, 1234]);
  // A node of the first release would take it for a member.
  expect(fromBinary(GroupsSectionSchema, finish(groups.capture())).groups[0]!.subscriptions).toEqual([]);
});

test("a named member holds its messages until it is deleted, and is shown as abandoned meanwhile", async () => {
  const { harness, ref, send, describe, pass, kept, total } = await scene(broadcast);
  await send(["a", "b"]);
  const ann = await harness.pull(ref, { name: "ann" });
  await ann.nack(ann.holding, { giveUp: true });
  const request = create(DeleteMemberRequestSchema, { member: "ann" });
  const deleteAnn = async () => (await harness.shard.administer(Admin.method.deleteMember, ref, request)).deleted;
  await expect(deleteAnn()).rejects.toMatchObject({ code: "MEMBER_CONNECTED" });
  ann.leave();
  await pass(2 * DAY);
  expect((await describe()).abandoned).toEqual([]);
  await pass(400 * DAY);
  expect((await describe()).abandoned).toMatchObject([{ member: "ann", messages: 1n }]);
  expect(await kept()).toBe(1);
  expect([await deleteAnn(), await deleteAnn()]).toEqual([true, false]);
  await harness.restart();
  await pass(0);
  expect([await kept(), await total("dead"), await total("missed")]).toEqual([0, 1, 0]);
  await harness.shard.purgeDeadLetters(ref, select(), "");
  expect(await describe()).toMatchObject({ queues: [], members: [], abandoned: [] });
});

test("a member that an idle limit forgets has its unread messages counted as missed", async () => {
  const { harness, ref, send, describe, pass, total } = await scene({ ...broadcast, maxIdleMs: BigInt(HOUR) });
  (await harness.pull(ref, { name: "ann" })).leave();
  await send(["a", "b"]);
  await pass(HOUR);
  expect([(await describe()).members, await total("missed")]).toEqual([[], 2]);
});

test("only connected members fill a group, and at the bound on names the one that left first makes room", async () => {
  const { harness, ref, clock, send } = await scene(broadcast, { queues: 1000 });
  await send(["a"]);
  const join = (name: string) => harness.join(ref, { name });
  (await join("first")).leave();
  await clock.advance(10);
  const members = await Promise.all(times(LIMITS.membersPerGroup, (index) => join(`pod-${index}`)));
  await expect(join("more")).rejects.toMatchObject({ code: "LIMIT_EXCEEDED" });
  expect(harness.logs.filter(({ level }) => level === "warn")).toMatchObject([
    { fields: { member: "first", unsettled: 1 } },
  ]);
  for (const member of members) member.leave();
  await clock.idle();
  await expect(join("more")).resolves.toBeDefined();
});

test("an unnamed member starts where it asks to", async () => {
  const { harness, ref, clock, send } = await scene(broadcast);
  await send(["a"]);
  await clock.advance(10);
  const timeMs = BigInt(clock.wallMs());
  await send(["b", "c"]);
  const from = async (place: object) =>
    (await harness.drain(await harness.pull(ref, { start: create(PositionSchema, { place } as never) }))).map(bodyOf);
  expect(await from({ case: "edge", value: Edge.EARLIEST })).toEqual(["a", "b", "c"]);
  expect(await from({ case: "timeMs", value: timeMs })).toEqual(["b", "c"]);
  expect(await from({ case: "offsets", value: { queues: { 0: 2n } } })).toEqual(["c"]);
  expect(await from({ case: "edge", value: Edge.LATEST })).toEqual([]);
  await expect(from({ case: "offsets", value: { queues: { 0: 9n } } })).rejects.toMatchObject({
    code: "OFFSET_OUT_OF_RANGE",
  });
});

test("an unnamed member with an id is waited for through any downtime, and for an hour of uptime", async () => {
  const { harness, ref, send, pass, kept, total } = await scene(broadcast, { retentionMs: 1n });
  await harness.pull(ref, { id: "me/1" });
  await send(["a"]);
  await harness.cutPower();
  await harness.clock.jump(30 * DAY);
  await harness.start();
  await pass(HOUR / 2);
  const back = await harness.pull(ref, { id: "me/2" });
  expect(back.received.map(bodyOf)).toEqual(["a"]);
  back.leave("lost");
  await harness.clock.idle();
  await pass(HOUR / 2);
  expect([await kept(), await total("ready")]).toEqual([1, 0]);
  await pass(HOUR / 2);
  expect([await kept(), await total("missed")]).toEqual([0, 0]);
});
