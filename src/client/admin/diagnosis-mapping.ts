/** Converts the server's diagnosis to the SDK's plain data. */
import type { DiagnoseResponse } from "../../../gen/gantry/v1/admin_pb.js";
import { type Finding, type GroupSummary, Severity, type TopicSummary } from "../../../gen/gantry/v1/diagnosis_pb.js";
import type * as sdk from "../types.js";
import { groupFromProto, mapping, timeIfSet, topicFromProto } from "./admin-mapping.js";

const SEVERITIES = mapping({
  // This is first, so a severity that only a later release knows is read as "unknown".
  unknown: Severity.UNKNOWN,
  ok: Severity.OK,
  info: Severity.INFO,
  warning: Severity.WARNING,
  problem: Severity.PROBLEM,
});

function numbers<Key extends string>(from: Record<NoInfer<Key>, bigint | number>, ...keys: Key[]): Record<Key, number> {
  return Object.fromEntries(keys.map((key) => [key, Number(from[key])])) as Record<Key, number>;
}

export function findingFromProto({ kind, severity, label, text, advice, topic, group, next }: Finding): sdk.Finding {
  return {
    kind,
    severity: SEVERITIES.fromProto(severity),
    label,
    text,
    advice: advice || undefined,
    topic: topic || undefined,
    group: group || undefined,
    next: next.map((step) => ({ purpose: step.purpose, arguments: step.arguments })),
  };
}

export function diagnosisFromProto(response: DiagnoseResponse): sdk.Diagnosis {
  const totals = response.totals!;
  const { complete, sentPerSecond, finishedPerSecond } = totals;
  const counts = numbers(totals, "topics", "groups", "messages", "bytes", "delayed", "undecided", "backlog", "dead");
  return {
    severity: SEVERITIES.fromProto(response.severity),
    summary: response.summary,
    findings: response.findings.map(findingFromProto),
    findingCount: response.findingCount,
    totals: { ...counts, complete, sentPerSecond, finishedPerSecond },
    surveyedAt: new Date(Number(response.surveyedAtMs)),
  };
}

export function topicSummaryFromProto({ topic, groups, figures }: TopicSummary): sdk.TopicSummary {
  return {
    ...topicFromProto(topic!),
    groups,
    figures: figures && {
      ...numbers(figures, "messages", "bytes", "delayed", "undecided", "parked"),
      sentPerSecond: figures.sentPerSecond,
    },
  };
}

export function groupSummaryFromProto({
  group,
  figures,
  findings,
}: Omit<GroupSummary, `$${string}`>): sdk.GroupSummary {
  return {
    ...groupFromProto(group!),
    figures: figures && {
      ...numbers(
        figures,
        "backlog",
        "ready",
        "blocked",
        "inFlight",
        "retrying",
        "deferred",
        "dead",
        "missed",
        "expired",
        "members",
      ),
      oldestStoredAt: timeIfSet(figures.oldestStoredAtMs),
      finishedPerSecond: figures.finishedPerSecond,
    },
    findings: findings.map(findingFromProto),
  };
}
