import { create, toBinary } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { TopicCalls } from "../../../../gen/gantry/peer/v1/topic_calls_pb.js";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import { MessageSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { bodyOf, type ShardHarness } from "../../../support/shard-harness.js";
import { churn, codeOf, HOUR, SECOND, span, useShards } from "../helpers.js";

const open = useShards();
const { awaitReply, storeReply } = TopicCalls.method;

async function request(h: ShardHarness, topic: TopicDefinition, timeoutMs: number) {
  const [receipt] = await h.send(topic, [{ replyByMs: BigInt(h.clock.wallMs() + timeoutMs) }]);
  const id = { epoch: receipt!.epoch, serial: receipt!.serial };
  return {
    async answer(body: string) {
      const message = toBinary(MessageSchema, create(MessageSchema, { body: Buffer.from(body) }));
      const { duplicate } = await h.shard.administer(storeReply, { topic }, create(storeReply.input, { id, message }));
      return duplicate ? "duplicate" : "stored";
    },
    async reply() {
      const { reply } = await h.shard.administer(awaitReply, { topic }, create(awaitReply.input, { id }));
      return bodyOf(reply!);
    },
  };
}

test("a reply outlasts compaction while its request is kept or its requester may wait, and then goes", async () => {
  const h = await open();
  const topic = await h.topic();
  const [hasty, patient] = [await request(h, topic, SECOND), await request(h, topic, HOUR)];
  await hasty.answer("soon");
  await patient.answer("late");
  await h.clock.jump(HOUR / 2);
  await churn(h);
  await h.powerCut();
  expect(await hasty.answer("again")).toBe("duplicate");
  expect([await hasty.reply(), await patient.reply()]).toEqual(["soon", "late"]);
  await h.shard.purgeTopic(topic);
  await churn(h);
  expect([await codeOf(hasty.reply()), await patient.reply()]).toEqual(["MESSAGE_NOT_FOUND", "late"]);
  await h.clock.jump(HOUR);
  await churn(h);
  expect(await codeOf(patient.reply())).toBe("MESSAGE_NOT_FOUND");
});

test.each([
  ["inside the retention", 0n, [0, 1]],
  ["held past the retention for a retry", 1000n, [1, 1]],
])("a request that is %s takes its reply after compaction", async (_, retentionMs, offsets) => {
  const h = await open();
  const topic = await h.topic({ retentionMs });
  const ref = await h.group(topic);
  const quote = await request(h, topic, HOUR);
  await (await h.pull(ref)).nack(undefined, { delayMs: HOUR / 2 });
  await h.clock.advance(3 * SECOND);
  await churn(h);
  await h.powerCut();
  expect(await span(h, topic)).toEqual(offsets);
  expect(await quote.answer("42")).toBe("stored");
  await churn(h);
  expect([await quote.answer("43"), await quote.reply()]).toEqual(["duplicate", "42"]);
});
