import { describe, expect, test } from "vitest";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import { Outcome } from "../../../../gen/gantry/v1/transaction_pb.js";
import { seededRandom } from "../../../system/crash/recording.js";
import { SHARD_ID, type ShardHarness } from "../../../support/shard-harness.js";
import { bodies, DAY, half, HOUR, numbered, range, SECOND, useShards } from "../helpers.js";

const YEAR = 365 * DAY;
const open = useShards();

async function offsetAt(h: ShardHarness, topic: TopicDefinition, timeMs: number): Promise<number | undefined> {
  const at = { place: { case: "timeMs", value: BigInt(timeMs) } };
  return (await h.shard.findOffsets(topic, at as never)).get(0);
}

/** Lets the time pass at once, and then gives the shard's upkeep a few rounds. */
async function later(h: ShardHarness, byMs: number): Promise<void> {
  await h.clock.jump(byMs);
  await h.clock.advance(3 * SECOND);
}

const RESTARTS = {
  "no restart": () => Promise.resolve(),
  "a restart": (h: ShardHarness) => h.restart(),
  "a power cut": (h: ShardHarness) => h.powerCut(),
};

describe("a clock that was a year ahead", () => {
  test.each(Object.entries(RESTARTS))("leaves later times and expiry right, with %s", async (_, restart) => {
    const h = await open();
    const topic = await h.topic({ maxAgeMs: BigInt(HOUR) });
    await h.send(topic, ["before"]);
    h.clock.stepWall(YEAR);
    await h.send(topic, ["ahead"]);
    await h.clock.advance(3 * SECOND);
    h.clock.stepWall(-YEAR);
    await restart(h);
    await later(h, 0);
    await later(h, HOUR / 2);
    const sentAtMs = h.clock.wallMs();
    await h.send(topic, ["after"]);
    await restart(h);

    expect(await h.read(topic)).toMatchObject([{}, {}, { storedAtMs: BigInt(sentAtMs) }]);
    expect([await offsetAt(h, topic, sentAtMs), await offsetAt(h, topic, sentAtMs + 1)]).toEqual([2, 3]);
    await later(h, HOUR * 0.9);
    expect(bodies(await h.read(topic))).toEqual(["after"]);
    expect(await offsetAt(h, topic, sentAtMs + 1)).toBe(3);
    await later(h, HOUR * 0.1);
    expect(await h.read(topic)).toEqual([]);
  });

  test("hides no transaction's notice from a reader who was there", async () => {
    const h = await open();
    const topic = await h.topic();
    const noticesOf = async (init = {}) =>
      (await h.readResponses(topic, { transactionNotices: true, ...init })).flatMap(({ notices }) => notices);
    h.clock.stepWall(YEAR);
    const [id] = await h.send(topic, ["half"], half());
    const [prepared] = await noticesOf();
    h.clock.stepWall(-YEAR);
    await h.shard.endTransaction(id!, Outcome.COMMIT);
    const committed = [{ outcome: Outcome.COMMIT, timeMs: BigInt(h.clock.wallMs()) }];
    await h.restart();
    expect(await noticesOf({ noticesAfter: { [SHARD_ID]: prepared!.cursor } })).toMatchObject(committed);
    const place = { case: "timeMs", value: BigInt(h.clock.wallMs() + 1) };
    expect(await noticesOf({ until: { place } })).toMatchObject(committed);
    expect(await noticesOf({ start: { place } })).toEqual([prepared]);
  });

  test.each([false, true])("holds up no retry and no check-back (a restart in between: %s)", async (restarts) => {
    const h = await open();
    const topic = await h.topic();
    const ref = await h.group(topic, { backoffMs: [60_000n] });
    const checks: unknown[] = [];
    const sink = {
      answersUnknown: false,
      hasRoom: () => true,
      deliver: checks.push.bind(checks),
      end: () => undefined,
    };
    h.shard.watchTransactions("shop", "p1", sink);
    h.clock.stepWall(YEAR);
    await h.send(topic, ["fails"]);
    await h.send(topic, ["half"], half({ firstCheckMs: 45_000n }));
    let member = await h.pull(ref);
    await member.nack();
    if (restarts) await h.stop();
    h.clock.stepWall(-YEAR);
    if (restarts) {
      await h.start();
      member = await h.pull(ref);
      h.shard.watchTransactions("shop", "p1", sink);
    }
    await h.clock.advance(40 * SECOND);
    expect([member.holding, checks]).toEqual([[], []]);
    await h.clock.advance(22 * SECOND);
    expect(member.holding).toMatchObject([{ attempt: 2 }]);
    expect(checks).not.toEqual([]);
  });
});

test("a leap ahead expires nothing until it has stood for an hour", async () => {
  const h = await open();
  const topic = await h.topic({ maxAgeMs: BigInt(DAY) });
  await h.send(topic, ["a"]);
  h.clock.stepWall(YEAR);
  await h.clock.advance(SECOND);
  await later(h, HOUR * 0.9);
  expect(bodies(await h.read(topic))).toEqual(["a"]);
  await later(h, HOUR * 0.1);
  expect(await h.read(topic)).toEqual([]);
});

test("a leap ahead makes no resend be stored again", async () => {
  const h = await open();
  const topic = await h.topic();
  await h.send(topic, [{ body: "keyed", idempotencyKey: "once" }]);
  await h.send(topic, ["numbered"], numbered(1, 1));
  h.clock.stepWall(YEAR);
  await h.send(topic, ["another producer's"], numbered(2, 1));
  await h.send(topic, [{ body: "keyed", idempotencyKey: "once" }]);
  await h.send(topic, ["numbered"], numbered(1, 1, 1, 100));
  expect(bodies(await h.read(topic))).toEqual(["keyed", "numbered", "another producer's"]);
});

test("a clock that was a year behind makes no message expire early", async () => {
  const h = await open();
  const [used, fresh] = [await h.topic({ maxAgeMs: BigInt(DAY) }), await h.topic({ name: "b", maxAgeMs: BigInt(DAY) })];
  const stored = async () => bodies([...(await h.read(used)), ...(await h.read(fresh))]);
  await h.send(used, ["before"]);
  h.clock.stepWall(-YEAR);
  await later(h, SECOND);
  await h.send(fresh, ["behind"]);
  await h.stop();
  h.clock.stepWall(YEAR);
  await h.start();
  await later(h, DAY - HOUR);
  expect(await stored()).toEqual(["before", "behind"]);
  await later(h, HOUR);
  expect(await stored()).toEqual([]);
});

test.each(range(5, 1))(
  "a time leads to the first message stored from then on, after any steps (seed %i)",
  async (seed) => {
    const random = seededRandom(seed);
    const h = await open();
    const topic = await h.topic({ retentionMs: 0n });
    for (const _ of range(40)) {
      h.clock.stepWall(random(5) === 0 ? -random(HOUR) : random(HOUR / 4));
      await h.send(topic, range(1 + random(3)).map(String));
    }
    h.clock.stepWall(DAY);
    const times = (await h.read(topic)).map(({ storedAtMs }) => Number(storedAtMs));
    for (const timeMs of times.flatMap((one) => [one, one + 1])) {
      const first = times.findIndex((one) => one >= timeMs);
      expect(await offsetAt(h, topic, timeMs)).toBe(first < 0 ? times.length : first);
    }
  },
);
