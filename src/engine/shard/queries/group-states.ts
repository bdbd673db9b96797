/** Says where messages stand in each group of their topic. Make one for each call. */
import { create } from "@bufbuild/protobuf";
import { type Failure, FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import { DeliveryState, type Standing, StandingSchema } from "../../../../gen/gantry/v1/group_pb.js";
import { deliveryOptionsOf, expiryOf } from "../../../common/model/encoding/delivery-options.js";
import { failuresIn } from "../../state/groups/failure-pages.js";
import type { Subscription } from "../../state/groups/groups.js";
import { isUntried } from "../../state/groups/retry-policy.js";
import { orderKeyOf } from "../../state/records/message-fields.js";
import type { StoredMessage } from "../../state/records/run.js";
import type { TopicState } from "../../state/topics.js";
import { readPage } from "../failures/failed-messages.js";
import { type HistoryDeps, readOutcome } from "../retention/group-history.js";
import type { Needs } from "../parts.js";
import type { Memberships } from "../delivery/memberships.js";

/** The room left in a response beside the largest message. */
const STANDINGS_BYTES_MAX = 96 * 1024;

type Details = Partial<Pick<Standing, "attempts" | "error" | "retryAtMs">> & Pick<Standing, "state">;

export function standingBytes({ group, member, error }: Standing): number {
  return group.length + member.length + Buffer.byteLength(error) + 32;
}

export class GroupStates {
  private readonly subscriptions: Subscription[];
  private readonly leased: Map<Subscription, Set<string>> = new Map();

  constructor(
    private readonly deps: HistoryDeps &
      Needs<"clock"> & { memberships: Pick<Memberships, "dispatcherOf" | "offsets"> },
    topic: TopicState,
  ) {
    this.subscriptions = deps.state.groups.subscriptionsOf(topic.id);
  }

  async of(message: StoredMessage): Promise<{ standings: Standing[]; standingsCut: boolean }> {
    const standings: Standing[] = [];
    let bytes = 0;
    for (const subscription of this.subscriptions) {
      const details = (await this.unsettled(subscription, message)) ?? (await this.settled(subscription, message));
      const standing = create(StandingSchema, {
        group: subscription.group.settings.name,
        member: subscription.member,
        ...details,
      });
      if ((bytes += standingBytes(standing)) > STANDINGS_BYTES_MAX) return { standings, standingsCut: true };
      standings.push(standing);
    }
    return { standings, standingsCut: false };
  }

  private async unsettled(subscription: Subscription, message: StoredMessage): Promise<Details | undefined> {
    const { queue, offset } = message;
    const page = subscription.queue(queue).spilled.pageOf(offset);
    const record = page && (await readPage(this.deps.reader, subscription.group.id, page.position));
    const progress = subscription.queue(queue);
    // The failure may have moved during the read.
    if (progress.spilled.pageOf(offset)?.position !== page?.position) return this.unsettled(subscription, message);
    const failure =
      progress.failures.get(offset) ??
      (page && failuresIn(page, record).find((one: Failure): boolean => one.offset === offset));
    const history = { attempts: failure?.attempts ?? 0, error: failure?.error ?? "" };
    if (this.leasedIn(subscription).has(`${queue}:${offset}`)) return { ...history, state: DeliveryState.IN_FLIGHT };
    const isExpired = expiryOf(deliveryOptionsOf(message), message.storedAtMs) <= this.deps.clock.wallMs();
    if (isExpired && failure?.state === FailureState.RETRYING) return { ...history, state: DeliveryState.EXPIRED };
    if (failure && isUntried(failure)) return { ...history, state: DeliveryState.WAITING };
    if (failure?.state === FailureState.RETRYING) {
      const state = failure.deferred ? DeliveryState.DEFERRED : DeliveryState.RETRYING;
      return { ...history, state, retryAtMs: BigInt(Math.floor(failure.retryAtMs)) };
    }
    if (failure) return { ...history, state: DeliveryState.DEAD };
    if (!progress.isQueued(orderKeyOf(message), offset)) return undefined;
    if (!subscription.group.passes(message)) return { state: DeliveryState.FILTERED };
    if (this.deps.memberships.offsets.get(subscription)?.isInFlight(queue, offset))
      return { state: DeliveryState.IN_FLIGHT };
    return { state: isExpired ? DeliveryState.EXPIRED : DeliveryState.WAITING };
  }

  private async settled(subscription: Subscription, message: StoredMessage): Promise<Details> {
    const outcome = await readOutcome(this.deps, subscription, message);
    // A seek or a redrive may have come during the read.
    return (await this.unsettled(subscription, message)) ?? outcome;
  }

  private leasedIn(subscription: Subscription): Set<string> {
    let leased = this.leased.get(subscription);
    if (leased) return leased;
    this.leased.set(subscription, (leased = new Set()));
    for (const { queue, start, end } of this.deps.memberships.dispatcherOf(subscription)?.view.leasedRanges() ?? [])
      for (let offset = start; offset < end; offset++) leased.add(`${queue}:${offset}`);
    return leased;
  }
}
