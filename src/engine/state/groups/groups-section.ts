/**
 * Encodes a snapshot's groups in small parts. The failures of an outage would otherwise hold up the event loop, and
 * take several times their size at once, since the generated code doubles its buffer as it goes.
 */
import { create, type DescField, type DescMessage, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { QueueChangeSchema } from "../../../../gen/gantry/store/v1/records_pb.js";
import {
  type GroupSnapshot,
  GroupSnapshotSchema,
  GroupsSectionSchema,
  type QueueSnapshot,
  QueueSnapshotSchema,
  type SubscriptionSnapshot,
  SubscriptionSnapshotSchema,
} from "../../../../gen/gantry/store/v1/snapshot_pb.js";
import { DELIMITED, fieldTag, varintBytes, writeVarint } from "../../../common/model/encoding/wire.js";

/** Work that yields after each part. */
export type Encoding<Result> = Generator<void, Result, void>;

const PART_ROWS = 1024;

/** Does all that is left of an encoding at once. */
export function finish<Result>(encoding: Encoding<Result>): Result {
  for (;;) {
    const { done, value } = encoding.next();
    if (done) return value;
  }
}

function encode<Schema extends DescMessage>(schema: Schema, init: MessageInitShape<Schema>): Uint8Array {
  return toBinary(schema, create(schema, init));
}

/** The parts of one message, as an item of a repeated field. */
function asItem({ number }: DescField, parts: Uint8Array[]): Uint8Array[] {
  const size = parts.reduce((sum, { length }) => sum + length, 0);
  const head = Buffer.allocUnsafe(1 + varintBytes(size));
  head[0] = fieldTag(number, DELIMITED);
  writeVarint(head, 1, size);
  return [head, ...parts];
}

function* encodeQueue(queue: QueueSnapshot): Encoding<Uint8Array[]> {
  const { failures, parked } = queue.progress!;
  const progress = [encode(QueueChangeSchema, { ...queue.progress!, failures: [], parked: [] })];
  for (let at = 0; at < Math.max(failures.length, parked.length); at += PART_ROWS) {
    const part = { failures: failures.slice(at, at + PART_ROWS), parked: parked.slice(at, at + PART_ROWS) };
    progress.push(encode(QueueChangeSchema, part));
    yield;
  }
  const rest = encode(QueueSnapshotSchema, { ...queue, progress: undefined });
  yield;
  return [...asItem(QueueSnapshotSchema.field.progress, progress), rest];
}

function* encodeSubscription(subscription: SubscriptionSnapshot): Encoding<Uint8Array[]> {
  const parts = [encode(SubscriptionSnapshotSchema, { ...subscription, queues: [] })];
  yield;
  for (const queue of subscription.queues)
    parts.push(...asItem(SubscriptionSnapshotSchema.field.queues, yield* encodeQueue(queue)));
  return parts;
}

function* encodeGroup(group: GroupSnapshot): Encoding<Uint8Array[]> {
  const items = [[encode(GroupSnapshotSchema, { ...group, subscriptions: [] })]];
  yield;
  for (const subscription of group.subscriptions)
    items.push(asItem(GroupSnapshotSchema.field.subscriptions, yield* encodeSubscription(subscription)));
  return items.flat();
}

/** `groups` must share nothing with the state that can change, since the state goes on while they are encoded. */
export function* encodeGroups(groups: MessageInitShape<typeof GroupSnapshotSchema>[]): Encoding<Uint8Array> {
  const items: Uint8Array[][] = [];
  for (const group of groups)
    items.push(asItem(GroupsSectionSchema.field.groups, yield* encodeGroup(create(GroupSnapshotSchema, group))));
  return Buffer.concat(items.flat());
}
