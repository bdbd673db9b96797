import { expect, test } from "vitest";
import { MessageState } from "../../../../gen/gantry/v1/admin_pb.js";
import { formatMessageId } from "../../../../src/common/model/ids.js";
import { bodies, find, findBodies, HOUR, useShards } from "../helpers.js";

const open = useShards();
const many = (count: number, delayMs: number) =>
  Array.from({ length: count }, (_, index) => ({ body: `${index}`, delayMs: BigInt(delayMs) }));

test("a topic's timer does not wait for the backlog of another's", async () => {
  const h = await open();
  const [busy, quiet] = [await h.topic({ name: "busy" }), await h.topic({ name: "quiet" })];
  for (let batch = 0; batch < 4; batch++) await h.send(busy, many(5000, HOUR));
  await h.send(quiet, many(1, HOUR + 1));
  await h.restart();
  let leftBehind: bigint | undefined;
  const member = await h.pull(await h.group(quiet));
  member.onResponse = () => void h.shard.describeTopic(busy).then(({ delayed }) => (leftBehind ??= delayed));
  await h.clock.jump(HOUR + 1);
  await h.clock.advance(1000);
  expect(leftBehind).toBeGreaterThan(0n);
  expect((await h.shard.describeTopic(busy)).delayed).toBe(0n);
});

test("timers that share a record are each listed, found, cancelled and fired", async () => {
  const h = await open();
  const topic = await h.topic();
  const receipts = await h.send(topic, many(300, HOUR));
  const byId = (index: number) => ({ by: { case: "id" as const, value: formatMessageId(receipts[index]!) } });
  const cancelled = [0, 5, 127, 128];
  for (const index of cancelled) expect(await h.shard.cancelDelayed(topic, receipts[index]!)).toBe(true);
  const left = receipts.flatMap((_, index) => (cancelled.includes(index) ? [] : `${index}`));
  await h.powerCut();
  expect(await findBodies(h, topic, { by: { case: "delayed", value: true } })).toEqual(left);
  expect(await find(h, topic, byId(6))).toMatchObject([{ state: MessageState.DELAYED }]);
  await h.clock.jump(HOUR);
  await h.clock.advance(1000);
  await h.powerCut();
  expect(bodies(await h.read(topic))).toEqual(left);
  for (const index of [1, 4, 6, 200, 299]) {
    expect(await findBodies(h, topic, byId(index))).toEqual([`${index}`]);
    expect(await h.shard.cancelDelayed(topic, receipts[index]!)).toBe(false);
  }
  expect(await findBodies(h, topic, byId(5))).toEqual([]);
});

test("due order holds between the timers of format version 1 and later ones", async () => {
  const h = await open({ formatVersion: 1 });
  const topic = await h.topic();
  const send = (...delays: number[]) =>
    h.send(
      topic,
      delays.map((ms) => ({ body: `${ms}/${h.formatVersion}`, delayMs: BigInt(ms) })),
    );
  await send(100, 300, 500);
  h.formatVersion = 2;
  await send(50, 300, 400, 600);
  await h.restart();
  await h.clock.jump(1000);
  await h.clock.advance(1000);
  expect(bodies(await h.read(topic))).toEqual(["50/2", "100/1", "300/1", "300/2", "400/2", "500/1", "600/2"]);
});
