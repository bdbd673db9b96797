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
import type { OutboxHold } from "./outbox-hold.js";

/** What one lane has in flight. */
const WINDOW = { batches: 256, bytes: 4 * 1024 * 1024 };
/** New batches are kept in memory up to this, and the others are read from the log. */
const RECENT_BYTES_MAX = 16 * 1024 * 1024;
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

/** Why a lane is not moving. */
interface Trouble {
  readonly sinceMs: number;
  pauseMs: number;
  isLogged: boolean;
}

/** The first batches of a lane that one producer id numbers. */
function windowOf({ batches }: Lane, countMax: number): OutboxBatch[] {
  const window = [batches.at(0)!];
  for (let bytes = window[0]!.bytes; window.length < countMax;) {
    const next = batches.at(window.length);
    if (!next || (bytes += next.bytes) > WINDOW.bytes || Buffer.compare(next.producer, window[0]!.producer) !== 0)
      break;
    window.push(next);
  }
  return window;
}

/** A deleted topic takes its messages with it. A shard forgets a batch's receipts only after this one has had them. */
function isFinal({ code }: GantryError): boolean {
  return code === "TOPIC_NOT_FOUND" || code === "OUTCOME_UNKNOWN";
}

export class OutboxRelay {
  /** By `laneKey`: the lanes that are being sent, or wait to be tried again. */
  private readonly active: Map<string, Trouble | undefined> = new Map();
  private readonly recent: Map<OutboxBatch, PackedBatch> = new Map();
  private recentBytes: number = 0;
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
    if (!this.active.get(key) && this.recentBytes + batch.bytes <= RECENT_BYTES_MAX) {
      this.recent.set(batch, packed);
      this.recentBytes += batch.bytes;
    }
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
    const window = windowOf(lane, this.active.get(key) ? 1 : WINDOW.batches);
    const { shard } = window[0]!;
    const send = (): Promise<(GantryError | undefined)[]> => this.sendWindow(window);
    if (!this.readTurns.has(shard)) this.readTurns.set(shard, new Semaphore(READ_WINDOWS_AT_ONCE));
    void (window.every((batch) => this.recent.has(batch)) ? send() : this.readTurns.get(shard)!.run(send))
      .catch((caught: unknown) => [GantryError.from(caught)])
      .finally(() => hold.over())
      .then((failures) => background.run(() => this.finish(key, window, failures)));
  }

  /** The failure of each batch that it has tried. It tries at least the first. */
  private async sendWindow(window: readonly OutboxBatch[]): Promise<(GantryError | undefined)[]> {
    const { journal, hold } = this.deps;
    await journal.committed();
    await hold.over();
    const sends: Promise<GantryError | undefined>[] = [];
    for (const batch of window) {
      const packed = this.recent.get(batch) ?? (await this.read(batch));
      if (journal.stopped) throw journal.stopped;
      if (!packed) break;
      sends.push(this.send(batch, packed, window[0]!.number).then(() => undefined, GantryError.from));
    }
    if (sends.length > 0) return Promise.all(sends);
    throw new GantryError("DATA_DAMAGED", "A batch in the outbox is damaged.");
  }

  private async read({ id }: OutboxBatch): Promise<PackedBatch | undefined> {
    const { events } = await this.deps.reader.byId(id!);
    return events.find((event) => event.case === "outboxBatch")?.value.batch;
  }

  private async send(
    { shard, producer, number }: OutboxBatch,
    packed: PackedBatch,
    firstPending: number,
  ): Promise<void> {
    const { sendTo } = this.deps;
    if (!sendTo) throw new GantryError("UNAVAILABLE", "This shard cannot reach others.", { retryable: true });
    const { topic, messages } = unpackTopicBatch(packed);
    for (const message of messages) assignQueue(message, topic.keyQueues);
    const numbers = { number: BigInt(number), firstPending: BigInt(firstPending) };
    await sendTo(shard, { topic, messages, sequence: create(BatchSequenceSchema, { producer, shard, ...numbers }) });
  }

  private finish(key: string, window: readonly OutboxBatch[], failures: readonly (GantryError | undefined)[]): void {
    const failed = failures.findIndex((failure) => failure && !isFinal(failure));
    const sentCount = failed < 0 ? failures.length : failed;
    if (sentCount > 0) {
      this.remove(window.slice(0, sentCount));
      this.active.set(key, undefined);
    }
    if (failed < 0) this.sendLane(key);
    else this.retryLater(key, window[failed]!, failures[failed]!);
  }

  private retryLater(key: string, batch: OutboxBatch, err: GantryError): void {
    const { state, clock, background, logger } = this.deps;
    const trouble = this.active.get(key) ?? { sinceMs: clock.monotonicMs(), pauseMs: PAUSE_MS_MIN, isLogged: false };
    const failingMs = clock.monotonicMs() - trouble.sinceMs;
    const fields = { shard: state.shard, to: batch.shard, topicId: batch.topicId, messages: batch.count, err };
    if (err.code === "DATA_DAMAGED" && failingMs >= REPAIR_WAIT_MS) {
      logger.error(fields, "Messages in the outbox are damaged, and are not delivered");
      return this.finish(key, [batch], [undefined]);
    }
    if (failingMs >= WARN_AFTER_MS && !trouble.isLogged) {
      trouble.isLogged = true;
      logger.warn(fields, "Messages wait in the outbox, because their shard is not storing them");
    }
    // A lane that may be stuck for long leaves the memory to the others.
    if (!this.active.get(key))
      for (const waiting of state.outbox.lanes.get(key)!.batches.toArray()) this.forget(waiting);
    this.active.set(key, trouble);
    background.after(trouble.pauseMs, () => this.sendLane(key));
    trouble.pauseMs = Math.min(2 * trouble.pauseMs, PAUSE_MS_MAX);
  }

  private remove(batches: readonly OutboxBatch[]): void {
    const { topicId, shard, id: through } = batches.at(-1)!;
    this.deps.journal.write([{ case: "outboxSent", value: { topicId, shard, through } }]);
    for (const batch of batches) {
      this.forget(batch);
      this.tellWaiters(batch, true);
    }
  }

  private forget(batch: OutboxBatch): void {
    if (this.recent.delete(batch)) this.recentBytes -= batch.bytes;
  }

  private tellWaiters(batch: OutboxBatch, isSent: boolean): void {
    const waiters = this.waiters.get(batch) ?? [];
    this.waiters.delete(batch);
    for (const hear of waiters) hear(isSent);
  }
}
