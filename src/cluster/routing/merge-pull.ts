import { equals } from "@bufbuild/protobuf";
import { PullResponseSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import { type Group, GroupSchema } from "../../../gen/gantry/v1/group_pb.js";
import type { Clock } from "../../common/util/clock.js";
import type { GantryError } from "../../common/model/errors.js";
import type { CreditAccount, CreditReport, GroupRef, JoinOptions, ShardApi } from "../../common/model/shard-api.js";
import { deliveryEncoder } from "../../common/model/encoding/pull-responses.js";
import { encode } from "../../common/rpc/codec.js";
import { CreditSink } from "./credit-sink.js";
import type { ResponseStream } from "./response-stream.js";
import { PullBudget, type RemoteShares } from "./pull-budget.js";
import { askEach, type ShardLookup } from "./shard-lookup.js";

export interface PullPlan {
  readonly ref: GroupRef;
  readonly shards: readonly number[];
  readonly member: JoinOptions;
  readonly maxMessages: number;
  readonly maxBytes: number;
  readonly remoteShares: RemoteShares;
}

/**
 * Joins every shard and starts the stream, under one budget. If this throws, ending the stream leaves the shards that
 * were joined.
 */
export async function mergePull(
  lookup: ShardLookup,
  plan: PullPlan,
  responses: ResponseStream,
  clock: Clock,
): Promise<void> {
  const budget = new PullBudget({ messages: plan.maxMessages, bytes: plan.maxBytes }, responses, plan.remoteShares);
  let group = plan.ref.group.settings!;
  let started = false;
  const joinedAtMs = BigInt(Math.floor(clock.wallMs()));

  /** Every shard reports the same change. */
  const changed = (latest: Group): void => {
    if (equals(GroupSchema, latest, group)) return;
    group = latest;
    if (started) responses.write(encode(PullResponseSchema, { group }));
  };

  const members = await askEach(lookup, plan.shards, async (shard: ShardApi): Promise<string> => {
    const share = budget.addShare();
    const account: CreditAccount = {
      report: (report: CreditReport): void => budget.report(share, report),
      changed,
      end: (error: GantryError): void => responses.end(error),
    };
    const sink = new CreditSink(account, clock, deliveryEncoder(plan.member), (): boolean => responses.hasRoom());
    const membership = await shard.join(plan.ref, plan.member, sink);
    sink.wake = (): void => membership.wake();
    share.holder = membership.remoteCredit ?? sink;
    share.isRemote = membership.remoteCredit !== undefined;
    if (share.isRemote) {
      plan.remoteShares.count++;
      responses.onClose((): number => plan.remoteShares.count--);
    }
    responses.onClose((cause: "ended" | "lost"): void => membership.leave(cause === "lost" ? "lost" : "stopped"));
    return membership.handle;
  });
  if (responses.closed) return;
  responses.write(encode(PullResponseSchema, { group, members, joinedAtMs }));
  started = true;
  budget.start();
}
