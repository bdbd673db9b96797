/** What both ends of the Flow service share. */
import type { DescMessage, DescMethodUnary, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import { create } from "@bufbuild/protobuf";
import { type Stamp, StampSchema } from "../../../../../gen/gantry/peer/v1/flow_pb.js";
import type { FindShard } from "../../../../common/model/shard-api.js";
import type { OpenGroup } from "../../definitions.js";
import type { Needs } from "../../parts.js";

export type FlowDeps = Needs<"state" | "journal" | "clock" | "background" | "logger"> & {
  readonly findShard: FindShard;
};

/** While messages wait, gate and limiter call each other this often. Either may have a new leader that knows nothing. */
export const REMIND_MS = 250;

/** One process may open a shard several times in one epoch. Serials must keep rising, so the whole process shares them. */
let lastSerial = 0;

export function nextStamp({ state }: FlowDeps): Stamp {
  return create(StampSchema, { epoch: state.epoch, serial: ++lastSerial });
}

export function isNewer(stamp: Stamp, than: Stamp | undefined): boolean {
  return !than || (stamp.epoch - than.epoch || stamp.serial - than.serial) > 0;
}

/**
 * Calls a shard with the group's definition, so that the shard knows the limits that the caller knows. `done` gets
 * undefined after a failure. The call is no background task, because a shard that is stopping must not wait for another.
 */
export function callShard<Input extends DescMessage, Output extends DescMessage>(
  { findShard, background, logger }: FlowDeps,
  { topic, group }: OpenGroup,
  shard: number,
  method: DescMethodUnary<Input, Output>,
  request: MessageInitShape<Input>,
  done: (response: MessageShape<Output> | undefined) => void,
): void {
  const ref = { topic: topic.definition, group: group.definition };
  const call = async (): Promise<MessageShape<Output> | undefined> =>
    findShard(shard)?.administer(method, ref, create(method.input, request));
  void call()
    .catch(
      (err: unknown) => void logger.debug({ topic: topic.name, shard, err }, "A call about a group's limits failed"),
    )
    .then((response) => background.run(() => done(response)));
}

/** The highest priority that waits for a permit. */
export function awaitedPriority(members: readonly { priority: number }[]): number {
  return members.reduce((highest, { priority }) => Math.max(highest, priority), 0);
}
