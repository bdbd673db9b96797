import { expect, test } from "vitest";
import { OnDeadLetter, Order } from "../../../../gen/gantry/v1/group_pb.js";
import { bodyOf, type GroupInit, select } from "../../../support/shard-harness.js";
import { setUp } from "./setting.js";

const STEPS = ["create", "pay", "ship"];

/** One order's three messages, each in a record and a block of its own. `flip` damages "pay", or repairs it. */
async function setUpOrder(group: GroupInit = {}) {
  const setting = await setUp({ backoffMs: [0n], ...group });
  const { harness, send } = setting;
  for (const step of STEPS) {
    await send([{ orderKey: "k", body: `${step}!` }]);
    await harness.send(await harness.topic({ name: step }), [{ body: Buffer.alloc(40_000) }]);
  }
  let position = -1;
  const flip = async () => {
    const name = (await harness.disk.list(harness.directory)).find((name) => name.endsWith(".log"))!;
    const file = await harness.disk.open(`${harness.directory}/${name}`, "durable");
    const bytes = Buffer.alloc(1024 * 1024);
    await file.read(bytes, 0);
    if (position < 0) position = bytes.indexOf("pay!");
    await file.write([Buffer.from([bytes[position]! ^ 1])], position);
    await file.sync();
    await file.close();
  };
  const damage = async () => {
    await harness.restart();
    await harness.stop();
    await flip();
    await harness.start();
  };
  const join = async () => {
    const member = await harness.pull(setting.ref, { maxMessages: 10 });
    return { member, drain: async () => (await harness.drain(member)).map(bodyOf) };
  };
  return { ...setting, flip, damage, join };
}

/** Where "pay" is when it is found damaged, and what the group can still be given. */
const PLACES: Record<string, (setting: Awaited<ReturnType<typeof setUpOrder>>) => Promise<string[]>> = {
  "ahead of the scan": () => Promise.resolve(["create!"]),
  "waiting for its retry": async ({ harness, ref }) => {
    const member = await harness.pull(ref, { maxMessages: 10, keepsSequence: true });
    await member.ack(member.holding.slice(0, 1));
    member.setReading(false);
    await member.nack(member.holding.slice(0, 1));
    return [];
  },
  "parked behind its key": async ({ harness, ref }) => {
    const member = await harness.pull(ref, { maxMessages: 10, keepsSequence: true });
    member.setReading(false);
    await member.nack(member.holding.slice(0, 1));
    return ["create!"];
  },
};

const CASES = [Order.KEY, Order.QUEUE].flatMap((order) => Object.keys(PLACES).map((place) => [place, order] as const));

test.each(CASES)("a damaged message %s holds order %i up until it is skipped", async (place, order) => {
  const setting = await setUpOrder({ order });
  const { harness, clock, ref, describe, backlog } = setting;
  const before = await PLACES[place]!(setting);
  await setting.damage();
  const first = await setting.join();
  expect(await first.drain()).toEqual(before);
  await clock.advance(25_000);
  expect(await first.drain()).toEqual([]);
  first.member.leave();
  const { blockers, queues } = await describe();
  expect(blockers.filter(({ damaged }) => damaged)).toMatchObject([{ queue: 0, offset: 1n }]);
  expect(queues).toMatchObject([{ ready: 0n, missed: 0n }]);

  expect(await harness.shard.skip(ref, select({ queue: 0, offset: 1n }))).toBe(1);
  expect(await (await setting.join()).drain()).toEqual(["ship!"]);
  const { missed, skipped, ready, blocked } = await backlog();
  expect([missed + skipped, ready, blocked, (await describe()).blockers]).toEqual([1n, 0n, 0n, []]);
});

test.each(CASES)("a damaged message %s goes out in order %i once it is repaired", async (place, order) => {
  const setting = await setUpOrder({ order });
  const before = await PLACES[place]!(setting);
  await setting.harness.restart();
  await setting.flip();
  const { drain } = await setting.join();
  expect(await drain()).toEqual(before);
  await setting.flip();
  await setting.clock.advance(10_000);
  expect(await drain()).toEqual(["pay!", "ship!"]);
  expect(await setting.describe()).toMatchObject({ blockers: [], queues: [{ missed: 0n }] });
});

test.each([{ order: Order.NONE }, { onDeadLetter: OnDeadLetter.CONTINUE }])(
  "a group with %o goes on",
  async (group) => {
    const { damage, join, backlog } = await setUpOrder(group);
    await damage();
    expect(await (await join()).drain()).toEqual(["create!", "ship!"]);
    expect(await backlog()).toMatchObject({ missed: 1n, ready: 0n, blocked: 0n });
  },
);
