/** From best to worst. `"unknown"` means that the server could not find out. */
export type Severity = "ok" | "info" | "warning" | "unknown" | "problem";

/** One thing that the server has found out about the cluster or about a group. */
export interface Finding {
  /** Stable, such as `shard-down` or `blocked`. More may come. */
  kind: string;
  severity: Severity;
  /** One or two words, such as "No consumer". */
  label: string;
  text: string;
  /** What to do about it. */
  advice: string | undefined;
  /** These two are set if it is about a group. */
  topic: string | undefined;
  group: string | undefined;
  /** Commands to run next, as arguments of `gantry`. */
  next: { purpose: string; arguments: string[] }[];
}

/** The sums over the topics and groups that the caller may see. */
export interface Totals {
  topics: number;
  groups: number;
  /** False if some shards gave no figures. The counts below are then lower bounds, and a 0 means "unknown". */
  complete: boolean;
  messages: number;
  bytes: number;
  delayed: number;
  undecided: number;
  backlog: number;
  dead: number;
  /** Since the server last looked. Undefined if that was over a minute ago, or if the totals are not complete. */
  sentPerSecond: number | undefined;
  finishedPerSecond: number | undefined;
}

/** Health, over every topic and group that the caller may see. */
export interface Diagnosis {
  /** That of the worst finding, or `"ok"` if there is none. */
  severity: Severity;
  /** Health in one sentence. */
  summary: string;
  /** What needs attention, worst first. At most 1,000; `listGroupSummaries` has every group's. */
  findings: Finding[];
  /** How many there are in all. */
  findingCount: number;
  totals: Totals;
  /** When the shards were asked. */
  surveyedAt: Date;
}

/** What a topic holds. */
export interface TopicFigures {
  messages: number;
  bytes: number;
  delayed: number;
  undecided: number;
  /** Of the undecided. */
  parked: number;
  sentPerSecond: number | undefined;
}

/** Where a group stands, over all its queues. */
export interface GroupFigures {
  /** Ready, blocked, in flight, retrying and deferred. */
  backlog: number;
  ready: number;
  blocked: number;
  inFlight: number;
  retrying: number;
  deferred: number;
  dead: number;
  missed: number;
  expired: number;
  /** When the oldest unsettled message was stored. */
  oldestStoredAt: Date | undefined;
  /** Those that are connected. */
  members: number;
  /** Acknowledged, filtered out or given up on. */
  finishedPerSecond: number | undefined;
}
