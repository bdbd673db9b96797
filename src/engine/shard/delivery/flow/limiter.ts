/**
 * Shares one group's rate limit and its cap on messages in flight among the shards of its topic. It runs in the leader of
 * the shard that has queue 0, and keeps nothing on disk.
 *
 * No shard has a standing share. The shards that have waiting messages take turns: each gets a permit for what the limits
 * allow now, and answers with what it has used. So the whole of a limit goes to wherever the backlog lies.
 *
 * Invariant: a shard has at most its last reported usage in flight, plus the permits that it has not answered. A new
 * limiter knows neither. So under a cap it first calls every shard, which also voids the last limiter's permits.
 */
import { create } from "@bufbuild/protobuf";
import {
  Flow,
  type GrantPermitResponse,
  type MemberLoad,
  MemberLoadSchema,
  type Usage,
  UsageSchema,
} from "../../../../../gen/gantry/peer/v1/flow_pb.js";
import { Limit } from "../../../../../gen/gantry/v1/group_pb.js";
import { LIMITS } from "../../../../common/model/limits.js";
import { FairShare } from "../../../../common/util/fair-share.js";
import { TokenBucket } from "../../../../common/util/token-bucket.js";
import { Alarm } from "../../background.js";
import type { OpenGroup } from "../../definitions.js";
import { handlersFor } from "../dispatch/members/permit.js";
import { awaitedPriority, callShard, type FlowDeps, isNewer, nextStamp, REMIND_MS } from "./flow-calls.js";

/** A shard that has failed this many calls, over this long, is taken to be down and to have no leases left. */
const DOWN_AFTER = { failures: 3, ms: 10_000 };
/** A permit goes unused when its message has to be read first. After more in a row, the shard waits longer each time. */
const UNUSED_PERMITS_FREE = 3;
/** How long a limit counts as reached, which is also how long unused rate is remembered. */
const REACHED_MS = 2000;
/** A group that leaves less of its rate unused is held back by it. */
const UNUSED_SHARE_MAX = 0.2;

/** The longest that less urgent shards wait for the answer of a more urgent one. */
const URGENT_CALL_MS = 50;

/** What the limiter knows of one shard. */
class Account {
  usage: Usage = create(UsageSchema);
  /** The group's version in the last call that the shard answered. Under another, it may have leased without permits. */
  version: number = 0;
  /** The permit in the call that is under way. */
  granted: number | undefined;
  calledAtMs: number = -Infinity;
  /** The permits in calls that have failed since its last answer. */
  lost: number = 0;
  failing: { readonly sinceMs: number; count: number } | undefined;
  unusedPermits: number = 0;
  pausedUntilMs: number = 0;

  constructor(readonly shard: number) {}

  get isWaiting(): boolean {
    return this.usage.members.some(({ room }) => room > 0);
  }

  get priority(): number {
    return awaitedPriority(this.usage.members);
  }

  inFlightMax(version: number): number {
    return this.version === version ? this.usage.inFlight + this.lost + (this.granted ?? 0) : Infinity;
  }

  learn(usage: Usage): void {
    if (isNewer(usage.stamp!, this.usage.stamp)) this.usage = usage;
  }

  fail(count: number, version: number, nowMs: number): void {
    const failing = (this.failing ??= { sinceMs: nowMs, count: 0 });
    this.lost += count;
    this.usage = { ...this.usage, members: [] };
    if (++failing.count < DOWN_AFTER.failures || nowMs - failing.sinceMs < DOWN_AFTER.ms) return;
    this.usage.inFlight = this.lost = 0;
    this.version = version;
  }
}

export class Limiter {
  /** By shard, in the order of their turns. A shard that uses a permit moves to the end. */
  private readonly accounts: Map<number, Account> = new Map();
  private readonly alarm: Alarm;
  private readonly fairShare: FairShare = new FairShare();
  private topicVersion: number = 0;
  private bucket: TokenBucket | undefined;
  /** For how long the rate has lately gone unused. It fades with time. */
  private unused: { ms: number; atMs: number } = { ms: 0, atMs: 0 };
  private capReachedAtMs: number = -Infinity;

  constructor(
    private readonly deps: FlowDeps,
    private readonly open: OpenGroup,
  ) {
    this.alarm = new Alarm(deps, () => this.serve());
  }

  /** Which limit holds the group back, if either does. */
  get reached(): Limit {
    const nowMs = this.deps.clock.monotonicMs();
    this.refill(nowMs);
    if (this.bucket && this.unused.ms < REACHED_MS * UNUSED_SHARE_MAX) return Limit.RATE;
    const isCapped = this.open.group.settings.maxInFlight && nowMs - this.capReachedAtMs < REACHED_MS;
    return isCapped ? Limit.IN_FLIGHT : Limit.UNSPECIFIED;
  }

  report(usage: Usage): void {
    this.openAccounts();
    const account = this.accounts.get(usage.shard);
    if (!account) return;
    account.learn(usage);
    account.pausedUntilMs = 0;
    this.serve();
  }

  private openAccounts(): void {
    const { version, queueShards } = this.open.topic.definition;
    if (version === this.topicVersion) return;
    this.topicVersion = version;
    for (const shard of queueShards) if (!this.accounts.has(shard)) this.accounts.set(shard, new Account(shard));
  }

  private refill(nowMs: number): void {
    const { rateLimit } = this.open.group.settings;
    this.bucket = rateLimit ? (this.bucket ?? new TokenBucket(rateLimit, nowMs)) : undefined;
    if (!this.bucket) return;
    this.bucket.perSecond = rateLimit!;
    const faded = this.unused.ms * Math.exp((this.unused.atMs - nowMs) / REACHED_MS);
    this.unused = { ms: faded + Math.min(this.bucket.refill(nowMs), REACHED_MS / 2), atMs: nowMs };
  }

  private serve(): void {
    const nowMs = this.deps.clock.monotonicMs();
    this.refill(nowMs);
    let isAnyLeftWaiting = false;
    /** A shard with messages of this priority is using a permit, and is likely to want the next. */
    let priorityMin = 0;
    const { owed } = this.fairShare;
    const waiting = [...this.accounts.values()].filter(({ isWaiting }) => isWaiting);
    if (owed === 0) waiting.sort((a, b) => b.priority - a.priority);
    for (const account of waiting) {
      if (account.granted === undefined && (account.priority < priorityMin || !this.offer(account, nowMs)))
        isAnyLeftWaiting = true;
      if (owed === 0 && account.granted && nowMs - account.calledAtMs < URGENT_CALL_MS)
        priorityMin = Math.max(priorityMin, account.priority);
    }
    if (!isAnyLeftWaiting) return;
    // The leases that use up the limit may have ended with a crashed leader, which cannot report that. So ask again.
    const { settings, definition } = this.open.group;
    for (const account of this.accounts.values()) {
      const holds = settings.maxInFlight
        ? account.inFlightMax(definition.version) > 0
        : account.usage.members.some(({ heads }) => heads > 0);
      const isDue =
        nowMs - account.calledAtMs >= REMIND_MS || (account.version !== definition.version && !account.failing);
      if (holds && isDue && account.granted === undefined) this.call(account, 0, []);
    }
    this.alarm.within(REMIND_MS);
  }

  /** Grants the shard what the limits allow now. False if that is nothing. */
  private offer(account: Account, nowMs: number): boolean {
    const { bucket } = this;
    const waitMs = Math.max(account.pausedUntilMs - nowMs, bucket?.waitMs ?? 0);
    if (waitMs > 0) this.alarm.within(Math.ceil(waitMs));
    const free = this.freeInFlight();
    // -Infinity means that some shard's usage is unknown, and not that the cap is reached.
    if (free <= 0 && free > -Infinity) this.capReachedAtMs = nowMs;
    if (waitMs > 0 || free <= 0) return false;
    const { elsewhere, room } = this.roomOf(account, nowMs);
    if (room <= 0) return false;
    const count = Math.min(free, room, this.shareOf(account), bucket?.count ?? Infinity, LIMITS.pullMessages);
    bucket?.take(count);
    this.noteOvertaking(account, count, nowMs);
    this.call(account, count, elsewhere);
    return true;
  }

  /** While another shard has more urgent messages, this shard's permit is no larger than the fair share that is owed. */
  private shareOf({ priority }: Account): number {
    const isOvertaken = [...this.accounts.values()].some((other) => other.priority > priority);
    return (isOvertaken && this.fairShare.owed) || Infinity;
  }

  private noteOvertaking({ priority }: Account, count: number, nowMs: number): void {
    const others = [...this.accounts.values()].filter((other) => other.isWaiting && other.priority !== priority);
    if (others.length === 0) this.fairShare.reset();
    else if (others.some((other) => other.priority > priority)) this.fairShare.paid(count);
    else this.fairShare.overtook(count, nowMs);
  }

  private freeInFlight(): number {
    const { settings, definition } = this.open.group;
    if (!settings.maxInFlight) return Infinity;
    let free = settings.maxInFlight;
    for (const account of this.accounts.values()) free -= account.inFlightMax(definition.version);
    return free;
  }

  /** A member's handlers serve all shards. If each shard filled them, the rest would wait there and start in a burst. */
  private roomOf(account: Account, nowMs: number): { elsewhere: MemberLoad[]; room: number } {
    const { members } = account.usage;
    const loads = new Map(members.map(({ id }) => [id, create(MemberLoadSchema, { id })]));
    let promised = 0;
    for (const other of this.accounts.values()) {
      const isSilent = other.granted !== undefined && nowMs - other.calledAtMs > REMIND_MS;
      if (other === account || isSilent) continue;
      promised += other.granted ?? 0;
      for (const { id, heads, prefetch } of other.usage.members) {
        const load = loads.get(id);
        if (!load) continue;
        load.heads += heads;
        load.prefetch += prefetch;
      }
    }
    const room = members.reduce((sum, { id, room }) => sum + Math.max(0, room - handlersFor(loads.get(id))), 0);
    return { elsewhere: [...loads.values()].filter(({ heads }) => heads > 0), room: room - promised };
  }

  private call(account: Account, count: number, elsewhere: MemberLoad[]): void {
    const { deps, open } = this;
    const { version } = open.group.definition;
    account.granted = count;
    account.calledAtMs = deps.clock.monotonicMs();
    const request = { group: open.group.settings.name, stamp: nextStamp(deps), count, elsewhere, version };
    callShard(deps, open, account.shard, Flow.method.grantPermit, request, (response): void => {
      account.granted = undefined;
      if (response) this.answered(account, count, version, response);
      else account.fail(count, version, deps.clock.monotonicMs());
      this.serve();
    });
  }

  private answered(account: Account, count: number, version: number, { used, usage }: GrantPermitResponse): void {
    account.learn(usage!);
    account.version = version;
    account.lost = 0;
    account.failing = undefined;
    if (count === 0) return;
    this.bucket?.giveBack(count - used);
    account.unusedPermits = used > 0 || !account.isWaiting ? 0 : account.unusedPermits + 1;
    const excess = account.unusedPermits - UNUSED_PERMITS_FREE;
    if (excess > 0) account.pausedUntilMs = account.calledAtMs + Math.min(2 ** excess, REMIND_MS);
    if (used === 0) return;
    this.accounts.delete(account.shard);
    this.accounts.set(account.shard, account);
  }
}
