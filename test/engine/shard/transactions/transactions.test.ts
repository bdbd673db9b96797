import { describe, expect, onTestFinished, test, vi } from "vitest";
import { Edge } from "../../../../gen/gantry/v1/message_pb.js";
import type { CheckTransactionsResponse } from "../../../../gen/gantry/v1/producer_pb.js";
import { Outcome } from "../../../../gen/gantry/v1/transaction_pb.js";
import type { GantryError } from "../../../../src/common/model/errors.js";
import { formatMessageId } from "../../../../src/common/model/ids.js";
import type { Receipt } from "../../../../src/common/model/encoding/send-results.js";
import { RecordFinder } from "../../../../src/engine/shard/record-finder.js";
import { FileLogStore } from "../../../../src/engine/log/file-log-store.js";
import { storageFailed } from "../../../../src/engine/log/disk/storage-errors.js";
import { incoming, SHARD_ID, type ShardHarness } from "../../../support/shard-harness.js";
import {
  bodies,
  churn,
  codeOf,
  DAY,
  files,
  findBodies,
  follow,
  half,
  HOUR,
  range,
  SECOND,
  undecided,
  useShards,
} from "../helpers.js";

const { COMMIT, ROLLBACK, UNKNOWN, UNSPECIFIED } = Outcome;
const open = useShards();

function watch(h: ShardHarness, producer = "p1", group = "shop", answersUnknown = false) {
  const watcher = {
    checks: [] as CheckTransactionsResponse[],
    room: true,
    ended: undefined as GantryError | undefined,
  };
  const stop = h.shard.watchTransactions(group, producer, {
    answersUnknown,
    hasRoom: () => watcher.room,
    deliver: (check) => void watcher.checks.push(check),
    end: (error) => void (watcher.ended = error),
  });
  return Object.assign(watcher, { stop });
}

describe("outcomes", () => {
  test("a half message is invisible, and takes the next offset when committed, with its id and keys", async () => {
    const h = await open();
    const topic = await h.topic();
    const fields = { tag: "t", orderKey: "o", lookupKeys: ["l"] };
    const [id] = await h.send(topic, [{ body: "half", ...fields }], half());
    await h.send(topic, ["plain"]);
    await h.powerCut();
    expect(bodies(await h.read(topic))).toEqual(["plain"]);
    expect(await h.shard.endTransaction(id!, COMMIT)).toMatchObject({ offset: 1n });
    expect((await h.read(topic))[1]).toMatchObject({ id: formatMessageId(id!), ...fields });
    expect(await findBodies(h, topic, { by: { case: "lookupKey", value: "l" } })).toEqual(["half"]);
    expect(await findBodies(h, topic, { by: { case: "orderKey", value: "o" } })).toEqual(["half"]);
  });

  test("many commits at once read only a few half messages at a time", async () => {
    const h = await open();
    const topic = await h.topic();
    const ids = await h.send(topic, range(100).map(String), half());
    await h.powerCut();
    const { byId } = RecordFinder.prototype;
    let [reading, most] = [0, 0];
    const spy = vi.spyOn(RecordFinder.prototype, "byId").mockImplementation(function (this: RecordFinder, id) {
      most = Math.max(most, ++reading);
      return byId.call(this, id).finally(() => reading--);
    });
    await Promise.all(ids.map((id) => h.shard.endTransaction(id, COMMIT))).finally(() => spy.mockRestore());
    expect(most).toBe(8);
    expect(await h.read(topic)).toHaveLength(100);
  });

  test("a recent half message is committed without a read, and one that newer ones have pushed out is read", async () => {
    const h = await open();
    const topic = await h.topic();
    const texts = range(24).map((n) => `${n} `.padEnd(400_000 + n, "x"));
    const ids = [];
    for (const text of texts) ids.push(...(await h.send(topic, [text], half())));
    const spy = vi.spyOn(RecordFinder.prototype, "byId");
    onTestFinished(() => spy.mockRestore());
    for (const id of ids) await h.shard.endTransaction(id, COMMIT);
    const read = spy.mock.calls.map(([{ serial }]) => serial - ids[0]!.serial);
    expect([range(4), range(5)]).toContainEqual(read);
    expect(bodies(await h.read(topic)).join() === texts.join()).toBe(true);
  });

  test("segments that their steps keep live are not read for compaction until those expire", async () => {
    const h = await open();
    const topic = await h.topic();
    const spy = vi.spyOn(FileLogStore.prototype, "readSegment");
    onTestFinished(() => spy.mockRestore());
    for (let round = 0; round < 100; round++) {
      const ids = await h.send(topic, range(5).map(String), half());
      await Promise.all(ids.map((id) => h.shard.endTransaction(id, COMMIT)));
    }
    await h.clock.advance(5 * SECOND);
    expect(spy).not.toHaveBeenCalled();
    const [first] = files(h.simulated, ".log");
    await h.clock.jump(DAY + HOUR);
    await expect.poll(() => h.clock.advance(SECOND).then(() => h.simulated.paths())).not.toContain(first);
    expect(await h.read(topic)).toHaveLength(500);
  });

  test("racing and repeated commits store one message", async () => {
    const h = await open();
    const topic = await h.topic();
    const [id] = await h.send(topic, ["m"], half());
    const commit = () => h.shard.endTransaction(id!, COMMIT);
    const answers = await Promise.all([commit(), commit(), commit()]);
    await h.powerCut();
    await churn(h);
    expect([...answers, await commit()].map(({ offset }) => offset)).toEqual([0n, 0n, 0n, 0n]);
    expect(bodies(await h.read(topic))).toEqual(["m"]);
  });

  test.each([
    [COMMIT, ROLLBACK],
    [ROLLBACK, COMMIT],
  ])("outcome %i stands against %i for a day, and checking stops", async (first, second) => {
    const h = await open();
    const topic = await h.topic();
    const [id] = await h.send(topic, ["m"], half());
    const end = (outcome: Outcome) => codeOf(h.shard.endTransaction(id!, outcome));
    const before = watch(h);
    await h.clock.advance(6 * SECOND);
    expect(await Promise.all([end(first), end(second)])).toEqual(["OK", "TRANSACTION_CONFLICT"]);
    await h.clock.advance(40 * SECOND);
    await h.powerCut();
    const after = watch(h);
    await h.clock.jump(DAY - HOUR);
    await churn(h);
    expect([await end(second), await end(first)]).toEqual(["TRANSACTION_CONFLICT", "OK"]);
    expect([before.checks.length, after.checks.length]).toEqual([1, 0]);
    await h.clock.jump(HOUR);
    await churn(h);
    expect(await end(second)).toBe("TRANSACTION_NOT_FOUND");
    expect(await h.read(topic)).toHaveLength(first === COMMIT ? 1 : 0);
  });

  test("a plain message, or a half message of a deleted topic, is no transaction", async () => {
    const h = await open();
    const [topic, deleted] = [await h.topic(), await h.topic({ name: "deleted" })];
    const ids = [...(await h.send(topic, ["m"])), ...(await h.send(deleted, ["m"], half()))];
    await h.shard.dropTopic(deleted.id);
    for (const id of ids) expect(await codeOf(h.shard.endTransaction(id, COMMIT))).toBe("TRANSACTION_NOT_FOUND");
    expect(await undecided(h)).toEqual([]);
  });
});

describe("check-backs", () => {
  test("they come after the first wait, then at each interval, and the count survives a power cut", async () => {
    const h = await open();
    await h.send(await h.topic(), ["m"], half());
    const { checks } = watch(h);
    const counts = [];
    for (const stepMs of [5999, 1, 29_999, 1]) counts.push((await h.clock.advance(stepMs), checks.length));
    expect(counts).toEqual([0, 1, 1, 2]);
    expect(checks[1]!.transaction).toMatchObject({ topic: "orders", group: "shop", checks: 2, parked: false });
    expect(bodies([checks[1]!.message!])).toEqual(["m"]);
    await h.powerCut();
    const later = watch(h);
    await h.clock.advance(30 * SECOND);
    expect(later.checks.map(({ transaction }) => transaction!.checks)).toEqual([3]);
  });

  test("the producer that prepared it is asked while it is there, and then any of its group", async () => {
    const h = await open();
    const [other, own, stranger] = [watch(h, "p2"), watch(h, "p1"), watch(h, "p1", "bank")];
    await h.send(await h.topic(), ["m"], half());
    await h.clock.advance(36 * SECOND);
    own.stop();
    await h.clock.advance(30 * SECOND);
    expect([own, other, stranger].map(({ checks }) => checks.length)).toEqual([2, 1, 0]);
    await h.stop();
    expect(other.ended).toMatchObject({ code: "UNAVAILABLE", retryable: true });
  });

  test("only checks that are sent count, and after the last the transaction is parked for ever", async () => {
    const h = await open();
    const topic = await h.topic({ retentionMs: 1000n, maxAgeMs: 1000n });
    const [id] = await h.send(topic, ["m"], half({ maxChecks: 2, firstCheckMs: 100_000n }));
    await h.clock.jump(HOUR);
    const watcher = watch(h);
    watcher.room = false;
    await h.clock.advance(70 * SECOND);
    expect(await undecided(h)).toMatchObject([{ checks: 0, parked: false }]);
    watcher.room = true;
    await h.clock.advance(120 * SECOND);
    expect(watcher.checks).toHaveLength(2);
    await h.clock.jump(400 * DAY);
    await churn(h);
    await h.powerCut();
    expect(await undecided(h, { parkedOnly: true })).toMatchObject([{ id: formatMessageId(id!), checks: 2 }]);
    await h.shard.endTransaction(id!, COMMIT);
    expect(bodies(await h.read(topic))).toEqual(["m"]);
  });

  test("for a producer that answers unknown, only those answers count, each check at most once", async () => {
    const h = await open();
    const topic = await h.topic();
    const [id] = await h.send(topic, ["m"], half({ maxChecks: 2 }));
    const { checks } = watch(h, "p1", "shop", true);
    await h.shard.endTransaction(id!, UNKNOWN);
    await h.clock.advance(126 * SECOND);
    expect(checks.map(({ transaction }) => transaction!.checks)).toEqual([1, 1, 1, 1, 1]);
    for (const _ of range(3)) await h.shard.endTransaction(id!, UNKNOWN);
    expect(await undecided(h)).toMatchObject([{ checks: 1, parked: false }]);
    await h.clock.advance(30 * SECOND);
    await h.shard.endTransaction(id!, UNKNOWN);
    await h.clock.advance(90 * SECOND);
    expect([checks.length, await undecided(h)]).toMatchObject([6, [{ checks: 2, parked: true }]]);
  });

  test("each transaction goes round all the producers", async () => {
    const h = await open();
    const watchers = range(3).map((n) => watch(h, `other${n}`, "shop", true));
    await h.send(await h.topic(), ["a", "b", "c"], half());
    await h.clock.advance(66 * SECOND);
    for (const { checks } of watchers)
      expect(bodies(checks.map(({ message }) => message!)).sort()).toEqual(["a", "b", "c"]);
  });

  test("a half message that cannot be read is asked about later, and the shard goes on", async () => {
    const h = await open();
    await h.send(await h.topic(), ["m"], half());
    const { checks } = watch(h);
    const failed = storageFailed(new Error("EIO"), "segment", false);
    const spy = vi.spyOn(RecordFinder.prototype, "byId").mockRejectedValueOnce(failed);
    await h.clock.advance(20 * SECOND).finally(() => spy.mockRestore());
    expect([checks.length, h.failures]).toEqual([1, []]);
  });

  test("a stuck producer and 100,000 finished transactions delay nobody's check", async () => {
    const h = await open({ segmentBytes: 32 * 1024 * 1024 });
    const topic = await h.topic();
    const [stuck, healthy] = [watch(h, "stuck"), watch(h)];
    stuck.room = false;
    await h.send(topic, range(20).map(String), half({ producer: "stuck" }));
    const messages = Array(500).fill(incoming(topic, "m"));
    for (let done = 0; done < 100_000; done += messages.length) {
      const ids = (await h.shard.send({ topic, messages, ...half() })) as Receipt[];
      await Promise.all(ids.map((id, index) => h.shard.endTransaction(id, index % 2 ? COMMIT : ROLLBACK)));
    }
    expect(await h.shard.describeTopic(topic)).toMatchObject({ undecided: 20n, queues: [{ nextOffset: 50_000n }] });
    const left = await h.send(topic, range(10).map(String), half());
    await h.clock.advance(6 * SECOND);
    expect(healthy.checks.map(({ transaction }) => transaction!.id).sort()).toEqual(left.map(formatMessageId));
  });

  test("the list is paged, and chosen by topic and group", async () => {
    const h = await open();
    const shop = await h.send(await h.topic(), range(20).map(String), half());
    await h.restart();
    const bank = await h.send(await h.topic({ name: "loans" }), range(9).map(String), half({ group: "bank" }));
    const ids = async (init = {}) => (await undecided(h, init)).map(({ id }) => id);
    expect(await ids()).toEqual([...shop, ...bank].map(formatMessageId));
    expect(await ids({ topic: "orders" })).toEqual(shop.map(formatMessageId));
    expect(await ids({ group: "bank" })).toEqual(bank.map(formatMessageId));
    expect(await ids({ parkedOnly: true })).toEqual([]);
  });
});

describe("notices", () => {
  test("a reader that opts in sees each step once, resumes at a cursor, and sees the last day only", async () => {
    const h = await open();
    const topic = await h.topic();
    const noticesOf = async (init = {}) =>
      (await h.readResponses(topic, { transactionNotices: true, ...init })).flatMap(({ notices }) => notices);
    const [a, b] = await h.send(topic, [{ body: "secret", tag: "a", lookupKeys: ["l"] }, { tag: "b" }], half());
    await h.clock.jump(HOUR);
    await h.shard.endTransaction(b!, ROLLBACK);
    await h.shard.endTransaction(a!, COMMIT);
    await churn(h);
    const notices = await noticesOf();
    expect(notices).toMatchObject([
      { id: formatMessageId(a!), outcome: UNSPECIFIED, group: "shop", lookupKeys: ["l"] },
      { tag: "b", outcome: UNSPECIFIED },
      { tag: "b", outcome: ROLLBACK },
      { tag: "a", outcome: COMMIT, offset: 0n },
    ]);
    expect(await noticesOf({ noticesAfter: { [SHARD_ID]: notices[0]!.cursor } })).toEqual(notices.slice(1));
    const place = { case: "timeMs", value: notices[2]!.timeMs };
    expect(await noticesOf({ start: { place } })).toEqual(notices.slice(2));
    expect(await noticesOf({ until: { place } })).toEqual(notices.slice(0, 2));
    expect(await noticesOf({ transactionNotices: false })).toEqual([]);
    await h.clock.jump(DAY - HOUR);
    expect(await noticesOf()).toEqual(notices.slice(2));
  });

  test("a follower from the latest message sees only new steps, once they are synced", async () => {
    const h = await open();
    const topic = await h.topic();
    const [id] = await h.send(topic, ["m"], half());
    const reading = await follow(h, topic, {
      transactionNotices: true,
      start: { place: { case: "edge", value: Edge.LATEST } },
    });
    const release = h.simulated.holdSyncs();
    const ending = h.shard.endTransaction(id!, ROLLBACK);
    await h.clock.idle();
    expect(reading.notices).toEqual([]);
    release();
    await ending;
    await h.clock.idle();
    expect(reading.notices).toMatchObject([{ outcome: ROLLBACK }]);
  });
});
