/** `retry` and `skip`: they act on messages that wait for another attempt, and on dead letters that block a sequence. */
import { type Failure, FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import { DeliveryState, type Selection } from "../../../../gen/gantry/v1/group_pb.js";
import type { GroupState, Subscription } from "../../state/groups/groups.js";
import { compileSelection } from "../../state/groups/selection.js";
import { GantryError } from "../../../common/model/errors.js";
import type { OpenGroup } from "../definitions.js";
import { Intervention, type InterventionDeps, type Target } from "./intervention.js";
import { outcomeUnknown } from "../journal.js";
import type { Needs } from "../parts.js";

interface Waiting extends Target {
  readonly subscription: Subscription;
  readonly failure: Failure;
}

/** How many failures are handled at once. Their changes are committed before the next slice starts. */
export const SLICE_FAILURES = 2000;

/** A group's failures, a slice at a time. Each queue's failures are listed when that queue is reached. */
function* slicesOf(group: GroupState): Generator<Waiting[]> {
  let slice: Waiting[] = [];
  for (const [member, subscription] of [...group.subscriptions]) {
    for (const [queue, { failures }] of [...subscription.queues]) {
      for (const failure of [...failures.values()]) {
        if (slice.push({ subscription, member, queue, offset: failure.offset, failure }) < SLICE_FAILURES) continue;
        yield slice;
        slice = [];
      }
    }
  }
  yield slice;
}

async function actOn(
  deps: InterventionDeps,
  { topic, group }: OpenGroup,
  selection: Selection,
  act: (intervention: Intervention, waiting: Waiting) => void,
): Promise<number> {
  const { state, journal, reader, memberships } = deps;
  const selector = compileSelection(selection, state.shard);
  let count = 0;
  try {
    for (const slice of slicesOf(group)) {
      const chosen: Waiting[] = [];
      for (const waiting of slice) {
        const { member, queue, failure } = waiting;
        if (failure.state === FailureState.EXHAUSTED || !selector.mayMatch({ ...failure, member, queue })) continue;
        const message = selector.matches && (await reader.failedMessage(topic, group.id, queue, failure));
        if (!selector.matches || (message && selector.matches(message))) chosen.push(waiting);
      }
      const stillWaiting = chosen.filter(
        ({ subscription, queue, offset, failure }) =>
          subscription.queue(queue).failures.get(offset) === failure &&
          !memberships.dispatcherOf(subscription)?.view.isLeasedFailure(queue, offset),
      );
      const intervention = new Intervention(deps, group);
      for (const waiting of stillWaiting) act(intervention, waiting);
      intervention.write();
      count += stillWaiting.length;
      await journal.committed();
    }
  } catch (caught) {
    throw count === 0 ? caught : outcomeUnknown(journal.stopped ?? GantryError.from(caught));
  }
  return count;
}

export function retryWaiting(deps: InterventionDeps, open: OpenGroup, selection: Selection): Promise<number> {
  return actOn(deps, open, selection, (intervention, waiting) => {
    const { failure } = waiting;
    if (failure.state === FailureState.DEAD) intervention.redrive(waiting, { ...failure, number: failure.deadLetter });
    else intervention.change(waiting).setFailure({ ...failure, retryAtMs: 0 });
  });
}

/** After the clock has stepped back: each retry keeps what was left of its wait. */
export async function bringRetriesForward(deps: InterventionDeps & Needs<"clock">, byMs: number): Promise<void> {
  const { state, journal, clock, memberships } = deps;
  const nowMs = clock.wallMs();
  for (const group of [...state.groups.byId.values()]) {
    for (const slice of slicesOf(group)) {
      if (state.groups.byId.get(group.id) !== group) break;
      const intervention = new Intervention(deps, group);
      for (const waiting of slice) {
        const { subscription, queue, offset, failure } = waiting;
        if (failure.state !== FailureState.RETRYING || failure.retryAtMs <= nowMs) continue;
        if (subscription.queue(queue).failures.get(offset) !== failure) continue;
        if (memberships.dispatcherOf(subscription)?.view.isLeasedFailure(queue, offset)) continue;
        intervention.change(waiting).setFailure({ ...failure, retryAtMs: Math.max(nowMs, failure.retryAtMs - byMs) });
      }
      intervention.write();
      await journal.committed();
    }
  }
}

export async function skipWaiting(deps: InterventionDeps, open: OpenGroup, selection: Selection): Promise<number> {
  const skipped = await actOn(deps, open, selection, (intervention, waiting) => {
    const { offset, failure } = waiting;
    const draft = intervention.change(waiting);
    draft.resolved.push(offset);
    draft.trusted.add(offset, offset + 1);
    draft.skipped++;
    draft.setVerdict({ ...failure, state: DeliveryState.SKIPPED, deadLetter: 0 });
    if (failure.state === FailureState.DEAD) draft.revived.push(failure.deadLetter);
  });
  if (skipped > 0)
    deps.logger.warn({ topic: open.topic.name, group: open.group.settings.name, skipped }, "Messages were skipped");
  return skipped;
}
