import { toBinary } from "@bufbuild/protobuf";
import { expect, test, vi } from "vitest";
import { ListDeadLettersResponseSchema } from "../../../../gen/gantry/v1/admin_pb.js";
import { Order } from "../../../../gen/gantry/v1/group_pb.js";
import { LIMITS } from "../../../../src/common/model/limits.js";
import { QueueScan } from "../../../../src/engine/shard/delivery/dispatch/queue-scan.js";
import { bodyOf, select } from "../../../support/shard-harness.js";
import { firstPage, keyed, offsetsOf, setUp, times } from "./setting.js";

test("a message whose stream ended comes again at once, at no cost in attempts", async () => {
  const { harness, ref, send } = await setUp({ ackTimeoutMs: 600_000n, maxAttempts: 1 });
  await send(["a"]);
  const first = await harness.pull(ref);
  first.leave("lost");
  const second = await harness.pull(ref);
  expect(second.holding).toMatchObject([{ id: first.received[0]!.id, offset: 0n, attempt: 1 }]);
});

test("a stale lease cannot acknowledge, fail, extend or release the current one", async () => {
  const { harness, clock, ref, send, backlog } = await setUp({ backoffMs: [0n] });
  await send(["a"]);
  const frozen = await harness.pull(ref);
  frozen.setReading(false);
  const other = await harness.pull(ref);
  await clock.advance(30_000);
  expect(frozen.withdrawn).toEqual([frozen.received[0]!.lease]);
  for (const how of ["ack", "nack", "extend", "release"] as const)
    expect(await frozen[how](frozen.received)).toHaveLength(1);
  expect(other.holding).toMatchObject([{ attempt: 2 }]);
  expect(await other.ack()).toEqual([]);
  expect(await backlog()).toMatchObject({ ready: 0n, inFlight: 0n, retrying: 0n });
});

test("a lease from before a restart is stale", async () => {
  const { harness, ref, send, backlog } = await setUp();
  await send(["a"]);
  const before = await harness.pull(ref);
  await harness.restart();
  expect(before.ended?.code).toBe("UNAVAILABLE");
  await harness.pull(ref);
  const span = { member: before.membership.handle, first: 1, count: 1 };
  expect(await harness.shard.settle([span], { kind: "ack" })).toEqual([span]);
  expect((await backlog()).inFlight).toBe(1n);
});

test("extending keeps a lease, also when a member joins, but only up to the cap", async () => {
  const { harness, clock, ref, send, describe } = await setUp({ ackTimeoutMs: 1000n, maxLeaseMs: 5000n });
  await send(keyed("k", 1));
  const member = await harness.pull(ref);
  const other = await harness.pull(ref);
  for (let step = 0; step < 6; step++) {
    await clock.advance(800);
    expect(await member.extend()).toEqual([]);
  }
  expect([member.withdrawn, other.received]).toEqual([[], []]);
  await clock.advance(200);
  expect(member.withdrawn).toHaveLength(1);
  expect((await describe()).blockers).toMatchObject([{ attempts: 1, error: "Not acknowledged within 5000 ms." }]);
});

test.each([3_600_000, -3_600_000])("a wall clock that steps by %i ms does not move a lease", async (stepMs) => {
  const { harness, clock, ref, send } = await setUp();
  await send(["a"]);
  const member = await harness.pull(ref);
  clock.stepWall(stepMs);
  await clock.advance(29_999);
  expect(member.withdrawn).toEqual([]);
  await clock.advance(1);
  expect(member.withdrawn).toHaveLength(1);
});

test("retries follow the backoff, or the delay that the member names, also across a restart", async () => {
  const { harness, clock, ref, send } = await setUp({ backoffMs: [100n, 2000n] });
  await send(["a"]);
  let member = await harness.pull(ref);
  for (const [index, waitMs] of [100, 2000, 2000, 70].entries()) {
    await member.nack(member.holding, waitMs === 70 ? { delayMs: 70 } : {});
    if (index === 1) member = await harness.powerCut().then(() => harness.pull(ref));
    await clock.advance(waitMs - 1);
    expect(member.holding).toEqual([]);
    await clock.advance(1);
    expect(member.holding).toMatchObject([{ offset: 0n, attempt: index + 2 }]);
  }
});

test("a message that crashes its consumers becomes a dead letter, and its neighbours do not", async () => {
  const { harness, ref, send, backlog } = await setUp({ maxAttempts: 3, backoffMs: [0n] });
  await send(times(20, (index) => (index === 7 ? "poison" : "fine")));
  let crashes = 0;
  for (let member = await harness.pull(ref, { maxMessages: 50 }); member.held.size > 0; await harness.clock.idle()) {
    if (member.holding.some((message) => bodyOf(message) === "poison")) {
      member.leave("lost");
      crashes++;
      member = await harness.pull(ref, { maxMessages: 50 });
    } else {
      expect(member.holding.filter(({ attempt }) => attempt !== 1)).toEqual([]);
      await member.ack();
    }
  }
  // Among 20, 20, 10, 5 and 3 messages, as one of 2, and then alone for each attempt.
  expect(crashes).toBe(9);
  expect(await backlog()).toMatchObject({ ready: 0n, retrying: 0n, dead: 1n });
  expect((await harness.shard.listDeadLetters(ref, select(), firstPage)).deadLetters).toMatchObject([
    { message: { offset: 7n } },
  ]);
});

test("a member that said it was leaving gets nothing new, and casts no suspicion", async () => {
  const { harness, ref, send } = await setUp();
  await send(["a", "b"]);
  const leaving = await harness.pull(ref, { maxMessages: 10 });
  await harness.shard.settle([], { kind: "release", leavingMembers: [leaving.membership.handle] });
  await send(["c"]);
  expect(leaving.received).toHaveLength(2);
  leaving.leave("lost");
  expect(offsetsOf((await harness.pull(ref, { maxMessages: 10 })).holding)).toEqual([0, 1, 2]);
});

test("two members with one name are two members, and every queue drains", async () => {
  const { harness, ref, send, describe } = await setUp({}, { queues: 4 });
  const members = [await harness.pull(ref, { name: "pod" }), await harness.pull(ref, { name: "pod" })];
  await send(times(40, String));
  expect((await describe()).members).toMatchObject([{ inFlight: 1n }, { inFlight: 1n }]);
  const done = [await harness.drain(members[0]!), await harness.drain(members[1]!)];
  expect(new Set(done.flat().map(bodyOf)).size).toBe(40);
});

test("a member that stops reading is sent nothing, little is read for it, and others go on", async () => {
  const { harness, topic, ref, send } = await setUp({ order: Order.NONE });
  const stuck = await harness.pull(ref, { maxMessages: 1000 });
  stuck.setReading(false);
  const reads = vi.spyOn(QueueScan.prototype, "supply");
  await send(times(100, () => ({ body: Buffer.alloc(50_000) })));
  expect(stuck.received).toEqual([]);
  expect(reads.mock.calls.flatMap(([{ runs }]) => runs).length).toBeLessThan(25);
  reads.mockRestore();
  const other = await harness.pull(await harness.group(topic, { name: "audit" }), {
    maxMessages: 1000,
    maxBytes: 120_000,
  });
  expect(other.holding).toHaveLength(3);
  expect(await harness.drain(other)).toHaveLength(100);
});

test("a slow member that states its concurrency leaves the rest to others", async () => {
  const { harness, ref, send } = await setUp();
  await send(times(1000, String));
  const slow = await harness.pull(ref, { maxMessages: 1000, concurrency: 2 });
  expect(slow.holding).toHaveLength(10);
  expect(await harness.drain(await harness.pull(ref, { maxMessages: 1000, concurrency: 2 }))).toHaveLength(990);
});

test("the largest messages travel within the response limit: first, again, and as dead letters", async () => {
  const { harness, ref, send } = await setUp({ maxAttempts: 2, backoffMs: [0n] });
  const largest = { body: Buffer.alloc(LIMITS.bodyBytes, 7), properties: { p: "v".repeat(LIMITS.propertyBytes - 1) } };
  await send(["small", largest, largest, "small"]);
  const member = await harness.pull(ref, { maxMessages: 10, maxBytes: LIMITS.pullBytes });
  for (const attempt of [1, 2]) {
    await harness.clock.idle();
    expect(member.holding.map((message) => message.attempt)).toEqual(times(4, () => attempt));
    await member.nack(member.holding, { error: "e".repeat(LIMITS.errorBytes) });
  }
  expect(member.largestResponseBytes).toBeLessThanOrEqual(LIMITS.responseBytes);
  let letters = 0;
  let token = "";
  do {
    const page = await harness.shard.listDeadLetters(ref, select(), { size: 100, token });
    expect(toBinary(ListDeadLettersResponseSchema, page).length).toBeLessThanOrEqual(LIMITS.responseBytes);
    letters += page.deadLetters.length;
    token = page.nextPageToken;
  } while (token);
  expect(letters).toBe(4);
});

test("a group refuses members past its limit", async () => {
  const { harness, ref } = await setUp();
  await Promise.all(times(LIMITS.membersPerGroup, () => harness.join(ref)));
  await expect(harness.join(ref)).rejects.toMatchObject({ code: "LIMIT_EXCEEDED" });
});
