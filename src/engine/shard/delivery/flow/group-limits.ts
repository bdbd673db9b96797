/** A shard's gates and limiters. Each is made on first use, so a group that has never had a limit has neither. */
import { Limit } from "../../../../../gen/gantry/v1/group_pb.js";
import type { GroupState } from "../../../state/groups/groups.js";
import type { OpenGroup } from "../../definitions.js";
import type { FlowDeps } from "./flow-calls.js";
import { Gate } from "./gate.js";
import { Limiter } from "./limiter.js";

/** The last leader's leases have ended with it, but their handlers have not. They get this long before others start. */
const FAILOVER_GRACE_MS = 1000;

export class GroupLimits {
  private readonly gates: WeakMap<GroupState, Gate> = new WeakMap();
  private readonly limiters: WeakMap<GroupState, Limiter> = new WeakMap();
  /** The groups that had a cap under the last leader. */
  private readonly inherited: WeakSet<GroupState>;
  private readonly graceEndMs: number;

  constructor(private readonly deps: FlowDeps) {
    this.inherited = new WeakSet([...deps.state.groups.byId.values()].filter(({ settings }) => settings.maxInFlight));
    this.graceEndMs = deps.clock.monotonicMs() + FAILOVER_GRACE_MS;
  }

  gateOf(open: OpenGroup): Gate {
    const { group } = open;
    let gate = this.gates.get(group);
    if (!gate)
      this.gates.set(group, (gate = new Gate(this.deps, open, this.inherited.has(group) ? this.graceEndMs : 0)));
    return gate;
  }

  limiterOf(open: OpenGroup): Limiter {
    let limiter = this.limiters.get(open.group);
    if (!limiter) this.limiters.set(open.group, (limiter = new Limiter(this.deps, open)));
    return limiter;
  }

  /** Only the shard that runs the group's limiter knows. */
  reached(group: GroupState): Limit {
    return this.limiters.get(group)?.reached ?? Limit.UNSPECIFIED;
  }
}
