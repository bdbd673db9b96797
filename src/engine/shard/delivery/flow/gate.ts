/**
 * One shard's end of a limited group. It tells the limiter what the group's members hold and wait for here, and passes
 * the limiter's permits on to the group's dispatchers. No permit outlives the call that brought it, so the usage in that
 * call's answer is an upper bound until the next permit.
 */
import { create } from "@bufbuild/protobuf";
import {
  Flow,
  type GrantPermitRequest,
  type Stamp,
  type Usage,
  UsageSchema,
} from "../../../../../gen/gantry/peer/v1/flow_pb.js";
import { Alarm } from "../../background.js";
import type { OpenGroup } from "../../definitions.js";
import type { Member } from "../dispatch/members/member.js";
import { isLimited, Permit } from "../dispatch/members/permit.js";
import { awaitedPriority, callShard, type FlowDeps, isNewer, nextStamp, REMIND_MS } from "./flow-calls.js";

/** A permit that has had no turn by then goes back, for the other shards. */
const PERMIT_MS_MAX = 250;

/** A shard that has committed nothing for this long may have a new leader, whose leases the limiter counts instead. */
const COMMIT_WAIT_MS_MAX = 1000;

export interface Holder extends Pick<Member, "awaitsPermit" | "describeLoad"> {
  readonly leases: { readonly size: number };
}

/** A dispatcher, of which a broadcast group has one for each member, or the fetches of members that commit offsets. */
export interface Spender {
  readonly view: { readonly members: readonly Holder[] };
  wake(): void;
}

interface Grant {
  readonly permit: Permit;
  /** The version of the group that the permit was made for. */
  readonly version: number;
  /** Each has the permit for one turn. The first has it now. */
  readonly spenders: Spender[];
  end(): void;
}

function awaitsPermit({ view }: Spender): boolean {
  return view.members.some((member) => member.awaitsPermit);
}

export class Gate {
  /** In the order of their turns. A spender that has had a permit moves to the end. */
  private readonly spenders: Set<Spender> = new Set();
  private readonly reminder: Alarm;
  private grant: Grant | undefined;
  private limiterStamp: Stamp | undefined;
  /** Sums up the usage that the limiter was last told of. */
  private told: string = "";
  private isReporting: boolean = false;
  private awaitsCommitSinceMs: number | undefined;

  /** Until `unsureUntilMs`, handlers may still be working on messages from the shard's last leader. */
  constructor(
    private readonly deps: FlowDeps,
    private readonly open: OpenGroup,
    private readonly unsureUntilMs: number,
  ) {
    this.reminder = new Alarm(deps, (): void => {
      if (![...this.spenders].some(awaitsPermit)) return;
      this.told = "";
      this.report();
    });
  }

  /** Call it again when the group changes, so that the limiter hears of that after the spender's next turn. */
  add(spender: Spender): void {
    this.spenders.add(spender);
    this.told = "";
  }

  remove(spender: Spender): void {
    this.spenders.delete(spender);
    this.finished(spender);
  }

  permitOf(spender: Spender): Permit | undefined {
    const { grant } = this;
    const isValid = grant?.spenders[0] === spender && grant.version === this.open.group.definition.version;
    return isValid ? grant.permit : undefined;
  }

  /** A dispatcher has leased all that it could. */
  finished(spender: Spender): void {
    const { grant } = this;
    if (!grant) return this.report();
    if (grant.spenders[0] !== spender) return;
    if (this.spenders.delete(spender)) this.spenders.add(spender);
    do grant.spenders.shift();
    while (grant.spenders.length > 0 && !this.spenders.has(grant.spenders[0]!));
    if (grant.permit.left > 0 && grant.spenders.length > 0) grant.spenders[0]!.wake();
    else grant.end();
  }

  spend({ stamp, count, elsewhere, version }: GrantPermitRequest): Promise<{ used: number; usage: Usage }> {
    // The permit comes from a limiter that has been replaced, or that has given up on this call.
    if (!isNewer(stamp!, this.limiterStamp)) return Promise.resolve({ used: 0, usage: this.usage() });
    this.limiterStamp = stamp;
    this.grant?.end();
    const permit = new Permit(this.open.group.settings, count, new Map(elsewhere.map((load) => [load.id, load])));
    const spenders = count > 0 && this.isCommitting() ? [...this.spenders].filter(awaitsPermit) : [];
    return new Promise((resolve): void => {
      const end = (): void => {
        timer.cancel();
        this.grant = undefined;
        const usage = this.usage();
        this.noteTold(usage);
        resolve({ used: count - permit.left, usage });
      };
      // Not a background timer, because the call must be answered even if the shard stops.
      const timer = this.deps.clock.after(PERMIT_MS_MAX, end);
      this.grant = { permit, version, spenders, end };
      if (spenders.length > 0) spenders[0]!.wake();
      else end();
    });
  }

  private isCommitting(): boolean {
    const { journal, clock } = this.deps;
    const nowMs = clock.monotonicMs();
    if (this.awaitsCommitSinceMs !== undefined) return nowMs - this.awaitsCommitSinceMs < COMMIT_WAIT_MS_MAX;
    this.awaitsCommitSinceMs = nowMs;
    const done = (): void => void (this.awaitsCommitSinceMs = undefined);
    journal.committed().then(done, done);
    return true;
  }

  private usage(): Usage {
    const { state, clock, journal } = this.deps;
    const usage = create(UsageSchema, { shard: state.shard, stamp: nextStamp(this.deps) });
    for (const { view } of this.spenders) {
      for (const member of view.members) {
        usage.inFlight += member.leases.size;
        if (member.leases.size > 0 || member.awaitsPermit) usage.members.push(member.describeLoad());
      }
    }
    // Leases end with their leader, but the handlers go on. So the true number is unknown around a failover.
    if (journal.stopped || clock.monotonicMs() < this.unsureUntilMs) usage.inFlight = Infinity;
    return usage;
  }

  /** Remembers what the limiter is being told. False if it was told the same before. */
  private noteTold({ inFlight, members }: Usage): boolean {
    const { told } = this;
    const waiting = members.filter(({ room }) => room > 0).length;
    this.told = `${inFlight} ${members.reduce((sum, { heads }) => sum + heads, 0)} ${waiting} ${awaitedPriority(members)}`;
    if (waiting > 0) this.reminder.within(REMIND_MS);
    return this.told !== told;
  }

  private report(): void {
    const { topic, group } = this.open;
    if (this.isReporting || this.deps.journal.stopped || !isLimited(group.settings)) return;
    const usage = this.usage();
    if (!this.noteTold(usage)) return;
    this.isReporting = true;
    const request = { group: group.settings.name, usage };
    callShard(this.deps, this.open, topic.definition.queueShards[0]!, Flow.method.reportUsage, request, (): void => {
      this.isReporting = false;
      this.report();
    });
  }
}
