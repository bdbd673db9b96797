import { beforeAll, expect } from "vitest";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { JumpCause } from "../../../gen/gantry/v1/topic_pb.js";
import type { GroupRef } from "../../../src/common/model/shard-api.js";
import { markLoss } from "../../../src/engine/shard/accepted-loss.js";
import { verifyShard } from "../../../src/engine/offline/verify-shard.js";
import { bodies, copyOf, files, find, half, numbered, range, SECOND } from "../../engine/shard/helpers.js";
import { select, SHARD_ID, ShardHarness } from "../../support/shard-harness.js";
import type { SimulatedDisk } from "../../support/simulated-disk.js";
import { forgeEnvelope, forgeFragment, forgeIndexBlock } from "./forgery.js";
import { type Dice, fuzz, mutate } from "./fuzz.js";

const segmentBytes = 8192;
const SENT = range(40).map((index) => `message ${index}`);
let base: SimulatedDisk;
let topic: TopicDefinition;
let ref: GroupRef;

// Every kind of record, both below the snapshots and in the part that a start replays.
beforeAll(async () => {
  const h = await ShardHarness.open({ segmentBytes });
  topic = await h.topic();
  ref = await h.group(topic);
  for (const [index, text] of SENT.entries()) {
    const keys = { orderKey: `k${index % 5}`, lookupKeys: ["l"], idempotencyKey: text };
    await h.send(topic, [{ body: text.padEnd(400), properties: { a: "b" }, ...keys }], numbered(1, index + 1));
    if (index % 10 !== 9) continue;
    await h.send(topic, [{ body: "timer", delayMs: 60_000n }]);
    await h.send(topic, ["half"], half());
    const member = await h.pull(ref);
    await member.nack(undefined, { giveUp: index % 20 === 9 });
    await h.clock.idle();
    await member.ack();
    member.leave("lost");
    if (index < 30) await h.restart();
  }
  await h.clock.advance(200);
  base = await copyOf(h.simulated);
  await h.close();
});

async function changed(dice: Dice, endings: string[], change: (bytes: Buffer, path: string) => Buffer) {
  const disk = await copyOf(base);
  const ending = dice.pick(endings);
  if (ending === "/loss") await markLoss(disk, "/shard", JumpCause.RESTORE);
  const path = dice.pick(files(disk, ending));
  disk.setFile(path, change(disk.getFile(path), path));
  return disk;
}

/** A forged position leaves a hole in a file. A real disk keeps nothing for that, but this one would fill it in memory. */
function limitFileSize(disk: SimulatedDisk): void {
  const open = disk.open.bind(disk);
  disk.open = async (path, mode) => {
    const file = await open(path, mode);
    const write = file.write.bind(file);
    const tooLarge = () => Object.assign(new Error("EFBIG: file too large"), { code: "EFBIG" });
    file.write = (chunks, offset) => (offset > 2 ** 24 ? Promise.reject(tooLarge()) : write(chunks, offset));
    return file;
  };
}

/** Content that passes its checksums may be refused in any way, so long as each call ends and the process lives. */
async function survives(disk: SimulatedDisk): Promise<void> {
  limitFileSize(disk);
  const refused = (error: unknown) => void expect(error).toBeInstanceOf(Error);
  await verifyShard({ disk, directory: "/shard", id: SHARD_ID }).catch(refused);
  const h = await ShardHarness.open({ disk, segmentBytes }).catch(refused);
  if (!h) return;
  const calls = [
    () => h.read(topic),
    () => find(h, topic, { by: { case: "lookupKey", value: "l" } }),
    () => find(h, topic, { by: { case: "orderKey", value: "k1" } }),
    () => h.shard.describeGroup(ref),
    () => h.shard.listDeadLetters(ref, select(), { size: 10, token: "" }),
    () => h.send(topic, [{ body: "again", idempotencyKey: SENT[3] }], numbered(1, 40)),
    async () => (await h.pull(ref, { maxMessages: 50 })).ack(),
    () => h.clock.jump(70 * SECOND),
    () => h.stop(),
  ];
  for (const call of calls) await call().catch(refused);
}

fuzz("damage to any file of a shard is made good or reported, and never delivered", 60, async (dice) => {
  const disk = await changed(dice, [".log", ".log", ".index", ".snapshot", "/synced"], (bytes) => mutate(dice, bytes));
  const { findings } = await verifyShard({ disk, directory: "/shard", id: SHARD_ID });
  const h = await ShardHarness.open({ disk, segmentBytes });
  const responses = await h.readResponses(topic);
  await h.close();
  const messages = responses.flatMap((one) => one.messages);
  expect(bodies(messages)).toEqual(messages.map(({ offset }) => SENT[Number(offset)]));
  const gaps = responses.flatMap((one) => one.gaps);
  const lost = range(SENT.length).filter((at) => !messages.some(({ offset }) => Number(offset) === at));
  expect(lost.filter((at) => !gaps.some(({ offset, count }) => offset <= at && at < offset + count))).toEqual([]);
  if (lost.length > 0) expect(findings.map(({ severity }) => severity)).toContain("damage");
  expect(h.failures).toEqual([]);
});

fuzz("forged units and records", 60, async (dice) =>
  survives(await changed(dice, [".log"], (bytes, path) => forgeFragment(dice, bytes, path, SHARD_ID))),
);

fuzz("forged index blocks", 40, async (dice) =>
  survives(await changed(dice, [".index"], (bytes, path) => forgeIndexBlock(dice, bytes, path))),
);

fuzz("forged snapshots", 60, async (dice) =>
  survives(await changed(dice, [files(base, ".snapshot").at(-1)!], (bytes) => forgeEnvelope(dice, bytes))),
);

fuzz("forged headers and marks", 40, async (dice) =>
  survives(
    await changed(dice, [".log", ".index", "/synced", "/synced", "/loss"], (bytes) => forgeEnvelope(dice, bytes)),
  ),
);
