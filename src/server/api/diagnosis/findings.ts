import { create } from "@bufbuild/protobuf";
import { type Finding, FindingSchema, Severity } from "../../../../gen/gantry/v1/diagnosis_pb.js";

/** Every kind of finding, with its label and its usual severity. docs/monitoring.md lists them. */
const KINDS = {
  "name-server-down": ["Name server down", Severity.PROBLEM],
  "no-brokers": ["No brokers", Severity.PROBLEM],
  "shard-down": ["Shard down", Severity.PROBLEM],
  "disk-full": ["Disk full", Severity.PROBLEM],
  damage: ["Damage", Severity.PROBLEM],
  "broker-down": ["Broker down", Severity.WARNING],
  "drain-stuck": ["Drain stuck", Severity.WARNING],
  "out-of-sync": ["Out of sync", Severity.WARNING],
  "core-limited": ["Core limited", Severity.WARNING],
  "no-figures": ["Unknown", Severity.UNKNOWN],
  "parked-transactions": ["Parked", Severity.WARNING],
  "uneven-keys": ["Uneven keys", Severity.WARNING],
  stalled: ["Stalled", Severity.PROBLEM],
  blocked: ["Blocked", Severity.PROBLEM],
  "failing-key": ["Failing", Severity.WARNING],
  failing: ["Many failing", Severity.WARNING],
  paused: ["Paused", Severity.WARNING],
  abandoned: ["Abandoned", Severity.WARNING],
  "no-consumer": ["No consumer", Severity.WARNING],
  behind: ["Behind", Severity.WARNING],
  "dead-letters": ["Dead letters", Severity.WARNING],
  "member-away": ["Member away", Severity.INFO],
  retrying: ["Retrying", Severity.INFO],
  deferred: ["Deferred", Severity.INFO],
  limited: ["Limited", Severity.INFO],
  missed: ["Missed", Severity.INFO],
  working: ["Working", Severity.OK],
  "up-to-date": ["Up to date", Severity.OK],
} as const;

export type FindingKind = keyof typeof KINDS;

/** The arguments of commands, by their purpose. */
export type Steps = Readonly<Record<string, readonly (string | number | bigint)[]>>;

export function finding(kind: FindingKind, text: string, advice: string = "", steps: Steps = {}): Finding {
  const [label, severity] = KINDS[kind];
  const next = Object.entries(steps).map(([purpose, words]) => ({ purpose, arguments: words.map(String) }));
  return create(FindingSchema, { kind, label, severity, text, advice, next });
}

export function worstFirst(a: Pick<Finding, "severity">, b: Pick<Finding, "severity">): number {
  return b.severity - a.severity;
}

export function needsAttention({ severity }: Finding): boolean {
  return severity >= Severity.WARNING;
}
