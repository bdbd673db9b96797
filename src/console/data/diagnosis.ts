/** Loads the server's diagnosis, and keeps its totals for the charts. The console draws no conclusions of its own. */
import { Admin, type DiagnoseResponse } from "../../../gen/gantry/v1/admin_pb.js";
import { type Finding, Severity } from "../../../gen/gantry/v1/diagnosis_pb.js";
import { call } from "./api.js";
import { setServerAddress } from "./commands.js";
import { groupLink, link } from "./route.js";

export type Tone = "good" | "warn" | "bad" | "info" | "plain";

/** Null is unknown. */
export interface Sample {
  readonly timeMs: number;
  readonly sent: number | null;
  readonly finished: number | null;
  readonly backlog: number | null;
}

export interface Health {
  readonly diagnosis: DiagnoseResponse;
  readonly history: readonly Sample[];
}

const FINDINGS_AT_FIRST = 8;
const HISTORY_MS = 10 * 60_000;

const TONES: Partial<Record<Severity, Tone>> = {
  [Severity.OK]: "good",
  [Severity.INFO]: "info",
  [Severity.WARNING]: "warn",
  [Severity.PROBLEM]: "bad",
};

export function toneOf(severity: Severity): Tone {
  return TONES[severity] ?? "plain";
}

/** The page on which to act on a finding. */
export function linkOf({ kind, topic, group }: Finding): string {
  if (group) return groupLink(topic, group, kind === "dead-letters" ? "dead-letters" : undefined);
  return kind === "parked-transactions" ? link(["transactions"], { show: "parked" }) : link(["brokers"]);
}

export async function loadHealth(before: Health | undefined): Promise<Health> {
  const diagnosis = await call(Admin.method.diagnose, { pageSize: FINDINGS_AT_FIRST });
  setServerAddress(diagnosis.serverAddress);
  const { sentPerSecond = null, finishedPerSecond = null, backlog, complete } = diagnosis.totals!;
  const timeMs = Date.now();
  const history = [
    ...(before?.history ?? []).filter((sample) => sample.timeMs > timeMs - HISTORY_MS && sample.timeMs < timeMs),
    { timeMs, sent: sentPerSecond, finished: finishedPerSecond, backlog: complete ? Number(backlog) : null },
  ];
  return { diagnosis, history };
}
