/** `retry` and `skip`: they act on messages that wait for another attempt, and on dead letters that block a sequence. */
import { FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import { DeliveryState, type Selection } from "../../../../gen/gantry/v1/group_pb.js";
import type { Page } from "../../state/groups/failure-pages.js";
import { compileSelection } from "../../state/groups/selection.js";
import { GantryError } from "../../../common/model/errors.js";
import type { OpenGroup } from "../definitions.js";
import { type Action, FailureWalk, type WaitingFailure } from "./failure-walk.js";
import type { Intervention, InterventionDeps } from "./intervention.js";
import { outcomeUnknown } from "../journal.js";
import type { Needs } from "../parts.js";

type Deps = InterventionDeps & Needs<"background">;

async function actOn(
  deps: Deps,
  { topic, group }: OpenGroup,
  selection: Selection,
  apply: Action["apply"],
): Promise<number> {
  const { state, journal, reader } = deps;
  const selector = compileSelection(selection, state.shard);
  const offset = selection.offset === undefined ? undefined : Number(selection.offset);
  const walk = new FailureWalk(deps, group, {
    apply,
    reaches: (member: string, queue: number, page?: Page): boolean =>
      (selection.member || member) === member &&
      (selection.queue ?? queue) === queue &&
      (!page || offset === undefined || (page.first <= offset && offset <= page.last)),
    async choose(slice: WaitingFailure[]): Promise<WaitingFailure[]> {
      const chosen: WaitingFailure[] = [];
      for (const waiting of slice) {
        const { member, queue, offset, failure } = waiting;
        const { orderKey, error } = failure;
        if (failure.state === FailureState.EXHAUSTED || !selector.mayMatch({ member, queue, offset, orderKey, error }))
          continue;
        const message = selector.matches && (await reader.failedMessage(topic, group.id, queue, failure));
        if (!selector.matches || (message && selector.matches(message))) chosen.push(waiting);
      }
      return chosen;
    },
  });
  try {
    await walk.run();
  } catch (caught) {
    throw walk.count === 0 ? caught : outcomeUnknown(journal.stopped ?? GantryError.from(caught));
  }
  return walk.count;
}

export function retryWaiting(deps: Deps, open: OpenGroup, selection: Selection): Promise<number> {
  return actOn(deps, open, selection, (intervention, waiting) => {
    const { failure } = waiting;
    if (failure.state === FailureState.DEAD) intervention.redrive(waiting, { ...failure, number: failure.deadLetter });
    else intervention.change(waiting).setFailure({ ...failure, retryAtMs: 0 });
  });
}

/** After the clock has stepped back: each retry keeps what was left of its wait. */
export async function bringRetriesForward(deps: Deps & Needs<"clock">, byMs: number): Promise<void> {
  const nowMs = deps.clock.wallMs();
  const action: Action = {
    reaches: (): boolean => true,
    choose: (slice: WaitingFailure[]): WaitingFailure[] =>
      slice.filter(({ failure }) => failure.state === FailureState.RETRYING && failure.retryAtMs > nowMs),
    apply: (intervention: Intervention, { failure, ...target }: WaitingFailure): void =>
      intervention.change(target).setFailure({ ...failure, retryAtMs: Math.max(nowMs, failure.retryAtMs - byMs) }),
  };
  for (const group of [...deps.state.groups.byId.values()]) await new FailureWalk(deps, group, action).run();
}

export async function skipWaiting(deps: Deps, open: OpenGroup, selection: Selection): Promise<number> {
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
