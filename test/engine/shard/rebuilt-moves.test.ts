import { create } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { KeyStepSchema } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { hashOfKey } from "../../../src/common/model/messages/key-hash.js";
import { movedQueue } from "../../../src/common/model/messages/key-steps.js";
import { incoming } from "../../support/shard-harness.js";
import { churn, DAY, files, half, range, repair, useShards } from "./helpers.js";

const open = useShards();

test("a repair that has lost the record of a rebalance sends no key back to its old queue", async () => {
  const h = await open();
  const step = create(KeyStepSchema, { from: 1, to: 2 });
  const keys = range(100)
    .map((number) => `key-${number}`)
    .filter((key) => movedQueue(hashOfKey(key), step) >= 0)
    .slice(0, 6);
  let topic = await h.topic();
  const hold = async (delayed: string, undecided: string) => {
    await h.send(topic, [{ orderKey: delayed, delayMs: BigInt(DAY) }]);
    await h.send(topic, [{ orderKey: undecided }], half());
  };
  const queues = async () =>
    (
      await h.send(
        topic,
        keys.map((orderKey) => ({ orderKey })),
      )
    ).map(({ queue }) => queue);
  await hold(keys[0]!, keys[1]!);
  const [cancelled] = await h.send(topic, [{ orderKey: keys[5]!, delayMs: BigInt(DAY) }]);
  await h.shard.cancelDelayed(topic, cancelled!);
  topic = await h.updateTopic({ ...topic, keySteps: [step] }, { queues: 2 });
  await hold(keys[2]!, keys[3]!);
  expect(await queues()).toEqual([0, 0, 1, 1, 1, 1]);
  await churn(h);
  await h.stop();
  for (const path of files(h.simulated, ".snapshot")) await h.simulated.remove(path);
  await repair(h, [topic]);
  await h.start();
  expect(await queues()).toEqual([0, 0, 1, 1, 1, 1]);
});

test("a key stays if its half message becomes a delayed one while the keys are being moved", async () => {
  const step = create(KeyStepSchema, { from: 1, to: 2 });
  const [orderKey, other] = range(100)
    .map((number) => `key-${number}`)
    .filter((key) => movedQueue(hashOfKey(key), step) >= 0) as [string, string];
  const h = await open();
  const before = await h.topic();
  const others = [{ topic: before, messages: [incoming(before, "placed")] }];
  await h.send(before, [{ orderKey: other }], half());
  const [id] = await h.send(before, [{ orderKey, delayMs: BigInt(DAY) }], { ...half(), ...{ others } });
  const topic = await h.updateTopic({ ...before, keySteps: [step] }, { queues: 2 });
  const committing = h.shard.endTransaction(id!, Outcome.COMMIT);
  const sending = h.send(topic, [{ orderKey }]);
  await committing;
  expect(await sending).toMatchObject([{ queue: 0 }]);
});
