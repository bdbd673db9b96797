import type { Clock } from "../model/clock.js";
import type { Logger } from "../model/logger.js";
import type { Network } from "../model/network.js";
import type { NameServer } from "../nameserver/name-server.js";
import type { ReplicaName } from "../replication/copy-state.js";
import type { Throttle } from "../replication/throttle.js";
import type { ShardReplica } from "../shard/shard-copy.js";
import type { Disk } from "../storage/disk.js";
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
