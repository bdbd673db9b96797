import { describe, expect, test, vi } from "vitest";
import { Outcome } from "../../../../gen/gantry/v1/transaction_pb.js";
import { terms } from "../../../../src/engine/state/records/terms.js";
import { GantryError } from "../../../../src/common/model/errors.js";
import { Journal } from "../../../../src/engine/shard/journal.js";
import { RecordFinder } from "../../../../src/engine/shard/record-finder.js";
import { incoming, type MessageInit, type TopicInit } from "../../../support/shard-harness.js";
import { bodies, churn, codeOf, DAY, half, HOUR, range, SECOND, useShards } from "../helpers.js";

const { COMMIT, ROLLBACK } = Outcome;
const open = useShards();

async function setUp(init: TopicInit = {}) {
  const h = await open();
  const topic = await h.topic(init);
  const send = async (fields: MessageInit = {}, options = {}) =>
    (await h.send(topic, [{ idempotencyKey: "k", ...fields }], options))[0]!;
  /** Time passes, and what is dead by then leaves the disk. */
  const wait = async (ms: number) => {
    await h.clock.jump(ms);
    await h.clock.advance(2 * SECOND);
    await churn(h);
    await h.powerCut();
  };
  return { h, topic, send, wait };
}

describe.each(["", "order-17"])("a key with the order key %j", (orderKey) => {
  test("is refused while its half message is undecided, however long that lasts", async () => {
    const { h, topic, send, wait } = await setUp();
    const first = await send({ orderKey, body: "first" }, half());
    for (const ms of [0, 3 * DAY]) {
      await wait(ms);
      for (const options of [{}, half()])
        expect(await codeOf(send({ orderKey }, options))).toBe("TRANSACTION_UNDECIDED");
    }
    await h.shard.endTransaction(first, COMMIT);
    expect(await send({ orderKey }, half())).toEqual({ ...first, offset: 0, duplicate: true });
    expect(bodies(await h.read(topic))).toEqual(["first"]);
  });

  test("is free after each rollback, also once the outcome is forgotten", async () => {
    const { h, topic, send, wait } = await setUp({ idempotencyWindowMs: BigInt(7 * DAY) });
    for (const _ of range(6)) {
      const failed = await send({ orderKey }, half());
      expect(failed.duplicate).toBe(false);
      await h.shard.endTransaction(failed, ROLLBACK);
      await h.clock.advance(1);
    }
    await wait(25 * HOUR);
    const stored = await send({ orderKey, body: "paid" });
    expect(await send({ orderKey })).toEqual({ ...stored, duplicate: true });
    expect(bodies(await h.read(topic))).toEqual(["paid"]);
  });

  test.each([0, 25 * HOUR])("is free %i ms after its timer was cancelled", async (ms) => {
    const { h, topic, send, wait } = await setUp({ idempotencyWindowMs: BigInt(7 * DAY) });
    await h.shard.cancelDelayed(topic, await send({ orderKey, delayMs: BigInt(HOUR) }));
    await wait(ms);
    const second = await send({ orderKey, delayMs: BigInt(HOUR), body: "second" });
    expect(await send({ orderKey })).toEqual({ ...second, duplicate: true });
    await wait(HOUR);
    expect(bodies(await h.read(topic))).toEqual(["second"]);
  });

  test("is taken until a window after its timer has fired, also when the message is gone", async () => {
    const { h, topic, send, wait } = await setUp();
    const message = { orderKey, body: "remind", delayMs: BigInt(3 * DAY) };
    const first = await send(message);
    await wait(25 * HOUR);
    expect(await send(message)).toEqual({ ...first, duplicate: true });
    await wait(47 * HOUR);
    expect(bodies(await h.read(topic))).toEqual(["remind"]);
    await h.shard.purgeTopic(topic);
    await wait(23 * HOUR);
    expect(await send(message)).toEqual({ ...first, offset: 0, duplicate: true });
    await h.clock.jump(HOUR);
    expect(await send(message)).toMatchObject({ duplicate: false });
  });

  test("is taken after a commit, when the outcome and the message are gone", async () => {
    const { h, topic, send, wait } = await setUp({ idempotencyWindowMs: BigInt(7 * DAY) });
    await h.shard.endTransaction(await send({ orderKey }, half()), COMMIT);
    await h.shard.purgeTopic(topic);
    await wait(6 * DAY);
    expect(await send({ orderKey })).toMatchObject({ offset: 0, duplicate: true });
  });

  test("is free a window after its timer has fired, though the timer is still on disk", async () => {
    const { h, send } = await setUp();
    await send({ orderKey, delayMs: 1000n });
    await h.clock.advance(2 * SECOND);
    await h.clock.jump(DAY);
    expect(await send({ orderKey })).toMatchObject({ offset: 1, duplicate: false });
  });
});

test("a key counts for one order key, and many of those cost no reads", async () => {
  const { h, topic } = await setUp();
  const messages = ["", ...range(300).map(String)].map((orderKey) => ({ idempotencyKey: "paid", orderKey }));
  const first = await h.send(topic, messages);
  expect(first.map(({ offset }) => offset)).toEqual(range(301));
  const spy = vi.spyOn(RecordFinder.prototype, "search");
  expect(await h.send(topic, messages)).toEqual(first.map((receipt) => ({ ...receipt, duplicate: true })));
  expect(spy).toHaveBeenCalledTimes(1);
  spy.mockRestore();
});

test("a key that format version 1 stored counts for its queue, and costs a search until its window ends", async () => {
  const h = await open({ formatVersion: 1 });
  const topic = await h.topic();
  const send = async (fields: MessageInit) => (await h.send(topic, [{ idempotencyKey: "k", ...fields }]))[0]!;
  const { write } = Journal.prototype;
  const spy = vi.spyOn(Journal.prototype, "write").mockImplementation(function (this: Journal, records) {
    for (const record of records) if ("case" in record && record.case === "idempotencyKeys") record.value.scopes = [];
    return write.call(this, records);
  });
  const first = await send({ orderKey: "order-17" }).finally(() => spy.mockRestore());
  h.formatVersion = 2;
  await h.restart();
  await h.clock.jump(DAY - HOUR);
  await h.restart();
  expect(await send({ orderKey: "order-17" })).toEqual({ ...first, duplicate: true });
  await h.clock.jump(2 * HOUR);
  const lookups = vi.spyOn(RecordFinder.prototype, "mayHave");
  await send({ orderKey: "order-17" });
  const kindOf = ({ high }: { high: number }) => high >>> 28;
  const keyKind = kindOf(terms.idempotencyKey(topic.id, "k", ""));
  expect(lookups.mock.calls.filter(([term]) => kindOf(term) === keyKind)).toHaveLength(1);
  lookups.mockRestore();
});

test("a refused key takes the later messages of its order key with it", async () => {
  const { h, topic } = await setUp();
  const pay = { orderKey: "a", idempotencyKey: "pay" };
  const messages = [pay, pay, { orderKey: "a" }, { orderKey: "b" }, {}].map((one) => incoming(topic, one));
  const outcomes = await h.shard.send({ topic, messages, ...half() });
  expect(outcomes.map((one) => (one instanceof GantryError ? one.code : "OK"))).toEqual([
    "OK",
    "TRANSACTION_UNDECIDED",
    "EARLIER_SEND_FAILED",
    "OK",
    "OK",
  ]);
});

test("a look-up holds up the later sends of its topic, and no other topic's", async () => {
  const { h, topic, send } = await setUp();
  const other = await h.topic({ name: "other" });
  const first = await send();
  let finishLookup!: () => void;
  const finished = new Promise<void>((resolve) => (finishLookup = resolve));
  const scans = vi.spyOn(RecordFinder.prototype, "scan");
  scans.mockImplementationOnce(async function (this: RecordFinder, ...search) {
    await finished;
    return this.scan(...search);
  });
  const slow = h.send(topic, [{ idempotencyKey: "k" }, "earlier"]);
  const behind = h.send(topic, ["later"]);
  expect(await h.send(other, ["free"])).toMatchObject([{ offset: 0 }]);
  finishLookup();
  expect(await slow).toMatchObject([{ ...first, duplicate: true }, { offset: 1 }]);
  expect(await behind).toMatchObject([{ offset: 2 }]);
  scans.mockRestore();
});
