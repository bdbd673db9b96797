/**
 * The batches that this shard has promised to send, and their shards have yet to store. Their messages stay in the log.
 * One topic's batches for one shard are a lane, and are sent in the order of their ids.
 */
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { OutboxBatch, OutboxSent } from "../../../gen/gantry/store/v1/records_pb.js";
import { OutboxSectionSchema } from "../../../gen/gantry/store/v1/snapshot_pb.js";
import { Fifo } from "../../common/util/fifo.js";
import { type SerialId, serialKey } from "./transactions.js";

export interface Lane {
  readonly batches: Fifo<OutboxBatch>;
  bytes: number;
}

export function laneKey({ topicId, shard }: { topicId: string; shard: number }): string {
  return `${topicId} ${shard}`;
}

export function compareIds(a: SerialId, b: SerialId): number {
  return a.epoch - b.epoch || a.serial - b.serial;
}

export class OutboxState {
  /** By `laneKey`. None is empty. */
  readonly lanes: Map<string, Lane> = new Map();
  /** In batches. */
  size: number = 0;
  /** How many messages wait, by the id of the group that emitted them. Those of transactions are under "". */
  readonly messagesByGroup: Map<string, number> = new Map();
  private readonly byTransaction: Map<string, Set<OutboxBatch>> = new Map();

  /** Whether the batch of this record is still to be sent. */
  has(batch: OutboxBatch): boolean {
    const first = this.lanes.get(laneKey(batch))?.batches.at(0);
    return first !== undefined && compareIds(first.id!, batch.id!) <= 0;
  }

  all(): OutboxBatch[] {
    return [...this.lanes.values()].flatMap(({ batches }) => batches.toArray());
  }

  ofTransaction(id: SerialId): OutboxBatch[] {
    return [...(this.byTransaction.get(serialKey(id)) ?? [])];
  }

  applyBatch(record: OutboxBatch): void {
    // A copy of the id, so that it keeps no record in memory.
    const batch = { ...record, producer: new Uint8Array(record.producer), batch: undefined };
    const key = laneKey(batch);
    const lane = this.lanes.get(key) ?? { batches: new Fifo<OutboxBatch>(), bytes: 0 };
    this.lanes.set(key, lane);
    lane.batches.push(batch);
    this.count(lane, batch, 1);
    const transaction = batch.transaction && serialKey(batch.transaction);
    if (transaction) this.byTransaction.set(transaction, (this.byTransaction.get(transaction) ?? new Set()).add(batch));
  }

  applySent(sent: OutboxSent): void {
    const lane = this.lanes.get(laneKey(sent));
    if (!lane) return;
    while (lane.batches.size > 0 && compareIds(lane.batches.at(0)!.id!, sent.through!) <= 0) {
      const batch = lane.batches.shift()!;
      this.count(lane, batch, -1);
      const transaction = batch.transaction ? serialKey(batch.transaction) : "";
      const left = this.byTransaction.get(transaction);
      if (left?.delete(batch) && left.size === 0) this.byTransaction.delete(transaction);
    }
    if (lane.batches.size === 0) this.lanes.delete(laneKey(sent));
  }

  save(): Uint8Array {
    return toBinary(OutboxSectionSchema, create(OutboxSectionSchema, { batches: this.all() }));
  }

  restore(section: Uint8Array): void {
    for (const batch of fromBinary(OutboxSectionSchema, section).batches) this.applyBatch(batch);
  }

  private count(lane: Lane, { groupId, count, bytes }: OutboxBatch, sign: 1 | -1): void {
    this.size += sign;
    lane.bytes += sign * bytes;
    const messages = (this.messagesByGroup.get(groupId) ?? 0) + sign * count;
    if (messages > 0) this.messagesByGroup.set(groupId, messages);
    else this.messagesByGroup.delete(groupId);
  }
}
