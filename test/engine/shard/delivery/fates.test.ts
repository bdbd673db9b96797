import { create } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import { FindMessagesRequestSchema } from "../../../../gen/gantry/v1/admin_pb.js";
import { DeliveryState, Mode, Order } from "../../../../gen/gantry/v1/group_pb.js";
import { Edge } from "../../../../gen/gantry/v1/message_pb.js";
import { select, type ShardHarness } from "../../../support/shard-harness.js";
import { firstPage, keyed, setUp, times } from "./setting.js";

const LATEST = { place: { case: "edge", value: Edge.LATEST } } as const;
const EARLIEST = { place: { case: "edge", value: Edge.EARLIEST } } as const;

/** One line for each offset: the state and last error in each subscription of a group. */
async function fates(harness: ShardHarness, topic: TopicDefinition, offsets: number[], group = "billing") {
  const lines: string[] = [];
  for (const offset of offsets) {
    const request = create(FindMessagesRequestSchema, { by: { case: "at", value: { offset: BigInt(offset) } } });
    const { standings } = (await harness.shard.find(topic, request, firstPage)).messages[0]!;
    const own = standings.filter((standing) => standing.group === group);
    lines.push(own.map(({ member, state, error }) => `${member} ${DeliveryState[state]} ${error}`.trim()).join(", "));
  }
  return lines;
}

const upTo = (count: number) => times(count, (index) => index);
const at = (offset: number) => select({ queue: 0, offset: BigInt(offset) });

test("tells each way of settling a message apart, through a power cut and cleaning", async () => {
  const { harness, clock, topic, send } = await setUp({}, {}, { segmentBytes: 64 * 1024 });
  await send([{ tag: "a" }]);
  let ref = await harness.group(topic, { name: "late", start: LATEST, filter: { tags: ["a"] } });
  await send([...times(5, () => ({ tag: "a" })), { tag: "b" }]);
  const member = await harness.pull(ref, { maxMessages: 10, concurrency: 10 });
  const [done, skipped, purged, redriven, failing] = member.holding;
  await member.ack([done!]);
  await member.nack([skipped!], { error: "declined" });
  await member.nack([purged!, redriven!], { error: "no account", giveUp: true });
  await member.nack([failing!], { error: "timeout" });
  await harness.shard.skip(ref, at(2));
  await harness.shard.purgeDeadLetters(ref, at(3), "");
  await harness.shard.redriveDeadLetters(ref, at(4), "");
  await harness.drain(member);
  member.leave();
  await send([{ tag: "a" }]);
  ref = await harness.seek(ref, LATEST);
  // The filter of today says nothing of what the group did yesterday.
  await harness.updateGroup(ref, { filter: { tags: ["b"] } });
  const expected = [
    "BEFORE_START",
    "ACKNOWLEDGED",
    "SKIPPED declined",
    "PURGED no account",
    "ACKNOWLEDGED",
    "PASSED_BY_SEEK timeout",
    "FILTERED",
    "PASSED_BY_SEEK",
  ];
  expect(await fates(harness, topic, upTo(8), "late")).toEqual(expected);
  await harness.powerCut();
  expect(await fates(harness, topic, upTo(8), "late")).toEqual(expected);

  const filler = await harness.topic({ name: "filler" });
  for (let count = 0; count < 20; count++) await harness.send(filler, [{ body: new Uint8Array(20_000) }]);
  await harness.shard.dropTopic(filler.id);
  for (let second = 0; second < 20; second++) await clock.advance(1000);
  expect(harness.logs.some(({ text, fields }) => text === "Freed a segment" && fields.segment === 0)).toBe(true);
  await harness.restart();
  expect(await fates(harness, topic, upTo(8), "late")).toEqual(expected);
});

test("a seek back gives a message a new fate, and a seek forward again keeps the first", async () => {
  const { harness, topic, ref: first, send } = await setUp({ order: Order.NONE });
  await send(["a", "b", "c", "d"]);
  const member = await harness.pull(first, { maxMessages: 4, concurrency: 4 });
  const [a, b, c, d] = member.holding;
  await member.ack([a!]);
  await member.nack([b!]);
  await member.nack([c!, d!], { giveUp: true });
  member.leave();
  await harness.shard.skip(first, at(1));
  let ref = await harness.seek(await harness.seek(first, EARLIEST), LATEST);
  expect(await fates(harness, topic, upTo(4))).toEqual([
    "ACKNOWLEDGED",
    "SKIPPED failed",
    "DEAD failed",
    "DEAD failed",
  ]);
  ref = await harness.seek(ref, EARLIEST);
  await harness.drain(await harness.pull(ref));
  await harness.shard.purgeDeadLetters(ref, at(2), "");
  expect(await fates(harness, topic, upTo(4))).toEqual(times(4, () => "ACKNOWLEDGED"));
});

test("a seek passes the messages behind a blocked key, and not those acknowledged among them", async () => {
  const { harness, topic, ref, send } = await setUp();
  await send(keyed("stuck", 1));
  const member = await harness.pull(ref);
  await member.nack(member.holding, { giveUp: true });
  await send([...keyed("stuck", 1), ...keyed("free", 1), ...keyed("stuck", 1)]);
  await harness.drain(member);
  await harness.seek(ref, LATEST);
  const passed = ["PASSED_BY_SEEK", "ACKNOWLEDGED", "PASSED_BY_SEEK"];
  expect(await fates(harness, topic, upTo(4))).toEqual(["DEAD failed", ...passed]);
  await harness.shard.redriveDeadLetters(ref, select(), "");
  await harness.drain(member);
  expect(await fates(harness, topic, upTo(4))).toEqual(["ACKNOWLEDGED", ...passed]);
});

test("a message that was in flight when the filter changed is not called filtered", async () => {
  const { harness, topic, ref, send } = await setUp();
  await send([{ tag: "a" }, { tag: "a" }]);
  const member = await harness.pull(ref);
  await harness.updateGroup(ref, { filter: { tags: ["b"] } });
  await harness.drain(member);
  expect(await fates(harness, topic, upTo(2))).toEqual(["UNKNOWN", "FILTERED"]);
});

test("each broadcast member has its own", async () => {
  const { harness, topic, send } = await setUp();
  await send(["early"]);
  const ref = await harness.group(topic, { name: "all", mode: Mode.BROADCAST, start: LATEST });
  await send(["late"]);
  expect(await fates(harness, topic, upTo(2), "all")).toEqual(["BEFORE_START", "WAITING"]);
  await harness.drain(await harness.pull(ref, { name: "x" }));
  await (await harness.pull(ref, { name: "y" })).nack();
  await harness.shard.skip(ref, select());
  expect(await fates(harness, topic, upTo(2), "all")).toEqual([
    "x BEFORE_START, y BEFORE_START",
    "x ACKNOWLEDGED, y SKIPPED failed",
  ]);
});

test("what was settled before the format allowed a history is unknown, and only that", async () => {
  const { harness, clock, topic, ref, send } = await setUp({ order: Order.NONE }, {}, { formatVersion: 1 });
  await send(["a", "b", "c", "d"]);
  const member = await harness.pull(ref, { maxMessages: 4, concurrency: 4 });
  const [a, b, c, d] = member.holding;
  await member.ack([a!]);
  await member.nack([b!]);
  await member.nack([c!], { giveUp: true });
  await harness.shard.skip(ref, at(1));
  expect(await fates(harness, topic, upTo(4))).toEqual(["UNKNOWN", "UNKNOWN", "DEAD failed", "IN_FLIGHT"]);
  harness.formatVersion = 2;
  await clock.advance(1000);
  await member.ack([d!]);
  await harness.shard.purgeDeadLetters(ref, select(), "");
  await harness.restart();
  expect(await fates(harness, topic, upTo(4))).toEqual(["UNKNOWN", "UNKNOWN", "PURGED failed", "ACKNOWLEDGED"]);
});

/** Flips a bit in the log where this text last is. */
async function damage(harness: ShardHarness, text: string) {
  await harness.stop();
  const disk = harness.simulated;
  const path = disk.paths().findLast((one) => one.endsWith(".log") && disk.getFile(one).includes(text))!;
  const bytes = Buffer.from(disk.getFile(path));
  bytes[bytes.lastIndexOf(text)]! ^= 1;
  disk.setFile(path, bytes);
  await harness.start();
}

test("a damaged verdict is not taken for an acknowledgement", async () => {
  const { harness, topic, ref, send } = await setUp();
  await send(["a"]);
  const member = await harness.pull(ref);
  await member.nack(member.holding, { error: "declined" });
  await harness.shard.skip(ref, select());
  await harness.send(await harness.topic({ name: "other" }), [{ body: new Uint8Array(20_000) }]);
  await damage(harness, "declined");
  expect(await fates(harness, topic, [0])).toEqual(["UNKNOWN"]);
});

test.each([{}, { filter: {} }])(
  "a listing, a redrive and a purge of all %j count a damaged dead letter",
  async (rest) => {
    const all = select({ all: true, ...rest });
    const { harness, topic, ref, send } = await setUp();
    await send(["a"]);
    const member = await harness.pull(ref);
    await member.nack(member.holding, { error: "declined", giveUp: true });
    await harness.send(await harness.topic({ name: "other" }), [{ body: new Uint8Array(20_000) }]);
    await damage(harness, "declined");
    expect(await harness.shard.listDeadLetters(ref, all, firstPage)).toMatchObject({
      deadLetters: [],
      damaged: true,
    });
    expect(await harness.shard.redriveDeadLetters(ref, all, "")).toMatchObject({ redriven: 0n, left: 1n });
    expect(await harness.shard.purgeDeadLetters(ref, all, "")).toMatchObject({ purged: 1n });
    expect(await fates(harness, topic, [0])).toEqual(["UNKNOWN"]);
  },
);

test.each(upTo(20))("only what a member acknowledged is called acknowledged, seed %i", async (seed) => {
  let state = seed + 1;
  const below = (count: number) => (state = (state * 48271) % 0x7fffffff) % count;
  const { harness, topic, send, ref: first } = await setUp({ backoffMs: [3_600_000n], onDeadLetter: 1 + (seed % 2) });
  let ref = first;
  let sent = 0;
  const acknowledged = new Set<number>();
  const failed = new Set<number>();
  const work = async () => {
    const member = await harness.pull(ref, { maxMessages: 4, concurrency: 4 });
    for (const message of member.holding) {
      const how = below(4);
      if (how < 2) await member.ack([message]);
      else await member.nack([message], { giveUp: how === 3 });
      (how < 2 ? acknowledged : failed).add(Number(message.offset));
    }
    member.leave();
  };
  const offsets = () => ({ place: { case: "offsets", value: { queues: { 0: BigInt(below(sent + 1)) } } } }) as const;
  const steps = [
    () => send(times(3, () => (sent++, { tag: "ab"[below(2)]!, orderKey: ["", "k", "l"][below(3)]! }))),
    work,
    work,
    work,
    () => harness.shard.skip(ref, at(below(sent + 1))),
    () => harness.shard.retry(ref, select()),
    () => harness.shard.purgeDeadLetters(ref, at(below(sent + 1)), ""),
    () => harness.shard.redriveDeadLetters(ref, at(below(sent + 1)), ""),
    async () => (ref = await harness.seek(ref, offsets())),
    async () => (ref = await harness.updateGroup(ref, { filter: { tags: [["a"], ["b"], ["a", "b"]][below(3)]! } })),
    () => harness.powerCut(),
  ];
  for (let step = 0; step < 80; step++) {
    await steps[below(steps.length)]!();
    await harness.clock.idle();
  }
  for (const [offset, fate] of (await fates(harness, topic, upTo(sent))).entries()) {
    if (fate === "ACKNOWLEDGED") expect(acknowledged, `offset ${offset}`).toContain(offset);
    else if (acknowledged.has(offset) && !failed.has(offset))
      expect(fate, `offset ${offset}`).toMatch(/WAITING|FILTERED/);
    if (/SKIPPED|PURGED|DEAD/.test(fate)) expect(failed, `offset ${offset}`).toContain(offset);
  }
});
