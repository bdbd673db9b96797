/** Merges the check-backs of several shards into one producer's response stream. */
import { type CheckTransactionsResponse, CheckTransactionsResponseSchema } from "../../../gen/gantry/v1/producer_pb.js";
import type { Clock, Timer } from "../../common/util/clock.js";
import type { GantryError } from "../../common/model/errors.js";
import type { CheckSink, ShardApi } from "../../common/model/shard-api.js";
import { encode } from "../../common/rpc/codec.js";
import type { ResponseStream } from "./response-stream.js";
import { requireShard, type ShardLookup } from "./shard-lookup.js";

const REWATCH_MS = 500;

interface Audience {
  readonly group: string;
  readonly producer: string;
  readonly owner?: string;
  readonly answersUnknown?: boolean;
}

function sinkOf(
  responses: ResponseStream,
  answersUnknown: boolean | undefined,
  end: (error: GantryError) => void,
): CheckSink {
  return {
    answersUnknown,
    hasRoom: (): boolean => responses.hasRoom(),
    deliver: (check: CheckTransactionsResponse): void =>
      responses.write(encode(CheckTransactionsResponseSchema, check)),
    end,
  };
}

/** Streams the check-backs of these shards until the response stream closes. The stream ends with the first that fails. */
export function mergeChecks(
  lookup: ShardLookup,
  shardIds: readonly number[],
  { group, producer, owner, answersUnknown }: Audience,
  responses: ResponseStream,
): void {
  const shards = shardIds.map((id: number): ShardApi => requireShard(lookup, id));
  const sink = sinkOf(responses, answersUnknown, (error: GantryError): void => responses.end(error));
  responses.write(encode(CheckTransactionsResponseSchema, {}));
  for (const shard of shards) responses.onClose(shard.watchTransactions(group, producer, sink, owner));
}

/**
 * Streams every shard's check-backs until the response stream closes. A shard that is down is retried until it is back.
 * Returns the function to call when the cluster may have a new shard or leader.
 */
export function mergeAllChecks(
  lookup: ShardLookup,
  { group, producer, owner, answersUnknown }: Audience,
  responses: ResponseStream,
  clock: Clock,
): () => void {
  const watches = new Map<number, () => void>();
  let timer: Timer | undefined;

  const watchLater = (): void => {
    if (responses.closed) return;
    timer ??= clock.after(REWATCH_MS, (): void => {
      timer = undefined;
      watchAll();
    });
  };
  const watchAll = (): void => {
    for (const id of lookup.shardIds()) {
      if (watches.has(id) || responses.closed) continue;
      const ended = (): void => {
        watches.delete(id);
        watchLater();
      };
      try {
        const sink = sinkOf(responses, answersUnknown, ended);
        watches.set(id, requireShard(lookup, id).watchTransactions(group, producer, sink, owner));
      } catch {
        watchLater();
      }
    }
  };

  responses.write(encode(CheckTransactionsResponseSchema, {}));
  watchAll();
  responses.onClose((): void => {
    timer?.cancel();
    for (const unwatch of watches.values()) unwatch();
  });
  return watchAll;
}
