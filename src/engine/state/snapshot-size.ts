/** Estimates the size of a state's snapshot without encoding it, for the disk's reserve. It errs on the large side. */
import { type DescMessage, type MessageShape, toBinary } from "@bufbuild/protobuf";
import { GroupDefinitionSchema, TopicDefinitionSchema } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { PackedSet } from "../../common/util/packed-set.js";
import type { Subscription } from "./groups/groups.js";
import type { ShardState } from "./shard-state.js";

/** One queue of a topic or a subscription, or a topic's use of a segment. */
const ROW_BYTES = 40;
/** A subscription, an undecided transaction or a lock, with the names that it holds. */
const NAMED_ROW_BYTES = 512;
/** A batch in the outbox, without its messages. */
const BATCH_BYTES = 160;

/** A definition is replaced and never changed, so it is encoded once. */
const definitionSizes: WeakMap<object, number> = new WeakMap();

function definitionBytes<Schema extends DescMessage>(schema: Schema, definition: MessageShape<Schema>): number {
  let bytes = definitionSizes.get(definition);
  if (bytes === undefined) definitionSizes.set(definition, (bytes = toBinary(schema, definition).length));
  return bytes;
}

function bitmapBytes({ queues }: Subscription): number {
  let bytes = 0;
  for (const { passed } of queues.values()) if (passed instanceof PackedSet) bytes += passed.bytes;
  // Each block also has a few bytes around it.
  return Math.ceil(bytes * 1.1);
}

export function estimateSnapshotBytes(state: ShardState): number {
  const { topics, groups, producers, transactions, outbox, locks, segments } = state;
  let bytes = producers.savedBytes + (transactions.weight + locks.size) * NAMED_ROW_BYTES + outbox.size * BATCH_BYTES;
  for (const { uses } of segments.spans) bytes += uses.size * ROW_BYTES;
  for (const { definition, queues } of topics.byId.values()) {
    bytes += definitionBytes(TopicDefinitionSchema, definition) + queues.size * ROW_BYTES;
  }
  for (const { definition, topicId, subscriptions } of groups.byId.values()) {
    // A purge gives a subscription progress in every queue of its topic, including those that it has never read.
    const queuesBytes = (topics.byId.get(topicId)?.queues.size ?? 0) * ROW_BYTES;
    bytes += definitionBytes(GroupDefinitionSchema, definition);
    for (const { footprint } of subscriptions.values()) bytes += NAMED_ROW_BYTES + queuesBytes + footprint.bytes;
    if (topics.byId.get(topicId)?.hasPriorities) for (const one of subscriptions.values()) bytes += bitmapBytes(one);
  }
  return bytes;
}
