/** What is wrong with the name servers, brokers and shards now. */
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import type { Finding } from "../../../../gen/gantry/v1/diagnosis_pb.js";
import { ShardCondition } from "../../../../gen/gantry/v1/name_server_pb.js";
import { counted } from "../../../common/util/count-text.js";
import { clusterRisks, plural } from "../cluster/cluster-risks.js";
import type { ClusterView } from "../cluster/cluster-view.js";
import { drainProgress } from "../cluster/drain-progress.js";
import { finding, worstFirst } from "./findings.js";

/** The other kinds of risk say what a future failure would do. */
const PRESENT_RISKS = ["shard-down", "disk-full", "damage"] as const;

function* shardFindings(view: ClusterView): Generator<Finding> {
  const explained = new Set<number>();
  for (const { kind, text, shards } of clusterRisks(view, [], 0)) {
    const present = PRESENT_RISKS.find((one) => one === kind);
    if (present) yield finding(present, text);
    if (kind === "shard-down") for (const id of shards) explained.add(id);
  }
  const idsIn = (condition: ShardCondition): number[] =>
    view.shards.filter((shard: ShardRecord) => view.conditionOf(shard) === condition).map(({ id }) => id);
  const down = idsIn(ShardCondition.UNAVAILABLE).filter((id) => !explained.has(id));
  if (down.length > 0) {
    const text = `${plural("Shard", down)}: down, with no leader that can take messages.`;
    yield finding(
      "shard-down",
      text,
      "Another in-sync replica takes over if there is one. Start the brokers that are down.",
    );
  }
  const degraded = idsIn(ShardCondition.DEGRADED).length;
  if (degraded > 0) yield finding("out-of-sync", `A replica is out of sync in ${counted(degraded, "shard")}.`);
}

function coreFinding(name: string, view: ClusterView): Finding[] {
  const shards = view.allReports().flatMap(({ broker, coreBusy, shard }) => (broker === name && coreBusy ? shard : []));
  if (shards.length === 0) return [];
  const text = `Broker ${name} is limited by its core: the one that runs ${plural("shard", shards)} has no time to spare.`;
  const advice = "Start it with more --cores, or add a broker. Then spread busy topics with gantry topic rebalance.";
  return [finding("core-limited", text, advice)];
}

export function clusterFindings(view: ClusterView): Finding[] {
  if (view.isStale) {
    const advice =
      "Until it is back, no broker can fail over, and no topic or group can be changed. " +
      "If it runs, read its log: it may be cut off from this node or from etcd, or have lost its metadata.";
    return [finding("name-server-down", "The name server is down; this may be out of date.", advice)];
  }
  if (view.brokers.size === 0)
    return [finding("no-brokers", "No broker has joined yet.", "Start one with gantry broker.")];
  const findings: Finding[] = [];
  for (const { name, live, draining } of view.brokers.values()) {
    if (!live)
      findings.push(finding("broker-down", `Broker ${name} is down.`, "Start it again, and it catches up by itself."));
    const obstacle = draining && drainProgress(name, view).obstacle;
    if (obstacle) findings.push(finding("drain-stuck", `Broker ${name} cannot finish draining.`, obstacle));
    findings.push(...coreFinding(name, view));
  }
  return [...findings, ...shardFindings(view)].sort(worstFirst);
}
