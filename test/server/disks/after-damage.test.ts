import { expect, test } from "vitest";
import { OnDeadLetter } from "../../../gen/gantry/v1/group_pb.js";
import { bodies, damage, files, fill, HOUR, SECOND, useShards } from "../../engine/shard/helpers.js";
import { select } from "../../support/shard-harness.js";
import { body } from "./harness.js";

const open = useShards();

test("a damaged segment stays while its messages are wanted, and is then cleaned", async () => {
  const h = await open();
  const [topic, kept] = [await h.topic(), await h.topic({ name: "kept" })];
  await h.send(topic, [body("the victim", 9000)]);
  await h.send(kept, ["intact"]);
  await fill(h, topic, 3);
  await h.stop();
  const file = damage(h.simulated, "the victim");
  await h.start();
  await h.clock.advance(10 * SECOND);
  expect(files(h.simulated, ".log")).toContain(file);
  await h.shard.purgeTopic(topic);
  await h.clock.advance(10 * SECOND);
  expect(files(h.simulated, ".log")).not.toContain(file);
  expect(bodies(await h.read(kept))).toEqual(["intact"]);
});

test.each([0, 3])("a damaged timer leaves the count, with %i segments after it", async (segments) => {
  const h = await open();
  const topic = await h.topic();
  await h.send(topic, [{ body: body("the timer", 9000), delayMs: 100n }]);
  await h.send(topic, [{ body: "intact", delayMs: BigInt(HOUR) }]);
  await fill(h, topic, segments);
  await h.stop();
  damage(h.simulated, "the timer");
  await h.start();
  await h.clock.advance(3 * SECOND);
  await h.powerCut();
  expect((await h.shard.describeTopic(topic)).delayed).toBe(1n);
});

test.each([OnDeadLetter.BLOCK, OnDeadLetter.CONTINUE])(
  "a damaged dead letter goes with a purge of all: %i",
  async (onDeadLetter) => {
    const h = await open();
    const topic = await h.topic();
    const ref = await h.group(topic, { onDeadLetter });
    await h.send(topic, [{ body: "bad", orderKey: "k" }]);
    await (await h.pull(ref)).nack(undefined, { giveUp: true, error: "the reason" });
    await h.send(topic, [{ body: "behind", orderKey: "k" }]);
    await h.stop();
    const [path] = files(h.simulated, ".log");
    h.simulated.flipBit(path, h.simulated.getFile(path).lastIndexOf("the reason") * 8);
    await h.start();
    expect(await h.shard.purgeDeadLetters(ref, select({ orderKey: "other" }), "")).toMatchObject({ purged: 0n });
    expect(await h.shard.purgeDeadLetters(ref, select(), "")).toMatchObject({ purged: 1n });
    expect((await h.shard.describeGroup(ref)).queues).toMatchObject([{ dead: 0n }]);
    expect(bodies(await h.drain(await h.pull(ref)))).toEqual(["behind"]);
  },
);
