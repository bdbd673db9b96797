/** Turns a message that was fetched by its offset into a stored failure. From then on it is leased, like any retry. */
import type { SendBackRequest } from "../../../../gen/gantry/peer/v1/offsets_pb.js";
import { FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import { DeliveryState } from "../../../../gen/gantry/v1/group_pb.js";
import { deliveryOptionsOf, expiryOf } from "../../../common/model/encoding/delivery-options.js";
import { GantryError } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { Subscription } from "../../state/groups/groups.js";
import { afterFailedAttempt } from "../../state/groups/retry-policy.js";
import { orderKeyOf } from "../../state/records/message-fields.js";
import type { TopicState } from "../../state/topics.js";
import { offsetOutOfRange } from "../delivery/positions.js";
import type { DeadLettering } from "../failures/dead-lettering.js";
import { Intervention, type InterventionDeps } from "../failures/intervention.js";
import type { Needs } from "../parts.js";
import { type HistoryDeps, readOutcome } from "../retention/group-history.js";

export type SendBackDeps = InterventionDeps &
  HistoryDeps &
  Needs<"clock" | "counters"> & { readonly deadLettering: Pick<DeadLettering, "add" | "done"> };

/** A queue stops at half of this, which leaves room for the messages that were fetched before. */
const FAILURES_MAX = 2 * LIMITS.failuresPerQueue;

/** `checkGroup` throws unless the group still takes this call. */
export async function sendBack(
  deps: SendBackDeps,
  topic: TopicState,
  subscription: Subscription,
  request: SendBackRequest,
  checkGroup: () => void,
): Promise<void> {
  const { reader, clock, counters, deadLettering } = deps;
  const { queue, offset } = request;
  const { group, member } = subscription;
  if (offset >= topic.queue(queue).committedNext) throw offsetOutOfRange(topic, queue, offset);
  const message = await reader.messageAt(topic, queue, offset);
  // A limit has removed it, and has counted it as missed.
  if (!message) return;
  const orderKey = orderKeyOf(message);
  // A commit may come first, so being passed does not show that this call is a repeat.
  const isPassed = subscription.queue(queue).passed.has(offset);
  if (isPassed && (await readOutcome(deps, subscription, message)).state === DeliveryState.DEAD) return;
  checkGroup();
  const progress = subscription.queue(queue);
  const isKnown = progress.failures.has(offset) || progress.spilled.has(offset) || progress.holds(orderKey, offset);
  if (isKnown || offset < topic.queue(queue).heldFrom) return;
  if (progress.failures.size >= FAILURES_MAX) {
    const reason = `${FAILURES_MAX} failed messages of queue ${queue} wait already, which is the limit.`;
    throw new GantryError("BROKER_BUSY", reason, { hint: "Retry or skip some of them.", retryable: true });
  }
  const options = deliveryOptionsOf(message);
  const failure = afterFailedAttempt(
    group.settings,
    { offset, orderKey, priority: options.priority, expiresAtMs: expiryOf(options, message.storedAtMs) },
    undefined,
    request,
    clock.wallMs(),
  );
  const intervention = new Intervention(deps, group);
  const draft = intervention.change({ member, queue, offset });
  draft.passed.add(offset, offset + 1);
  draft.setFailure(failure);
  intervention.write();
  counters.ofGroup(group).failed++;
  if (failure.state !== FailureState.EXHAUSTED) return;
  deadLettering.add(subscription, queue, offset);
  await deadLettering.done();
}
