/**
 * Encodes a snapshot's groups a queue at a time. The generated code doubles its buffer as it goes, which for the
 * failures of an outage would take several times their size at once.
 */
import { create, type DescField, type DescMessage, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import {
  GroupSnapshotSchema,
  GroupsSectionSchema,
  QueueSnapshotSchema,
  SubscriptionSnapshotSchema,
} from "../../../../gen/gantry/store/v1/snapshot_pb.js";
import { DELIMITED, fieldTag, varintBytes, writeVarint } from "../../../common/model/encoding/wire.js";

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

export function encodeGroups(groups: MessageInitShape<typeof GroupSnapshotSchema>[]): Uint8Array {
  const parts = create(GroupsSectionSchema, { groups }).groups.flatMap((group) =>
    asItem(GroupsSectionSchema.field.groups, [
      encode(GroupSnapshotSchema, { ...group, subscriptions: [] }),
      ...group.subscriptions.flatMap((subscription) =>
        asItem(GroupSnapshotSchema.field.subscriptions, [
          encode(SubscriptionSnapshotSchema, { ...subscription, queues: [] }),
          ...subscription.queues.flatMap((queue) =>
            asItem(SubscriptionSnapshotSchema.field.queues, [encode(QueueSnapshotSchema, queue)]),
          ),
        ]),
      ),
    ]),
  );
  return Buffer.concat(parts);
}
