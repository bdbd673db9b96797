/** A survey as one caller may see it, with its totals and its findings. */
import { create } from "@bufbuild/protobuf";
import {
  type Finding,
  type GroupSummary,
  Severity,
  type TopicSummary,
  TopicSummarySchema,
  type Totals,
  TotalsSchema,
} from "../../../../gen/gantry/v1/diagnosis_pb.js";
import { counted } from "../../../common/util/count-text.js";
import type { Resource } from "../access/access.js";
import { plural } from "../cluster/cluster-risks.js";
import type { ClusterView } from "../cluster/cluster-view.js";
import { clusterFindings } from "./cluster-findings.js";
import { finding, needsAttention, worstFirst } from "./findings.js";
import type { Pacer } from "./pacer.js";
import type { Survey } from "./surveyor.js";

export interface Diagnosis {
  readonly timeMs: number;
  readonly severity: Severity;
  readonly summary: string;
  readonly findings: readonly Finding[];
  /** How many findings there are of each kind. */
  readonly kinds: ReadonlyMap<string, number>;
  readonly totals: Totals;
  readonly topics: readonly TopicSummary[];
  /** By topic and name. */
  readonly groups: readonly GroupSummary[];
  /** By severity and then by backlog. */
  readonly worstGroups: readonly GroupSummary[];
}

function describeBrokers({ brokers }: ClusterView): string {
  const up = [...brokers.values()].filter(({ live }) => live).length;
  if (up === 0 || up < brokers.size) return `${up} of ${counted(brokers.size, "broker")} ${up === 1 ? "is" : "are"} up`;
  return up === 1 ? "the broker is up" : `all ${up} brokers are up`;
}

function summaryOf(cluster: ClusterView, findings: readonly Finding[], groups: number, seesAll: boolean): string {
  if (cluster.isStale) return findings[0]!.text;
  const brokers = describeBrokers(cluster);
  if (findings.length === 0) {
    if (!seesAll) return `Healthy: ${brokers}, and no group that you may see is stuck.`;
    return `Healthy: ${brokers}${groups > 0 ? ", and no group is stuck" : ""}.`;
  }
  const needs = `${counted(findings.length, "thing")} ${findings.length === 1 ? "needs" : "need"} attention`;
  return `${brokers.charAt(0).toUpperCase()}${brokers.slice(1)}, and ${needs}.`;
}

function unknownFinding({ silent }: Survey, topics: number, groups: number): Finding {
  const ids = [...silent.keys()].sort((a, b) => a - b);
  const cause = ids.length > 0 ? `${plural("shard", ids)} gave no figures` : "a shard has yet to take them on";
  const text = `The state of ${counted(topics, "topic")} and ${counted(groups, "group")} is unknown: ${cause}.`;
  return finding("no-figures", text, [...silent.values()].find(Boolean));
}

function parkedFinding(count: bigint): Finding {
  const text = `${counted(count, "transaction")} ${count === 1n ? "is" : "are"} parked.`;
  return finding("parked-transactions", text, "No producer answered the check-backs. Commit or roll back by hand.", {
    "See them": ["transaction", "list", "--parked"],
  });
}

function unevenKeysFinding(topic: string, used: number, possible: number): Finding {
  const text = `The order keys of topic ${topic} use ${counted(used, "shard")}, and could use ${possible}.`;
  return finding("uneven-keys", text, "A rebalance spreads them while the topic is in use.", {
    "See what it would do": ["topic", "rebalance", topic, "--dry-run"],
  });
}

/** A sum is unknown if one of its parts is. */
function addRate(sum: number | undefined, rate: number | undefined): number | undefined {
  return sum === undefined || rate === undefined ? undefined : sum + rate;
}

function sortWorstFirst(groups: readonly GroupSummary[]): GroupSummary[] {
  const keyed = groups.map((summary) => {
    const { severity } = summary.findings[0]!;
    return { summary, severity: Math.max(severity, Severity.INFO), backlog: Number(summary.figures?.backlog ?? 0) };
  });
  return keyed.sort((a, b) => b.severity - a.severity || b.backlog - a.backlog).map(({ summary }) => summary);
}

export async function diagnose(
  survey: Survey,
  maySee: (resource: Resource) => boolean,
  pacer: Pacer,
): Promise<Diagnosis> {
  const totals = create(TotalsSchema, { sentPerSecond: 0, finishedPerSecond: 0 });
  const topics: TopicSummary[] = [];
  const groups: GroupSummary[] = [];
  const ofTopics: Finding[] = [];
  const ofGroups: Finding[] = [];
  const unknown = { topics: 0, groups: 0 };
  let parked = 0n;
  for (const { settings, known, isComplete, keySpread, groups: all } of survey.topics) {
    if (pacer.isTurnOver()) await pacer.nextTurn();
    if (!maySee({ topic: settings.name })) continue;
    const row = create(TopicSummarySchema);
    topics.push(Object.assign(row, { topic: settings, figures: isComplete ? known : undefined }));
    for (const key of ["messages", "bytes", "delayed", "undecided"] as const) totals[key] += known[key];
    totals.sentPerSecond = addRate(totals.sentPerSecond, known.sentPerSecond);
    parked += known.parked;
    if (!isComplete) unknown.topics++;
    if (keySpread && keySpread.used < keySpread.possible)
      ofTopics.push(unevenKeysFinding(settings.name, keySpread.used, keySpread.possible));
    for (const { summary, known } of all) {
      if (pacer.isTurnOver()) await pacer.nextTurn();
      if (!maySee({ topic: settings.name, group: summary.group!.name })) continue;
      row.groups++;
      groups.push(summary);
      totals.backlog += known.backlog;
      totals.dead += known.dead;
      totals.finishedPerSecond = addRate(totals.finishedPerSecond, known.finishedPerSecond);
      if (!summary.figures) unknown.groups++;
      ofGroups.push(...summary.findings.filter((one) => needsAttention(one) && one.kind !== "no-figures"));
    }
  }
  Object.assign(totals, {
    topics: topics.length,
    groups: groups.length,
    complete: unknown.topics + unknown.groups === 0,
  });
  const findings = [
    ...clusterFindings(survey.cluster),
    ...(totals.complete ? [] : [unknownFinding(survey, unknown.topics, unknown.groups)]),
    ...(parked > 0n ? [parkedFinding(parked)] : []),
    ...ofGroups,
    ...ofTopics,
  ].sort(worstFirst);
  await pacer.nextTurn();
  const kinds = new Map<string, number>();
  for (const { kind } of findings) kinds.set(kind, (kinds.get(kind) ?? 0) + 1);
  const severity = findings[0]?.severity ?? Severity.OK;
  const summary = summaryOf(survey.cluster, findings, groups.length, maySee({}));
  return {
    timeMs: survey.timeMs,
    severity,
    summary,
    findings,
    kinds,
    totals,
    topics,
    groups,
    worstGroups: sortWorstFirst(groups),
  };
}
