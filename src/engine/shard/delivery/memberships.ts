import { PresenceChange } from "../../../../gen/gantry/store/v1/records_pb.js";
import {
  type GroupState,
  type OffsetsByQueue,
  RESUMABLE_PREFIX,
  type Subscription,
  UNNAMED_PREFIX,
} from "../../state/groups/groups.js";
import { startEntries } from "../../state/groups/history.js";
import type { EventInit } from "../../state/records/records.js";
import type { TopicState } from "../../state/topics.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import type { LeaseSpan } from "../../../common/model/ids.js";
import { formatMemberHandle, memberIdOf, randomId } from "../../../common/model/ids.js";
import { LIMITS } from "../../../common/model/limits.js";
import { groupNotFound, memberConnected } from "../../../common/model/names.js";
import type { JoinOptions, Membership, PullSink, Settlement } from "../../../common/model/shard-api.js";
import { makeRoomForMember } from "../retention/absences.js";
import type { DefinitionListener, OpenGroup } from "../definitions.js";
import { Dispatcher, type DispatcherDeps, type SettlementWriter } from "./dispatcher.js";
import { FormerMembers } from "./former-members.js";
import { Member } from "./dispatch/members/member.js";
import { SoftState } from "./dispatch/scope.js";
import type { DamageHolds } from "./dispatch/damage-holds.js";
import type { OffsetProgress } from "../offsets/offset-progress.js";
import { mixedMembers } from "../offsets/refusals.js";
import type { Needs } from "../parts.js";
import { checkOffsets, resolvePosition } from "./positions.js";
import { SuspectLocking } from "./suspect-locking.js";

/** The name of the subscription that a member belongs to. */
function subscriptionName(group: GroupState, { id, name }: JoinOptions): string {
  if (!group.isBroadcast) return "";
  const memberId = memberIdOf(id);
  return name || (memberId === id ? UNNAMED_PREFIX + id : RESUMABLE_PREFIX + memberId);
}

/** What outlives a subscription's dispatcher. */
interface Lasting {
  readonly softState: SoftState;
  readonly suspectLocking: SuspectLocking;
}

/** The members of a shard's groups, and a dispatcher for each subscription that has some. */
export class Memberships implements DefinitionListener {
  /** For the subscriptions whose members commit offsets. */
  readonly offsets: WeakMap<Subscription, OffsetProgress> = new WeakMap();
  private readonly dispatchers: Map<Subscription, { dispatcher: Dispatcher; unwatch: () => void }> = new Map();
  private readonly byHandle: Map<string, { member: Member; dispatcher: Dispatcher }> = new Map();
  private readonly former: FormerMembers = new FormerMembers();
  private readonly lasting: WeakMap<Subscription, Lasting> = new WeakMap();

  constructor(private readonly deps: Needs<"state"> & DispatcherDeps) {}

  dispatcherOf(subscription: Subscription): Dispatcher | undefined {
    return this.dispatchers.get(subscription)?.dispatcher;
  }

  damageOf(subscription: Subscription): DamageHolds | undefined {
    return this.lasting.get(subscription)?.softState.damage;
  }

  /** Undefined if the shard has no such subscription, and so none of its suspects. */
  suspectLockingOf({ topic, group }: OpenGroup, member: string): SuspectLocking | undefined {
    const subscription = group.subscriptions.get(member);
    return subscription && this.lastingOf(topic, subscription).suspectLocking;
  }

  softStateOf(topic: TopicState, subscription: Subscription): SoftState {
    return this.lastingOf(topic, subscription).softState;
  }

  /** How its members settle first deliveries. Undefined if it has none. */
  kindOf(subscription: Subscription): "offsets" | "leases" | undefined {
    if (!this.dispatchers.has(subscription)) return undefined;
    return this.lasting.get(subscription)!.softState.retriesOnly ? "offsets" : "leases";
  }

  /** Where a new unnamed broadcast member asks to start. Undefined for any other member. */
  async startOf({ topic, group }: OpenGroup, options: JoinOptions): Promise<Map<number, number> | undefined> {
    const name = subscriptionName(group, options);
    if (!options.start || !name.startsWith(UNNAMED_PREFIX) || group.subscriptions.has(name)) return undefined;
    const offsets = await resolvePosition(this.deps.reader, topic, topic.ownQueues, options.start);
    if (options.start.place.case === "offsets") checkOffsets(topic, offsets);
    return offsets;
  }

  /** `start` is what `startOf` gave. */
  join({ topic, group }: OpenGroup, options: JoinOptions, sink: PullSink, start?: Map<number, number>): Membership {
    const { state, clock, background } = this.deps;
    const name = subscriptionName(group, options);
    const known = group.subscriptions.get(name);
    const running = known && this.dispatcherOf(known);
    const connected = running?.view.members ?? [...group.subscriptions.values()].filter(({ present }) => present);
    if (connected.length >= LIMITS.membersPerGroup) {
      const reason = `Group ${quote(group.settings.name)} has ${LIMITS.membersPerGroup} members, which is the limit.`;
      throw new GantryError("LIMIT_EXCEEDED", reason, { hint: "Use fewer members, each with more concurrency." });
    }
    const { retriesOnly = false } = options;
    if (running && this.softStateOf(topic, known).retriesOnly !== retriesOnly)
      throw mixedMembers(group, this.kindOf(known)!);
    if (!known) makeRoomForMember(this.deps, topic, group);
    const dispatcher = running ?? this.start(topic, group, name, start, retriesOnly);
    const member = new Member(formatMemberHandle(state.shard, randomId()), options, sink, clock.wallMs());
    dispatcher.add(member);
    this.byHandle.set(member.handle, { member, dispatcher });
    return {
      handle: member.handle,
      wake: (): void => {
        if (member.state === "joining") member.state = "active";
        dispatcher.wake();
      },
      // The stream may end in the middle of a delivery, so the dispatcher hears of it after its step.
      leave: (reason: "lost" | "stopped"): void => {
        const saidSo = member.state === "leaving";
        const lost = reason === "lost" && !saidSo;
        member.state = "leaving";
        queueMicrotask(() => background.run(() => this.leave(member, dispatcher, lost, saidSo)));
      },
    };
  }

  settle(
    leases: readonly LeaseSpan[],
    settlement: Settlement,
    owner: string = "",
    write?: SettlementWriter,
  ): LeaseSpan[] {
    const byMember = new Map<string, LeaseSpan[]>();
    for (const span of leases)
      if (byMember.get(span.member)?.push(span) === undefined) byMember.set(span.member, [span]);
    const leaving = settlement.kind === "release" ? settlement.leavingMembers : [];
    for (const handle of [...byMember.keys(), ...leaving]) this.checkOwner(handle, owner);
    for (const handle of leaving) {
      const found = this.byHandle.get(handle);
      if (!found) continue;
      found.member.state = "leaving";
      found.member.isDraining ||= settlement.kind === "release" && settlement.endsPull === true;
      found.dispatcher.endIfDrained(found.member);
    }
    return [...byMember].flatMap(([handle, spans]) => {
      const found = this.byHandle.get(handle);
      const stale = found ? found.dispatcher.settle(found.member, spans, settlement, write) : spans;
      const history = found?.member.history ?? this.former.historyOf(handle);
      return history && settlement.kind === "ack" ? stale.flatMap((span) => history.lostIn(span)) : stale;
    });
  }

  /** Forgets a named broadcast member that is away. False if there is none of that name. */
  deleteMember(group: GroupState, member: string): boolean {
    const subscription = group.isBroadcast && member !== "" ? group.subscriptions.get(member) : undefined;
    if (subscription?.present) throw memberConnected(member);
    if (subscription) this.writePresence(group, member, PresenceChange.FORGOTTEN);
    return subscription !== undefined;
  }

  groupChanged(group: GroupState, movedQueues: readonly number[]): void {
    for (const subscription of group.subscriptions.values()) {
      this.offsets.get(subscription)?.redefined(movedQueues);
      this.dispatcherOf(subscription)?.redefined(movedQueues);
    }
  }

  groupDropped(group: GroupState): void {
    const error = groupNotFound(group.settings.topic, group.settings.name);
    for (const subscription of group.subscriptions.values()) this.stop(subscription, error);
  }

  trimmed(topic: TopicState, queues: readonly number[]): void {
    for (const subscription of this.deps.state.groups.subscriptionsOf(topic.id))
      this.dispatcherOf(subscription)?.trimmed(queues);
  }

  private checkOwner(handle: string, owner: string): void {
    const member = this.byHandle.get(handle)?.member;
    if (!member || (member.options.owner ?? "") === owner) return;
    throw new GantryError("PERMISSION_DENIED", `A lease was given to another principal than ${quote(owner)}.`, {
      hint: "Settle a message as the principal that pulled it.",
    });
  }

  private start(
    topic: TopicState,
    group: GroupState,
    name: string,
    asked: Map<number, number> | undefined,
    retriesOnly: boolean,
  ): Dispatcher {
    const starts: OffsetsByQueue = {};
    if (name.startsWith(UNNAMED_PREFIX)) {
      const known = group.subscriptions.get(name);
      for (const { number, earliest, committedNext } of topic.queues.values()) {
        const offset = known?.queue(number).floor ?? (asked ? (asked.get(number) ?? 0) : committedNext);
        starts[number] = Math.max(earliest, offset);
      }
    }
    const history = group.subscriptions.has(name)
      ? []
      : startEntries(topic, group, name, name.startsWith(UNNAMED_PREFIX) ? starts : group.starts);
    this.writePresence(group, name, PresenceChange.JOINED, starts, history);
    const subscription = group.subscriptions.get(name)!;
    const { softState, suspectLocking } = this.lastingOf(topic, subscription);
    softState.retriesOnly = retriesOnly;
    this.offsets.get(subscription)?.flush();
    const dispatcher = new Dispatcher(this.deps, topic, subscription, softState, suspectLocking);
    const unwatch = this.deps.journal.watch(topic.id, {
      grew: (queue: number): void => dispatcher.grew(queue),
      end: (error: GantryError): void => this.stop(subscription, error),
    });
    this.dispatchers.set(subscription, { dispatcher, unwatch });
    return dispatcher;
  }

  private lastingOf(topic: TopicState, subscription: Subscription): Lasting {
    let lasting = this.lasting.get(subscription);
    if (lasting) return lasting;
    const softState = new SoftState(subscription);
    const dispatcher = (): Dispatcher | undefined => this.dispatcherOf(subscription);
    const suspectLocking = new SuspectLocking(this.deps, topic, subscription, softState.suspectLock, dispatcher);
    this.lasting.set(subscription, (lasting = { softState, suspectLocking }));
    return lasting;
  }

  private leave(member: Member, dispatcher: Dispatcher, lost: boolean, saidSo: boolean): void {
    if (!this.byHandle.delete(member.handle)) return;
    dispatcher.remove(member, lost);
    this.former.add(member.handle, member.history);
    this.offsets.get(dispatcher.subscription)?.memberLeft(memberIdOf(member.options.id));
    if (dispatcher.view.members.length > 0) return;
    const { group, member: name, isUnnamed, isTransient } = dispatcher.subscription;
    this.stop(dispatcher.subscription);
    const isFinal = isTransient || (isUnnamed && saidSo);
    this.writePresence(group, name, isFinal ? PresenceChange.FORGOTTEN : PresenceChange.LEFT);
  }

  private stop(subscription: Subscription, error?: GantryError): void {
    const running = this.dispatchers.get(subscription);
    if (!running) return;
    this.dispatchers.delete(subscription);
    running.unwatch();
    running.dispatcher.close();
    for (const { handle, sink } of running.dispatcher.view.members) {
      this.byHandle.delete(handle);
      if (error) sink.end(error);
    }
  }

  private writePresence(
    group: GroupState,
    member: string,
    change: PresenceChange,
    starts: OffsetsByQueue = {},
    history: EventInit[] = [],
  ): void {
    const { journal, clock } = this.deps;
    journal.write([
      ...history,
      { case: "presence", value: { groupId: group.id, member, change, starts, timeMs: clock.wallMs() } },
    ]);
  }
}
