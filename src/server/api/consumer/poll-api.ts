import { type Group, Mode } from "../../../../gen/gantry/v1/group_pb.js";
import type { ReceivedMessage } from "../../../../gen/gantry/v1/message_pb.js";
import type { GantryError } from "../../../common/model/errors.js";
import { newPullId, randomId } from "../../../common/model/ids.js";
import { LIMITS } from "../../../common/model/limits.js";
import { checkName } from "../../../common/model/names.js";
import type { GroupRef } from "../../../common/model/shard-api.js";
import { PolledMember, type PollRequest } from "../../../cluster/routing/polled-member.js";
import type { Principal } from "../access/access.js";
import { checkRange } from "../checks.js";
import type { ApiContext } from "../context.js";
import { ensureGroup } from "../admin/ensure-group.js";
import { checkGroup, checkSubscription } from "../admin/group-settings.js";
import { ownerOf } from "../access/ownership.js";
import { publishGroup } from "../publish.js";

export interface PollingOptions {
  /** Its topic, name and filter, which an existing group must match, and the settings for a new one. */
  readonly group: Group;
  /** The name shown to operators. In a broadcast group it is not used: the member starts at the latest message. */
  readonly member: string;
  /** Fail rather than create the group. */
  readonly mustExist?: boolean;
  /**
   * Set for a member that fetches its messages by offset, under this id. Its polls get only retries, whose leases last
   * as long as the group allows. Such a member joins at once, and stays until it leaves or `refused` is called.
   */
  readonly byOffset?: { readonly id: string; refused(error: GantryError): void };
}

/** A member that outlives its calls. Its leases are settled like any others, and last until it leaves. */
export interface Poller extends Pick<PolledMember, "isIdle" | "release" | "leave"> {
  /** The group's current settings. */
  settings(): Group;
  poll(principal: Principal, request: PollRequest): Promise<ReceivedMessage[]>;
}

/** Group membership for fronts whose clients ask for one batch at a time. */
export class PollApi {
  constructor(private readonly context: ApiContext) {}

  /** Creates the group if it is new. */
  async join(principal: Principal, options: PollingOptions): Promise<Poller> {
    const { access, resolver, shards, clock } = this.context;
    const resource = { topic: options.group.topic, group: options.group.name };
    access.check(principal, "consume", resource);
    const asked = checkGroup(options.group);
    checkName("member", options.member);
    if (options.mustExist) resolver.group(asked.topic, asked.name);
    const ensured = await ensureGroup(this.context, principal, asked);
    if (ensured.created) await publishGroup(this.context, ensured);
    checkSubscription(ensured.group.settings!, asked);

    const group = (): GroupRef => resolver.group(asked.topic, asked.name);
    const name = ensured.group.settings!.mode === Mode.BROADCAST ? "" : options.member;
    const { byOffset } = options;
    const retriesOnly = byOffset !== undefined;
    const joining = {
      name,
      concurrency: 0,
      keepsSequence: false,
      retriesExpiredAtOnce: true,
      retriesOnly,
      renewsLeases: retriesOnly,
    };
    const newMember = (): PolledMember =>
      new PolledMember(
        { shards, clock, group },
        { ...joining, id: newPullId(byOffset?.id ?? randomId()), owner: ownerOf(access, principal) },
      );
    let member = newMember();
    /** One watch for each credential that has polled. Leases last between polls, so a revocation must end them then too. */
    const watches = new Map<string | undefined, () => void>();
    let hasLeft = false;
    const leave = (reason: "lost" | "stopped"): void => {
      for (const unwatch of watches.values()) unwatch();
      watches.clear();
      member.leave(reason);
    };
    // Waiting polls come back empty, and the next is refused unless its caller has the right.
    const revoked = (error: GantryError): void => {
      leave("stopped");
      member = newMember();
      byOffset?.refused(error);
    };
    const watch = (caller: Principal): void => {
      if (!hasLeft && !watches.has(caller.credential))
        watches.set(caller.credential, access.watch(caller, revoked, { right: "consume", resource }));
    };
    if (byOffset) {
      member.stayJoined(byOffset.refused);
      watch(principal);
    }
    return {
      get isIdle(): boolean {
        return member.isIdle;
      },
      settings: (): Group => group().group.settings!,
      async poll(caller: Principal, request: PollRequest): Promise<ReceivedMessage[]> {
        access.check(caller, "consume", resource);
        checkRange("max_messages", request.maxMessages, 1, LIMITS.pullMessages);
        checkRange("lease_ms", request.leaseMs, 1, LIMITS.leaseMs);
        watch(caller);
        return member.poll(request);
      },
      release: (leases: readonly string[]): void => member.release(leases),
      leave(reason: "lost" | "stopped"): void {
        hasLeft = true;
        leave(reason);
      },
    };
  }

  /** A group's settings, for one of its members. */
  settings(principal: Principal, topic: string, group: string): Group {
    this.context.access.check(principal, "consume", { topic, group });
    return this.context.resolver.group(topic, group).group.settings!;
  }
}
