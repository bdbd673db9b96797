/** What a supervisor and its workers say to each other. Both are the same build, so it has no versions. */
import type { Socket } from "node:net";
import type { CopyReport } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { Identity } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import type { NameServerInfo } from "../../../cluster/nameserver/metadata/metadata.js";
import type { StoreChange, StoreEntry } from "../../../cluster/nameserver/store/store.js";
import type { HeldDefinitions } from "../../../engine/shard/shard-engine.js";
import type { Options } from "../../config/config-settings.js";
import type { MetricLines } from "../../http/exposition.js";

/** Public ports are named by their flags. This names the port that only a worker's siblings dial. */
export const PRIVATE_PORT = "private";

/** The loopback ports between a broker's processes. The supervisor binds them, so they outlive a worker. */
export interface PrivatePorts {
  readonly supervisor: string;
  readonly workers: readonly string[];
  /** Made at each start, and never stored. Every call on these ports must bring it. */
  readonly secret: string;
}

export interface WorkerSetup {
  readonly index: number;
  /** With the ports that were really bound. */
  readonly settings: Options & { data: string; autoCreateTopics: boolean };
  readonly identity: Identity;
  readonly ports: PrivatePorts;
  readonly folder: string;
}

/** What only the supervisor knows. */
export interface BrokerState {
  readonly serving: boolean;
  readonly isStale: boolean;
  readonly nameServers: readonly NameServerInfo[];
}

export interface WorkerCalls {
  /** Which worker has a shard. It comes before the metadata that gives the shard to the broker, and never changes. */
  assign(shard: number, worker: number): void;
  adopt(entries: StoreEntry[], revision: number): void;
  apply(writes: StoreChange["writes"], revision: number): void;
  update(state: BrokerState): void;
  /** Its answer shows that all earlier calls have been handled. */
  ping(): void;
  boot(setup: WorkerSetup): Promise<void>;
  openLoneShards(): Promise<HeldDefinitions>;
  start(): void;
  loneShardsServe(): Promise<void>;
  connect(port: string, socket: Socket | undefined): void;
  measure(): Promise<MetricLines>;
  stop(): Promise<void>;
}

export interface SupervisorCalls {
  /** Also the worker's heartbeat. */
  report(reports: CopyReport[], serving: boolean): void;
  swap(change: StoreChange): Promise<boolean>;
  /** Those of the whole cluster. */
  reports(): Promise<CopyReport[]>;
  measureProcesses(): Promise<MetricLines[]>;
}
