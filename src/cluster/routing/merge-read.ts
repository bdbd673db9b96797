import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { ReadRequest } from "../../../gen/gantry/v1/consumer_pb.js";
import type { ShardApi } from "../../common/model/shard-api.js";
import type { ResponseStream } from "./response-stream.js";
import { requireShard, type ShardLookup, shardsOf } from "./shard-lookup.js";

type Reader = Pick<ShardApi, "read">;

/**
 * Passes on the shards' responses as fast as the caller reads them. Resolves
 * when all shards are done or the response stream has closed. The caller ends that stream.
 */
export async function mergeRead(
  lookup: ShardLookup,
  topic: TopicDefinition,
  request: ReadRequest,
  responses: ResponseStream,
): Promise<void> {
  const shards = shardsOf(topic, request.queues).map(
    (id: number): Reader =>
      (request.fromReplica ? lookup.replicaReader?.(id, topic) : undefined) ?? requireShard(lookup, id),
  );
  const waiting: (() => void)[] = [];
  const wakeAll = (): void => waiting.splice(0).forEach((wake: () => void): void => wake());
  responses.onRoom(wakeAll);
  responses.onClose(wakeAll);

  const pump = async (shard: Reader): Promise<void> => {
    const abort = new AbortController();
    responses.onClose((): void => abort.abort());
    for await (const response of shard.read(topic, request, abort.signal)) {
      if (responses.closed) return;
      responses.write(response);
      // The wait comes after the write, so that every response that exists is counted in the stream's buffer. All who
      // waited go on once they are woken, so that no shard can keep another waiting.
      if (!responses.closed && !responses.hasRoom()) await new Promise<void>((wake: () => void) => waiting.push(wake));
      if (responses.closed) return;
    }
  };
  await Promise.all(shards.map(pump));
}
