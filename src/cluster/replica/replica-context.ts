import type { Network } from "../../common/model/cluster/network.js";
import type { FindShard, SendToShard } from "../../common/model/shard-api.js";
import type { Clock } from "../../common/util/clock.js";
import type { Logger } from "../../common/util/logger.js";
import type { Disk } from "../../engine/log/disk/disk.js";
import type { FailureTotals } from "../../engine/state/groups/failure-memory.js";
import type { DeliveryBudget } from "../../engine/shard/reader/delivery-budget.js";
import type { ShardEngine } from "../../engine/shard/shard-engine.js";
import type { NameServer } from "../nameserver/name-server.js";
import type { Throttle } from "./leader/throttle.js";
import type { ReplicaName } from "./peer-checks.js";

/** What a broker gives to one of its replicas. */
export interface ReplicaContext {
  readonly name: ReplicaName;
  readonly directory: string;
  readonly nameServer: Pick<
    NameServer,
    | "shard"
    | "broker"
    | "reports"
    | "takeEpoch"
    | "setInSync"
    | "changes"
    | "allowsFormat"
    | "assignment"
    | "watchDefinitions"
    | "confirmDrop"
    | "deleteTopic"
    | "deleteGroup"
  >;
  readonly network: Network;
  readonly disk: Disk;
  readonly clock: Clock;
  readonly logger: Logger;
  readonly segmentBytes: number;
  /** The open replicas of this broker. */
  readonly neighbours: () => readonly ShardEngine[];
  readonly budget: DeliveryBudget;
  /** What failed messages take in all of the broker's replicas. */
  readonly failureTotals?: FailureTotals;
  readonly throttle: Throttle;
  readonly findShard?: FindShard;
  readonly sendTo?: SendToShard;
  /** The broker is about to stop. */
  isLeaving(): boolean;
  /** Tells the broker that the replica has started or stopped serving. */
  changed(): void;
}
