import { setImmediate as nextTurn } from "node:timers/promises";
import { create } from "@bufbuild/protobuf";
import { expect, it } from "vitest";
import { TopicDefinitionSchema } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { BatchSequenceSchema } from "../../../gen/gantry/v1/producer_pb.js";
import { sendVia } from "../../../src/cluster/routing/relay-send.js";
import type { IncomingMessage } from "../../../src/common/model/encoding/message-scan.js";
import { referralTo } from "../../../src/common/model/messages/key-steps.js";
import type { SendBatch, ShardApi } from "../../../src/common/model/shard-api.js";

const topic = create(TopicDefinitionSchema, { queueShards: [1, 2, 3], keyQueues: 2, keySteps: [{ from: 2, to: 3 }] });

/** Shards 1 and 2 refer every message to shard 3, which is slow to store the one named `slow`. */
function setUp(slow?: string) {
  const stored: string[] = [];
  let release!: () => void;
  const released = new Promise<void>((resolve) => (release = resolve));
  const store = async (shard: number, { messages }: SendBatch) => {
    if (shard < 3) return [referralTo(2, shard)];
    const name = (messages[0] as IncomingMessage).idempotencyKey;
    if (name === slow) await released;
    return [{ shard, epoch: 1, serial: stored.length, queue: 2, offset: stored.push(name) - 1, duplicate: false }];
  };
  const lookup = {
    shardIds: () => [1, 2, 3],
    shard: (id: number) => ({ send: (batch: SendBatch) => store(id, batch) }) as unknown as ShardApi,
  };
  const send = (shard: number, number: bigint) =>
    sendVia(lookup, shard, {
      topic,
      messages: [{ idempotencyKey: `${shard}.${number}` } as IncomingMessage],
      sequence: create(BatchSequenceSchema, { producer: Buffer.alloc(16, 7), shard, number, firstPending: 1n }),
    });
  return { send, stored, release };
}

it("relays each shard's batches in order when a producer has one id for all shards", async () => {
  const { send, stored, release } = setUp("1.1");
  const sends = [send(1, 1n), send(2, 1n), send(1, 2n)];
  await nextTurn();
  release();
  await Promise.all(sends);
  expect(stored).toEqual(["2.1", "1.1", "1.2"]);
});

it("refuses no batch because its producer has sent to another shard in between", async () => {
  const { send, stored } = setUp();
  await Promise.all([send(1, 1n), send(1, 2n), send(2, 1n), send(1, 3n)]);
  expect(stored.filter((name) => name.startsWith("1."))).toEqual(["1.1", "1.2", "1.3"]);
});
