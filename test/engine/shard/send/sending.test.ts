import { describe, expect, test } from "vitest";
import { GantryError } from "../../../../src/common/model/errors.js";
import { LIMITS } from "../../../../src/common/model/limits.js";
import { incoming } from "../../../support/shard-harness.js";
import { bodies, churn, codeOf, DAY, files, HOUR, numbered, offsets, range, useShards } from "../helpers.js";
import { recoveredState } from "../inspect.js";

const open = useShards();

describe("numbered batches", () => {
  test("a resend gets the first receipts: at once, after a power cut, and after its segment is cleaned", async () => {
    const h = await open();
    const topic = await h.topic({ queues: 3 });
    const batch = ["a", "b", { body: "c", orderKey: "k" }, { body: "later", delayMs: 900_000n }];
    const [first, second] = await Promise.all(range(2).map(() => h.send(topic, batch, numbered(1, 1))));
    expect(second).toEqual(first);
    await h.powerCut();
    expect(await h.send(topic, batch, numbered(1, 1, 1, 50))).toEqual(first);
    await churn(h);
    expect(await h.send(topic, batch, numbered(1, 1, 1, 6000))).toEqual(first);
    expect(bodies(await h.read(topic)).sort()).toEqual(["a", "b", "c"]);
  });

  test("a batch that overtakes another is refused until that one is stored or given up", async () => {
    const h = await open();
    const topic = await h.topic();
    expect(await codeOf(h.send(topic, ["2"], numbered(1, 2, 1)))).toBe("OUT_OF_SEQUENCE");
    await h.send(topic, ["1"], numbered(1, 1));
    await h.send(topic, ["2"], numbered(1, 2, 1, 5));
    await h.send(topic, ["4"], numbered(1, 4));
    expect(await codeOf(h.send(topic, ["3"], numbered(1, 3)))).toBe("OUTCOME_UNKNOWN");
    expect(await codeOf(h.send(topic, ["4", "more"], numbered(1, 4)))).toBe("INVALID_ARGUMENT");
    expect(bodies(await h.read(topic))).toEqual(["1", "2", "4"]);
  });

  test("a refused message keeps its place in the answer to a resend", async () => {
    const h = await open();
    const topic = await h.topic();
    const messages = [incoming(topic, "a"), new GantryError("LIMIT_EXCEEDED", "Too large."), incoming(topic, "b")];
    const first = await h.shard.send({ topic, messages, ...numbered(1, 1) });
    expect(first).toMatchObject([{ offset: 0 }, { code: "LIMIT_EXCEEDED" }, { offset: 1 }]);
    expect(await h.shard.send({ topic, messages, ...numbered(1, 1, 1, 5) })).toEqual(first);
  });

  test("a resend whose answer cannot be read is not told that nothing was stored", async () => {
    const h = await open();
    const topic = await h.topic();
    await h.send(topic, ["a"], numbered(1, 1));
    await h.send(topic, ["".padEnd(40_000)]);
    await h.restart();
    await h.clock.idle();
    h.simulated.failNext("read", /\.log$/);
    await expect(h.send(topic, ["a"], numbered(1, 1, 1, 5))).rejects.toMatchObject({
      outcomeUnknown: true,
      retryable: true,
    });
    expect(await h.send(topic, ["a"], numbered(1, 1, 1, 9))).toMatchObject([{ offset: 0 }]);
  });

  test("100,000 producers of one message each cost bounded state, which expires", async () => {
    const h = await open({ segmentBytes: 4 * 1024 * 1024 });
    const topic = await h.topic();
    const messages = [incoming(topic, "m")];
    for (let from = 0; from < 100_000; from += 5000) {
      await Promise.all(
        range(5000, from).map((producer) => h.shard.send({ topic, messages, ...numbered(producer, 1) })),
      );
    }
    await h.restart();
    expect((await recoveredState(h.simulated)).producers.size).toBeLessThanOrEqual(LIMITS.rememberedProducers);
    await expect(h.send(topic, ["m"], numbered(0, 1, 1, 5))).rejects.toMatchObject({
      code: "OUTCOME_UNKNOWN",
      outcomeUnknown: true,
    });
    await h.clock.jump(2 * HOUR);
    // Nobody forgotten was heard from since this one's first try, so it is known not to be stored.
    await h.send(topic, ["new"], numbered(1_000_000, 1, 1, 5));
    await h.restart();
    expect(h.simulated.getFile(files(h.simulated, ".snapshot").at(-1)!).length).toBeLessThan(2000);
  });
});

describe("idempotency keys", () => {
  test("a key returns its first receipt for exactly the window, through cleaning and a power cut", async () => {
    const h = await open();
    const topic = await h.topic({ queues: 4 });
    const send = async (body: string) => (await h.send(topic, [{ body, idempotencyKey: "pay-1" }]))[0]!;
    const untilMs = h.clock.wallMs() + DAY;
    const first = await send("first");
    await h.shard.purgeTopic(topic);
    await churn(h);
    await h.powerCut();
    await h.clock.jump(untilMs - h.clock.wallMs() - 1);
    expect(await send("second")).toEqual({ ...first, duplicate: true });
    await h.clock.jump(1);
    expect(await send("third")).toMatchObject({ duplicate: false, offset: 1 });
    expect(await send("fourth")).toMatchObject({ duplicate: true, offset: 1 });
    expect(bodies(await h.read(topic))).toEqual(["third"]);
  });

  test.each(["plain", "\ufeffmarked", "ключ 🔑"])(
    "the key %j is stored once by racing sends and within a batch",
    async (idempotencyKey) => {
      const h = await open();
      const [topic, other] = [await h.topic(), await h.topic({ name: "other" })];
      const message = { body: "m", idempotencyKey };
      const receipts = await Promise.all([
        h.send(topic, [message, "between", message]),
        h.send(topic, [message]),
        h.send(topic, ["last"]),
      ]);
      expect(receipts.flat().map(({ offset, duplicate }) => [offset, duplicate])).toEqual([
        [0, false],
        [1, false],
        [0, true],
        [0, true],
        [2, false],
      ]);
      expect(await h.send(other, [message])).toMatchObject([{ duplicate: false }]);
    },
  );
});

test("nobody hears of a message before it is synced", async () => {
  const h = await open();
  const topic = await h.topic();
  const release = h.simulated.holdSyncs(/\.log$/);
  let answers = 0;
  const sends = range(2).map(() => h.send(topic, [{ body: "m", idempotencyKey: "k" }]).then(() => answers++));
  await h.clock.idle();
  expect([answers, await h.read(topic)]).toEqual([0, []]);
  release();
  await Promise.all(sends);
  expect(offsets(await h.read(topic))).toEqual([0]);
});

test("on real files, the largest message and the largest batch come back after a restart", async () => {
  const h = await open({ disk: "real" });
  const topic = await h.topic();
  const large = Buffer.alloc(LIMITS.bodyBytes, "xyz");
  await h.send(topic, [{ body: large }]);
  await h.send(topic, range(LIMITS.batchMessages).map(String));
  await h.restart();
  const [first, ...rest] = await h.read(topic);
  expect(large.equals(first!.body)).toBe(true);
  expect(bodies(rest)).toEqual(range(LIMITS.batchMessages).map(String));
});
