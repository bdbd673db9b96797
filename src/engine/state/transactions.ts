/** The undecided transactions of one shard. Outcomes are found through the Index. */
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { CheckPlan, Half, TransactionChecked, TransactionStep } from "../../../gen/gantry/store/v1/records_pb.js";
import { TransactionsSectionSchema } from "../../../gen/gantry/store/v1/snapshot_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";

export interface SerialId {
  readonly epoch: number;
  readonly serial: number;
}

/** A half message with no outcome. Its body stays in the log. */
export interface Undecided extends SerialId {
  readonly topicId: string;
  readonly queue: number;
  readonly preparedAtMs: number;
  readonly plan: CheckPlan;
}

export function serialKey({ epoch, serial }: SerialId): string {
  return `${epoch}.${serial}`;
}

export function isParked({ plan }: Undecided): boolean {
  return plan.checks >= plan.maxChecks;
}

const UNCHECKED_AFTER_MS = 60 * 1000;

/**
 * The check-back is long overdue, because no producer that can answer is connected. Such a transaction is never parked.
 */
export function isUnchecked(undecided: Undecided, nowMs: number): boolean {
  return !isParked(undecided) && nowMs - undecided.plan.nextCheckAtMs > UNCHECKED_AFTER_MS;
}

export class Transactions {
  /** By epoch and serial, in the order of their ids. */
  private readonly undecided: Map<number, Map<number, Undecided>> = new Map();
  size: number = 0;
  /** What counts towards the limit: a transaction of several topics takes more memory, and counts once for each. */
  weight: number = 0;
  lastStep: number = 0;

  get({ epoch, serial }: SerialId): Undecided | undefined {
    return this.undecided.get(epoch)?.get(serial);
  }

  *all(): Iterable<Undecided> {
    for (const ofEpoch of this.undecided.values()) yield* ofEpoch.values();
  }

  applyHalf({ held, plan }: Half): void {
    const { id, topicId, queue, storedAtMs } = held!;
    const { epoch, serial } = id!;
    if (!this.undecided.has(epoch)) this.undecided.set(epoch, new Map());
    const ofEpoch = this.undecided.get(epoch)!;
    if (!ofEpoch.has(serial)) {
      this.size++;
      this.weight += 1 + plan!.otherTopics.length;
    }
    ofEpoch.set(serial, { epoch, serial, topicId, queue, preparedAtMs: storedAtMs, plan: { ...plan! } });
  }

  applyStep({ id, outcome, number }: TransactionStep): void {
    this.lastStep = number;
    if (outcome !== Outcome.UNSPECIFIED) this.forget(id!);
  }

  applyChecked({ id, timeMs }: TransactionChecked): void {
    const plan = this.get(id!)?.plan;
    if (!plan) return;
    plan.checks++;
    plan.nextCheckAtMs = timeMs + plan.intervalMs;
  }

  forget({ epoch, serial }: SerialId): void {
    const ofEpoch = this.undecided.get(epoch);
    const undecided = ofEpoch?.get(serial);
    if (!ofEpoch || !undecided) return;
    ofEpoch.delete(serial);
    this.size--;
    this.weight -= 1 + undecided.plan.otherTopics.length;
    if (ofEpoch.size === 0) this.undecided.delete(epoch);
  }

  dropTopic(topicId: string): void {
    for (const transaction of this.all()) if (transaction.topicId === topicId) this.forget(transaction);
  }

  save(): Uint8Array {
    const undecided = [...this.all()].map(({ epoch, serial, topicId, queue, preparedAtMs, plan }) => ({
      held: { id: { epoch, serial }, topicId, queue, storedAtMs: preparedAtMs },
      plan,
    }));
    const { lastStep } = this;
    return toBinary(TransactionsSectionSchema, create(TransactionsSectionSchema, { undecided, lastStep }));
  }

  restore(section: Uint8Array): void {
    const { undecided, lastStep } = fromBinary(TransactionsSectionSchema, section);
    this.lastStep = lastStep;
    for (const half of undecided) this.applyHalf(half);
  }
}
