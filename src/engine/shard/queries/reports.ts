/** What a shard says of its topics. */
import { create } from "@bufbuild/protobuf";
import { type TopicStatus, TopicStatusSchema } from "../../../../gen/gantry/v1/topic_pb.js";
import { LIMITS } from "../../../common/model/limits.js";
import { messagesBetween } from "../../state/jumps.js";
import type { ShardState } from "../../state/shard-state.js";
import type { TopicState } from "../../state/topics.js";

export function describeTopic(state: ShardState, topic: TopicState): TopicStatus {
  let undecided = 0n;
  for (const { topicId } of state.transactions.all()) if (topicId === topic.id) undecided++;
  // One restore makes a jump in every queue, so a list of them all could outgrow a response.
  const jumpsMax = Math.floor(LIMITS.jumpsListed / topic.definition.queueShards.length);
  const queues = topic.ownQueues.map((queue) => {
    const { earliest, next, bytes, held, jumps } = topic.queue(queue);
    return {
      queue,
      shard: state.shard,
      earliestOffset: BigInt(earliest),
      nextOffset: BigInt(next),
      bytes: BigInt(bytes + held.bytes),
      messages: BigInt(messagesBetween(jumps, earliest, next)),
      omittedJumps: Math.max(0, jumps.length - jumpsMax),
      jumps: jumps.slice(-jumpsMax).map(({ start, end, cause, timeMs }) => ({
        fromOffset: BigInt(start),
        toOffset: BigInt(end),
        cause,
        timeMs: BigInt(timeMs),
      })),
    };
  });
  return create(TopicStatusSchema, { queues, undecided, delayed: BigInt(state.timers.pending(topic.id)) });
}
