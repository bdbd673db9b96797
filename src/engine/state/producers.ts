/** The last batch number of each recent producer. The answers themselves are found through the Index. */
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { BatchStored } from "../../../gen/gantry/store/v1/records_pb.js";
import { ProducersSectionSchema } from "../../../gen/gantry/store/v1/snapshot_pb.js";
import type { BatchSequence } from "../../../gen/gantry/v1/producer_pb.js";
import { LIMITS } from "../../common/model/limits.js";
import { OUTBOX_PRODUCER_BYTES } from "../../common/model/shard-api.js";
import { asBuffer } from "../../common/model/encoding/wire.js";

/** A producer that is quiet for this long is forgotten. */
const MEMORY_MS = 60 * 60 * 1000;
const SWEEP_INTERVAL_MS = 60 * 1000;
/** A resend's age leaves out its time in transit, and the brokers' clocks may differ. */
const AGE_SLACK_MS = 60 * 1000;
const CLIENT_ID_BYTES = 16;
/** What a snapshot has after each id. */
const NUMBERS_BYTES = 24;

interface Producer {
  readonly last: number;
  readonly firstPending: number;
  readonly heardAtMs: number;
}

/**
 * - "seen": the batch's number is at or below the producer's last.
 * - "early": an earlier batch is missing.
 * - "unknown": the batch may have been stored, but its producer has been forgotten.
 */
export type BatchVerdict = "new" | "seen" | "early" | "unknown";

function keyOf(producer: Uint8Array): string {
  return asBuffer(producer).toString("hex");
}

function saveTable(table: ReadonlyMap<string, Producer>, idBytes: number): Buffer {
  const bytes = Buffer.alloc(table.size * (idBytes + NUMBERS_BYTES));
  let at = 0;
  for (const [key, { last, firstPending, heardAtMs }] of table) {
    bytes.write(key, at, idBytes, "hex");
    at = bytes.writeDoubleLE(heardAtMs, bytes.writeDoubleLE(firstPending, bytes.writeDoubleLE(last, at + idBytes)));
  }
  return bytes;
}

function restoreTable(table: Map<string, Producer>, idBytes: number, saved: Uint8Array): void {
  const bytes = asBuffer(saved);
  for (let at = idBytes; at < bytes.length; at += idBytes + NUMBERS_BYTES) {
    table.set(bytes.toString("hex", at - idBytes, at), {
      last: bytes.readDoubleLE(at),
      firstPending: bytes.readDoubleLE(at + 8),
      heardAtMs: bytes.readDoubleLE(at + 16),
    });
  }
}

export class Producers {
  /** Least recently active first. */
  private readonly byId: Map<string, Producer> = new Map();
  /** An outbox resends however long its shard was down. So time forgets none of these, and no client can push one out. */
  private readonly outboxes: Map<string, Producer> = new Map();
  private forgottenAtMs: number = 0;
  private sweptAtMs: number = 0;

  get size(): number {
    return this.byId.size;
  }

  get savedBytes(): number {
    const { byId, outboxes } = this;
    return byId.size * (CLIENT_ID_BYTES + NUMBERS_BYTES) + outboxes.size * (OUTBOX_PRODUCER_BYTES + NUMBERS_BYTES);
  }

  judge(sequence: BatchSequence, nowMs: number): BatchVerdict {
    const number = Number(sequence.number);
    const known = this.tableOf(sequence.producer).get(keyOf(sequence.producer));
    if (known && number <= known.last) return "seen";
    const firstTryMs = nowMs - Number(sequence.resendAgeMs) - AGE_SLACK_MS;
    if (!known && sequence.resendAgeMs > 0n && this.forgottenAtMs >= firstTryMs) return "unknown";
    return number === Math.max((known?.last ?? 0) + 1, Number(sequence.firstPending)) ? "new" : "early";
  }

  /** Whether the batch's producer may still resend it, and so need its stored receipts. */
  awaits(batch: BatchStored, nowMs: number): boolean {
    const table = this.tableOf(batch.producer);
    const known = table.get(keyOf(batch.producer));
    if (!known || batch.number < known.firstPending) return false;
    return table === this.outboxes || nowMs - batch.timeMs < MEMORY_MS;
  }

  apply({ producer, number, firstPending, timeMs }: BatchStored): void {
    const key = keyOf(producer);
    const table = this.tableOf(producer);
    table.delete(key);
    table.set(key, { last: number, firstPending, heardAtMs: timeMs });
    if (this.outboxes.size > LIMITS.rememberedProducers) this.outboxes.delete(this.outboxes.keys().next().value!);
    if (this.byId.size > LIMITS.rememberedProducers || timeMs - this.sweptAtMs >= SWEEP_INTERVAL_MS) this.sweep(timeMs);
  }

  /** Lowers future times. They would keep quiet producers too long, and make every new producer's resend "unknown". */
  applyClockStep(toMs: number): void {
    this.forgottenAtMs = Math.min(this.forgottenAtMs, toMs);
    this.sweptAtMs = Math.min(this.sweptAtMs, toMs);
    for (const [key, producer] of this.byId)
      if (producer.heardAtMs > toMs) this.byId.set(key, { ...producer, heardAtMs: toMs });
  }

  save(): Uint8Array {
    const producers = saveTable(this.byId, CLIENT_ID_BYTES);
    const outboxes = saveTable(this.outboxes, OUTBOX_PRODUCER_BYTES);
    const { forgottenAtMs, sweptAtMs } = this;
    return toBinary(
      ProducersSectionSchema,
      create(ProducersSectionSchema, { producers, outboxes, forgottenAtMs, sweptAtMs }),
    );
  }

  restore(section: Uint8Array): void {
    const saved = fromBinary(ProducersSectionSchema, section);
    this.forgottenAtMs = saved.forgottenAtMs;
    this.sweptAtMs = saved.sweptAtMs;
    restoreTable(this.byId, CLIENT_ID_BYTES, saved.producers);
    restoreTable(this.outboxes, OUTBOX_PRODUCER_BYTES, saved.outboxes);
  }

  private tableOf(producer: Uint8Array): Map<string, Producer> {
    return producer.length === OUTBOX_PRODUCER_BYTES ? this.outboxes : this.byId;
  }

  private sweep(nowMs: number): void {
    this.sweptAtMs = nowMs;
    // Goes a little below the limit, so that a full table is not swept for each newcomer.
    const sizeMax = LIMITS.rememberedProducers * 0.99;
    for (const [key, { heardAtMs }] of this.byId) {
      if (this.byId.size <= sizeMax && nowMs - heardAtMs < MEMORY_MS) return;
      this.byId.delete(key);
      this.forgottenAtMs = Math.max(this.forgottenAtMs, heardAtMs);
    }
  }
}
