import type { Finding } from "./types-diagnosis.js";
import type { CallOptions } from "../messages/types.js";

/** What is left to do before a broker holds nothing. */
export interface DrainProgress {
  /** The shards that it leads. */
  leaders: number;
  /** The replicas that it holds or has yet to delete. At 0 it is drained. */
  copies: number;
  /** Roughly what other brokers have yet to replicate. */
  bytes: number;
  /** Why the drain cannot finish now, and what to do about it. */
  obstacle: string | undefined;
}

/** How a cluster moves its replicas and leaders. 0 means no limit, or never. */
export interface ClusterSettings {
  /** How fast each broker feeds replicas that are catching up, beyond what is being sent to it. Default 64 MiB. */
  copyBytesPerSecond: number;
  /** How long a broker is down before its replicas are made again on others. Default 10 minutes. */
  replaceAfterMs: number;
  /** How long a broker is up before it is given its share of leaders and replicas. Default 10 seconds. */
  rebalanceAfterMs: number;
}

/** What forcing a leader gives up. */
export interface ForcedLeader {
  shard: number;
  /** The broker that leads, or in a preview would lead. */
  broker: string;
  /** The shard's epoch. Forcing moves it past any that the name server may have forgotten. */
  epoch: number;
  /** The in-sync replicas that are given up. */
  lostCopies: string[];
  /** When the newest message that the broker has was stored, if it has any. Later ones are lost. */
  newestKeptAt: Date | undefined;
  /** The first 100 topics with queues on the shard. */
  topics: string[];
  topicCount: number;
}

/** Every broker and shard. Brokers are given by name. */
export interface ClusterDescription {
  brokers: {
    name: string;
    address: string;
    live: boolean;
    zone: string | undefined;
    /** Set while it is draining or drained. */
    drain: DrainProgress | undefined;
    /** The newest version of the protocol between nodes that it speaks. */
    protocol: number;
  }[];
  /** The running name servers that share etcd. Empty with one that keeps a file. */
  nameServers: { address: string; active: boolean; protocol: number }[];
  shards: {
    id: number;
    leader: string | undefined;
    /** Every broker that holds a replica, the leader too. */
    replicas: string[];
    /** The replicas that hold every acknowledged message. */
    inSync: string[];
    /** Rises each time the shard gets a new leader. */
    epoch: number;
    /** Rises with every change to the shard's leader, epoch or replicas. */
    version: number;
    /** It holds topics with `single` routing, and has one replica on purpose. */
    single: boolean;
    /** How far each follower is behind the leader, where that is known. */
    lagBytes: Record<string, number>;
    /** `"degraded"` serves with a replica missing. It is `"unknown"` while the name server is down. */
    condition: "ok" | "degraded" | "single" | "unavailable" | "unknown";
  }[];
  /** The node that answered has lost the name server, so all of this is what it last heard. */
  stale: boolean;
  /** What is wrong with the name servers, brokers and shards now, worst first. */
  findings: Finding[];
  /** What the cluster would not survive, or already suffers from. The most serious come first. */
  risks: {
    /** Stable, such as `shard-down`, `two-copies` or `one-name-server`. */
    kind: string;
    /** What would happen and what to do, in plain words. */
    text: string;
    shards: number[];
  }[];
  settings: ClusterSettings;
  /** What the cluster stores. It rises by itself once every node's `protocol` has, and never falls. */
  formatVersion: number;
}

/** Shows and changes the cluster. */
export interface ClusterAdmin {
  /** Every broker and shard, and what the cluster would not survive. */
  describeCluster(options?: CallOptions): Promise<ClusterDescription>;
  /** Begins to move a broker's leaders and replicas away. `describeCluster` shows the progress. */
  drainBroker(name: string, options?: CallOptions): Promise<void>;
  /** Lets a draining, drained or removed broker take leaders and replicas again. */
  undrainBroker(name: string, options?: CallOptions): Promise<void>;
  /** Takes a drained broker out of the cluster. For any other: `CLUSTER_CONFLICT`. */
  removeBroker(name: string, options?: CallOptions): Promise<void>;
  /** Says what `forceLeader` would give up. `CLUSTER_CONFLICT` if the shard still has an in-sync replica. */
  previewForcedLeader(query: { shard: number; broker?: string }, options?: CallOptions): Promise<ForcedLeader>;
  /** Gives a leader to a shard whose in-sync replicas are all lost, as previewed. Acknowledged messages may be lost. */
  forceLeader(preview: Pick<ForcedLeader, "shard" | "broker" | "epoch">, options?: CallOptions): Promise<ForcedLeader>;
  /** Changes the settings given, and returns all of them. */
  configureCluster(settings: Partial<ClusterSettings>, options?: CallOptions): Promise<ClusterSettings>;
}
