import { describe, expect, test } from "vitest";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { formatMessageId } from "../../../src/common/model/ids.js";
import { verifyShard } from "../../../src/engine/offline/verify-shard.js";
import { select, SHARD_ID, type ShardHarness } from "../../support/shard-harness.js";
import { seededRandom, SimulatedDisk } from "../../support/simulated-disk.js";
import {
  bodies,
  churn,
  codeOf,
  copyOf,
  damage,
  files,
  fill,
  find,
  findBodies,
  follow,
  half,
  numbered,
  offsets,
  range,
  SECOND,
  span,
  useShards,
} from "./helpers.js";
import { countCopies, recoveredState } from "./inspect.js";

const open = useShards();
const padded = (text: string, bytes = 3000) => text.padEnd(bytes);

async function damageFound(h: ShardHarness): Promise<string[]> {
  const { findings } = await verifyShard({ disk: h.disk, directory: h.directory, id: SHARD_ID });
  return findings.flatMap(({ severity, text }) => (severity === "damage" ? [text] : []));
}

describe("crashes", () => {
  test.each(["nothing", "zeros", "noise"])(
    "a last record cut at any byte and followed by %s, then a second crash",
    async (padding) => {
      const h = await open();
      const topic = await h.topic();
      await h.send(topic, ["one", "two"]);
      await h.clock.idle();
      const base = await copyOf(h.simulated);
      await h.send(topic, ["three"]);
      const path = files(base, ".log")[0]!;
      const [before, whole] = [base.getFile(path), h.simulated.getFile(path)];
      const start = whole.findIndex((byte, at) => byte !== before[at]);
      const random = seededRandom(8);
      for (let cut = start; cut < whole.indexOf("three") + 5; cut++) {
        await h.cutPower();
        const rest = Buffer.from(
          range(padding === "nothing" ? 0 : 300).map(() => (padding === "noise" ? 128 + random() * 128 : 0)),
        );
        h.disk = await copyOf(base);
        h.simulated.setFile(path, Buffer.concat([whole.subarray(0, cut), rest]));
        await h.start();
        await h.send(topic, ["a longer third"]);
        await h.powerCut();
        const read = await h.read(topic);
        expect([bodies(read), offsets(read)]).toEqual([
          ["one", "two", "a longer third"],
          [0, 1, 2],
        ]);
      }
    },
  );

  test("any file but a segment can be emptied, halved, zeroed or lost", async () => {
    const h = await open();
    const topic = await h.topic({ queues: 3 });
    const ref = await h.group(topic);
    await h.send(topic, ["settled"]);
    await h.drain(await h.pull(ref));
    await churn(h);
    for (const index of range(40)) await h.send(topic, [{ body: padded(`m${index}`), lookupKeys: ["l"] }]);
    const read = async () => (await h.read(topic)).map(({ id, queue, offset }) => `${id} ${queue} ${offset}`).sort();
    const expected = await read();
    await h.stop();
    const base = h.simulated;
    const spoil = [
      () => Buffer.alloc(0),
      (bytes: Buffer) => bytes.subarray(0, bytes.length >> 1),
      (bytes: Buffer) => bytes.fill(0),
      undefined,
    ];
    const single = base.paths().flatMap((path) => (/\.(log|removed)$/.test(path) ? [] : [[path]]));
    expect(single.length).toBeGreaterThan(3);
    for (const paths of [...single, files(base, ".index")]) {
      for (const change of spoil) {
        h.disk = await copyOf(base, paths);
        if (change) for (const path of paths) h.simulated.setFile(path, change(base.getFile(path)));
        await h.start();
        await h.clock.advance(3 * SECOND);
        expect(await read(), paths.join()).toEqual(expected);
        expect(await find(h, topic, { by: { case: "lookupKey", value: "l" } })).toHaveLength(40);
        expect(await h.drain(await h.pull(ref, { maxMessages: 100 }))).toHaveLength(40);
        await h.stop();
      }
    }

    h.disk = await copyOf(base, files(base, ".snapshot"));
    const left = h.simulated.paths();
    await expect(h.start()).rejects.toThrow(/\.snapshot/);
    expect(h.simulated.paths()).toEqual(left);
  });

  test("a power cut at any step of carrying forward leaves each record there once", async () => {
    const h = await open();
    const [kept, busy] = [await h.topic(), await h.topic({ name: "busy" })];
    for (const index of range(16)) await Promise.all([h.send(kept, [String(index)]), h.send(busy, [padded("", 5000)])]);
    await h.shard.dropTopic(busy.id);
    await h.stop();
    const base = h.simulated;
    const doubled = async () =>
      (await countCopies(h.simulated, await recoveredState(h.simulated), h.clock.wallMs())).doubled;
    let interrupted = 0;
    for (let operations = 1, wasCut = true; wasCut; operations += 2) {
      h.disk = await copyOf(base);
      await h.start();
      h.simulated.cutAtOperation(operations);
      await h.clock.advance(3 * SECOND);
      wasCut = h.simulated.isOff;
      await h.cutPower();
      if ((await doubled()) > 0) interrupted++;
      await h.start();
      expect(bodies(await h.read(kept))).toEqual(range(16).map(String));
      await h.clock.advance(4 * SECOND);
      expect(bodies(await h.read(kept))).toEqual(range(16).map(String));
      await h.stop();
      expect([await doubled(), files(h.simulated, ".log").length]).toEqual([0, 1]);
    }
    expect(interrupted).toBeGreaterThan(0);
  });
});

describe("a failing disk", () => {
  test.each([1, 2, 3, 4])(
    "a failed sync confirms nothing, stops the shard, and a resend stores once: seed %i",
    async (seed) => {
      const h = await open({ seed });
      const topic = await h.topic();
      await h.send(topic, ["safe"], numbered(1, 1));
      const reading = await follow(h, topic);
      h.simulated.failNextSync(/\.log$/);
      const unsure = [padded("unsure")];
      await expect(h.send(topic, unsure, numbered(1, 2))).rejects.toMatchObject({
        code: "STORAGE_FAILED",
        outcomeUnknown: true,
      });
      await expect(h.send(topic, ["refused"])).rejects.toMatchObject({ code: "STORAGE_FAILED", outcomeUnknown: false });
      await h.clock.idle();
      expect([bodies(reading.messages), reading.ended, h.failures.length]).toEqual([["safe"], "STORAGE_FAILED", 1]);
      await h.restart();
      await h.send(topic, unsure, numbered(1, 2, 2, 5));
      await h.powerCut();
      expect(bodies(await h.read(topic))).toEqual(["safe", "unsure"]);
    },
  );

  test("a full disk refuses sends, serves reads and acknowledgements, and heals by a purge", async () => {
    const h = await open({
      disk: new SimulatedDisk({ seed: 1, capacityBytes: 8 * 1024 * 1024 }),
      segmentBytes: 256 * 1024,
    });
    const topic = await h.topic();
    const ref = await h.group(topic);
    await h.send(topic, [{ body: "timer", delayMs: 1000n }]);
    let stored = 0;
    const send = () => h.send(topic, [padded("m", 60_000)]);
    while ((await codeOf(send())) === "OK") stored++;
    await expect(send()).rejects.toMatchObject({ code: "DISK_FULL", outcomeUnknown: false });
    await h.clock.advance(2 * SECOND);
    expect(await h.read(topic)).toHaveLength(stored);
    expect(await (await h.pull(ref)).ack()).toEqual([]);
    await h.shard.purgeTopic(topic);
    await h.clock.advance(5 * SECOND);
    await send();
    expect([bodies(await h.read(topic)), await span(h, topic)]).toEqual([
      ["timer", "m"],
      [stored, stored + 2],
    ]);
  });

  test.each(["write", "open"] as const)(
    "no room for the %s of a segment fails its sends, and keeps the rest",
    async (operation) => {
      const h = await open();
      const topic = await h.topic();
      const confirmed = ["first"];
      await h.send(topic, confirmed);
      h.simulated.failNext(operation, /\.log$/, "ENOSPC");
      for (let index = 0; h.failures.length === 0; index++) {
        await h.send(topic, [padded(`m${index}`)]).then(
          () => confirmed.push(`m${index}`),
          (error) => expect(error).toMatchObject({ code: "UNAVAILABLE", retryable: true }),
        );
      }
      expect(h.failures.splice(0)).toMatchObject([{ code: "DISK_FULL" }]);
      await h.restart();
      await h.send(topic, ["last"]);
      await h.powerCut();
      expect(bodies(await h.read(topic))).toEqual([...confirmed, "last"]);
    },
  );

  test.each([
    ["write", /\.index/],
    ["write", /\.snapshot/],
  ] as const)("no room for one %s of %s loses nothing and needs no restart", async (operation, path) => {
    const h = await open();
    const topic = await h.topic();
    h.simulated.failNext(operation, path, "ENOSPC");
    const confirmed = [];
    for (const index of range(60)) {
      const sending = codeOf(h.send(topic, [padded(`m${index}`)]));
      await h.clock.advance(600);
      if ((await sending) === "OK") confirmed.push(`m${index}`);
      else expect(await sending).toBe("DISK_FULL");
    }
    expect(h.simulated["faults"], "the fault struck").toEqual([]);
    expect([confirmed.at(-1), h.failures]).toEqual(["m59", []]);
    await h.powerCut();
    expect(bodies(await h.read(topic))).toEqual(confirmed);
  });
});

describe("damage in the middle of the log", () => {
  test.each(["a clean stop", "a crash"])("after %s it is reported everywhere, and the rest is served", async (how) => {
    const h = await open({ segmentBytes: 64 * 1024 });
    const topic = await h.topic();
    const ref = await h.group(topic);
    const receipts = [];
    for (const index of range(30)) receipts.push(...(await h.send(topic, [padded(`message ${index}.`)])));
    await h.clock.advance(SECOND);
    await (how === "a crash" ? h.cutPower() : h.stop());
    expect(await damageFound(h)).toEqual([]);
    damage(h.simulated, "message 10.");
    const findings = await damageFound(h);
    await h.start();

    const responses = await h.readResponses(topic);
    const [gap, ...otherGaps] = responses.flatMap(({ gaps }) => gaps);
    const lost = range(Number(gap!.count), Number(gap!.offset));
    const intact = range(30).filter((offset) => !lost.includes(offset));
    expect([gap!.error!.code, otherGaps, lost.includes(10), lost.length < 5]).toEqual(["DATA_DAMAGED", [], true, true]);
    expect(bodies(responses.flatMap(({ messages }) => messages))).toEqual(intact.map((offset) => `message ${offset}.`));
    expect(findings.join()).toMatch(/Offsets 10 to 1\d of queue 0 in topic "orders"/);
    expect(await codeOf(find(h, topic, { by: { case: "at", value: { offset: 10n } } }))).toBe("DATA_DAMAGED");
    expect(await findBodies(h, topic, { by: { case: "id", value: formatMessageId(receipts[20]!) } })).toEqual([
      "message 20.",
    ]);
    const member = await h.pull(ref, { maxMessages: 5 });
    expect(offsets(await h.drain(member))).toEqual(range(lost[0]!));
    expect(await h.shard.skip(ref, select())).toBe(lost.length);
    expect(offsets(await h.drain(member))).toEqual(intact.slice(lost[0]));
    expect((await h.shard.describeGroup(ref)).queues).toMatchObject([{ missed: BigInt(lost.length), ready: 0n }]);
    expect(await h.send(topic, ["next"])).toMatchObject([{ offset: 30 }]);
  });

  test.each(["its last messages", "its definition too"])(
    "a queue that loses %s gives no offset out twice",
    async (what) => {
      const h = await open({ segmentBytes: 256 * 1024 });
      const other = await h.topic({ name: "other" });
      const topic = await h.topic({ name: "the-victim" });
      await fill(h, other, 1);
      await h.send(topic, ["first"]);
      await fill(h, other, 1);
      await h.send(topic, ["the newest", "", ""]);
      await fill(h, other, 1);
      await h.clock.advance(SECOND);
      await h.cutPower();
      damage(h.simulated, "the newest");
      if (what === "its definition too") damage(h.simulated, "the-victim");
      await h.start();
      const [next] = await h.send(topic, ["next"]);
      expect(next!.offset).toBeGreaterThanOrEqual(4);
      await h.powerCut();
      expect(await h.send(topic, ["then"])).toMatchObject([{ offset: next!.offset + 1 }]);
      expect(bodies(await h.drain(await h.pull(await h.group(topic))))).toEqual(["first", "next", "then"]);
    },
  );

  test("a damaged half message can only be rolled back, and a damaged timer delays no other", async () => {
    const h = await open();
    const [topic, filler] = [await h.topic(), await h.topic({ name: "filler" })];
    const [id] = await h.send(topic, [padded("the half", 9000)], half());
    await h.send(topic, [{ body: padded("the timer", 9000), delayMs: 100n }]);
    await fill(h, filler, 2);
    await h.send(topic, [{ body: "intact", delayMs: 200n }]);
    await h.clock.idle();
    await h.stop();
    for (const text of ["the half", "the timer"]) damage(h.simulated, text);
    await h.start();
    await h.clock.advance(200);
    expect(await codeOf(h.shard.endTransaction(id!, Outcome.COMMIT))).toBe("DATA_DAMAGED");
    expect(await codeOf(h.shard.endTransaction(id!, Outcome.ROLLBACK))).toBe("OK");
    expect(bodies(await h.read(topic))).toEqual(["intact"]);
    expect(h.logs.some(({ level, text }) => level === "error" && text.includes("delayed message is damaged"))).toBe(
      true,
    );
  });

  test("a delayed message whose cancellation is damaged stays cancelled", async () => {
    const h = await open();
    const [topic, filler] = [await h.topic(), await h.topic({ name: "filler" })];
    const [id] = await h.send(topic, [{ body: "cancelled", delayMs: 5000n }]);
    await h.send(topic, [{ body: "intact", delayMs: 6000n }]);
    await fill(h, filler, 2);
    await h.clock.advance(7);
    await h.shard.cancelDelayed(topic, id!);
    const cancelledAt = Buffer.alloc(8);
    cancelledAt.writeDoubleLE(h.clock.wallMs());
    await fill(h, filler, 2);
    await h.clock.idle();
    await h.stop();
    damage(h.simulated, cancelledAt);
    await h.start();
    await h.clock.advance(6000);
    expect(bodies(await h.read(topic))).toEqual(["intact"]);
  });

  test("a commit whose record is damaged still stands", async () => {
    const h = await open({ segmentBytes: 256 * 1024 });
    const [topic, filler] = [await h.topic(), await h.topic({ name: "filler" })];
    const [id] = await h.send(topic, ["m"], half({ group: "the-shop" }));
    await h.shard.endTransaction(id!, Outcome.COMMIT);
    await fill(h, filler, 1);
    await h.clock.advance(SECOND);
    await h.cutPower();
    const path = files(h.simulated, ".log")[0]!;
    h.simulated.flipBit(path, h.simulated.getFile(path).lastIndexOf("the-shop") * 8);
    await h.start();
    const refusal: unknown = await h.shard.endTransaction(id!, Outcome.ROLLBACK).catch(GantryError.from);
    expect(refusal).toMatchObject({ code: "TRANSACTION_CONFLICT" });
    expect(await h.shard.endTransaction(id!, Outcome.COMMIT)).toMatchObject({ offset: 0n });
    expect(bodies(await h.read(topic))).toEqual(["m"]);
  });
});
