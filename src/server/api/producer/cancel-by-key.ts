import { create } from "@bufbuild/protobuf";
import {
  AwaitOutboxRequestSchema,
  type AwaitOutboxResponse,
  CancelByKeyRequestSchema,
  TopicCalls,
} from "../../../../gen/gantry/peer/v1/topic_calls_pb.js";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { CancelDelayedRequest } from "../../../../gen/gantry/v1/producer_pb.js";
import { callWithRetries, partlyDone, shardsOf } from "../../../cluster/routing/shard-lookup.js";
import { GantryError } from "../../../common/model/errors.js";
import { within } from "../../../common/util/clock.js";
import { checkFormat, checkKey, invalidField } from "../checks.js";
import type { ApiContext } from "../context.js";

/** A little longer than a shard waits for its outbox. */
const OUTBOX_CALL_MS_MAX = 3000;

/**
 * Waits for every shard's outbox to deliver what it holds for the topic. An atomic step may send a message and a timer,
 * and the message's consumer may cancel the timer while that is still in an outbox. Returns an error if one may be left.
 */
async function awaitOutboxes({ shards, clock }: ApiContext, topic: TopicDefinition): Promise<GantryError | undefined> {
  const request = create(AwaitOutboxRequestSchema);
  const ask = (id: number): Promise<AwaitOutboxResponse> =>
    callWithRetries(shards, id, (shard) => shard.administer(TopicCalls.method.awaitOutbox, { topic }, request));
  const ids = shards.shardIds();
  const answers = await Promise.all(ids.map((id) => within(clock, OUTBOX_CALL_MS_MAX, ask(id)).catch(() => undefined)));
  const at = answers.findIndex((answer) => !answer || answer.isBehind);
  if (at < 0) return undefined;
  const reason = answers[at]
    ? `Shard ${ids[at]} still has messages for the topic in its outbox.`
    : `Shard ${ids[at]} does not answer, and its outbox may hold a delayed message with this key.`;
  return new GantryError("UNAVAILABLE", reason, {
    hint: "Try again. If that keeps failing, see: gantry cluster status",
    retryable: true,
  });
}

/** Cancels the pending delayed messages with a lookup key, on every shard of their topic. */
export async function cancelByKey(
  context: ApiContext,
  { topic: name, id, lookupKey }: CancelDelayedRequest,
): Promise<{ cancelled: boolean; count: bigint }> {
  const { resolver, shards, directory } = context;
  if (id !== "") throw invalidField("lookup_key", "it is set beside id", "Set one or the other.");
  checkKey("lookup_key", lookupKey);
  checkFormat(directory, "Cancelling by lookup key");
  const topic = resolver.topic(name);
  const outboxFailure = await awaitOutboxes(context, topic);
  let count = 0n;
  const cancelAll = async (shardId: number): Promise<void> => {
    let pageToken = "";
    do {
      const request = create(CancelByKeyRequestSchema, { lookupKey, pageToken });
      // A repeat of the whole call would not count what the other shards have cancelled.
      const page = await callWithRetries(shards, shardId, (shard) =>
        shard.administer(TopicCalls.method.cancelByKey, { topic }, request),
      );
      count += BigInt(page.count);
      pageToken = page.nextPageToken;
    } while (pageToken !== "");
  };
  const results = await Promise.allSettled(shardsOf(topic).map(cancelAll));
  const failures = results.flatMap((result) => (result.status === "rejected" ? [GantryError.from(result.reason)] : []));
  if (outboxFailure) failures.push(outboxFailure);
  if (failures.length > 0) throw partlyDone(failures[0]);
  return { cancelled: count > 0n, count };
}
