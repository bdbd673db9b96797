/** Gives messages their offsets, and builds the runs of one append. Use it and write its records in the same tick. */
import { deliveryOptionsOf, NO_OPTIONS } from "../../../common/model/encoding/delivery-options.js";
import { LIMITS } from "../../../common/model/limits.js";
import {
  framedBytes,
  type MessageBytes,
  RUN_BYTES_MAX,
  RUN_HEADER_BYTES,
  type StoredMessage,
  writeRun,
} from "../../state/records/run.js";
import type { QueueState, TopicState } from "../../state/topics.js";
import type { SerialId } from "../../state/transactions.js";

/** The store copies what it is given, so one buffer serves every append of a request. Unused pages cost nothing. */
const scratch = Buffer.allocUnsafeSlow(LIMITS.requestBytes);

interface PlannedRun {
  readonly topicId: string;
  readonly queue: number;
  readonly firstOffset: number;
  readonly storedAtMs: number;
  readonly epoch: number;
  readonly firstSerial: number;
  readonly firstIndex: number;
  count: number;
  bytes: number;
  hasKeys: boolean;
  hasDeliveryOptions: boolean;
  readonly hasMovedKeys: boolean;
}

export class Enqueuing {
  private readonly messages: MessageBytes[] = [];
  private readonly runs: PlannedRun[] = [];
  private readonly lastRuns: Map<QueueState, PlannedRun> = new Map();

  constructor(private readonly storedAtMs: number) {}

  /** Returns its offset. Messages of one queue with consecutive ids, added in a row, share a run. */
  add(topic: TopicState, queue: number, message: MessageBytes, id: SerialId, hasKeys: boolean): number {
    let run = this.runs[this.runs.length - 1];
    if (
      run?.queue !== queue ||
      run.topicId !== topic.id ||
      run.epoch !== id.epoch ||
      run.firstSerial + run.count !== id.serial ||
      run.bytes + framedBytes(message) > RUN_BYTES_MAX
    ) {
      run = this.startRun(topic, queue, id);
    }
    return this.extend(run, message, hasKeys);
  }

  /** A delayed or half message gets a run of its own, which then has the same rank under its id as its other records. */
  addHeld(topic: TopicState, message: StoredMessage): number {
    return this.extend(this.startRun(topic, message.queue, message), message, true);
  }

  /** The encoded runs. They are valid until this method is next called, on any instance. */
  records(): Buffer[] {
    const totalBytes = this.runs.reduce((sum, { bytes }) => sum + bytes, 0);
    const target = totalBytes <= scratch.length ? scratch : Buffer.allocUnsafeSlow(totalBytes);
    let at = 0;
    return this.runs.map((run) => target.subarray(at, (at = writeRun(target, at, run, this.messages, run.firstIndex))));
  }

  private extend(run: PlannedRun, message: MessageBytes & { hasDeliveryOptions?: boolean }, hasKeys: boolean): number {
    this.messages.push(message);
    run.bytes += framedBytes(message);
    run.hasKeys ||= hasKeys;
    // A message that has just been sent knows. One that was held has only its bytes.
    run.hasDeliveryOptions ||= message.hasDeliveryOptions ?? deliveryOptionsOf(message) !== NO_OPTIONS;
    return run.firstOffset + run.count++;
  }

  private startRun(topic: TopicState, queue: number, { epoch, serial }: SerialId): PlannedRun {
    const state = topic.use(queue);
    const last = this.lastRuns.get(state);
    const run: PlannedRun = {
      topicId: topic.id,
      queue,
      firstOffset: last ? last.firstOffset + last.count : state.next,
      storedAtMs: this.storedAtMs,
      epoch,
      firstSerial: serial,
      firstIndex: this.messages.length,
      count: 0,
      bytes: RUN_HEADER_BYTES,
      hasKeys: false,
      hasDeliveryOptions: false,
      hasMovedKeys: topic.takesMovedKeys(queue),
    };
    this.runs.push(run);
    this.lastRuns.set(state, run);
    return run;
  }
}
