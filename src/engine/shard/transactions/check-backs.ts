/**
 * Asks producers how their undecided transactions ended. Only a committed half message is asked about. With no producer
 * connected nothing is asked, so a transaction does not come closer to being parked.
 */
import { create, fromBinary } from "@bufbuild/protobuf";
import { MessageSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { CheckTransactionsResponseSchema } from "../../../../gen/gantry/v1/producer_pb.js";
import { DueHeap } from "../../../common/util/due-heap.js";
import { unpackTopicBatch } from "../../../common/model/encoding/topic-batches.js";
import { viewOf } from "../../state/records/records.js";
import { halfIn, type IdHits, othersIn } from "../record-hits.js";
import { STEP_WAITED_OUT_MS } from "../../state/stored-time.js";
import { isParked, type SerialId, type Undecided } from "../../state/transactions.js";
import { GantryError } from "../../../common/model/errors.js";
import type { CheckSink } from "../../../common/model/shard-api.js";
import { Alarm } from "../background.js";
import type { Needs } from "../parts.js";
import { toReceivedMessage } from "../delivery/received-messages.js";
import { describeTransaction } from "./transaction-outcomes.js";

const FULL_STREAM_WAIT_MS = 100;
const UNREADABLE_WAIT_MS = 10 * 1000;
const DAMAGED_WAIT_MS = 60 * 60 * 1000;

interface Watcher {
  readonly producer: string;
  readonly sink: CheckSink;
}

/** A transaction group with a producer connected. Without one nothing is scheduled, so no check is spent. */
interface ConnectedGroup {
  readonly watchers: Set<Watcher>;
  due: DueHeap<Undecided>;
  readonly alarm: Alarm;
  asking: boolean;
}

/** Each principal has transaction groups of its own. */
function groupKey({ owner, group }: { owner: string; group: string }): string {
  return `${owner}/${group}`;
}

export class CheckBacks {
  private readonly connectedGroups: Map<string, ConnectedGroup> = new Map();
  /** Transactions whose latest check-back is counted only when the producer answers "unknown". */
  private readonly awaitingAnswer: WeakSet<Undecided> = new WeakSet();
  /** Each transaction rotates through the producers separately, so it reaches one that can answer, if any can. */
  private readonly turns: WeakMap<Undecided, number> = new WeakMap();

  constructor(private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "background" | "logger">) {}

  watch(group: string, producer: string, sink: CheckSink, owner: string = ""): () => void {
    if (this.deps.journal.stopped) throw this.deps.journal.stopped;
    const key = groupKey({ owner, group });
    const connected = this.connectedGroups.get(key) ?? this.open(key);
    const watcher: Watcher = { producer, sink };
    connected.watchers.add(watcher);
    return (): void => {
      if (!connected.watchers.delete(watcher) || connected.watchers.size > 0) return;
      connected.alarm.cancel();
      this.connectedGroups.delete(key);
    };
  }

  prepared(id: SerialId): void {
    const undecided = this.deps.state.transactions.get(id)!;
    const connected = this.connectedGroups.get(groupKey(undecided.plan));
    if (connected) this.schedule(connected, undecided, undecided.plan.nextCheckAtMs);
  }

  answeredUnknown(undecided: Undecided): void {
    if (this.awaitingAnswer.has(undecided)) this.count(undecided);
  }

  /** Without this, a transaction that was prepared under a clock far ahead would wait until that time came. */
  clockSteppedBack(): void {
    for (const [key, connected] of this.connectedGroups) {
      connected.due = this.newHeap();
      this.fill(key, connected);
    }
  }

  endAll(error: GantryError): void {
    const watchers = [...this.connectedGroups.values()].flatMap((connected) => [...connected.watchers]);
    this.connectedGroups.clear();
    for (const { sink } of watchers) sink.end(error);
  }

  private open(key: string): ConnectedGroup {
    const connected: ConnectedGroup = {
      watchers: new Set(),
      due: this.newHeap(),
      alarm: new Alarm(this.deps, () => this.askAll(connected)),
      asking: false,
    };
    this.connectedGroups.set(key, connected);
    this.fill(key, connected);
    return connected;
  }

  private newHeap(): DueHeap<Undecided> {
    return new DueHeap((undecided: Undecided): boolean => this.deps.state.transactions.get(undecided) !== undefined);
  }

  private fill(key: string, connected: ConnectedGroup): void {
    const { state, clock } = this.deps;
    const nowMs = clock.wallMs();
    for (const undecided of state.transactions.all()) {
      const { plan, preparedAtMs } = undecided;
      if (groupKey(plan) !== key) continue;
      // The due time may have been set by a clock that was far ahead, so never wait longer than the configured wait.
      const waitMs = plan.checks > 0 ? plan.intervalMs : plan.nextCheckAtMs - preparedAtMs + STEP_WAITED_OUT_MS;
      this.schedule(connected, undecided, Math.min(plan.nextCheckAtMs, nowMs + waitMs));
    }
  }

  private schedule(connected: ConnectedGroup, undecided: Undecided, dueAtMs: number): void {
    if (isParked(undecided)) return;
    connected.due.push(dueAtMs, undecided);
    connected.alarm.atWallTime(dueAtMs);
  }

  private async askAll(connected: ConnectedGroup): Promise<void> {
    const { journal, clock } = this.deps;
    if (connected.asking) return;
    connected.asking = true;
    const nowMs = clock.wallMs();
    const due: Undecided[] = [];
    for (let next = connected.due.takeDue(nowMs); next; next = connected.due.takeDue(nowMs)) due.push(next);
    // Do not ask about a half message that a crash could still undo.
    await journal.committed();
    for (const undecided of due) {
      if (connected.watchers.size > 0) this.schedule(connected, undecided, await this.ask(connected, undecided));
    }
    connected.asking = false;
    if (connected.watchers.size > 0) connected.alarm.atWallTime(connected.due.nextDueMs);
  }

  /** Returns when to ask again. */
  private async ask(connected: ConnectedGroup, undecided: Undecided): Promise<number> {
    const { state, journal, reader, clock, logger } = this.deps;
    if (!this.choose(connected, undecided)) return clock.wallMs() + FULL_STREAM_WAIT_MS;
    let found: IdHits;
    try {
      found = await reader.byId(undecided);
    } catch (caught) {
      if (journal.stopped || GantryError.from(caught).code !== "STORAGE_FAILED") throw caught;
      const transaction = describeTransaction(state, undecided).id;
      logger.error({ transaction, err: caught }, "A half message cannot be read");
      return clock.wallMs() + UNREADABLE_WAIT_MS;
    }
    const watcher = this.choose(connected, undecided);
    if (!watcher || !state.transactions.get(undecided) || isParked(undecided))
      return clock.wallMs() + FULL_STREAM_WAIT_MS;
    const message = halfIn(found);
    if (!message) {
      logger.error({ transaction: describeTransaction(state, undecided).id }, "A half message is damaged");
      return clock.wallMs() + DAMAGED_WAIT_MS;
    }
    const { plan } = undecided;
    const checks = plan.checks + 1;
    if (watcher.sink.answersUnknown) this.awaitingAnswer.add(undecided);
    else this.count(undecided);
    this.turns.set(undecided, this.turnOf(undecided) + 1);
    const transaction = { ...describeTransaction(state, undecided), checks };
    const others = othersIn(found)
      .map(unpackTopicBatch)
      .map(({ topic, messages }) => ({
        topic: topic.settings!.name,
        messages: messages.map((other) => fromBinary(MessageSchema, viewOf(other))),
      }));
    watcher.sink.deliver(
      create(CheckTransactionsResponseSchema, {
        transaction,
        message: toReceivedMessage(state.shard, message),
        others,
      }),
    );
    return clock.wallMs() + plan.intervalMs;
  }

  private count(undecided: Undecided): void {
    const { state, journal, clock, logger } = this.deps;
    const { epoch, serial } = undecided;
    this.awaitingAnswer.delete(undecided);
    journal.write([{ case: "transactionChecked", value: { id: { epoch, serial }, timeMs: clock.wallMs() } }]);
    if (!isParked(undecided)) return;
    const { id, topic, group } = describeTransaction(state, undecided);
    logger.warn(
      { transaction: id, topic, group },
      "Last check-back sent: without an answer the transaction stays parked",
    );
  }

  private turnOf(undecided: Undecided): number {
    return this.turns.get(undecided) ?? undecided.serial;
  }

  /**
   * Only the producer that prepared a transaction knows if its work is still running, so ask only it while it is
   * connected.
   */
  private choose({ watchers }: ConnectedGroup, undecided: Undecided): Watcher | undefined {
    const all = [...watchers];
    const own = all.filter(({ producer }) => producer !== "" && producer === undecided.plan.producer);
    const ready = (own.length > 0 ? own : all).filter(({ sink }) => sink.hasRoom());
    return ready[this.turnOf(undecided) % ready.length];
  }
}
