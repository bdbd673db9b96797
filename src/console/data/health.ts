/** Answers "is it healthy?" and "why is this group stuck?". */
import type { Group, GroupStatus } from "../../../gen/gantry/v1/group_pb.js";
import type { DescribeClusterResponse, Risk } from "../../../gen/gantry/v1/name_server_pb.js";
import { describeAbandoned, removalCommand } from "../../common/model/reports/abandoned.js";
import { GantryError } from "../../common/model/errors.js";
import { age, count, sum } from "./format.js";
import { groupLink, link } from "./route.js";
import { backlogOf, oldestOf, type ClusterSummary } from "./cluster-summary.js";
import { counted } from "../../common/util/count-text.js";

export type Tone = "good" | "warn" | "bad" | "info" | "plain";

export interface Finding {
  readonly tone: Tone;
  readonly text: string;
  readonly advice?: string;
  readonly href?: string;
}

/** A backlog this old is worth a look even though nothing has failed. */
const BEHIND_MS = 5 * 60_000;
const ABANDONED_MAX = 3;

export type GroupFinding = Finding & { readonly label: string };

/** What holds a group up, worst first. There is always at least one finding. */
export function diagnose(group: Group, status: GroupStatus): GroupFinding[] {
  const { queues, members, blockers, blockerCount } = status;
  const [backlog, oldestMs] = [backlogOf(status), oldestOf(status)];
  const [dead, retrying] = [sum(queues, (queue) => queue.dead), sum(queues, (queue) => queue.retrying)];
  const findings: GroupFinding[] = [];
  const found = (tone: Tone, label: string, text: string, advice?: string, tab?: string): void =>
    void findings.push({ tone, label, text, advice, href: groupLink(group.topic, group.name, tab) });

  const stalled = queues.find((queue) => queue.stalled);
  if (stalled) found("bad", "Stalled", `Queue ${stalled.queue} hands out nothing new.`, stalled.stalled);
  const stuck = blockers.filter((blocker) => blocker.dead).length;
  if (stuck > 0) {
    const some = blockerCount > blockers.length ? "At least " : "";
    const text = `${some}${counted(stuck, "dead letter")} ${stuck === 1 ? "blocks the messages behind it" : "block the messages behind them"}.`;
    found("bad", "Blocked", text, "Fix the cause and retry, or skip to go on without them.");
  }
  if (blockers.some((blocker) => blocker.damaged)) {
    const advice = "Repair the disk, or skip to go on without it.";
    found("bad", "Blocked", "A damaged message blocks the messages behind it.", advice);
  }
  for (const one of status.abandoned.slice(0, ABANDONED_MAX)) {
    const advice = `Start its consumer, or remove it with: ${removalCommand(one)}`;
    found("warn", "Abandoned", describeAbandoned(one, Date.now()), advice);
  }
  if (group.paused)
    found("warn", "Paused", "It is paused, and hands out nothing new.", "Resume it when you are ready.");
  if (backlog > 0 && !members.some((member) => member.connected)) {
    found(
      "warn",
      "No consumer",
      `No consumer is connected, with ${counted(backlog, "message")} waiting.`,
      "Start your consumer, or delete the group if it is no longer used.",
    );
  } else if (findings.length === 0 && Date.now() - oldestMs > BEHIND_MS) {
    found(
      "warn",
      "Behind",
      `Its oldest message has waited ${age(oldestMs)}.`,
      "If the backlog does not fall, its handlers fail, hang or are too few.",
    );
  }
  if (dead > stuck) {
    found(
      "warn",
      "Dead letters",
      `It has given up on ${counted(dead, "message")}.`,
      "Read the errors, then redrive or purge the dead letters.",
      "dead-letters",
    );
  }
  if (retrying > 0) found("info", "Retrying", `${counted(retrying, "message")} failed, and will be tried again.`);
  if (findings.length > 0) return findings;
  if (backlog === 0) found("good", "Up to date", "It is up to date.");
  else found("good", "Working", `Nothing has failed, and it has ${counted(backlog, "message")} to go.`);
  return findings;
}

/** Whether the risk is a problem now. The other kinds say what a future failure would do. */
export function isCurrentProblem({ kind }: Risk): boolean {
  return ["shard-down", "disk-full", "damage"].includes(kind);
}

export function clusterFindings({ brokers, shards, risks }: DescribeClusterResponse): Finding[] {
  const href = link(["brokers"]);
  const findings: Finding[] = [];
  const down = brokers.filter(({ live }) => !live).map(({ name }) => name);
  const leaderless = shards.filter(({ leader }) => leader === "" || down.includes(leader)).length;
  const short = shards.filter(({ replicas, inSync }) => inSync.length < replicas.length).length;
  if (brokers.length === 0)
    findings.push({ tone: "bad", text: "No broker has joined yet.", advice: "Start one with gantry broker.", href });
  for (const { text } of risks.filter(isCurrentProblem)) findings.push({ tone: "bad", text, href });
  if (leaderless > 0 && !risks.some(({ kind }) => kind === "shard-down")) {
    const text = `${count(leaderless)} of ${counted(shards.length, "shard")} ${leaderless === 1 ? "has" : "have"} no leader.`;
    findings.push({ tone: "bad", text, advice: "Another replica takes over if the name server is up.", href });
  }
  for (const name of down)
    findings.push({
      tone: "warn",
      text: `Broker ${name} is down.`,
      advice: "Start it again, and it catches up by itself.",
      href,
    });
  for (const { name, drain } of brokers) {
    if (drain?.obstacle)
      findings.push({ tone: "warn", text: `Broker ${name} cannot finish draining.`, advice: drain.obstacle, href });
  }
  if (short > 0) findings.push({ tone: "warn", text: `A replica is out of sync in ${counted(short, "shard")}.`, href });
  return findings;
}

/** Everything that needs a person's attention, worst first. */
export function problemsOf({ cluster, topics, groups, parked }: ClusterSummary): Finding[] {
  const problems = cluster instanceof GantryError ? [] : clusterFindings(cluster);
  if (cluster instanceof GantryError && cluster.code !== "PERMISSION_DENIED") {
    problems.push({ tone: "bad", text: "The cluster cannot be described.", advice: cluster.message });
  }
  const silent = [...topics, ...groups].find(({ error }) => error && error.code !== "PERMISSION_DENIED");
  if (silent)
    problems.push({ tone: "bad", text: `${silent.settings.name} does not answer.`, advice: silent.error!.message });
  for (const { settings, status } of groups) {
    const worst = status && diagnose(settings, status)[0];
    if (worst?.tone !== "bad" && worst?.tone !== "warn") continue;
    // That finding names its group itself.
    if (worst.label === "Abandoned") {
      problems.push(worst);
      continue;
    }
    const text = `Group ${settings.name} of ${settings.topic}: ${worst.text.replace(/^./, (first) => first.toLowerCase())}`;
    problems.push({ ...worst, text });
  }
  if (parked.items.length > 0) {
    problems.push({
      tone: "warn",
      text: `${parked.more ? "Over " : ""}${counted(parked.items.length, "transaction")} ${parked.items.length === 1 ? "is" : "are"} parked.`,
      advice: "No producer answered the check-backs. Commit or roll back by hand.",
      href: link(["transactions"], { show: "parked" }),
    });
  }
  return problems.sort((a, b) => Number(b.tone === "bad") - Number(a.tone === "bad"));
}

/** Health in one sentence. */
export function healthSummaryOf({ cluster, groups, partial }: ClusterSummary, problems: readonly Finding[]): Finding {
  const seen = cluster instanceof GantryError ? undefined : cluster;
  const up = seen?.brokers.filter(({ live }) => live).length;
  const brokers =
    seen &&
    (up === seen.brokers.length && up > 0
      ? up === 1
        ? "the broker is up"
        : `all ${up} brokers are up`
      : `${up} of ${counted(seen.brokers.length, "broker")} ${up === 1 ? "is" : "are"} up`);
  if (problems.length === 0) {
    const scope = partial || !seen ? "none of the groups shown is stuck" : "no group is stuck";
    return {
      tone: "good",
      text: `Healthy: ${[brokers, (groups.length > 0 || !seen) && scope].filter(Boolean).join(", and ")}.`,
    };
  }
  const needs = `${counted(problems.length, "thing")} ${problems.length === 1 ? "needs" : "need"} attention.`;
  return {
    tone: problems[0]!.tone,
    text: brokers ? `${brokers.replace(/^./, (first) => first.toUpperCase())}, and ${needs}` : needs,
  };
}
