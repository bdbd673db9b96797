import type { PullResponse } from "../../../gen/gantry/v1/consumer_pb.js";
import { type Group, Order } from "../../../gen/gantry/v1/group_pb.js";
import type { GantryError } from "../../common/model/errors.js";
import { parseLease, shardOfMemberHandle } from "../../common/model/ids.js";
import { DEFAULTS } from "../../common/model/limits.js";
import type { LeasedSlice } from "../../common/model/shard-api.js";
import type { Channel } from "../../common/rpc/client/channel.js";
import type { Subscription } from "../connection/shard-streams.js";
import { splitPullResponse } from "../messages/pull-response.js";
import type { LeaseKeeper } from "./lease-keeper.js";
import { leasedRuns, leaseLost, type LeaseTerms, type ReplySender, type ShardMember } from "./leased-run.js";
import { Settler, type SettlerListener } from "./settling/settler.js";
import { TransitRenewal } from "./settling/transit-renewal.js";

export interface PullListener extends SettlerListener {
  readonly leases: LeaseKeeper;
  readonly replies: ReplySender;
  readonly hasManyTopics: boolean;
  /** The most messages that one stream may have unsettled. */
  readonly prefetch: number;
  /** `atMs` is the broker's time in the stream's first response, and otherwise 0. */
  joined(pull: Pull, group: Group, terms: LeaseTerms, atMs: number): void;
  received(): void;
  ended(pull: Pull): void;
}

/** One Pull stream: turns its responses into leased runs. */
export class Pull implements Subscription {
  readonly settler: Settler;
  private readonly members: Map<string, ShardMember> = new Map();
  private readonly transit: TransitRenewal;
  private readonly terms: LeaseTerms = { ackTimeoutMs: DEFAULTS.ackTimeoutMs, maxLeaseMs: DEFAULTS.maxLeaseMs };
  private order: Order = Order.KEY;

  constructor(
    channel: Channel,
    readonly request: Buffer,
    private readonly listener: PullListener,
    { topic, group }: { topic: string; group: string },
  ) {
    this.settler = new Settler(channel, listener, listener.prefetch, { topic, group, address: channel.address });
    this.transit = new TransitRenewal(this.settler);
  }

  message(bytes: Buffer): void {
    if (bytes.length === 0) this.transit.heartbeat();
    const { member: handle, slices, rest } = splitPullResponse(bytes);
    if (rest) this.takeNotices(rest);
    if (slices.length > 0) this.takeRuns(handle, slices);
  }

  takeRuns(handle: string, slices: readonly LeasedSlice[]): void {
    const member = this.memberOf(handle);
    for (const run of leasedRuns(member, slices, this.order, performance.now())) this.listener.leases.admit(run);
    const { firstLease, count } = slices[slices.length - 1]!;
    this.transit.arrived(handle, firstLease + count);
    this.listener.received();
  }

  end(error: GantryError | undefined): void {
    const lost = leaseLost(error?.code === "CANCELLED" ? "the consumer closed" : "the stream from the broker ended");
    this.transit.close();
    this.settler.close();
    for (const member of this.members.values()) this.listener.leases.forget(member, lost);
    this.listener.ended(this);
  }

  /** Says that this member is leaving, so that it gets nothing new and is not taken to have crashed. */
  leave(): Promise<void> {
    return this.settler.leave([...this.members.keys()]);
  }

  takeNotices({ withdrawn, group, members, joinedAtMs, recall }: PullResponse): void {
    const { listener, terms } = this;
    for (const handle of members) this.memberOf(handle);
    if (group) {
      this.order = group.order;
      terms.ackTimeoutMs = Number(group.ackTimeoutMs ?? DEFAULTS.ackTimeoutMs);
      terms.maxLeaseMs = Math.max(terms.ackTimeoutMs, Number(group.maxLeaseMs ?? DEFAULTS.maxLeaseMs));
      this.transit.setTimeout(terms.ackTimeoutMs);
      listener.joined(this, group, terms, Number(joinedAtMs));
    }
    for (const { first, count } of withdrawn) {
      const start = parseLease(first);
      const member = start && this.members.get(start.member);
      if (member) listener.leases.withdraw(member, start.number, count);
    }
    if (recall) listener.leases.recall(performance.now());
  }

  private memberOf(handle: string): ShardMember {
    let member = this.members.get(handle);
    if (!member) {
      const { settler, terms } = this;
      const { topic } = settler.source;
      const { replies, hasManyTopics } = this.listener;
      const keyPrefix = hasManyTopics ? `${topic}/` : "";
      member = { handle, shard: shardOfMemberHandle(handle)!, topic, keyPrefix, terms, settler, replies };
      this.members.set(handle, member);
      this.transit.joined(handle);
    }
    return member;
  }
}
