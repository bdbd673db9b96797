import { create } from "@bufbuild/protobuf";
import { FailureState } from "../../gen/gantry/store/v1/records_pb.js";
import { DeliveryState, type Standing, StandingSchema } from "../../gen/gantry/v1/group_pb.js";
import type { Subscription } from "../messaging/groups.js";
import { orderKeyOf } from "../messaging/message-fields.js";
import type { StoredMessage } from "../messaging/run.js";
import { terms } from "../messaging/terms.js";
import type { TopicState } from "../messaging/topics.js";
import type { Memberships } from "./memberships.js";
import type { Needs } from "./parts.js";

/** What the largest message leaves of a response. */
const STANDINGS_BYTES_MAX = 96 * 1024;

type Details = Partial<Pick<Standing, "attempts" | "error" | "retryAtMs">> & Pick<Standing, "state">;

export function standingBytes({ group, member, error }: Standing): number {
  return group.length + member.length + Buffer.byteLength(error) + 32;
}

/** Says where messages stand in each group of their topic. Make one for each call. */
export class Standings {
  private readonly deps: Needs<"state" | "reader"> & { memberships: Pick<Memberships, "dispatcherOf"> };
  private readonly subscriptions: Subscription[];
  private readonly leased: Map<Subscription, Set<string>> = new Map();

  constructor(deps: Standings["deps"], topic: TopicState) {
    this.deps = deps;
    this.subscriptions = deps.state.groups.subscriptionsOf(topic.id);
  }

  async of(message: StoredMessage): Promise<Standing[]> {
    const standings: Standing[] = [];
    let bytes = 0;
    for (const subscription of this.subscriptions) {
      const details = this.unsettled(subscription, message) ?? (await this.settled(subscription, message));
      const standing = create(StandingSchema, {
        group: subscription.group.settings.name,
        member: subscription.member,
        ...details,
      });
      if ((bytes += standingBytes(standing)) > STANDINGS_BYTES_MAX) break;
      standings.push(standing);
    }
    return standings;
  }

  private unsettled(subscription: Subscription, message: StoredMessage): Details | undefined {
    const { queue, offset } = message;
    const progress = subscription.queue(queue);
    const failure = progress.failures.get(offset);
    const history = { attempts: failure?.attempts ?? 0, error: failure?.error ?? "" };
    if (this.leasedIn(subscription).has(`${queue}:${offset}`)) return { ...history, state: DeliveryState.IN_FLIGHT };
    if (failure?.attempts === 0) return { ...history, state: DeliveryState.WAITING };
    if (failure?.state === FailureState.RETRYING) {
      return { ...history, state: DeliveryState.RETRYING, retryAtMs: BigInt(Math.floor(failure.retryAtMs)) };
    }
    if (failure) return { ...history, state: DeliveryState.DEAD };
    if (!progress.isQueued(orderKeyOf(message), offset)) return undefined;
    return { state: subscription.group.passes(message) ? DeliveryState.WAITING : DeliveryState.FILTERED };
  }

  private async settled({ group, member }: Subscription, message: StoredMessage): Promise<Details> {
    const { reader } = this.deps;
    const { queue, offset } = message;
    const term = terms.deadLetterAt(group.id, queue);
    const entries = group.deadLetters.isEmpty ? [] : await reader.scan(term, { major: offset, minor: 0 }, 2048, offset);
    for (const { minor: number } of entries.filter(({ minor }) => group.deadLetters.has(minor))) {
      const letter = (await reader.deadLetters(group.id, number, 1))[0]?.letter;
      if (letter?.member === member)
        return { state: DeliveryState.DEAD, attempts: letter.attempts, error: letter.error };
    }
    return { state: group.passes(message) ? DeliveryState.ACKNOWLEDGED : DeliveryState.FILTERED };
  }

  private leasedIn(subscription: Subscription): Set<string> {
    let leased = this.leased.get(subscription);
    if (leased) return leased;
    this.leased.set(subscription, (leased = new Set()));
    for (const { feed, offset } of this.deps.memberships.dispatcherOf(subscription)?.leased() ?? [])
      leased.add(`${feed.queue}:${offset}`);
    return leased;
  }
}
