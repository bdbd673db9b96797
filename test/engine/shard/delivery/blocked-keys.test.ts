// Work on many blocked keys is done in slices, between which the state goes on.
import { create } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { FailureState, GroupDefinedSchema, ProgressSchema } from "../../../../gen/gantry/store/v1/records_pb.js";
import { finish } from "../../../../src/engine/state/groups/groups-section.js";
import { Groups } from "../../../../src/engine/state/groups/groups.js";
import { bodyOf } from "../../../support/shard-harness.js";
import { setUp, times } from "./setting.js";

test("a snapshot has the groups as they were captured, whatever changes while it is encoded", () => {
  const groups = new Groups();
  groups.define(create(GroupDefinedSchema, { definition: { id: "g", topicId: "t", settings: {} } }));
  const block = (attempts: number) => {
    const state = FailureState.RETRYING;
    const failures = times(2500, (offset) => ({ offset, orderKey: `k${offset}`, state, attempts }));
    const parked = times(1500, (at) => ({ key: `k${at}`, from: 5000, through: 5000 * attempts, count: 1 }));
    const queues = [0, 1].map((queue) => ({ queue, passed: [0, 5000 * attempts], failures, parked }));
    groups.applyProgress(create(ProgressSchema, { groupId: "g", queues }));
  };
  const progressOf = ({ byId }: Groups) =>
    JSON.stringify([0, 1].map((queue) => byId.get("g")!.subscriptions.get("")!.queue(queue).toChange(queue)));
  block(1);
  const captured = progressOf(groups);
  const encoding = groups.capture();
  block(2);
  const restored = new Groups();
  restored.restore(finish(encoding));
  expect(progressOf(groups)).not.toBe(captured);
  expect(progressOf(restored)).toBe(captured);
});

test("thousands of blocked keys are counted, outlast a restart, and each goes on in order", async () => {
  const keys = 4500;
  const { harness, clock, ref, send, describe } = await setUp({ backoffMs: [1000n] }, { queues: 8 });
  await send(["first", "second"].flatMap((body) => times(keys, (index) => ({ orderKey: `k${index}`, body }))));
  const failing = await harness.pull(ref, { maxMessages: keys });
  for (; failing.held.size > 0; await clock.idle()) await failing.nack();
  await harness.restart();

  const member = await harness.pull(ref, { maxMessages: keys });
  const { queues, blockerCount } = await describe();
  const total = (field: "ready" | "blocked" | "retrying") => queues.reduce((sum, row) => sum + Number(row[field]), 0);
  expect([Number(blockerCount), total("retrying"), total("blocked"), total("ready")]).toEqual([keys, keys, keys, 0]);
  expect(member.received).toEqual([]);

  await clock.advance(1000);
  const byKey = new Map<string, string>();
  for (const message of await harness.drain(member))
    byKey.set(message.orderKey, `${byKey.get(message.orderKey) ?? ""}${bodyOf(message)} ${message.attempt}. `);
  expect([byKey.size, ...new Set(byKey.values())]).toEqual([keys, "first 2. second 1. "]);
});
