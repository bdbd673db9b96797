/** The leader's end of forwarded calls that have one answer. */
import { create, type DescMethodUnary } from "@bufbuild/protobuf";
import { Flow } from "../../../../gen/gantry/peer/v1/flow_pb.js";
import type { Call } from "../../../../gen/gantry/peer/v1/forwarding_pb.js";
import { KeyMoves } from "../../../../gen/gantry/peer/v1/key_moves_pb.js";
import { Offsets } from "../../../../gen/gantry/peer/v1/offsets_pb.js";
import { SuspectLocks } from "../../../../gen/gantry/peer/v1/suspect_lock_pb.js";
import { TopicCalls } from "../../../../gen/gantry/peer/v1/topic_calls_pb.js";
import { Admin } from "../../../../gen/gantry/v1/admin_pb.js";
import { PositionSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { type GroupRef, type ShardApi, unknownShardCall } from "../../../common/model/shard-api.js";
import { malformed } from "../../../common/model/encoding/wire.js";
import { decode, encode } from "../../../common/rpc/codec.js";
import { DEFINITION_ID, packOutcomes, topicOf, unpackBatch, unpackEmitted, unpackSettlement } from "./forward-codec.js";
import type { Result } from "./forward-protocol.js";

const SHARD_METHODS = [Offsets, Admin, KeyMoves, SuspectLocks, Flow, TopicCalls].flatMap(({ methods }) => methods);
const DONE: Result = { case: "done", value: {} };

export function groupOf(call: Call): GroupRef {
  const { group } = call;
  if (group?.settings && DEFINITION_ID.test(group.id) && group.topicId === topicOf(call).id) {
    return { topic: topicOf(call), group };
  }
  throw malformed("a forwarded call has no group");
}

/** The shard has the call before this returns, so that calls keep their order. */
export async function answerCall(shard: ShardApi, call: Call): Promise<Result> {
  const { operation, pageToken: token } = call;
  const page = { size: call.pageSize, token };
  switch (operation.case) {
    case "defineTopic":
      return shard.defineTopic(topicOf(call)).then((): Result => DONE);
    case "defineGroup":
      return shard.defineGroup(groupOf(call)).then((): Result => DONE);
    case "dropTopic":
      return shard.dropTopic(operation.value).then((): Result => DONE);
    case "dropGroup":
      return shard.dropGroup(operation.value).then((): Result => DONE);
    case "send": {
      const outcomes = await shard.send(unpackBatch(operation.value, topicOf(call), shard.id));
      return { case: "outcomes", value: packOutcomes(outcomes, operation.value) };
    }
    case "endTransaction": {
      const { id, outcome, caller } = operation.value;
      if (!id) throw malformed("a transaction has no id");
      return { case: "transactionEnd", value: await shard.endTransaction(id, outcome, caller) };
    }
    case "cancelDelayed":
      return { case: "cancelled", value: await shard.cancelDelayed(topicOf(call), operation.value) };
    case "settle": {
      const spans = await shard.settle(
        operation.value.leases,
        unpackSettlement(operation.value),
        operation.value.owner,
      );
      return { case: "stale", value: { spans } };
    }
    case "ackAndSend": {
      const { leases, owner } = operation.value;
      return { case: "stale", value: { spans: await shard.ackAndSend(leases, unpackEmitted(operation.value), owner) } };
    }
    case "describeTopic":
      return { case: "topicStatus", value: await shard.describeTopic(topicOf(call)) };
    case "purgeTopic":
      return { case: "count", value: await shard.purgeTopic(topicOf(call)) };
    case "describeGroup":
      return { case: "groupStatus", value: await shard.describeGroup(groupOf(call)) };
    case "admin": {
      const method = SHARD_METHODS.find(({ name }) => name === operation.value.method) as DescMethodUnary | undefined;
      if (!method) throw unknownShardCall(shard.id);
      const subject = method.input.field.group?.fieldKind === "scalar" ? groupOf(call) : { topic: topicOf(call) };
      const response = await shard.administer(method, subject, decode(method.input, operation.value.request));
      return { case: "admin", value: encode(method.output, response) };
    }
    case "survey":
      return { case: "survey", value: await shard.survey(token) };
    case "countRunning":
      return { case: "count", value: await shard.countRunning(groupOf(call), operation.value) };
    case "previewSeek": {
      const { to = create(PositionSchema), queues } = operation.value;
      return { case: "moves", value: { moves: await shard.previewSeek(groupOf(call), to, queues) } };
    }
    case "retry":
      return { case: "count", value: await shard.retry(groupOf(call), operation.value) };
    case "skip":
      return { case: "count", value: await shard.skip(groupOf(call), operation.value) };
    case "listDeadLetters":
      return { case: "deadLetters", value: await shard.listDeadLetters(groupOf(call), operation.value, page) };
    case "redriveDeadLetters":
      return { case: "redriven", value: await shard.redriveDeadLetters(groupOf(call), operation.value, token) };
    case "purgeDeadLetters":
      return { case: "purged", value: await shard.purgeDeadLetters(groupOf(call), operation.value, token) };
    case "listTransactions":
      return { case: "transactions", value: await shard.listTransactions(operation.value, page) };
    case "find":
      return { case: "found", value: await shard.find(topicOf(call), operation.value, page) };
    case "findOffsets": {
      const offsets: Record<number, bigint> = {};
      for (const [queue, offset] of await shard.findOffsets(topicOf(call), operation.value))
        offsets[queue] = BigInt(offset);
      return { case: "offsets", value: { offsets } };
    }
    default:
      throw unknownShardCall(shard.id);
  }
}
