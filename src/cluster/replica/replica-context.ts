import type { Clock } from "../../common/util/clock.js";
import type { Logger } from "../../common/util/logger.js";
import type { Network } from "../../common/model/network.js";
import type { NameServer } from "../nameserver/name-server.js";
import type { ReplicaName } from "./replica-state.js";
import type { Throttle } from "./leader/throttle.js";
import type { ShardReplica } from "../../engine/shard/shard-replica.js";
import type { Disk } from "../../engine/log/disk/disk.js";
import type { Assignments } from "./reconcile.js";

/** What one copy of a shard is given by its broker. */
export interface ReplicaContext {
  readonly name: ReplicaName;
  readonly directory: string;
  readonly nameServer: Assignments &
    Pick<NameServer, "shard" | "broker" | "takeEpoch" | "setInSync" | "watchDefinitions" | "changes" | "allowsFormat">;
  readonly network: Network;
  readonly disk: Disk;
  readonly clock: Clock;
  readonly logger: Logger;
  readonly segmentBytes: number;
  /** The open copies of this broker. */
  readonly neighbours: () => readonly ShardReplica[];
  readonly throttle: Throttle;
  /** Its broker is about to stop. */
  isLeaving(): boolean;
  /** It has begun or ceased to serve. */
  changed(): void;
}
