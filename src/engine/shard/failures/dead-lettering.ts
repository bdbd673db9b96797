/**
 * Turns messages that are out of attempts into dead letters, a batch of one queue at a time. The messages must be read
 * first, so a dead letter is a second record after the last failure. If a crash comes between the two, `start` finishes
 * the job.
 */
import { type Failure, FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import { formatMessageId } from "../../../common/model/ids.js";
import { RangeSet } from "../../../common/util/range-set.js";
import type { GroupState, Subscription } from "../../state/groups/groups.js";
import { ProgressDraft } from "../../state/groups/progress-draft.js";
import { deadLetterBlocks } from "../../state/groups/retry-policy.js";
import type { EventInit } from "../../state/records/records.js";
import type { StoredMessage } from "../../state/records/run.js";
import type { TopicState } from "../../state/topics.js";
import { heldInit } from "../held-records.js";
import type { Needs } from "../parts.js";
import { Turns } from "../turns.js";
import { readFailedMessages } from "./failed-messages.js";

const BATCH_MESSAGES = 512;
/** After this many records it waits for their commit. Reads from memory never wait, so other work would get no turn. */
const RECORDS_PER_COMMIT = 2048;
/** A group's first dead letter is logged at once. Further ones are logged as one line for this much time. */
const SUMMARY_INTERVAL_MS = 10_000;

/** Dead letters that have not been logged: how many, and the log fields of the last. */
interface Summary {
  count: number;
  last: object;
}

/** Offsets, by subscription and queue. */
type Pending = Map<Subscription, Map<number, RangeSet>>;

export class DeadLettering {
  private readonly turns: Turns = new Turns();
  /** The messages that wait for the next turn. */
  private pending: Pending | undefined;
  private readonly summaries: Map<GroupState, Summary> = new Map();

  constructor(
    private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "background" | "logger">,
    private readonly deadLettered: (subscription: Subscription, queue: number, offsets: number[]) => void,
  ) {}

  start(): void {
    for (const group of this.deps.state.groups.byId.values()) {
      for (const subscription of group.subscriptions.values()) {
        for (const [queue, { failures }] of subscription.queues) {
          for (const { offset, state } of failures.values()) {
            if (state === FailureState.EXHAUSTED) this.add(subscription, queue, offset);
          }
        }
      }
    }
  }

  add(subscription: Subscription, queue: number, offset: number): void {
    const pending = this.pending ?? this.startTurn();
    let queues = pending.get(subscription);
    if (!queues) pending.set(subscription, (queues = new Map<number, RangeSet>()));
    let offsets = queues.get(queue);
    if (!offsets) queues.set(queue, (offsets = new RangeSet()));
    offsets.add(offset, offset + 1);
  }

  /** Resolves when the messages added so far have been written as dead letters. */
  async done(): Promise<void> {
    await this.turns.run(() => undefined);
  }

  private startTurn(): Pending {
    const pending: Pending = (this.pending = new Map());
    this.deps.background.run(() => this.turns.run(() => this.writeAll(pending)));
    return pending;
  }

  private async writeAll(pending: Pending): Promise<void> {
    const { journal } = this.deps;
    // The rest of the caller's messages join this turn.
    await Promise.resolve();
    this.pending = undefined;
    let { recordCount } = journal;
    for (const [subscription, queues] of pending) {
      for (const [queue, offsets] of queues) {
        while (!offsets.isEmpty) {
          await this.writeBatch(subscription, queue, offsets);
          if (journal.recordCount < recordCount + RECORDS_PER_COMMIT && !journal.isCongested) continue;
          await journal.committed();
          ({ recordCount } = journal);
        }
      }
    }
  }

  /** Deals with the first of the offsets, and removes those from the set. */
  private async writeBatch(subscription: Subscription, queue: number, offsets: RangeSet): Promise<void> {
    const { state, journal, reader, background } = this.deps;
    const { group } = subscription;
    const isStored = (failure: Failure): boolean => subscription.queue(queue).failures.get(failure.offset) === failure;
    const failures: Failure[] = [];
    let next = offsets.nextPresent(0);
    for (; next < Infinity && failures.length < BATCH_MESSAGES; next = offsets.nextPresent(next + 1)) {
      const failure = subscription.queue(queue).failures.get(next);
      if (failure?.state === FailureState.EXHAUSTED) failures.push(failure);
    }
    offsets.remove(0, Math.min(next, offsets.end));
    const topic = state.topics.byId.get(group.topicId);
    if (!topic || failures.length === 0) return;
    const found = await readFailedMessages(reader, topic, group.id, queue, failures);
    if (!state.groups.byId.has(group.id)) return;
    for (const { offset } of failures) if (!found.has(offset)) offsets.add(offset, offset + 1);
    const read = failures.filter((failure) => found.has(failure.offset) && isStored(failure));
    const intact = read.filter(({ offset }) => found.get(offset));
    this.writeLetters(topic, subscription, intact, found);
    for (const failure of read) if (!found.get(failure.offset)) this.writeDamaged(subscription, queue, failure);
    // Until this is committed a failover may bring a message back, so the rest of its sequence still waits.
    const written = read.map(({ offset }) => offset);
    background.run(() => journal.committed().then(() => this.deadLettered(subscription, queue, written)));
  }

  private writeLetters(
    topic: TopicState,
    { group, member }: Subscription,
    failures: readonly Failure[],
    messages: ReadonlyMap<number, StoredMessage | undefined>,
  ): void {
    const { state, journal, clock } = this.deps;
    const last = failures.at(-1);
    if (!last) return;
    const diedAtMs = Math.floor(clock.wallMs());
    const records = failures.map(({ offset, attempts, error, orderKey }, index): EventInit => {
      const message = messages.get(offset)!;
      const held = heldInit({ topicId: topic.id, queue: message.queue, id: message, message }, message.storedAtMs);
      const blocks = deadLetterBlocks(group.settings, orderKey);
      const number = group.lastDeadLetter + 1 + index;
      return {
        case: "deadLetter",
        value: { groupId: group.id, member, number, held, offset, attempts, error, blocks, diedAtMs },
      };
    });
    journal.writeInParts(records);
    const { offset, attempts, error, orderKey } = last;
    const message = messages.get(offset)!;
    const id = formatMessageId({ ...message, shard: state.shard });
    const blocks = deadLetterBlocks(group.settings, orderKey);
    this.log(group, { count: failures.length, last: { queue: message.queue, offset, id, attempts, error, blocks } });
  }

  private writeDamaged({ group, member }: Subscription, queue: number, failure: Failure): void {
    const { offset, orderKey, attempts, error } = failure;
    const draft = new ProgressDraft(group.id, member);
    if (deadLetterBlocks(group.settings, orderKey)) {
      // Its sequence must not go on without it. As a retry it is read again, and holds the sequence until that works.
      draft.of(queue).setFailure({ ...failure, state: FailureState.RETRYING, retryAtMs: 0 });
      return this.deps.journal.write(draft.take());
    }
    draft.of(queue).resolved.push(offset);
    draft.of(queue).miss(offset, offset + 1);
    this.deps.journal.write(draft.take());
    const place = { topic: group.settings.topic, group: group.settings.name, queue, offset, attempts, error };
    this.deps.logger.error(place, "A message that is out of attempts is damaged, and is counted as missed");
  }

  private log(group: GroupState, { count, last }: Summary): void {
    const { logger, background } = this.deps;
    const gathering = this.summaries.get(group);
    if (gathering) return void Object.assign(gathering, { count: gathering.count + count, last });
    logger.warn(
      { topic: group.settings.topic, group: group.settings.name, count, ...last },
      count === 1 ? "A message became a dead letter" : "Messages became dead letters; the fields describe the last",
    );
    const next: Summary = { count: 0, last };
    this.summaries.set(group, next);
    background.after(SUMMARY_INTERVAL_MS, () => {
      this.summaries.delete(group);
      if (next.count > 0) this.log(group, next);
    });
  }
}
