import type { Failure } from "../../../../gen/gantry/store/v1/records_pb.js";
import { inParts } from "../../../common/model/cluster/sizes.js";
import type { Page } from "../../state/groups/failure-pages.js";
import type { GroupState, Subscription } from "../../state/groups/groups.js";
import type { Needs } from "../parts.js";
import { Intervention, type InterventionDeps, type Target } from "./intervention.js";

/** A stored failure, and where it is. */
export interface WaitingFailure extends Target {
  readonly failure: Failure;
}

/** How many failures are handled at once. Their changes are committed before the next slice starts. */
export const SLICE_FAILURES = 2000;

/** What to do with some of a group's failures. */
export interface Action {
  /** False if none of the queue's failures, or none of the page's, can be chosen. */
  reaches(member: string, queue: number, page?: Page): boolean;
  choose(slice: WaitingFailure[]): WaitingFailure[] | Promise<WaitingFailure[]>;
  /** Must set the failure again or resolve it, since a spilled one has been taken from its page. */
  apply(intervention: Intervention, waiting: WaitingFailure): void;
}

/** Takes an action through a group's failures, in memory and spilled, a slice at a time. */
export class FailureWalk {
  count: number = 0;
  private sinceCommit: number = 0;

  constructor(
    private readonly deps: InterventionDeps & Needs<"background">,
    private readonly group: GroupState,
    private readonly action: Action,
  ) {}

  async run(): Promise<void> {
    const { deps, group, action } = this;
    for (const subscription of [...group.subscriptions.values()]) {
      for (const [queue, { holdsAny }] of [...subscription.queues]) {
        if (!holdsAny || !action.reaches(subscription.member, queue)) continue;
        await deps.spill.exclusively(subscription, queue, () => this.walkQueue(subscription, queue));
      }
    }
    await deps.journal.committed();
  }

  private async walkQueue(subscription: Subscription, queue: number): Promise<void> {
    const { deps, action } = this;
    const { member } = subscription;
    const progress = subscription.queue(queue);
    const pages = progress.spilled.all();
    const choose = async (failures: Failure[]): Promise<WaitingFailure[]> =>
      action.choose(failures.map((failure) => ({ member, queue, offset: failure.offset, failure })));
    for (const slice of inParts([...progress.failures.values()], () => 1, SLICE_FAILURES)) {
      const chosen = await choose(slice);
      const view = deps.memberships.dispatcherOf(subscription)?.view;
      const unchanged = chosen.filter(
        ({ offset, failure }) => progress.failures.get(offset) === failure && !view?.isLeasedFailure(queue, offset),
      );
      this.write(new Intervention(deps, this.group), unchanged);
      await this.pace(slice.length);
    }
    for (const page of pages.filter((one) => action.reaches(member, queue, one))) {
      const current = await deps.spill.read(subscription, queue, page.position);
      const chosen = new Set((await choose(current())).map(({ offset }) => offset));
      if (chosen.size > 0) this.takeFromPage(subscription, queue, page, current(), chosen);
      await this.pace(page.count);
    }
  }

  private takeFromPage(
    subscription: Subscription,
    queue: number,
    { position }: Page,
    failures: Failure[],
    chosen: Set<number>,
  ): void {
    const { deps } = this;
    const { member } = subscription;
    const taken = failures.filter(({ offset }) => chosen.has(offset));
    if (taken.length === 0) return;
    const intervention = new Intervention(deps, this.group, "one append");
    intervention.changeQueue(member, queue).takeFromPage(
      position,
      taken,
      failures.find(({ offset }) => !chosen.has(offset)),
    );
    this.write(
      intervention,
      taken.map((failure) => ({ member, queue, offset: failure.offset, failure })),
    );
    deps.memberships.dispatcherOf(subscription)?.schedulePage(queue, position);
    deps.spill.spillIfMany(subscription, queue);
  }

  private write(intervention: Intervention, chosen: readonly WaitingFailure[]): void {
    if (this.deps.state.groups.byId.get(this.group.id) !== this.group) return;
    for (const waiting of chosen) this.action.apply(intervention, waiting);
    intervention.write();
    this.count += chosen.length;
  }

  private async pace(count: number): Promise<void> {
    const { journal, background } = this.deps;
    if ((this.sinceCommit += count) < SLICE_FAILURES) return;
    this.sinceCommit = 0;
    await (journal.committedPosition < journal.endPosition ? journal.committed() : background.yieldTurn());
  }
}
