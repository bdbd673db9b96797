/**
 * The times that a shard stores with its messages. They follow the wall clock. When it steps back a little they stand
 * still, so that a queue stays in time order. A larger step is logged, and the times go back with it. The clock may
 * have been wrong before the step or after it, so a message is never treated as older than it is under either reading.
 */
import type { ClockStep } from "../../../gen/gantry/store/v1/records_pb.js";

/** A step back of up to this much is waited out. */
export const STEP_WAITED_OUT_MS = 10_000;

export interface LastStep extends Pick<ClockStep, "fromMs" | "toMs"> {
  /** The latest time stored since that is still below `fromMs`. */
  readonly reachedMs: number;
}

export class StoredTime {
  /** The latest time stored since the last step. */
  latestMs: number = 0;
  /** The latest time stored before the last step. */
  highestMs: number = 0;
  lastStep: LastStep | undefined;

  /** The time to store with a message. */
  stamp(wallMs: number): number {
    return Math.max(this.latestMs, Math.floor(wallMs));
  }

  /** A stored time that is still in the future counts as the time that the clock stepped back to. */
  credited(storedAtMs: number, wallMs: number): number {
    return this.lastStep && storedAtMs > this.stamp(wallMs) ? this.lastStep.toMs : storedAtMs;
  }

  /**
   * The expiry cutoff for messages stored after the last step back. If the clock has since returned to where it was,
   * the step was the mistake, and those messages' times are too early by the size of the return.
   */
  cutoffSinceStep(cutoffMs: number, wallMs: number): number {
    const step = this.lastStep;
    if (!step || wallMs < step.fromMs || cutoffMs > step.fromMs) return cutoffMs;
    return Math.min(cutoffMs, Math.max(step.toMs, cutoffMs - (step.fromMs - step.reachedMs)));
  }

  /** Readers of transaction notices go by time, so a notice is ranked no lower than any earlier one. */
  noticeRank(timeMs: number): number {
    return Math.max(this.highestMs, timeMs);
  }

  applyStored(timeMs: number): void {
    if (timeMs <= this.latestMs) return;
    this.latestMs = timeMs;
    if (this.lastStep && timeMs < this.lastStep.fromMs) this.lastStep = { ...this.lastStep, reachedMs: timeMs };
  }

  applyStep({ fromMs, toMs }: ClockStep): void {
    this.highestMs = Math.max(this.highestMs, this.latestMs);
    this.latestMs = toMs;
    this.lastStep = { fromMs, toMs, reachedMs: toMs };
  }
}
