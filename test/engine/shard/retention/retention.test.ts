import { describe, expect, test, vi } from "vitest";
import { Outcome } from "../../../../gen/gantry/v1/transaction_pb.js";
import type { GroupRef } from "../../../../src/common/model/shard-api.js";
import { RecordFinder } from "../../../../src/engine/shard/record-finder.js";
import { select, type ShardHarness } from "../../../support/shard-harness.js";
import {
  bodies,
  churn,
  DAY,
  files,
  fill,
  half,
  HOUR,
  numbered,
  offsets,
  range,
  SECOND,
  SEGMENT,
  span,
  useShards,
} from "../helpers.js";

const open = useShards();
const ten = range(10).map(String);
const missed = async (h: ShardHarness, ref: GroupRef) => Number((await h.shard.describeGroup(ref)).queues[0]!.missed);
const logBytes = (h: ShardHarness) =>
  files(h.simulated, ".log").reduce((sum, path) => sum + h.simulated.getFile(path).length, 0);

describe("what is kept", () => {
  test("a message goes once it is older than the retention, and never with none", async () => {
    const h = await open();
    const [topic, kept] = [await h.topic(), await h.topic({ name: "kept", retentionMs: 0n })];
    await Promise.all([h.send(topic, ten), h.send(kept, ten)]);
    await h.clock.jump(72 * HOUR);
    await h.send(topic, ["young"]);
    expect(await span(h, topic)).toEqual([0, 11]);
    await h.clock.advance(SECOND);
    expect(bodies(await h.read(topic))).toEqual(["young"]);
    await h.clock.jump(1000 * DAY);
    expect([await span(h, topic), await span(h, kept)]).toEqual([
      [11, 11],
      [0, 10],
    ]);
  });

  test("the age of a new queue is known without a search, and is looked up after a trim", async () => {
    const searches = vi.spyOn(RecordFinder.prototype, "timeAt");
    const h = await open();
    const topic = await h.topic();
    await h.send(topic, ten);
    await h.clock.jump(HOUR);
    await h.send(topic, ["young"]);
    expect(searches).not.toHaveBeenCalled();
    await h.clock.jump(71 * HOUR + SECOND);
    await h.clock.advance(SECOND);
    expect(await span(h, topic)).toEqual([10, 11]);
    expect(searches).toHaveBeenCalled();
    searches.mockRestore();
  });

  test("the slowest group holds messages, and lets go as it acknowledges them or is deleted", async () => {
    const h = await open();
    const topic = await h.topic({ retentionMs: 1000n });
    const [slow, absent] = [await h.group(topic), await h.group(topic, { name: "absent" })];
    await h.send(topic, ten);
    await (await h.pull(slow, { maxMessages: 4 })).ack();
    await h.clock.advance(3 * SECOND);
    expect(await span(h, topic)).toEqual([0, 10]);
    await h.shard.dropGroup(absent.group.id);
    await h.clock.advance(SECOND);
    expect([await span(h, topic), await missed(h, slow)]).toEqual([[4, 10], 0]);
    expect(offsets(await h.read(topic))).toEqual(range(6, 4));
  });

  test("a group holds for ever without members, unless it has an idle limit", async () => {
    const h = await open();
    const [topic, other] = [await h.topic(), await h.topic({ name: "other" })];
    const [idle] = [await h.group(topic, { maxIdleMs: BigInt(6 * DAY) }), await h.group(other)];
    await Promise.all([h.send(topic, ten), h.send(other, ten)]);
    await h.pull(idle);
    await h.clock.jump(30 * DAY);
    await h.powerCut();
    await h.clock.jump(6 * DAY - 2 * SECOND);
    // The first message, whose lease ran out, is held for its retry.
    expect([await span(h, topic), await missed(h, idle)]).toEqual([[1, 10], 0]);
    await h.clock.advance(2 * SECOND);
    expect([await span(h, topic), await span(h, other), await missed(h, idle)]).toEqual([[10, 10], [0, 10], 10]);
    expect(h.logs.filter(({ level, fields }) => level === "warn" && fields.missed === 10)).toHaveLength(1);
    await h.clock.jump(400 * DAY);
    await h.clock.advance(2 * SECOND);
    expect(await span(h, other)).toEqual([0, 10]);
  });

  test("a limit on age removes what a group still needs, and the group counts it", async () => {
    const h = await open();
    const topic = await h.topic({ maxAgeMs: 5000n });
    const ref = await h.group(topic);
    await h.send(topic, ten);
    await (await h.pull(ref, { maxMessages: 3 })).ack();
    await h.clock.advance(3 * SECOND);
    await h.send(topic, ["young"]);
    await h.clock.advance(3 * SECOND);
    expect([await span(h, topic), await missed(h, ref)]).toEqual([[10, 11], 7]);
  });

  test.each([0, 5])("a limit on size removes the oldest and no more, with sends %i ms apart", async (gapMs) => {
    const h = await open();
    const topic = await h.topic({ queues: 2, maxBytes: 20_000n });
    const ref = await h.group(topic);
    for (const index of range(100)) {
      await h.send(topic, [{ body: "".padEnd(955), queue: index % 2 }]);
      await h.clock.advance(gapMs);
    }
    await h.clock.advance(3 * SECOND);
    expect([await span(h, topic, 0), await span(h, topic, 1), await missed(h, ref)]).toEqual([[40, 50], [40, 50], 40]);
  });

  test("a shard with half of a topic's queues keeps half of its size limit", async () => {
    const h = await open();
    const whole = await h.topic({ queues: 2, maxBytes: 20_000n });
    const topic = { ...whole, version: 2, queueShards: [whole.queueShards[0]!, 9] };
    for (const _ of range(30)) await h.send(topic, ["".padEnd(955)]);
    await h.clock.advance(SECOND);
    expect(await span(h, topic)).toEqual([20, 30]);
  });

  test("a purge takes what is enqueued; timers, half messages and dead letters stay", async () => {
    const h = await open();
    const topic = await h.topic();
    const ref = await h.group(topic);
    await h.send(topic, [...ten, { body: "delayed", delayMs: BigInt(HOUR) }]);
    const [id] = await h.send(topic, ["half"], half());
    await (await h.pull(ref)).nack(undefined, { giveUp: true });
    expect([await h.shard.purgeTopic(topic), await h.shard.purgeTopic(topic)]).toEqual([10, 0]);
    await churn(h);
    await h.powerCut();
    await h.shard.endTransaction(id!, Outcome.COMMIT);
    await h.clock.jump(HOUR);
    expect([bodies(await h.read(topic)), await span(h, topic), await missed(h, ref)]).toEqual([
      ["half", "delayed"],
      [10, 12],
      9,
    ]);
    const { deadLetters } = await h.shard.listDeadLetters(ref, select(), { size: 10, token: "" });
    expect(bodies(deadLetters.map(({ message }) => message!))).toEqual(["0"]);
  });

  test.each([1000n, 0n])(
    "offsets and a group's place outlive every record of them: retention %s",
    async (retentionMs) => {
      const h = await open();
      const topic = await h.topic({ retentionMs });
      const ref = await h.group(topic);
      await h.send(topic, ten);
      await h.drain(await h.pull(ref));
      await churn(h);
      await h.cutPower();
      for (const path of files(h.simulated, ".index")) await h.simulated.remove(path);
      await h.start();
      expect(await span(h, topic)).toEqual([retentionMs > 0n ? 10 : 0, 10]);
      const member = await h.pull(ref, { maxMessages: 100 });
      await h.send(topic, ["eleventh"]);
      expect(offsets(await h.drain(member))).toEqual([10]);
    },
  );
});

describe("disk use", () => {
  test("deleting a topic frees its space, also that of its timers, half messages and keys", async () => {
    const h = await open();
    const topic = await h.topic();
    await fill(h, topic, 10);
    const body = "".padEnd(4000);
    for (const index of range(40)) {
      await h.send(topic, [{ body, delayMs: BigInt(DAY), idempotencyKey: `k${index}` }]);
      await h.send(topic, [body], half());
    }
    await h.clock.advance(100 * SECOND);
    expect(logBytes(h)).toBeGreaterThan(19 * SEGMENT);
    await h.shard.dropTopic(topic.id);
    await h.clock.advance(4 * SECOND);
    expect(h.simulated.usedBytes).toBeLessThan(2 * SEGMENT);
  });

  test.each(["a topic kept for ever", "a slow group"])("it levels off with a busy topic beside %s", async (holder) => {
    const h = await open();
    const small = await h.topic({ name: "small", retentionMs: holder === "a slow group" ? 1000n : 0n });
    const busy = await h.topic({ name: "busy", queues: 4, retentionMs: 3000n });
    if (holder === "a slow group") await h.group(small);
    const used: number[] = [];
    for (const second of range(120)) {
      await h.send(small, [String(second)], numbered(1, second + 1));
      await fill(h, busy, 2);
      await h.clock.advance(SECOND);
      used.push(h.simulated.usedBytes);
    }
    // 240 segments were written, and 8 of them are live at any time.
    expect(Math.max(...used.slice(60))).toBeLessThan(Math.max(...used.slice(10, 40)) + 4 * SEGMENT);
    expect(Math.max(...used)).toBeLessThan(24 * SEGMENT);
    expect(bodies(await h.read(small))).toEqual(range(120).map(String));
  });

  test("one stuck queue does not pin the rest of its topic", async () => {
    const h = await open();
    const topic = await h.topic({ queues: 8, retentionMs: 1000n });
    const ref = await h.group(topic);
    for (const _ of range(160))
      await h.send(
        topic,
        range(8).map(() => "".padEnd(1000)),
      );
    await h.seek(ref, { place: { case: "timeMs", value: BigInt(h.clock.wallMs() + 1) } }, range(7, 1));
    await h.clock.advance(10 * SECOND);
    expect(offsets(await h.read(topic))).toEqual(range(160));
    expect(logBytes(h)).toBeLessThan(10 * SEGMENT);
  });

  test("a quiet shard stops writing, even when its live records are as small as can be", async () => {
    const h = await open();
    const topic = await h.topic();
    await h.pull(await h.group(topic, { paused: true }));
    for (const index of range(1500)) await h.send(topic, [""], numbered(1, index + 1));
    await h.send(
      topic,
      range(500).map(() => ({ delayMs: BigInt(DAY) })),
    );
    await h.send(topic, ["half"], half());
    await h.clock.advance(60 * SECOND);
    const contents = () => h.simulated.paths().map((path) => [path, h.simulated.getFile(path).toString("base64")]);
    const before = contents();
    await h.clock.advance(200 * SECOND);
    expect(contents()).toEqual(before);
    expect(await h.read(topic)).toHaveLength(1500);
  });
});
