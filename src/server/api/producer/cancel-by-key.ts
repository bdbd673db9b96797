import { create } from "@bufbuild/protobuf";
import { CancelByKeyRequestSchema, TopicCalls } from "../../../../gen/gantry/peer/v1/topic_calls_pb.js";
import type { CancelDelayedRequest } from "../../../../gen/gantry/v1/producer_pb.js";
import { partlyDone, shardsOf, writeEach } from "../../../cluster/routing/shard-lookup.js";
import type { ShardApi } from "../../../common/model/shard-api.js";
import { checkFormat, checkKey, invalidField } from "../checks.js";
import type { ApiContext } from "../context.js";

/** Cancels the pending delayed messages with a lookup key, on every shard of their topic. */
export async function cancelByKey(
  { resolver, shards, directory }: ApiContext,
  { topic: name, id, lookupKey }: CancelDelayedRequest,
): Promise<{ cancelled: boolean; count: bigint }> {
  if (id !== "") throw invalidField("lookup_key", "it is set beside id", "Set one or the other.");
  checkKey("lookup_key", lookupKey);
  checkFormat(directory, "Cancelling by lookup key");
  const topic = resolver.topic(name);
  let count = 0n;
  const cancelAll = async (shard: ShardApi): Promise<void> => {
    let pageToken = "";
    do {
      const request = create(CancelByKeyRequestSchema, { lookupKey, pageToken });
      const page = await shard.administer(TopicCalls.method.cancelByKey, { topic }, request);
      count += BigInt(page.count);
      pageToken = page.nextPageToken;
    } while (pageToken !== "");
  };
  await writeEach(shards, shardsOf(topic), cancelAll).catch((caught: unknown): never => {
    throw count > 0n ? partlyDone(caught) : caught;
  });
  return { cancelled: count > 0n, count };
}
