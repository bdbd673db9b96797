/** The cluster for one round of decisions. Each decision is counted at once, so that the next goes elsewhere. */
import { type CopyReport, Fitness } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { TICK_MS } from "../../../common/model/cluster/cluster-timing.js";
import type { Catalog } from "../store/catalog.js";
import { settingsOf } from "../metadata/cluster-settings.js";

/** What the name server knows of the brokers from their sessions. */
export interface BrokerLiveness {
  isLive(broker: string): boolean;
  /** How long the broker has been up, or down. */
  steadyTicks(broker: string): number;
  report(broker: string, shard: number): CopyReport | undefined;
  /** How long the shard's leader has been connected without serving it. */
  idleTicks(shard: number): number;
  /** Whether the shard's record has been compared with its replicas' reports. */
  isChecked(shard: number): boolean;
}

/** One broker, as placement sees it. */
export interface Host {
  readonly name: string;
  /** Brokers that name no zone count as one zone each. */
  readonly zone: string;
  readonly live: boolean;
  readonly draining: boolean;
  /** Its replicas should be elsewhere: it is draining, or has been down for too long. */
  readonly unwanted: boolean;
  /** The broker has been up long enough for rebalancing to give it replicas and leaders. */
  readonly stable: boolean;
  /** Its disk has no room for sends. */
  full: boolean;
  /** How many replicated shards it leads, counting handovers under way as done. */
  leads: number;
  replicas: number;
}

export class ClusterSnapshot {
  /** The brokers that may be given a replica. */
  readonly candidates: readonly Host[];
  private readonly hosts: Map<string, Host> = new Map();
  private readonly replicasWanted: number;

  constructor(
    catalog: Catalog,
    readonly liveness: BrokerLiveness,
    replicas: number,
  ) {
    const { replaceAfterMs, rebalanceAfterMs } = settingsOf(catalog.cluster);
    for (const { name, zone, draining } of catalog.brokers.values()) {
      const live = liveness.isLive(name);
      const hasLasted = (ms: number): boolean => ms > 0 && liveness.steadyTicks(name) * TICK_MS >= ms;
      const unwanted = draining || (!live && hasLasted(replaceAfterMs));
      const stable = live && !draining && hasLasted(rebalanceAfterMs);
      this.hosts.set(name, {
        name,
        zone: zone || `\0${name}`,
        live,
        draining,
        unwanted,
        stable,
        full: false,
        leads: 0,
        replicas: 0,
      });
    }
    const hosts = [...this.hosts.values()];
    this.candidates = hosts.filter(({ live, draining }: Host): boolean => live && !draining);
    this.replicasWanted = Math.min(replicas, hosts.filter(({ draining }: Host): boolean => !draining).length);
    for (const shard of catalog.shards.values()) {
      this.count(shard, 1);
      for (const name of shard.replicas) this.host(name).full ||= liveness.report(name, shard.id)?.diskFull ?? false;
    }
  }

  /** A broker that has no record yet is left as it is. */
  host(name: string): Host {
    const nothing = {
      live: false,
      draining: false,
      unwanted: false,
      stable: false,
      full: false,
      leads: 0,
      replicas: 0,
    };
    return this.hosts.get(name) ?? { name, zone: `\0${name}`, ...nothing };
  }

  /** How many replicas the shard should have. */
  wanted({ single }: ShardRecord): number {
    return single ? 1 : Math.max(1, this.replicasWanted);
  }

  /** Whether the replica is in sync and able to lead, and its broker is not shutting down. */
  isHealthy({ id, inSync }: ShardRecord, broker: string): boolean {
    const report = this.liveness.report(broker, id);
    return inSync.includes(broker) && report !== undefined && report.fitness !== Fitness.UNSPECIFIED && !report.leaving;
  }

  serves({ id, leader, epoch }: ShardRecord): boolean {
    const report = this.liveness.report(leader, id);
    return report !== undefined && report.serving && report.epoch === epoch;
  }

  decided(before: ShardRecord, after: ShardRecord): void {
    this.count(before, -1);
    this.count(after, 1);
  }

  private count({ single, leader, successor, replicas }: ShardRecord, step: number): void {
    if (single) return;
    this.host(successor || leader).leads += step;
    for (const name of replicas) this.host(name).replicas += step;
  }
}
