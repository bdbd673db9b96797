/** The last batch number of each recent producer. The answers themselves are found through the Index. */
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { BatchStored } from "../../../gen/gantry/store/v1/records_pb.js";
import { ProducersSectionSchema } from "../../../gen/gantry/store/v1/snapshot_pb.js";
import type { BatchSequence } from "../../../gen/gantry/v1/producer_pb.js";
import { LIMITS } from "../../common/model/limits.js";
import { asBuffer } from "../../common/model/encoding/wire.js";

/** A producer that is quiet for this long is forgotten. */
const MEMORY_MS = 60 * 60 * 1000;
const SWEEP_INTERVAL_MS = 60 * 1000;
/** A resend's age leaves out its time in transit, and the brokers' clocks may differ. */
const AGE_SLACK_MS = 60 * 1000;
const SAVED_BYTES = 40;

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

export class Producers {
  /** Least recently active first. */
  private readonly byId: Map<string, Producer> = new Map();
  private forgottenAtMs: number = 0;
  private sweptAtMs: number = 0;

  get size(): number {
    return this.byId.size;
  }

  judge(sequence: BatchSequence, nowMs: number): BatchVerdict {
    const number = Number(sequence.number);
    const known = this.byId.get(keyOf(sequence.producer));
    if (known && number <= known.last) return "seen";
    const firstTryMs = nowMs - Number(sequence.resendAgeMs) - AGE_SLACK_MS;
    if (!known && sequence.resendAgeMs > 0n && this.forgottenAtMs >= firstTryMs) return "unknown";
    return number === Math.max((known?.last ?? 0) + 1, Number(sequence.firstPending)) ? "new" : "early";
  }

  /** Whether the batch's producer may still resend it, and so need its stored receipts. */
  awaits(batch: BatchStored, nowMs: number): boolean {
    const known = this.byId.get(keyOf(batch.producer));
    return known !== undefined && batch.number >= known.firstPending && nowMs - batch.timeMs < MEMORY_MS;
  }

  apply({ producer, number, firstPending, timeMs }: BatchStored): void {
    const key = keyOf(producer);
    this.byId.delete(key);
    this.byId.set(key, { last: number, firstPending, heardAtMs: timeMs });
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
    const producers = Buffer.alloc(this.byId.size * SAVED_BYTES);
    let at = 0;
    for (const [key, { last, firstPending, heardAtMs }] of this.byId) {
      producers.write(key, at, 16, "hex");
      producers.writeDoubleLE(last, at + 16);
      producers.writeDoubleLE(firstPending, at + 24);
      at = producers.writeDoubleLE(heardAtMs, at + 32);
    }
    const { forgottenAtMs, sweptAtMs } = this;
    return toBinary(ProducersSectionSchema, create(ProducersSectionSchema, { producers, forgottenAtMs, sweptAtMs }));
  }

  restore(section: Uint8Array): void {
    const saved = fromBinary(ProducersSectionSchema, section);
    this.forgottenAtMs = saved.forgottenAtMs;
    this.sweptAtMs = saved.sweptAtMs;
    const bytes = asBuffer(saved.producers);
    for (let at = 0; at < bytes.length; at += SAVED_BYTES) {
      this.byId.set(bytes.toString("hex", at, at + 16), {
        last: bytes.readDoubleLE(at + 16),
        firstPending: bytes.readDoubleLE(at + 24),
        heardAtMs: bytes.readDoubleLE(at + 32),
      });
    }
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
