import { create } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { FindMessagesRequestSchema } from "../../../../gen/gantry/v1/admin_pb.js";
import { DeliveryState, Order } from "../../../../gen/gantry/v1/group_pb.js";
import { Outcome } from "../../../../gen/gantry/v1/transaction_pb.js";
import { bodyOf, select } from "../../../support/shard-harness.js";
import { TRANSACTION } from "../../../system/simulation/producer.js";
import { firstPage, setUp, times } from "./setting.js";

async function standingAt({ harness, topic }: Awaited<ReturnType<typeof setUp>>, offset: number) {
  const request = create(FindMessagesRequestSchema, { by: { case: "at", value: { offset: BigInt(offset) } } });
  const { state, attempts } = (await harness.shard.find(topic, request, firstPage)).messages[0]!.standings[0]!;
  return `${DeliveryState[state]} ${attempts}`;
}

test.each([Order.KEY, Order.QUEUE, Order.NONE])(
  "it is counted and shown, and not delivered, in order %i",
  async (order) => {
    const setting = await setUp({ order });
    const { harness, clock, ref, send, backlog } = setting;
    const ttls = [1000n, 1001n, 1000n, 0n, 1000n];
    await send(ttls.map((ttlMs, index) => ({ ttlMs, orderKey: "k", body: `${index}`, priority: index === 4 ? 9 : 0 })));
    await clock.advance(1000);
    expect(await standingAt(setting, 0)).toBe("EXPIRED 0");
    const member = await harness.pull(ref, { maxMessages: 10, keepsSequence: true });
    expect((await harness.drain(member)).map(bodyOf)).toEqual(["1", "3"]);
    await clock.advance(1000);
    for (const restart of [() => harness.powerCut(), () => harness.restart()]) {
      await restart();
      expect(await backlog()).toMatchObject({ expired: 3n, ready: 0n, missed: 0n });
      const states = await Promise.all(times(5, (offset) => standingAt(setting, offset)));
      expect(states).toEqual(["EXPIRED 0", "ACKNOWLEDGED 0", "EXPIRED 0", "ACKNOWLEDGED 0", "EXPIRED 0"]);
    }
  },
);

test("its time starts when a delay ends, and at a commit", async () => {
  const { harness, clock, topic, ref, send, backlog } = await setUp();
  await send([
    { body: "delayed", ttlMs: 1000n, delayMs: 5000n },
    { ttlMs: 1000n, delayMs: 3000n },
  ]);
  const halves = [{ body: "half", ttlMs: 1000n }, { ttlMs: 999n }];
  const receipts = await harness.send(topic, halves, { transaction: TRANSACTION });
  await clock.advance(5000);
  for (const receipt of receipts) await harness.shard.endTransaction(receipt, Outcome.COMMIT);
  await clock.advance(999);
  expect((await harness.drain(await harness.pull(ref))).map(bodyOf)).toEqual(["delayed", "half"]);
  expect((await backlog()).expired).toBe(2n);
});

test.each([
  { what: "a long backoff", giveUp: false, counts: { expired: 1n, dead: 0n }, standing: "EXPIRED 1" },
  { what: "a dead letter", giveUp: true, counts: { expired: 0n, dead: 1n }, standing: "DEAD 1" },
])("$what holds its key up only until it expires, also after a restart", async ({ giveUp, counts, standing }) => {
  const setting = await setUp({ backoffMs: [3_600_000n] });
  const { harness, clock, ref, send, backlog } = setting;
  await send([
    { orderKey: "k", ttlMs: 5000n },
    { orderKey: "k", body: "behind" },
  ]);
  await (await harness.pull(ref)).nack(undefined, { giveUp });
  await clock.idle();
  await harness.restart();
  const member = await harness.pull(ref);
  await clock.advance(4000);
  expect(member.received).toEqual([]);
  await clock.advance(1000);
  expect((await harness.drain(member)).map(bodyOf)).toEqual(["behind"]);
  expect(await backlog()).toMatchObject({ ...counts, retrying: 0n, blocked: 0n });
  expect(await standingAt(setting, 0)).toBe(standing);
  await harness.shard.redriveDeadLetters(ref, select(), "");
  expect(await harness.drain(member)).toEqual([]);
  expect(await backlog()).toMatchObject({ expired: 1n, dead: 0n });
});

test("a member that has started it may still finish it, but it does not come again", async () => {
  const { harness, clock, ref, send, backlog } = await setUp();
  await send(times(3, () => ({ ttlMs: 100n })));
  const member = await harness.pull(ref, { maxMessages: 3 });
  const [finished, failed, released] = member.holding;
  await clock.advance(100);
  expect(await member.ack([finished!])).toEqual([]);
  await member.nack([failed!]);
  await member.release([released!]);
  expect(await harness.drain(member)).toEqual([]);
  expect(await backlog()).toMatchObject({ expired: 2n, retrying: 0n, ready: 0n });
});
