import { type CheckTransactionsResponse, CheckTransactionsResponseSchema } from "../../gen/gantry/v1/producer_pb.js";
import type { GantryError } from "../model/errors.js";
import type { CheckSink, ShardApi } from "../model/shard-api.js";
import { encode } from "../rpc/codec.js";
import type { Outlet } from "./outlet.js";
import { requireShard, type ShardLookup } from "./shard-lookup.js";

/** Streams the check-backs of these shards until the outlet closes. */
export function mergeChecks(
  lookup: ShardLookup,
  shardIds: readonly number[],
  { group, producer }: { group: string; producer: string },
  outlet: Outlet,
): void {
  const shards = shardIds.map((id: number): ShardApi => requireShard(lookup, id));
  const sink: CheckSink = {
    hasRoom: (): boolean => outlet.hasRoom(),
    deliver: (check: CheckTransactionsResponse): void => outlet.write(encode(CheckTransactionsResponseSchema, check)),
    end: (error: GantryError): void => outlet.end(error),
  };
  outlet.write(encode(CheckTransactionsResponseSchema, {}));
  for (const shard of shards) outlet.onClose(shard.watchTransactions(group, producer, sink));
}
