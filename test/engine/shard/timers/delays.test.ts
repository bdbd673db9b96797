import { expect, test } from "vitest";
import { MessageState } from "../../../../gen/gantry/v1/admin_pb.js";
import { formatMessageId } from "../../../../src/common/model/ids.js";
import { seededRandom } from "../../../support/simulated-disk.js";
import {
  bodies,
  churn,
  codeOf,
  DAY,
  files,
  find,
  findBodies,
  half,
  HOUR,
  range,
  SECOND,
  useShards,
} from "../helpers.js";

const open = useShards();

test("a message is enqueued at its millisecond, in due order, with its id and keys", async () => {
  const h = await open();
  const topic = await h.topic();
  const nowMs = BigInt(h.clock.wallMs());
  const fields = { tag: "t", orderKey: "o", lookupKeys: ["l"] };
  const [late] = await h.send(topic, [
    { body: "late", delayMs: 2501n, ...fields },
    { body: "early", deliverAtMs: nowMs + 2500n },
  ]);
  await h.send(topic, [
    { body: "tie", delayMs: 2500n },
    { body: "past", deliverAtMs: nowMs - 5n },
  ]);
  expect(await find(h, topic, { by: { case: "id", value: formatMessageId(late!) } })).toMatchObject([
    { state: MessageState.DELAYED, dueAtMs: nowMs + 2501n },
  ]);
  await h.clock.advance(2499);
  expect(bodies(await h.read(topic))).toEqual(["past"]);
  await h.clock.advance(1);
  expect(bodies(await h.read(topic))).toEqual(["past", "early", "tie"]);
  await h.clock.advance(1);
  expect((await h.read(topic))[3]).toMatchObject({ id: formatMessageId(late!), storedAtMs: nowMs + 2501n, ...fields });
  expect(await findBodies(h, topic, { by: { case: "lookupKey", value: "l" } })).toEqual(["late"]);
  expect(await findBodies(h, topic, { by: { case: "orderKey", value: "o" } })).toEqual(["late"]);
});

test("messages that fired together are each found by id, and none can be cancelled", async () => {
  const h = await open();
  const topic = await h.topic();
  const ids = await h.send(
    topic,
    range(5).map((index) => ({ body: `m${index}`, delayMs: 10n })),
  );
  await h.clock.advance(10);
  for (const [index, id] of ids.entries()) {
    expect(await findBodies(h, topic, { by: { case: "id", value: formatMessageId(id) } })).toEqual([`m${index}`]);
    expect(await h.shard.cancelDelayed(topic, id)).toBe(false);
  }
});

test("a message is found by its id while it is being enqueued", async () => {
  const h = await open();
  const topic = await h.topic();
  const [id] = await h.send(topic, [{ body: "m", delayMs: 10n }]);
  const release = h.simulated.holdSyncs();
  await h.clock.advance(10);
  const found = findBodies(h, topic, { by: { case: "id", value: formatMessageId(id!) } });
  await h.clock.idle();
  release();
  expect(await found).toEqual(["m"]);
});

test("a cancellation holds through compaction and a power cut, however far off the timer is", async () => {
  const h = await open();
  const [topic, other] = [await h.topic({ retentionMs: 1000n }), await h.topic({ name: "other" })];
  const delayMs = BigInt(365 * DAY);
  const [gone] = await h.send(topic, [
    { body: "gone", delayMs },
    { body: "stays", delayMs },
  ]);
  const [prepared] = await h.send(topic, ["half"], half());
  expect(await codeOf(h.shard.cancelDelayed(other, gone!))).toBe("MESSAGE_NOT_FOUND");
  expect(await codeOf(h.shard.cancelDelayed(topic, prepared!))).toBe("MESSAGE_NOT_FOUND");
  expect(await Promise.all(range(2).map(() => h.shard.cancelDelayed(topic, gone!)))).toEqual([true, true]);
  await h.clock.jump(300 * DAY);
  await churn(h);
  await h.powerCut();
  expect(await h.shard.cancelDelayed(topic, gone!)).toBe(true);
  expect(await h.shard.describeTopic(topic)).toMatchObject({ delayed: 1n });
  await h.clock.jump(65 * DAY);
  expect(bodies(await h.read(topic))).toEqual(["stays"]);
});

test("a cancellation that races the timer tells the truth", async () => {
  const h = await open();
  const topic = await h.topic();
  const enqueued: string[] = [];
  for (const turns of range(12)) {
    const [id] = await h.send(topic, [{ body: `m${turns}`, delayMs: 5n }]);
    const early = turns === 0 ? h.shard.cancelDelayed(topic, id!) : undefined;
    h.clock.tick(5);
    for (const _ of range(turns * 2)) await Promise.resolve();
    if (!(await (early ?? h.shard.cancelDelayed(topic, id!)))) enqueued.push(`m${turns}`);
    await h.clock.advance(10);
  }
  expect(bodies(await h.read(topic))).toEqual(enqueued);
  expect([enqueued.includes("m0"), enqueued.includes("m11")]).toEqual([false, true]);
});

test("10,000 timers fire once, in order and never early, through stops and power cuts", async () => {
  const h = await open({ segmentBytes: 256 * 1024 });
  const topic = await h.topic({ retentionMs: 5000n });
  await h.group(topic);
  const random = seededRandom(25);
  const nowMs = h.clock.wallMs();
  const dueTimes = range(10_000).map(() => BigInt(nowMs + 1 + Math.floor(random() * 30 * SECOND)));
  for (const at of range(10))
    await h.send(
      topic,
      dueTimes.slice(at * 1000, at * 1000 + 1000).map((deliverAtMs) => ({ deliverAtMs })),
    );
  await h.restart();
  expect(h.simulated.getFile(files(h.simulated, ".snapshot").at(-1)!).length).toBeLessThan(2000);
  for (const round of range(10)) {
    if (round % 3 > 0) h.simulated.cutAtOperation(1 + Math.floor(random() * 60));
    await h.clock.jump(3 * SECOND);
    await (round % 3 > 0 ? h.powerCut() : h.restart());
  }
  await h.clock.idle();
  const read = await h.read(topic);
  expect(read.map(({ deliverAtMs }) => deliverAtMs)).toEqual(dueTimes.sort((a, b) => Number(a - b)));
  expect(read.filter(({ storedAtMs, deliverAtMs }) => storedAtMs < deliverAtMs)).toEqual([]);
  expect(new Set(read.map(({ id }) => id)).size).toBe(10_000);
});

test("when the clock steps back, nothing fires early or again, and due order holds", async () => {
  const h = await open();
  const topic = await h.topic();
  const send = (body: string, delayMs: number) => h.send(topic, [{ body, delayMs: BigInt(delayMs) }]);
  await Promise.all([send("first", 1000), send("b", 5000), send("d", 9000)]);
  await h.clock.advance(1000);
  h.clock.stepWall(-HOUR);
  await Promise.all([send("relative", 2000), send("a", HOUR + 2000), send("c", HOUR + 6000)]);
  await h.clock.advance(1999);
  expect(bodies(await h.read(topic))).toEqual(["first"]);
  await h.clock.advance(20 * SECOND);
  await h.powerCut();
  expect(bodies(await h.read(topic))).toEqual(["first", "relative"]);
  h.clock.stepWall(2 * HOUR);
  await h.clock.advance(SECOND);
  const read = await h.read(topic);
  expect(bodies(read)).toEqual(["first", "relative", "a", "b", "c", "d"]);
  expect(read[1]!.storedAtMs - read[0]!.storedAtMs).toBe(BigInt(2 * SECOND - HOUR));
});

test("a deleted topic's timers hold up nobody else's", async () => {
  const h = await open();
  const [topic, deleted] = [await h.topic(), await h.topic({ name: "deleted" })];
  await h.send(
    deleted,
    range(600).map(() => ({ delayMs: 100n })),
  );
  await h.send(topic, [{ body: "m", delayMs: 101n }]);
  await h.shard.dropTopic(deleted.id);
  await h.clock.advance(101);
  expect(bodies(await h.read(topic))).toEqual(["m"]);
});

test("a timer waits if the clock steps back while it is being read", async () => {
  const h = await open();
  const topic = await h.topic();
  await h.send(topic, [{ body: "m", delayMs: 100n }]);
  for (const turns of range(40)) {
    h.clock.tick(100);
    for (const _ of range(turns)) await Promise.resolve();
    h.clock.stepWall(-100);
    await h.clock.idle();
  }
  const read = await h.read(topic);
  expect(read).toHaveLength(1);
  expect(read[0]!.storedAtMs).toBe(BigInt(h.clock.wallMs() + 100));
});

test("a message whose time has just passed does not overtake those that came due before it", async () => {
  const h = await open();
  const topic = await h.topic();
  const deliverAtMs = BigInt(h.clock.wallMs()) + 100n;
  await h.send(topic, [
    { body: "first", deliverAtMs },
    { body: "last", delayMs: 5000n },
  ]);
  h.clock.tick(100);
  await h.send(topic, [{ body: "second", deliverAtMs }]);
  await h.clock.advance(10);
  expect(await h.send(topic, [{ body: "third", deliverAtMs }])).toMatchObject([{ offset: 2 }]);
  expect(bodies(await h.read(topic))).toEqual(["first", "second", "third"]);
});
