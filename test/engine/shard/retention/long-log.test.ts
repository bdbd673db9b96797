import { create } from "@bufbuild/protobuf";
import { describe, expect, test } from "vitest";
import { FindMessagesRequestSchema } from "../../../../gen/gantry/v1/admin_pb.js";
import { SegmentUses } from "../../../../src/engine/state/segment-uses.js";
import { readSnapshot } from "../../../../src/engine/log/snapshots/snapshot-file.js";
import { ShardDirectory } from "../../../../src/engine/log/shard-directory.js";
import { SHARD_ID, type ShardHarness } from "../../../support/shard-harness.js";
import { bodies, damage, files, HOUR, range, repair, SECOND, useShards } from "../helpers.js";

const open = useShards();
const SEGMENTS = 300;
/** With this many topics there are 128 spans at most. */
const TOPICS = 128;
const segmentCount = (h: ShardHarness) => files(h.simulated, ".log").length;

/** Each segment has 6,000 bytes of `bulk`, an hour younger in the second half, and 1,000 of `kept`. */
async function longLog(formatVersion = 2) {
  const h = await open({ segmentBytes: 8192, formatVersion });
  for (const number of range(TOPICS)) await h.topic({ name: `idle-${number}` });
  const bulk = await h.topic({ name: "bulk" });
  const kept = await h.topic({ name: "kept", retentionMs: 0n });
  for (const number of range(SEGMENTS)) {
    if (number === SEGMENTS / 2) await h.clock.jump(HOUR);
    await h.send(bulk, ["".padEnd(6000)]);
    await h.send(kept, [`kept-${number}.`.padEnd(1000)]);
  }
  await h.restart();
  return { h, bulk, kept };
}

async function storedSpans(h: ShardHarness) {
  const path = files(h.simulated, ".snapshot").sort().at(-1)!;
  const snapshot = await readSnapshot(new ShardDirectory(h.disk, h.directory, SHARD_ID), path);
  const uses = new SegmentUses();
  uses.restore(snapshot!.sections.get("segments")!);
  return uses.spans;
}

describe("a long log", () => {
  test("is summed up in few spans, and what expires in it is still freed", async () => {
    const { h, kept } = await longLog();
    expect((await storedSpans(h)).length).toBeLessThanOrEqual(128);
    await h.clock.jump(71.5 * HOUR);
    await h.clock.advance(10 * SECOND);
    // The younger half stays, with the copies of what was live in the older, and at most one span that has both.
    expect(segmentCount(h)).toBeGreaterThan(SEGMENTS / 2);
    expect(segmentCount(h)).toBeLessThan(SEGMENTS / 2 + 35);
    await h.clock.jump(HOUR);
    await h.clock.advance(10 * SECOND);
    expect(segmentCount(h)).toBeLessThan(SEGMENTS / 5);
    expect(bodies(await h.read(kept))).toEqual(range(SEGMENTS).map((number) => `kept-${number}.`));
  });

  test("keeps a damaged segment of a merged span, which may have held live messages", async () => {
    const { h, bulk } = await longLog();
    const path = damage(h.simulated, "kept-20.");
    await h.shard.dropTopic(bulk.id);
    await h.clock.advance(10 * SECOND);
    expect(segmentCount(h)).toBeLessThan(SEGMENTS / 5);
    expect(h.simulated.paths()).toContain(path);
  });

  test.each([1, 2])("keeps a segment that replay could not read, in format version %i", async (formatVersion) => {
    const h = await open({ segmentBytes: 8192, formatVersion });
    for (const number of range(TOPICS)) await h.topic({ name: `idle-${number}` });
    const bulk = await h.topic({ name: "bulk" });
    const kept = await h.topic({ name: "kept" });
    for (const number of range(SEGMENTS)) {
      await h.send(bulk, ["".padEnd(7000)]);
      if (number === 21 || number === SEGMENTS - 1) await h.send(kept, [`kept-${number}.`]);
    }
    await h.stop();
    const path = damage(h.simulated, "kept-21.");
    h.simulated.setFile(path, Buffer.alloc(h.simulated.getFile(path).length));
    for (const snapshot of files(h.simulated, ".snapshot")) await h.simulated.remove(snapshot);
    await h.start();
    await h.shard.dropTopic(bulk.id);
    await h.clock.advance(30 * SECOND);
    expect(segmentCount(h)).toBeLessThan(10);
    expect(h.simulated.paths()).toContain(path);
    await h.clock.jump(80 * HOUR);
    await h.clock.advance(30 * SECOND);
    expect(h.simulated.paths()).not.toContain(path);
  });

  test("blames a repaired loss in a merged span only on the topic that had it", async () => {
    const { h, bulk, kept } = await longLog();
    const isDamaged = async (topic: typeof bulk) => {
      const request = create(FindMessagesRequestSchema, { by: { case: "lookupKey", value: "absent" } });
      return (await h.shard.find(topic, request, { size: 10, token: "" })).damaged;
    };
    // The second repair finds what the first has left of the span.
    for (const text of ["kept-20.", "kept-21."]) {
      await h.stop();
      damage(h.simulated, text);
      await repair(h, [bulk, kept]);
      await h.start();
      expect([await isDamaged(bulk), await isDamaged(kept)]).toEqual([false, true]);
    }
  });

  test("has a span for each segment until the stored format allows merged ones", async () => {
    const { h } = await longLog(1);
    expect((await storedSpans(h)).length).toBeGreaterThanOrEqual(SEGMENTS);
    h.formatVersion = 2;
    await h.restart();
    await h.restart();
    expect((await storedSpans(h)).length).toBeLessThanOrEqual(128);
  });
});

test("spans stay few and keep every byte, and are the same whenever a snapshot was taken", () => {
  const topics = new Map(range(100).map((number) => [`t${number}`, true]));
  const straight = new SegmentUses();
  let restored = new SegmentUses();
  for (const segment of range(20_000)) {
    for (const uses of [straight, restored])
      if (uses.add(segment * 8192, `t${segment % 101}`, 1000, segment)) uses.bound(topics);
    if (segment % 997 > 0) continue;
    const saved = restored.save();
    (restored = new SegmentUses()).restore(saved);
  }
  expect(restored.spans).toEqual(straight.spans);
  expect(straight.spans.length).toBeLessThanOrEqual(164);
  expect(straight.spans.reduce((sum, { uses }) => sum + (uses.get("t1")?.bytes ?? 0), 0)).toBe(199_000);
});
