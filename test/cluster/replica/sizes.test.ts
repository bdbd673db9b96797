import { expect, it, onTestFinished, vi } from "vitest";
import { encodeEvent } from "../../../src/engine/state/records/records.js";
import { ShardState } from "../../../src/engine/state/shard-state.js";
import { LIMITS } from "../../../src/common/model/limits.js";
import {
  APPEND_BYTES_MAX,
  inParts,
  PART_BYTES,
  PEER_MESSAGE_BYTES_MAX,
} from "../../../src/common/model/cluster/sizes.js";
import { FileLogStore } from "../../../src/engine/log/file-log-store.js";
import { setUp, times } from "../../engine/shard/delivery/setting.js";
import { half } from "../../engine/shard/helpers.js";
import { story } from "../../system/simulation/stage.js";
import { select, ShardHarness } from "../../support/shard-harness.js";

const LONG_ERROR = "e".repeat(LIMITS.errorBytes);

/** Returns the function that gives the size of the largest append since it was last called. */
function watchAppends() {
  const { append } = FileLogStore.prototype;
  let largest = 0;
  // Not a spy, which would keep every record.
  FileLogStore.prototype.append = function (records, epoch) {
    largest = Math.max(
      largest,
      records.reduce((sum, { length }) => sum + length, 0),
    );
    return append.call(this, records, epoch);
  };
  onTestFinished(() => void (FileLogStore.prototype.append = append));
  return () => [largest, (largest = 0)][0]!;
}

/** A member that holds `count` messages. */
async function holding(count: number, queues: number) {
  const setting = await setUp({ backoffMs: [3_600_000n] }, { queues });
  await setting.send(times(count, () => "x"));
  const member = await setting.harness.pull(setting.ref, { maxMessages: count, concurrency: count });
  expect(member.held.size).toBe(count);
  const total = async (field: "retrying" | "skipped" | "ready") =>
    (await setting.describe()).queues.reduce((sum, queue) => sum + Number(queue[field]), 0);
  return { ...setting, member, total };
}

it("a nack, a retry and a skip of 20 MB of failures are each written in small appends", async () => {
  const { harness, ref, member, total } = await holding(20_000, 1);
  const largest = watchAppends();
  await member.nack(member.holding, { error: LONG_ERROR });
  member.leave();
  expect(await total("retrying")).toBe(20_000);
  expect(largest()).toBeLessThan(2 * PART_BYTES);
  expect(await harness.shard.retry(ref, select())).toBe(20_000);
  expect(largest()).toBeLessThan(2 * PART_BYTES);
  expect(await harness.shard.skip(ref, select())).toBe(20_000);
  expect(largest()).toBeLessThan(2 * PART_BYTES);
  await harness.powerCut();
  expect([await total("retrying"), await total("skipped")]).toEqual([0, 20_000]);
});

it("a large nack lets other work run between its slices, and a lease that it names twice fails once", async () => {
  const { harness, member, total } = await holding(5000, 1);
  const append = vi.spyOn(FileLogStore.prototype, "append");
  onTestFinished(() => append.mockRestore());
  const held = member.holding;
  const nacking = member.nack([...held, ...held].reverse(), { error: LONG_ERROR });
  const bytesInFirstTurn = Buffer.concat(append.mock.calls.flatMap(([records]) => records)).length;
  expect(bytesInFirstTurn).toBeGreaterThan(0);
  expect(bytesInFirstTurn).toBeLessThan(2500 * LONG_ERROR.length);
  expect(await nacking).toEqual([]);
  await harness.powerCut();
  expect(await total("retrying")).toBe(5000);
});

it("a power cut amid the appends of one nack loses no message and counts none twice", async () => {
  for (const operation of [1, 2, 3]) {
    const { harness, member, total } = await holding(3000, 2);
    harness.simulated.cutAtOperation(operation);
    await member.nack(member.holding, { error: LONG_ERROR }).catch(() => undefined);
    await harness.powerCut();
    harness.failures.length = 0;
    expect((await total("retrying")) + (await total("ready"))).toBe(3000);
  }
});

it("all of a group's queues pause when its failures fill their memory, and go on when they clear", async () => {
  const limits = LIMITS as { failureBytes: number };
  const { failureBytes } = limits;
  // A failure takes over 1,536 bytes, and a lone group pauses at seven eighths of this.
  limits.failureBytes = 56 * 1536;
  onTestFinished(() => void (limits.failureBytes = failureBytes));
  const { harness, clock, ref, member, send, describe } = await holding(50, 4);
  await member.nack(member.holding, { error: LONG_ERROR });
  await send(times(8, (index) => ({ orderKey: `k${index}` })));
  expect(member.held.size).toBe(0);
  expect((await describe()).queues.filter(({ stalled }) => stalled.includes("memory")).length).toBeGreaterThan(1);
  await harness.shard.skip(ref, select({ queue: member.received[0]!.queue }));
  await clock.advance(1000);
  expect(await harness.drain(member)).toHaveLength(8);
});

it("the failures of many groups are bounded together, and the groups with the most pause first", async () => {
  const limits = LIMITS as { failureBytes: number };
  const { failureBytes } = limits;
  // A failure takes 1,536 bytes, so this holds 80, and equal shares apply from 70.
  limits.failureBytes = 80 * 1536;
  onTestFinished(() => void (limits.failureBytes = failureBytes));
  const { harness, clock, topic, ref: healthy, send, backlog } = await setUp();
  await send(times(60, () => "x"));
  const failing = async (name: string, count: number) => {
    const ref = await harness.group(topic, { name, backoffMs: [3_600_000n] });
    const member = await harness.pull(ref, { maxMessages: 60, concurrency: 60 });
    await member.nack(member.holding.slice(0, count), { error: LONG_ERROR });
    await member.ack();
    return { ref, member };
  };
  const [small, first] = [await failing("small", 1), await failing("first", 40)];
  const paused = () =>
    Promise.all([healthy, small.ref, first.ref].map(async (ref) => (await backlog(ref)).stalled !== ""));
  expect(await paused()).toEqual([false, false, false]);
  const second = await failing("second", 29);
  expect(await paused()).toEqual([false, false, true]);
  const third = await failing("third", 10);
  expect(await paused()).toEqual([false, true, true]);
  await send(["later"]);
  expect(first.member.held.size).toBe(0);

  await harness.shard.dropGroup(third.ref.group.id);
  expect(await paused()).toEqual([false, false, true]);
  await harness.shard.skip(second.ref, select());
  await clock.advance(1000);
  expect(first.member.held.size).toBe(1);
  await failing("fourth", 30);
  await harness.restart();
  expect(await paused()).toEqual([false, false, true]);
});

it("a batch that no follower could take is refused whole, and the shard goes on", async () => {
  const { harness, topic, backlog } = await setUp();
  const body = new Uint8Array(LIMITS.bodyBytes);
  const batch = times(Math.ceil(APPEND_BYTES_MAX / body.length), () => ({ body }));
  await expect(harness.send(topic, batch, half())).rejects.toMatchObject({
    code: "LIMIT_EXCEEDED",
    outcomeUnknown: false,
  });
  expect(await harness.send(topic, ["next"])).toMatchObject([{ offset: 0 }]);
  expect(await backlog()).toMatchObject({ ready: 1n });
});

it("a leader that fails while it applies a record stops, and has the record when it is back", async () => {
  const harness = await ShardHarness.open();
  onTestFinished(() => harness.close());
  const topic = await harness.topic();
  const apply = vi.spyOn(ShardState.prototype, "apply").mockImplementationOnce(() => {
    throw new Error("out of memory");
  });
  onTestFinished(() => apply.mockRestore());
  await expect(harness.send(topic, ["first"])).rejects.toMatchObject({ outcomeUnknown: true });
  expect(harness.failures).toHaveLength(1);
  await expect(harness.send(topic, ["second"])).rejects.toMatchObject({ code: "STORAGE_FAILED" });
  await harness.restart();
  const [receipt] = await harness.send(topic, ["third"]);
  expect((await harness.read(topic)).map(({ offset }) => Number(offset))).toEqual(times(receipt!.offset + 1, (n) => n));
});

it(
  "a log with a record larger than a peer message, as the first release wrote, is copied and opens",
  story(async (stage) => {
    const { a, b, c } = stage;
    const failures = times(PEER_MESSAGE_BYTES_MAX / 1000, (offset) => ({ offset, error: LONG_ERROR }));
    const { record } = encodeEvent({ case: "progress", value: { groupId: "0".repeat(16), queues: [{ failures }] } });
    expect(record.length).toBeGreaterThan(PEER_MESSAGE_BYTES_MAX);
    stage.logOf(a).append([record], stage.logOf(a).lastEpoch);
    await stage.send("after");
    await stage.inSync(a, b, c);
    expect(stage.leader).toBe(a);
    for (const machine of [a, b, c]) machine.kill();
    expect(await stage.verdict()).toEqual(["after"]);
  }),
);

it("parts keep the order, and one item that is too large stands alone", () => {
  expect([...inParts([2, 2, 9, 1, 3, 1], (size) => size, 4)]).toEqual([[2, 2], [9], [1, 3], [1]]);
});
