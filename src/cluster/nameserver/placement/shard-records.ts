/** The ways in which the records of brokers and shards change. */
import { create, equals } from "@bufbuild/protobuf";
import {
  type BrokerRecord,
  BrokerRecordSchema,
  type ShardRecord,
  ShardRecordSchema,
} from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { SHARD_ID_MAX } from "../../../common/model/ids.js";
import type { Catalog } from "../store/catalog.js";
import type { Decision } from "../metadata/metadata.js";
import { REBUILD_HINT } from "../store/store.js";

export function newShard(id: number, broker: string, single: boolean): ShardRecord {
  return create(ShardRecordSchema, { id, leader: broker, replicas: [broker], inSync: [broker], single, version: 1 });
}

export function nextShardId({ shards }: Catalog): number {
  const id = Math.max(-1, ...shards.keys()) + 1;
  if (id <= SHARD_ID_MAX) return id;
  throw new GantryError("LIMIT_EXCEEDED", `A cluster has at most ${SHARD_ID_MAX + 1} shards.`, {
    hint: "Use another cluster.",
  });
}

export function changeShard(
  record: ShardRecord,
  change: Partial<
    Pick<ShardRecord, "leader" | "replicas" | "inSync" | "epoch" | "successor" | "former" | "forcedAtEpoch">
  >,
): ShardRecord {
  const changed = { ...record, ...change, version: record.version + 1 };
  if (changed.leader !== record.leader || !changed.inSync.includes(changed.successor)) changed.successor = "";
  if (changed.leader !== record.leader) changed.handedOver = false;
  if (changed.forcedAtEpoch !== record.forcedAtEpoch) changed.earlierForcedAtEpoch = record.forcedAtEpoch;
  changed.hadCopies ||= Math.max(record.replicas.length, changed.replicas.length) > 1;
  return changed;
}

export function without(brokers: readonly string[], broker: string): string[] {
  return brokers.filter((other: string): boolean => other !== broker);
}

export function metadataBehind(shard: number): GantryError {
  return new GantryError(
    "DATA_DAMAGED",
    `The name server's metadata is older than what brokers know of shard ${shard}.`,
    {
      hint: `It elects nobody and changes nothing. ${REBUILD_HINT}`,
    },
  );
}

/** Records a broker. One that is new to the cluster gets a shard of its own to lead. */
export function admitBroker(catalog: Catalog, arrived: BrokerRecord): Decision<void> {
  const stored = catalog.brokers.get(arrived.name);
  // The name of a removed broker is free for another data directory.
  const known = stored?.removed && stored.directoryId !== arrived.directoryId ? undefined : stored;
  const broker = { ...arrived, draining: known?.draining ?? false, removed: known?.removed ?? false };
  const hasShard = known || [...catalog.shards.values()].some(({ replicas }) => replicas.includes(broker.name));
  return {
    result: undefined,
    put: [
      ...(known && equals(BrokerRecordSchema, known, broker) ? [] : [broker]),
      ...(hasShard ? [] : [newShard(nextShardId(catalog), broker.name, false)]),
    ],
  };
}

/**
 * Takes an epoch that no earlier start of this shard has had. Only a shard's sole replica may have a later epoch in its
 * log than the record has.
 */
export function nextEpoch(
  record: ShardRecord | undefined,
  broker: string,
  lastEpochInLog: number,
): Decision<ShardRecord> {
  if (record?.leader !== broker) {
    throw new GantryError("NOT_LEADER", `Broker ${quote(broker)} does not lead this shard.`, { retryable: true });
  }
  if (lastEpochInLog > record.epoch && record.replicas.length > 1) throw metadataBehind(record.id);
  const taken = changeShard(record, { epoch: Math.max(record.epoch, lastEpochInLog) + 1 });
  return { result: taken, put: [taken] };
}
