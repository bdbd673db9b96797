import { create } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { Admin, ImportProgressRequestSchema } from "../../../../gen/gantry/v1/admin_pb.js";
import { Order } from "../../../../gen/gantry/v1/group_pb.js";
import type { GroupRef } from "../../../../src/common/model/shard-api.js";
import { bodyOf, type ShardHarness } from "../../../support/shard-harness.js";
import { SimulatedDisk } from "../../../support/simulated-disk.js";
import { codeOf, range, useShards } from "../helpers.js";

const open = useShards();

function importLetters(h: ShardHarness, ref: GroupRef, offsets: number[]) {
  const deadLetters = offsets.map((offset) => ({ offset: BigInt(offset), attempts: 1, error: "No.", blocking: true }));
  return h.shard.administer(Admin.method.importProgress, ref, create(ImportProgressRequestSchema, { deadLetters }));
}

test("dead letters are refused while the disk is short of space, and imported once there is room", async () => {
  const h = await open({
    disk: new SimulatedDisk({ seed: 1, capacityBytes: 8 * 1024 * 1024 }),
    segmentBytes: 256 * 1024,
  });
  const [topic, filler] = [await h.topic(), await h.topic({ name: "filler" })];
  const ref = await h.group(topic, { paused: true });
  const body = "m".repeat(60_000);
  for (const _ of range(10)) await h.send(topic, [body]);
  while ((await codeOf(h.send(filler, [body]))) === "OK");
  await expect(importLetters(h, ref, range(10))).rejects.toMatchObject({ code: "DISK_FULL", retryable: true });
  await h.shard.purgeTopic(filler);
  await h.clock.advance(5000);
  await importLetters(h, ref, range(10));
  expect((await h.shard.describeGroup(ref)).queues).toMatchObject([{ dead: 10n }]);
});

test("an imported dead letter blocks its key no longer than its message lives", async () => {
  const h = await open();
  const topic = await h.topic();
  const paused = await h.group(topic, { paused: true, order: Order.KEY });
  await h.send(topic, [
    { body: "first", orderKey: "k", ttlMs: 1000n },
    { body: "second", orderKey: "k" },
  ]);
  await importLetters(h, paused, [0]);
  const member = await h.pull(await h.updateGroup(paused, { paused: false }));
  expect(member.received).toEqual([]);
  await h.clock.advance(2000);
  expect(member.received.map(bodyOf)).toEqual(["second"]);
});
