import type { CopyReport } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { BrokerRecord, ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { ShardCondition } from "../../../../gen/gantry/v1/name_server_pb.js";
import { quote } from "../../../common/model/errors.js";
import { isOrphaned } from "../../../cluster/nameserver/placement/forced-leader.js";
import type { Directory } from "../context.js";

const LISTED_MAX = 10;

/** "a", "a and b", "a, b and c", or the first few and how many more. */
export function listed(items: readonly (string | number)[]): string {
  const words = items.slice(0, LISTED_MAX).map((item) => (typeof item === "string" ? quote(item) : String(item)));
  const last = items.length > LISTED_MAX ? `${items.length - LISTED_MAX} more` : words.pop();
  return words.length > 0 ? `${words.join(", ")} and ${last}` : (last ?? "");
}

/** The records of a cluster, with what its brokers last reported about their replicas. */
export class ClusterView {
  readonly brokers: ReadonlyMap<string, BrokerRecord>;
  private readonly reports: Map<number, CopyReport[]> = new Map();

  constructor(
    brokers: readonly BrokerRecord[],
    readonly shards: readonly ShardRecord[],
    reports: readonly CopyReport[],
    /** The records are what this node last heard from a name server that it has lost. */
    readonly isStale: boolean = false,
  ) {
    this.brokers = new Map(brokers.map((broker: BrokerRecord) => [broker.name, broker]));
    for (const report of reports) this.reports.set(report.shard, [...(this.reports.get(report.shard) ?? []), report]);
  }

  readonly isLive: (broker: string) => boolean = (broker: string): boolean => this.brokers.get(broker)?.live ?? false;

  /** The report of the shard's leader in the current epoch. */
  leaderReport({ id, leader, epoch }: ShardRecord): CopyReport | undefined {
    return this.reports.get(id)?.find((report: CopyReport) => report.broker === leader && report.epoch === epoch);
  }

  allReports(): CopyReport[] {
    return [...this.reports.values()].flat();
  }

  liveReplicas({ inSync }: ShardRecord): string[] {
    return inSync.filter(this.isLive);
  }

  conditionOf(shard: ShardRecord): ShardCondition {
    if (this.isStale) return ShardCondition.UNKNOWN;
    const live = this.liveReplicas(shard).length;
    if (this.isOrphaned(shard) || !this.isLive(shard.leader) || live < Math.min(2, shard.inSync.length))
      return ShardCondition.UNAVAILABLE;
    if (shard.single) return ShardCondition.SINGLE;
    return live < shard.replicas.length ? ShardCondition.DEGRADED : ShardCondition.OK;
  }

  isOrphaned(shard: ShardRecord): boolean {
    return isOrphaned(shard, this.isLive, this.reports.get(shard.id) ?? []);
  }
}

export async function viewCluster(directory: Directory): Promise<ClusterView> {
  const reports = await directory.reports();
  return new ClusterView(directory.brokers(), directory.shards(), reports, directory.isStale());
}
