import { FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import type { Subscription } from "../../state/groups/groups.js";
import { ProgressDraft } from "../../state/groups/progress-draft.js";
import { deadLetterBlocks } from "../../state/groups/retry-policy.js";
import { formatMessageId } from "../../../common/model/ids.js";
import { heldInit } from "../held-records.js";
import type { Needs } from "../parts.js";
import { Turns } from "../turns.js";

/**
 * Turns messages that are out of attempts into dead letters. The message must be read first, so the dead letter is a
 * second record after the last failure. If a crash comes between the two, `start` finishes the job.
 */
export class DeadLettering {
  private readonly turns: Turns = new Turns();

  constructor(
    private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "background" | "logger">,
    private readonly deadLettered: (subscription: Subscription, queue: number, offset: number) => void,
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
    this.deps.background.run(() => this.turns.run(() => this.deadLetter(subscription, queue, offset)));
  }

  /** Resolves when the messages added so far have been written as dead letters. */
  async done(): Promise<void> {
    await this.turns.run(() => undefined);
  }

  private async deadLetter(subscription: Subscription, queue: number, offset: number): Promise<void> {
    const { state, journal, reader, clock, logger, background } = this.deps;
    const { group, member } = subscription;
    const topic = state.topics.byId.get(group.topicId);
    const failure = subscription.queue(queue).failures.get(offset);
    if (!topic || failure?.state !== FailureState.EXHAUSTED) return;
    const message = await reader.failedMessage(topic, group.id, queue, failure);
    if (subscription.queue(queue).failures.get(offset) !== failure || !state.groups.byId.has(group.id)) return;
    const { attempts, error, orderKey } = failure;
    const place = { topic: topic.name, group: group.settings.name, queue, offset, attempts, error };
    if (message) {
      const held = heldInit({ topicId: topic.id, queue, id: message, message }, message.storedAtMs);
      const blocks = deadLetterBlocks(group.settings, orderKey);
      const letter = {
        groupId: group.id,
        member,
        number: group.lastDeadLetter + 1,
        held,
        offset,
        attempts,
        error,
        blocks,
      };
      journal.write([{ case: "deadLetter", value: { ...letter, diedAtMs: Math.floor(clock.wallMs()) } }]);
      logger.warn(
        { ...place, id: formatMessageId({ ...message, shard: state.shard }), blocks },
        "A message became a dead letter",
      );
    } else {
      const draft = new ProgressDraft(group.id, member);
      draft.of(queue).resolved.push(offset);
      draft.of(queue).miss(offset, offset + 1);
      journal.write(draft.take());
      logger.error(place, "A message that is out of attempts is damaged, and is counted as missed");
    }
    // Until this is committed a failover may bring the message back, so the rest of its sequence still waits.
    background.run(() => journal.committed().then(() => this.deadLettered(subscription, queue, offset)));
  }
}
