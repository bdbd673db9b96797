/**
 * Takes the outbox's batches to their shards, each lane in order. A batch leaves only once its record is committed, and
 * always under the same number. So however often a crash or a failover has it sent again, its shard stores it once.
 */
import { create } from "@bufbuild/protobuf";
import type { OutboxBatch, TopicBatch as PackedBatch } from "../../../../gen/gantry/store/v1/records_pb.js";
import { BatchSequenceSchema } from "../../../../gen/gantry/v1/producer_pb.js";
import { unpackTopicBatch } from "../../../common/model/encoding/topic-batches.js";
import { GantryError } from "../../../common/model/errors.js";
import { assignQueue } from "../../../common/model/messages/key-hash.js";
import type { SendToShard } from "../../../common/model/shard-api.js";
import { Semaphore } from "../../../common/util/semaphore.js";
import type { Lane } from "../../state/outbox.js";
import type { Needs } from "../parts.js";
import { outboxBatchIn } from "../record-hits.js";
import type { OutboxHold } from "./outbox-hold.js";

/** What one lane reads from the log at once. It sends new batches straight on while it has no more than this many. */
const WINDOW = { batches: 256, bytes: 4 * 1024 * 1024 };
/** Past this much in flight, new batches wait, and are read from the log. */
const SENDING_BYTES_MAX = 16 * 1024 * 1024;
/** For each shard that is sent to, so that one that is silent holds up no other. */
const READ_WINDOWS_AT_ONCE = 2;
const PAUSE_MS_MIN = 10;
const PAUSE_MS_MAX = 500;
/** A lane that has failed for this long is logged. */
const WARN_AFTER_MS = 10_000;
/** How long a damaged batch holds its lane up, in case a replica repairs it. */
const REPAIR_WAIT_MS = 60_000;
/** How long a caller waits for its batches to be stored. */
const WAIT_MS = 2000;

/** Not to be confused with damage that the receiving shard reports, which is no reason to give a batch up. */
const UNREADABLE = new GantryError("DATA_DAMAGED", "A batch in the outbox is damaged.");

/** Why a lane is not moving. */
interface Trouble {
  readonly sinceMs: number;
  /** Set while its first batch cannot be read. */
  damagedSinceMs?: number | undefined;
  pauseMs: number;
  isLogged: boolean;
}

/** One try at a batch. */
interface Attempt {
  readonly failure: Promise<GantryError | undefined>;
  isStored: boolean;
}

function hasSameProducer(a: OutboxBatch, b: OutboxBatch): boolean {
  return Buffer.compare(a.producer, b.producer) === 0;
}

/** The first batches of a lane that one producer id numbers. */
function windowOf({ batches }: Lane, countMax: number): OutboxBatch[] {
  const window = [batches.at(0)!];
  for (let bytes = window[0]!.bytes; window.length < countMax;) {
    const next = batches.at(window.length);
    if (!next || (bytes += next.bytes) > WINDOW.bytes || !hasSameProducer(next, window[0]!)) break;
    window.push(next);
  }
  return window;
}

/** The batch needs no resend: its topic is deleted, or its shard has stored it and has since forgotten the receipts. */
function isFinal({ code }: GantryError): boolean {
  return code === "TOPIC_NOT_FOUND" || code === "OUTCOME_UNKNOWN";
}

export class OutboxRelay {
  /** By `laneKey`: the lanes that are being sent, or wait to be tried again. */
  private readonly active: Map<string, Trouble | undefined> = new Map();
  /** Always the first batches of their lanes. */
  private readonly attempts: Map<OutboxBatch, Attempt> = new Map();
  private sendingBytes: number = 0;
  private readonly readTurns: Map<number, Semaphore> = new Map();
  /** Each is told whether its batch has been stored. */
  private readonly waiters: Map<OutboxBatch, Set<(isSent: boolean) => void>> = new Map();

  constructor(
    private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "background" | "logger"> & {
      sendTo: SendToShard | undefined;
      hold: Pick<OutboxHold, "over">;
    },
  ) {}

  start(): void {
    for (const key of this.deps.state.outbox.lanes.keys()) this.wake(key);
  }

  /** Call it for each batch that has just been written. Returns the state's entry for it. */
  added(key: string, packed: PackedBatch): OutboxBatch {
    const { batches } = this.deps.state.outbox.lanes.get(key)!;
    const batch = batches.at(batches.size - 1)!;
    const before = batches.size > 1 ? batches.at(batches.size - 2)! : undefined;
    const isNext = !before || (this.attempts.has(before) && hasSameProducer(before, batch));
    const hasRoom = batches.size <= WINDOW.batches && this.sendingBytes + batch.bytes <= SENDING_BYTES_MAX;
    if (isNext && hasRoom) this.attempt(batch, packed, batches.at(0)!.number, this.deps.journal.committed());
    this.wake(key);
    return batch;
  }

  /** Waits a short while for these batches to be stored. Returns one that is not, if there is any. */
  async waitFor(batches: readonly OutboxBatch[]): Promise<OutboxBatch | undefined> {
    const { state, journal, clock } = this.deps;
    const pending = new Set(batches.filter((batch) => state.outbox.has(batch)));
    if (pending.size === 0 || journal.stopped) return [...pending][0];
    await new Promise<void>((resolve) => {
      const finish = (): void => {
        timer.cancel();
        for (const batch of pending)
          if (this.waiters.get(batch)?.delete(hear) && !this.waiters.get(batch)!.size) this.waiters.delete(batch);
        resolve();
      };
      let left = pending.size;
      const hear = (isSent: boolean): void => (isSent && --left > 0 ? undefined : finish());
      const timer = clock.after(WAIT_MS, finish);
      for (const batch of pending) this.waiters.set(batch, (this.waiters.get(batch) ?? new Set()).add(hear));
    });
    return [...pending].find((batch) => state.outbox.has(batch));
  }

  /** Like `waitFor`, for all the batches that the outbox now has for a topic. */
  waitForTopic(topicId: string): Promise<OutboxBatch | undefined> {
    const lasts = [...this.deps.state.outbox.lanes.values()].map(({ batches }) => batches.at(batches.size - 1)!);
    return this.waitFor(lasts.filter((batch) => batch.topicId === topicId));
  }

  /** The shard has stopped leading. Its next leader sends what is left. */
  stop(): void {
    for (const batch of [...this.waiters.keys()]) this.tellWaiters(batch, false);
  }

  private wake(key: string): void {
    if (this.active.has(key)) return;
    this.active.set(key, undefined);
    this.sendLane(key);
  }

  /** The sending is no background task, because a shard that is stopping must not wait for another. */
  private sendLane(key: string): void {
    const { state, background, hold } = this.deps;
    const lane = state.outbox.lanes.get(key);
    if (!lane) return void this.active.delete(key);
    const first = lane.batches.at(0)!;
    const sending =
      this.attempts.get(first)?.failure ?? this.resend(windowOf(lane, this.active.get(key) ? 1 : WINDOW.batches));
    void sending.finally(() => hold.over()).then((failure) => background.run(() => this.finish(key, failure)));
  }

  /** Sends batches from the log. Returns the failure of the first. */
  private resend(window: readonly OutboxBatch[]): Promise<GantryError | undefined> {
    const { journal } = this.deps;
    const { shard, number } = window[0]!;
    const send = async (): Promise<GantryError | undefined> => {
      await journal.committed();
      const failures: Attempt["failure"][] = [];
      for (const batch of window) {
        const packed = await this.read(batch);
        if (!packed) break;
        failures.push(this.attempt(batch, packed, number, Promise.resolve()).failure);
      }
      if (failures.length === 0) return UNREADABLE;
      return (await Promise.all(failures))[0];
    };
    if (!this.readTurns.has(shard)) this.readTurns.set(shard, new Semaphore(READ_WINDOWS_AT_ONCE));
    return this.readTurns.get(shard)!.run(send).catch(GantryError.from);
  }

  private attempt(batch: OutboxBatch, packed: PackedBatch, firstPending: number, committed: Promise<void>): Attempt {
    const failure = committed
      .then(() => this.deps.hold.over())
      .then(() => this.send(batch, packed, firstPending))
      .then(() => undefined, GantryError.from)
      .then((error) => {
        attempt.isStored = !error || isFinal(error);
        return attempt.isStored ? undefined : error;
      });
    const attempt: Attempt = { failure, isStored: false };
    this.attempts.set(batch, attempt);
    this.sendingBytes += batch.bytes;
    return attempt;
  }

  private async read({ id }: OutboxBatch): Promise<PackedBatch | undefined> {
    return outboxBatchIn(await this.deps.reader.byId(id!));
  }

  private async send(
    { shard, producer, number }: OutboxBatch,
    packed: PackedBatch,
    firstPending: number,
  ): Promise<void> {
    const { sendTo, journal } = this.deps;
    if (journal.stopped) throw journal.stopped;
    if (!sendTo) throw new GantryError("UNAVAILABLE", "This shard cannot reach others.", { retryable: true });
    const { topic, messages } = unpackTopicBatch(packed);
    for (const message of messages) assignQueue(message, topic.keyQueues);
    const numbers = { number: BigInt(number), firstPending: BigInt(firstPending) };
    await sendTo(shard, { topic, messages, sequence: create(BatchSequenceSchema, { producer, shard, ...numbers }) });
  }

  /** The lane's first batch has been tried. */
  private finish(key: string, failure: GantryError | undefined): void {
    const { batches } = this.deps.state.outbox.lanes.get(key)!;
    if (failure) return this.retryLater(key, batches.at(0)!, failure);
    const stored = [batches.at(0)!];
    while (this.attempts.get(batches.at(stored.length)!)?.isStored) stored.push(batches.at(stored.length)!);
    this.remove(stored);
    this.active.set(key, undefined);
    this.sendLane(key);
  }

  private retryLater(key: string, batch: OutboxBatch, err: GantryError): void {
    const { state, clock, background, logger } = this.deps;
    const nowMs = clock.monotonicMs();
    const trouble: Trouble = this.active.get(key) ?? { sinceMs: nowMs, pauseMs: PAUSE_MS_MIN, isLogged: false };
    trouble.damagedSinceMs = err === UNREADABLE ? (trouble.damagedSinceMs ?? nowMs) : undefined;
    const fields = { shard: state.shard, to: batch.shard, topicId: batch.topicId, messages: batch.count, err };
    if (nowMs - (trouble.damagedSinceMs ?? nowMs) >= REPAIR_WAIT_MS) {
      logger.error(fields, "Messages in the outbox are damaged, and are not delivered");
      return this.finish(key, undefined);
    }
    if (nowMs - trouble.sinceMs >= WARN_AFTER_MS && !trouble.isLogged) {
      trouble.isLogged = true;
      logger.warn(fields, "Messages wait in the outbox, because their shard is not storing them");
    }
    // The shard refuses the batches behind one that it lacks, so all are sent again.
    const { batches } = state.outbox.lanes.get(key)!;
    for (let index = 0; this.attempts.has(batches.at(index)!); index++) this.forget(batches.at(index)!);
    this.active.set(key, trouble);
    background.after(trouble.pauseMs, () => this.sendLane(key));
    trouble.pauseMs = Math.min(2 * trouble.pauseMs, PAUSE_MS_MAX);
  }

  private remove(batches: readonly OutboxBatch[]): void {
    const { topicId, shard, id: through, producer, number } = batches.at(-1)!;
    this.deps.journal.write([{ case: "outboxSent", value: { topicId, shard, through, producer, number } }]);
    for (const batch of batches) {
      this.forget(batch);
      this.tellWaiters(batch, true);
    }
  }

  private forget(batch: OutboxBatch): void {
    if (this.attempts.delete(batch)) this.sendingBytes -= batch.bytes;
  }

  private tellWaiters(batch: OutboxBatch, isSent: boolean): void {
    const waiters = this.waiters.get(batch) ?? [];
    this.waiters.delete(batch);
    for (const hear of waiters) hear(isSent);
  }
}
