/**
 * Moves failures between memory and the log. Those that wait for a retry are spilled in pages once a subscription has
 * many, and loaded again when they are due. A failure that blocks a sequence stays in memory, because the scan must know
 * its key.
 */
import { type Failure, FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import { inParts } from "../../../common/model/cluster/sizes.js";
import { LIMITS } from "../../../common/model/limits.js";
import { failuresIn, type Page, pageKindOf, toPage } from "../../state/groups/failure-pages.js";
import type { Subscription } from "../../state/groups/groups.js";
import { ProgressDraft } from "../../state/groups/progress-draft.js";
import { FAILURE_BYTES, failureBytes } from "../../state/groups/queue-progress.js";
import { isSequenced } from "../../state/groups/retry-policy.js";
import type { Dispatcher } from "../delivery/dispatcher.js";
import type { Needs } from "../parts.js";
import { Turns } from "../turns.js";
import { readPage } from "./failed-messages.js";

type Threshold = "pageBytesMax" | "pageFailuresMin" | "reviewFailures" | "soonMs" | "loadFailuresMin";
type Kept = Record<"least" | "perQueue" | "most" | "whenScarce", number>;

export const SPILL: Record<Threshold, number> & { kept: Kept } = {
  /** How many a subscription keeps in memory. With many queues it keeps more, so that its pages are not tiny. */
  kept: { least: 4096, perQueue: 64, most: 24_576, whenScarce: 256 },
  /** In the measure of `failureBytes`, which makes about a thousand failures. */
  pageBytesMax: 1024 * FAILURE_BYTES,
  /** A smaller page would save little memory. */
  pageFailuresMin: 4,
  /** A subscription is reviewed after this many new failures. */
  reviewFailures: 1024,
  /** Spilling a failure that is due this soon is not worth the writing. A load also takes those. */
  soonMs: 250,
  /** A load takes at least this many, so that a page with widely spread times is not read once for each. */
  loadFailuresMin: 64,
};
/** Other work gets its turn after this many failures were spilled. */
const SPILLED_PER_TURN = 4096;

export class FailureSpill {
  private readonly added: WeakMap<Subscription, number> = new WeakMap();
  private readonly reviews: WeakMap<Subscription, Turns> = new WeakMap();
  /** By queue, where `exclusively` runs or waits. */
  private readonly locks: WeakMap<Subscription, Map<number, { turns: Turns; users: number }>> = new WeakMap();

  constructor(
    private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "background" | "logger">,
    private readonly dispatcherOf: (subscription: Subscription) => Dispatcher | undefined,
  ) {}

  /** The subscription has more failures in memory. */
  grew(subscription: Subscription, count: number): void {
    const before = this.added.get(subscription) ?? 0;
    this.added.set(subscription, before + count);
    if (before < SPILL.reviewFailures && before + count >= SPILL.reviewFailures)
      this.deps.background.after(0, () => this.review(subscription));
  }

  /** Reviews every large subscription. `grew` misses those that this leader inherited, and those that must shrink because memory is scarce. */
  async round(): Promise<void> {
    for (const group of [...this.deps.state.groups.byId.values()]) {
      for (const subscription of [...group.subscriptions.values()])
        if (subscription.footprint.bytes >= SPILL.kept.whenScarce * FAILURE_BYTES) await this.review(subscription);
    }
  }

  /** Spills the fullest queues, if the subscription has too many failures in memory. */
  async review(subscription: Subscription): Promise<void> {
    const turns = this.reviews.get(subscription) ?? new Turns();
    this.reviews.set(subscription, turns);
    await turns.run(async (): Promise<void> => {
      this.added.delete(subscription);
      const { queues, footprint } = subscription;
      const usual = Math.min(Math.max(SPILL.kept.least, queues.size * SPILL.kept.perQueue), SPILL.kept.most);
      const kept = footprint.isScarce && footprint.bytes < usual * FAILURE_BYTES ? SPILL.kept.whenScarce : usual;
      if (footprint.bytes < kept * FAILURE_BYTES || !this.deps.journal.allowsFormat(2)) return;
      const counts = [...queues.keys()].map((queue) => ({ queue, count: this.spillable(subscription, queue).length }));
      let left = counts.reduce((sum, { count }) => sum + count, 0);
      const target = left >= kept ? left / 2 : Infinity;
      let sinceTurn = 0;
      for (const { queue, count } of counts.sort((a, b) => b.count - a.count)) {
        if ((left <= target && count < SPILL.kept.least) || count < SPILL.pageFailuresMin) break;
        if (!this.locks.get(subscription)?.has(queue)) this.spill(subscription, queue);
        left -= count;
        if ((sinceTurn += count) < SPILLED_PER_TURN) continue;
        sinceTurn = 0;
        await this.deps.background.yieldTurn();
      }
    });
  }

  /** While `work` runs, nothing else moves the queue's failures between memory and the log. So `work` meets each once. */
  async exclusively(subscription: Subscription, queue: number, work: () => Promise<void>): Promise<void> {
    const locks = this.locks.get(subscription) ?? new Map<number, { turns: Turns; users: number }>();
    const lock = locks.get(queue) ?? { turns: new Turns(), users: 0 };
    this.locks.set(subscription, locks.set(queue, lock));
    lock.users++;
    try {
      await lock.turns.run(work);
    } finally {
      if (--lock.users === 0) locks.delete(queue);
    }
  }

  /** For the work of `exclusively`, when it has brought failures into memory. */
  spillIfMany(subscription: Subscription, queue: number): void {
    const isMany = subscription.queue(queue).failures.size >= (subscription.footprint.isScarce ? 0 : SPILL.kept.least);
    if (isMany) this.spill(subscription, queue);
  }

  /** Reads a page. The result gives what the page has at the moment when it is called, in due order. */
  async read(subscription: Subscription, queue: number, position: number): Promise<() => Failure[]> {
    const { group } = subscription;
    const stored = (): Page | undefined => subscription.queue(queue).spilled.get(position);
    const record = await readPage(this.deps.reader, group.id, position);
    if (!record && stored() && this.isCurrent(subscription)) {
      const place = { topic: group.settings.topic, group: group.settings.name, queue, count: stored()!.count };
      this.deps.logger.error(place, "A record of failed messages is damaged, so their attempts are counted anew");
    }
    return (): Failure[] => (stored() && this.isCurrent(subscription) ? failuresIn(stored()!, record) : []);
  }

  /** Brings the first failures of a page into memory, and tells the dispatcher. */
  load(subscription: Subscription, queue: number, position: number): Promise<void> {
    const { journal, clock } = this.deps;
    return this.exclusively(subscription, queue, async (): Promise<void> => {
      const failures = (await this.read(subscription, queue, position))();
      if (failures.length === 0) return;
      const throughMs = clock.wallMs() + SPILL.soonMs;
      const taken = failures.filter(({ retryAtMs }, index) => index < SPILL.loadFailuresMin || retryAtMs <= throughMs);
      const draft = new ProgressDraft(subscription.group.id, subscription.member);
      draft.of(queue).takeFromPage(position, taken, failures[taken.length]);
      // If replay has skipped a damaged load, memory has a newer failure for the same offset.
      const { failures: known } = subscription.queue(queue);
      for (const failure of taken) if (!known.has(failure.offset)) draft.of(queue).setFailure(failure);
      journal.write(draft.take());
      const offsets = taken.map(({ offset }) => offset);
      this.dispatcherOf(subscription)?.reconcile(queue, offsets);
      this.dispatcherOf(subscription)?.schedulePage(queue, position);
      this.grew(subscription, taken.length);
    });
  }

  private isCurrent(subscription: Subscription): boolean {
    const { group, member } = subscription;
    return this.deps.state.groups.byId.get(group.id)?.subscriptions.get(member) === subscription;
  }

  private spillable(subscription: Subscription, queue: number): Failure[] {
    const { failures } = subscription.queue(queue);
    const { settings } = subscription.group;
    const view = this.dispatcherOf(subscription)?.view;
    const hasRoom = failures.size < LIMITS.failuresPerQueue * 0.75 && !subscription.footprint.isScarce;
    const fromMs = view && hasRoom ? this.deps.clock.wallMs() + SPILL.soonMs : 0;
    const spillable: Failure[] = [];
    for (const failure of failures.values()) {
      const { state, retryAtMs, orderKey, offset } = failure;
      if (state !== FailureState.RETRYING || retryAtMs < fromMs || isSequenced(settings, orderKey)) continue;
      if (!view?.usesFailure(queue, offset)) spillable.push(failure);
    }
    return spillable;
  }

  private spill(subscription: Subscription, queue: number): void {
    const { journal } = this.deps;
    if (!this.isCurrent(subscription) || !journal.allowsFormat(2) || journal.stopped) return;
    const place = { groupId: subscription.group.id, member: subscription.member, queue };
    const byKind: Failure[][] = [];
    for (const failure of this.spillable(subscription, queue)) (byKind[pageKindOf(failure)] ??= []).push(failure);
    for (const failures of Object.values(byKind)) {
      failures.sort((a, b) => a.retryAtMs - b.retryAtMs || a.offset - b.offset);
      for (const part of inParts(failures, failureBytes, SPILL.pageBytesMax)) {
        if (part.length < SPILL.pageFailuresMin) continue;
        const position = journal.endPosition;
        journal.write([{ case: "failurePage", value: { ...toPage(place, part), position } }]);
        this.deps.logger.debug({ ...place, count: part.length }, "Spilled a page of failures");
        this.dispatcherOf(subscription)?.schedulePage(queue, position);
      }
    }
  }
}
