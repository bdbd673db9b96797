import { describe, expect, test } from "vitest";
import { DeliveryState } from "../../../../gen/gantry/v1/group_pb.js";
import { Edge, type ReceivedMessage } from "../../../../gen/gantry/v1/message_pb.js";
import type { GroupRef } from "../../../../src/common/model/shard-api.js";
import { repairShard } from "../../../../src/engine/offline/repair-shard.js";
import { verifyShard } from "../../../../src/engine/offline/verify-shard.js";
import { isRun } from "../../../../src/engine/state/records/records.js";
import { isSparse } from "../../../../src/engine/state/records/run.js";
import {
  type RecordingMember,
  select,
  SHARD_ID,
  type ShardHarness,
  type TopicInit,
} from "../../../support/shard-harness.js";
import {
  bodies,
  churn,
  codeOf,
  copyOf,
  damage,
  DAY,
  files,
  find,
  findBodies,
  range,
  SECOND,
  SEGMENT,
  span,
  useShards,
} from "../helpers.js";
import { forEachRecord } from "../inspect.js";

const open = useShards();
const logBytes = (h: ShardHarness) =>
  files(h.simulated, ".log").reduce((sum, path) => sum + h.simulated.getFile(path).length, 0);
const verify = (h: ShardHarness) => verifyShard({ disk: h.disk, directory: h.directory, id: SHARD_ID });
const damageFound = async (h: ShardHarness) =>
  (await verify(h)).findings.flatMap(({ severity, text }) => (severity === "damage" ? text : []));
const stuck = (from: number, until = 40) => range(until - from, from).map((index) => `stuck ${index}.`);

async function counts(h: ShardHarness, ref: GroupRef) {
  const { ready, blocked, retrying, missed } = (await h.shard.describeGroup(ref)).queues[0]!;
  return { ready: Number(ready), blocked: Number(blocked), retrying: Number(retrying), missed: Number(missed) };
}

/** 40 runs of 20 messages, 100 ms apart. Each has one of the key "stuck", whose first message fails. */
async function blocked(how: Parameters<RecordingMember["nack"]>[1], init: TopicInit = {}, formatVersion = 2) {
  const h = await open({ formatVersion });
  const topic = await h.topic({ retentionMs: 1000n, ...init });
  const ref = await h.group(topic);
  const member = await h.pull(ref, { maxMessages: 100 });
  const startMs = h.clock.wallMs();
  for (const body of stuck(0)) {
    const others = range(19).map((key) => ({ body: "".padEnd(1000), orderKey: `k${key}`, lookupKeys: ["all"] }));
    await h.send(topic, others.toSpliced(7, 0, { body, orderKey: "stuck", lookupKeys: ["all"] }));
    await h.clock.idle();
    await member.nack(
      member.holding.filter(({ orderKey }) => orderKey === "stuck"),
      how,
    );
    await h.drain(member);
    await h.clock.advance(100);
  }
  await h.clock.advance(5 * SECOND);
  return { h, topic, ref, member, startMs };
}

describe("a blocked key holds only its own messages", () => {
  test.each(["retry", "skip", "redrive"] as const)("they come in order after a %s", async (action) => {
    const { h, topic, ref } = await blocked(action === "retry" ? { delayMs: DAY } : { giveUp: true });
    await churn(h);
    await churn(h);
    expect(await span(h, topic)).toEqual([800, 800]);
    expect(logBytes(h)).toBeLessThan(3 * SEGMENT);
    await h.cutPower();
    for (const path of files(h.simulated, ".index")) await h.simulated.remove(path);
    await h.start();
    const member = await h.pull(ref, { maxMessages: 100 });
    expect(await counts(h, ref)).toEqual({ ready: 0, blocked: 39, retrying: action === "retry" ? 1 : 0, missed: 0 });
    await h.send(topic, [{ body: "stuck 40.", orderKey: "stuck" }]);
    if (action === "redrive") await h.shard.redriveDeadLetters(ref, select(), "");
    else await h.shard[action](ref, select());
    expect(bodies(await h.drain(member))).toEqual(stuck(action === "skip" ? 1 : 0, 41));
    await h.clock.advance(3 * SECOND);
    expect(await counts(h, ref)).toEqual({ ready: 0, blocked: 0, retrying: 0, missed: 0 });
    expect([(await h.shard.describeTopic(topic)).queues[0]!.bytes, await h.shard.purgeTopic(topic)]).toEqual([0n, 0]);
  });

  test("lookups find them and not their neighbours, and a new group starts after them", async () => {
    const { h, topic } = await blocked({ delayMs: DAY });
    await churn(h);
    const late = await h.group(topic, { name: "late" });
    expect(await h.drain(await h.pull(late))).toEqual([]);
    expect(await findBodies(h, topic, { by: { case: "orderKey", value: "stuck" } })).toEqual(stuck(0));
    expect(await findBodies(h, topic, { by: { case: "lookupKey", value: "all" } })).toEqual(stuck(0));
    expect(await findBodies(h, topic, { by: { case: "orderKey", value: "k1" } })).toEqual([]);
    const [found] = await find(h, topic, { by: { case: "at", value: { offset: 27n } } });
    expect(found!.standings.map(({ state }) => state)).toEqual([DeliveryState.WAITING, DeliveryState.BEFORE_START]);
    expect(await findBodies(h, topic, { by: { case: "id", value: found!.message!.id } })).toEqual(stuck(1, 2));
    expect(await codeOf(find(h, topic, { by: { case: "at", value: { offset: 28n } } }))).toBe("OFFSET_OUT_OF_RANGE");
  });

  test("a purge removes them, and counts them", async () => {
    const { h, topic, ref } = await blocked({ delayMs: DAY });
    expect(await h.shard.purgeTopic(topic)).toBe(40);
    expect(await counts(h, ref)).toEqual({ ready: 0, blocked: 0, retrying: 0, missed: 40 });
  });

  test("a limit on age removes the old ones", async () => {
    const { h, topic, ref, member, startMs } = await blocked({ delayMs: DAY });
    await churn(h);
    member.leave();
    const limited = await h.updateTopic(topic, { maxAgeMs: BigInt(h.clock.wallMs() - startMs - 1000) });
    await h.clock.advance(SECOND);
    const now = { ...ref, topic: await h.updateTopic(limited, { maxAgeMs: 0n }) };
    const { missed } = await counts(h, now);
    expect(missed).toBeGreaterThanOrEqual(10);
    expect(missed).toBeLessThanOrEqual(21);
    expect(bodies(await h.drain(await h.pull(now)))).toEqual(stuck(missed));
  });

  test("a limit on size counts their bytes, and no others", async () => {
    const { h, topic, ref, member } = await blocked({ delayMs: DAY }, { maxBytes: 600_000n });
    const { bytes } = (await h.shard.describeTopic(topic)).queues[0]!;
    expect([bytes > 800n && bytes < 1200n, (await counts(h, ref)).missed]).toEqual([true, 0]);
    member.leave();
    const now = { ...ref, topic: await h.updateTopic(topic, { maxBytes: bytes / 2n }) };
    await h.clock.advance(30 * SECOND);
    expect((await counts(h, now)).missed).toBe(21);
    expect(bodies(await h.drain(await h.pull(now)))).toEqual(stuck(21));
  });

  test.each([
    [Edge.EARLIEST, 0],
    [Edge.LATEST, 41],
  ])("a seek to edge %i leaves those from %i", async (edge, first) => {
    const { h, topic, ref, member } = await blocked({ delayMs: DAY });
    await churn(h);
    await h.send(topic, [{ body: "stuck 40.", orderKey: "stuck" }]);
    await h.clock.idle();
    const moved = await h.seek(ref, { place: { case: "edge", value: edge } });
    await h.clock.idle();
    expect((await counts(h, moved)).blocked).toBe(Math.max(0, 40 - first));
    await h.shard.retry(moved, select());
    expect(bodies(await h.drain(member))).toEqual(stuck(first, 41));
    expect(await counts(h, moved)).toEqual({ ready: 0, blocked: 0, retrying: 0, missed: 0 });
  });

  test("an empty message that waits for its retry outlives cleaning and a seek", async () => {
    const h = await open();
    const topic = await h.topic({ retentionMs: 1000n });
    const ref = await h.group(topic);
    await h.send(topic, ["a", "", "b"]);
    const member = await h.pull(ref, { maxMessages: 3 });
    await member.nack([member.holding[1]!], { delayMs: 20 * SECOND });
    await member.ack();
    await h.clock.advance(3 * SECOND);
    await churn(h);
    await h.clock.advance(13 * SECOND);
    expect([await span(h, topic), member.holding.length]).toEqual([[3, 3], 1]);
    await h.seek(ref, { place: { case: "timeMs", value: 1n } });
    expect((await h.drain(member)).map(({ offset, body }) => [offset, body.length])).toEqual([[1n, 0]]);
  });

  test("a group past its idle limit is shown to have missed what another holds", async () => {
    const h = await open();
    const topic = await h.topic({ retentionMs: 1000n });
    const [ref, idle] = [await h.group(topic), await h.group(topic, { name: "idle", maxIdleMs: BigInt(DAY / 2) })];
    await h.send(topic, ["a"]);
    await (await h.pull(ref)).nack(undefined, { delayMs: DAY });
    await h.clock.jump(0.75 * DAY);
    await h.clock.advance(2 * SECOND);
    const [found] = await find(h, topic, { by: { case: "at", value: { offset: 0n } } });
    expect(found!.standings.map(({ state }) => state)).toEqual([DeliveryState.RETRYING, DeliveryState.MISSED]);
    expect((await counts(h, idle)).missed).toBe(1);
  });

  test("format version 1 keeps the whole queue until the version rises", async () => {
    const { h, topic } = await blocked({ delayMs: DAY }, {}, 1);
    expect(await span(h, topic)).toEqual([7, 800]);
    h.formatVersion = 2;
    await h.clock.advance(2 * SECOND);
    expect(await span(h, topic)).toEqual([800, 800]);
  });

  test("verify reports a damaged one, which blocks its key until it is skipped", async () => {
    const { h, ref } = await blocked({ delayMs: DAY });
    await churn(h);
    await h.stop();
    expect(await damageFound(h)).toEqual([]);
    damage(h.simulated, "stuck 39.");
    expect(await damageFound(h)).toContainEqual(expect.stringContaining("blocked messages below offset 800"));
    await h.start();
    await h.shard.retry(ref, select());
    const member = await h.pull(ref);
    const delivered = bodies(await h.drain(member));
    expect((await counts(h, ref)).missed).toBe(0);
    await h.shard.skip(ref, select({ orderKey: "stuck" }));
    delivered.push(...bodies(await h.drain(member)));
    expect([delivered, (await counts(h, ref)).missed]).toEqual([stuck(0, 39), 1]);
  });

  test("a repair that has no snapshot delivers them, and no holes", async () => {
    const { h, topic, ref } = await blocked({ delayMs: DAY });
    await churn(h);
    await h.stop();
    for (const path of files(h.simulated, ".snapshot")) await h.simulated.remove(path);
    const { disk, clock, directory } = h;
    const known = { topics: [topic], groups: [ref.group] };
    const report = await verify(h);
    await repairShard({
      disk,
      clock,
      directory,
      id: SHARD_ID,
      report,
      known,
      keep: () => Promise.resolve(),
      did: () => undefined,
    });
    await h.start();
    const delivered = await h.drain(await h.pull(ref));
    expect(bodies(delivered.filter(({ orderKey }) => orderKey === "stuck"))).toEqual(stuck(0));
    expect(delivered.filter(({ body }) => body.length === 0)).toEqual([]);
  });
});

test.each(range(8, 1))(
  "two groups get every message, whole and in order, through retention, cleaning and power cuts: seed %i",
  async (seed) => {
    let state = Math.imul(seed, 0x9e3779b1);
    const below = (count: number) => ((state = Math.imul(state, 1664525) + 1013904223) >>> 8) % count;
    const h = await open({ seed });
    const topic = await h.topic({ retentionMs: 1000n, queues: 2 });
    const sent = new Map<string, string>();
    const keys = ["", ...range(12).map((key) => `k${key}`)];
    const groups: { ref: GroupRef; member: RecordingMember; failing: Set<string>; acked: ReceivedMessage[] }[] = [];
    for (const name of ["a", "b"]) {
      const ref = await h.group(topic, { name, maxAttempts: 3 });
      groups.push({
        ref,
        member: await h.pull(ref, { maxMessages: 30 }),
        failing: new Set([name === "a" ? "k10" : "k11"]),
        acked: [],
      });
    }
    const work = async ({ member, failing, acked }: (typeof groups)[number]) => {
      for (await h.clock.idle(); member.held.size > 0; await h.clock.idle()) {
        const message = member.holding[0]!;
        if (failing.has(message.orderKey)) await member.nack([message], { delayMs: DAY, giveUp: below(3) === 0 });
        else {
          expect(await member.ack([message])).toEqual([]);
          acked.push(message);
        }
      }
    };
    const release = async ({ ref }: { ref: GroupRef }, selection = select()) => {
      await h.shard.redriveDeadLetters(ref, selection, "");
      await h.shard.retry(ref, selection);
    };
    for (const _ of range(50)) {
      const batch = range(1 + below(30), sent.size).map((number) => ({
        orderKey: keys[below(keys.length)]!,
        body: `${number} `.padEnd(below(1500), String(number)),
      }));
      await h.send(topic, batch);
      for (const { body, orderKey } of batch) sent.set(body, orderKey);
      for (const group of groups) {
        const orderKey = keys[below(8)]!;
        if (below(3) === 0 && group.failing.delete(orderKey))
          await release(group, orderKey ? select({ orderKey }) : select());
        else if (below(8) === 0) group.failing.add(orderKey);
        if (below(4) > 0) await work(group);
      }
      await h.clock.advance(below(1500));
      if (below(8) === 0) {
        // The cut comes at any point of a round of cleaning.
        const running = h.clock.advance(SECOND);
        for (let turns = below(40); turns > 0; turns--) await new Promise(setImmediate);
        await h.cutPower();
        await running;
        if (below(2) === 0) for (const path of files(h.simulated, ".index")) await h.simulated.remove(path);
        await h.start();
        for (const group of groups) group.member = await h.pull(group.ref, { maxMessages: 30 });
      }
    }
    await h.clock.advance(3 * SECOND);
    let sparseRuns = 0;
    await forEachRecord(
      await copyOf(h.simulated),
      (record) => (sparseRuns += Number(isRun(record) && isSparse(record))),
    );
    expect(sparseRuns).toBeGreaterThan(0);
    for (const group of groups) {
      group.failing.clear();
      await work(group);
      await release(group);
      await work(group);
      const got = group.acked.map(({ body }) => Buffer.from(body).toString());
      expect(got.toSorted()).toEqual([...sent.keys()].sort());
      for (const key of keys.slice(1))
        expect(got.filter((body) => sent.get(body) === key)).toEqual(
          [...sent.keys()].filter((body) => sent.get(body) === key),
        );
      for (const row of (await h.shard.describeGroup(group.ref)).queues)
        expect([row.ready, row.blocked, row.retrying, row.missed]).toEqual([0n, 0n, 0n, 0n]);
    }
    await h.stop();
    expect(await damageFound(h)).toEqual([]);
  },
);
