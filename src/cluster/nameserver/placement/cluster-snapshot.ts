import { type CopyReport, Fitness } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { TICK_MS } from "../../../common/model/cluster-timing.js";
import type { Catalog } from "../store/catalog.js";
import { settingsOf } from "../metadata/cluster-settings.js";

/** What the name server has seen lately. */
export interface BrokerLiveness {
  isLive(broker: string): boolean;
  /** How long the broker has been up, or down. */
  steadyTicks(broker: string): number;
  report(broker: string, shard: number): CopyReport | undefined;
  /** How long the shard's leader has been connected without serving it. */
  idleTicks(shard: number): number;
  /** Its record has been compared with what its copies know. */
  isChecked(shard: number): boolean;
}

/** One broker, as placement sees it. */
export interface Host {
  readonly name: string;
  /** Brokers that name no zone count as one zone each. */
  readonly zone: string;
  readonly live: boolean;
  readonly draining: boolean;
  /** Its copies should be elsewhere: it is draining, or has been down for too long. */
  readonly unwanted: boolean;
  /** It has been up long enough to be given its share. */
  readonly settled: boolean;
  /** Its disk has no room for sends. */
  full: boolean;
  /** Of replicated shards, as they will be once the handovers under way are done. */
  leads: number;
  copies: number;
}

/** The cluster for one round of decisions. Each decision is counted at once, so that the next goes elsewhere. */
export class ClusterSnapshot {
  readonly seen: BrokerLiveness;
  /** The brokers that may be given a copy. */
  readonly takers: readonly Host[];
  private readonly hosts: Map<string, Host> = new Map();
  private readonly copiesWanted: number;

  constructor(catalog: Catalog, seen: BrokerLiveness, replicas: number) {
    const { replaceAfterMs, rebalanceAfterMs } = settingsOf(catalog.cluster);
    this.seen = seen;
    for (const { name, zone, draining } of catalog.brokers.values()) {
      const live = seen.isLive(name);
      const hasLasted = (ms: number): boolean => ms > 0 && seen.steadyTicks(name) * TICK_MS >= ms;
      const unwanted = draining || (!live && hasLasted(replaceAfterMs));
      const settled = live && !draining && hasLasted(rebalanceAfterMs);
      this.hosts.set(name, {
        name,
        zone: zone || `\0${name}`,
        live,
        draining,
        unwanted,
        settled,
        full: false,
        leads: 0,
        copies: 0,
      });
    }
    const hosts = [...this.hosts.values()];
    this.takers = hosts.filter(({ live, draining }: Host): boolean => live && !draining);
    this.copiesWanted = Math.min(replicas, hosts.filter(({ draining }: Host): boolean => !draining).length);
    for (const shard of catalog.shards.values()) {
      this.count(shard, 1);
      for (const name of shard.replicas) this.host(name).full ||= seen.report(name, shard.id)?.diskFull ?? false;
    }
  }

  /** A broker that has no record yet is left as it is. */
  host(name: string): Host {
    const nothing = { live: false, draining: false, unwanted: false, settled: false, full: false, leads: 0, copies: 0 };
    return this.hosts.get(name) ?? { name, zone: `\0${name}`, ...nothing };
  }

  /** How many copies the shard should have. */
  wanted({ single }: ShardRecord): number {
    return single ? 1 : Math.max(1, this.copiesWanted);
  }

  /** The copy has all that is committed, and will be there for a while. */
  isSound({ id, inSync }: ShardRecord, broker: string): boolean {
    const report = this.seen.report(broker, id);
    return inSync.includes(broker) && report !== undefined && report.fitness !== Fitness.UNSPECIFIED && !report.leaving;
  }

  serves({ id, leader, epoch }: ShardRecord): boolean {
    const report = this.seen.report(leader, id);
    return report !== undefined && report.serving && report.epoch === epoch;
  }

  decided(before: ShardRecord, after: ShardRecord): void {
    this.count(before, -1);
    this.count(after, 1);
  }

  private count({ single, leader, successor, replicas }: ShardRecord, step: number): void {
    if (single) return;
    this.host(successor || leader).leads += step;
    for (const name of replicas) this.host(name).copies += step;
  }
}
