/** A consumer group in RocketMQ's terms and in Gantry's. */
import { create } from "@bufbuild/protobuf";
import { type Group, GroupSchema, OnDeadLetter } from "../../../gen/gantry/v1/group_pb.js";
import { type Filter, FilterSchema } from "../../../gen/gantry/v1/message_pb.js";
import { LIMITS } from "../../common/model/limits.js";

/** The first delivery and 16 retries. */
export const ROCKETMQ_ATTEMPTS = 17;
/** As in RocketMQ. The group's own limit may be lower. */
const INVISIBLE_MS_MAX = 12 * 3_600_000;
/** Room for the most tags that a filter may have, each at its longest. */
export const EXPRESSION_CHARACTERS_MAX: number = LIMITS.filterTags * (LIMITS.tagBytes + " || ".length);

/** `expression` is a condition, or tags such as "A || B". */
export function toFilter(isSql: boolean, expression: string): Filter {
  if (isSql) return create(FilterSchema, { sql: expression });
  const tags = expression.split("||").map((tag: string): string => tag.trim());
  return create(FilterSchema, tags.includes("*") ? {} : { tags: tags.filter((tag: string): boolean => tag !== "") });
}

/** A group that a RocketMQ client creates behaves as it would there. */
export function wantedGroup(topic: string, name: string, filter: Filter | undefined): Group {
  return create(GroupSchema, {
    topic,
    name,
    filter,
    maxAttempts: ROCKETMQ_ATTEMPTS,
    maxLeaseMs: BigInt(INVISIBLE_MS_MAX),
    onDeadLetter: OnDeadLetter.CONTINUE,
  });
}
