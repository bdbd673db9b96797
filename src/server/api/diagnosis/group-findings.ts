/** Answers "why is this group stuck?". */
import { create } from "@bufbuild/protobuf";
import type { GroupDigest } from "../../../../gen/gantry/peer/v1/survey_pb.js";
import { type Finding, type GroupFigures, GroupFiguresSchema } from "../../../../gen/gantry/v1/diagnosis_pb.js";
import { type Blocker, type Group, Limit, Order } from "../../../../gen/gantry/v1/group_pb.js";
import { quote } from "../../../common/model/errors.js";
import { backlogOf } from "../../../common/model/reports/digests.js";
import { counted, formatCount } from "../../../common/util/count-text.js";
import { roughDuration } from "../../../common/util/rough-duration.js";
import { finding, type FindingKind, needsAttention, type Steps, worstFirst } from "./findings.js";

/** A backlog this old is worth a look even though nothing has failed. */
const BEHIND_MS = 5 * 60_000;
/** A sequence needs attention once its first message has failed this often, or waits this long for its retry. */
const FAILING_ATTEMPTS = 3;
const FAILING_WAIT_MS = 60_000;
/** This many messages that wait for a retry need attention, however seldom each has failed. */
const FAILING_MESSAGES = 1000;

function command({ topic, name }: Group, noun: string, verb: string, ...flags: Steps[string]): Steps[string] {
  return [noun, verb, name, "--topic", topic, ...flags];
}

function blockerKind({ dead, damaged, attempts, retryAtMs }: Blocker, nowMs: number): FindingKind {
  if (dead || damaged) return "blocked";
  return attempts >= FAILING_ATTEMPTS || Number(retryAtMs) - nowMs > FAILING_WAIT_MS ? "failing-key" : "retrying";
}

function blockerCause({ dead, damaged, running, retryAtMs }: Blocker, nowMs: number): string {
  if (damaged) return "a damaged message";
  if (dead) return "a dead letter";
  if (running) return "a message that is being tried again";
  const waitMs = Number(retryAtMs) - nowMs;
  return `a message that is retried ${waitMs >= 1000 ? `in ${roughDuration(waitMs)}` : "now"}`;
}

function blockerFinding(group: Group, blocker: Blocker, nowMs: number): Finding {
  const { queue, offset, orderKey, attempts, waiting, member, damaged, error } = blocker;
  const sequence = group.order === Order.QUEUE || orderKey === "" ? `Queue ${queue}` : `Order key ${quote(orderKey)}`;
  const text =
    `${sequence} is blocked${member && ` for ${member}`} by ${blockerCause(blocker, nowMs)} (queue ${queue}, offset ${offset})` +
    (waiting > 0n ? `, with ${formatCount(waiting)} or more behind it.` : ".") +
    (damaged ? "" : ` After ${counted(attempts, "attempt")}, its last error is ${quote(error)}.`);
  const which = ["--queue", queue, "--offset", offset, ...(member ? ["--member", member] : [])];
  return finding(blockerKind(blocker, nowMs), text, damaged ? "To list the damage, run: gantry verify" : "", {
    "Try it again now": command(group, "group", "retry", ...which),
    "Or go on without it": command(group, "group", "skip", ...which),
  });
}

function* failureFindings(group: Group, digest: GroupDigest, nowMs: number): Generator<Finding> {
  const { stalled, blockerCount, retrying, deferred, dead } = digest;
  const blockers = digest.blockers.filter((blocker) => !blocker.deferred);
  for (const { queue, stalled: reason } of stalled) {
    yield finding("stalled", `Queue ${queue} hands out nothing new: ${reason}.`, "", {
      "Retry its failed messages": command(group, "group", "retry", "--queue", queue),
    });
  }
  for (const blocker of blockers) yield blockerFinding(group, blocker, nowMs);
  // Deferred blockers are listed last. So if the list has one, it already has every failed blocker.
  if (blockerCount > blockers.length && blockers.length > 0 && blockers.length === digest.blockers.length) {
    yield finding(
      blockerKind(blockers.at(-1)!, nowMs),
      `In all, ${counted(blockerCount, "sequence")} cannot go on.`,
      "",
      {
        "Try them all again now": command(group, "group", "retry", "--all"),
      },
    );
  }
  const areManyFailing = retrying >= FAILING_MESSAGES;
  if (areManyFailing || (retrying > 0 && blockers.every((blocker) => blocker.dead))) {
    yield finding(
      areManyFailing ? "failing" : "retrying",
      `${counted(retrying, "message")} failed, and will be tried again after the backoff.`,
      "",
      {
        "Try now": command(group, "group", "retry", "--all"),
      },
    );
  }
  if (deferred > 0) {
    const holdsUp = blockers.length < digest.blockers.length ? " The rest of their sequences wait for them." : "";
    const text = `Members have deferred ${counted(deferred, "message")}, at no cost in attempts.${holdsUp}`;
    yield finding("deferred", text, "", { "Deliver now": command(group, "group", "retry", "--all") });
  }
  if (dead > blockers.filter((blocker) => blocker.dead).length) {
    yield finding("dead-letters", `The group has ${counted(dead, "dead letter")}.`, "", {
      "See why": command(group, "dead-letter", "list"),
      "Deliver again": command(group, "dead-letter", "redrive"),
    });
  }
}

function* absenceFindings(group: Group, { abandoned, away, members }: GroupDigest, nowMs: number): Generator<Finding> {
  const since = (timeMs: bigint): string => roughDuration(nowMs - Number(timeMs));
  for (const { member, sinceMs, messages } of abandoned) {
    const absence = member === "" ? "The group has had no consumer" : `Member ${member} has been away`;
    const text = `${absence} for ${since(sinceMs)}, and keeps ${counted(messages, "message")} on disk.`;
    const removal =
      member === "" ? command(group, "group", "delete") : command(group, "group", "delete-member", "--member", member);
    yield finding("abandoned", text, "", { "If it is no longer used": removal });
  }
  for (const { name, sinceMs } of members > 0 ? away : []) {
    if (abandoned.some(({ member }) => member === name)) continue;
    yield finding("member-away", `Member ${name} has been away for ${since(sinceMs)}, and its messages wait for it.`);
  }
}

/** Undefined unless a limit is what holds the backlog back. */
function limitFinding(group: Group, digest: GroupDigest, seeOldest: Steps): Finding | undefined {
  const { rateLimit, maxInFlight } = group;
  const waiting = digest.ready + digest.retrying + digest.deferred;
  const behind = `The group is ${counted(backlogOf(digest), "message")} behind because of its`;
  const raise = (flag: string, limit: number): Steps => ({
    "Double the limit": command(group, "group", "update", flag, 2 * limit),
  });
  if (waiting === 0 || group.paused) return undefined;
  if (digest.limitReached === Limit.RATE && rateLimit) {
    const takes = roughDuration(Math.max(1000, (1000 * waiting) / rateLimit));
    const text = `${behind} rate limit of ${formatCount(rateLimit)} a second. At that rate they take ${takes}.`;
    return finding("limited", text, "", raise("--rate-limit", rateLimit));
  }
  if (digest.limitReached !== Limit.IN_FLIGHT || !maxInFlight) return undefined;
  const text = `${behind} limit of ${counted(maxInFlight, "message")} in flight.`;
  const steps = { ...raise("--max-in-flight", maxInFlight), ...seeOldest };
  return finding("limited", text, "If the backlog does not fall, its handlers hang.", steps);
}

/** What can be said only when every shard has reported. `others` is what else has been found. */
function progressFinding(group: Group, digest: GroupDigest, others: readonly Finding[], nowMs: number): Finding[] {
  const { members, ready, inFlight, oldestStoredAtMs, oldestQueue, oldestOffset } = digest;
  const backlog = backlogOf(digest);
  // Never `consume --group`: whoever pasted that to have a look would acknowledge the whole backlog.
  const seeOldest: Steps =
    oldestStoredAtMs > 0
      ? { "See the oldest": ["find", group.topic, "--queue", oldestQueue, "--offset", oldestOffset] }
      : {};
  if (members === 0 && backlog > 0) {
    const text = `No consumer is connected, with ${counted(backlog, "message")} waiting.`;
    return [
      finding("no-consumer", text, "Start your consumer, or delete the group if it is no longer used.", seeOldest),
    ];
  }
  const limited = limitFinding(group, digest, seeOldest);
  if (limited) return [limited];
  // The age of a deferred message is no sign of trouble.
  const isDeferred = digest.deferred > 0 && ready === 0;
  const isExplained = isDeferred || others.some((one) => needsAttention(one) && one.kind !== "dead-letters");
  if (!isExplained && backlog > 0 && oldestStoredAtMs > 0 && nowMs - oldestStoredAtMs > BEHIND_MS) {
    const text = `Its oldest message has waited ${roughDuration(nowMs - oldestStoredAtMs)}.`;
    return [
      finding("behind", text, "If the backlog does not fall, its handlers fail, hang or are too few.", seeOldest),
    ];
  }
  if (others.length > 0) return [];
  if (backlog === 0) return [finding("up-to-date", "The group is up to date.")];
  const text = `Nothing has failed. Members are working on ${counted(inFlight, "message")}, with ${formatCount(ready)} to come.`;
  return [finding("working", text, "If these numbers do not fall, the handlers are too slow or hang.", seeOldest)];
}

/** What holds the group up, worst first. There is always at least one finding. */
export function groupFindings(group: Group, digest: GroupDigest, isComplete: boolean, nowMs: number): Finding[] {
  const findings = [...failureFindings(group, digest, nowMs), ...absenceFindings(group, digest, nowMs)];
  if (group.paused) {
    const resume = { "Resume it": command(group, "group", "resume") };
    findings.unshift(finding("paused", "The group is paused, and hands out nothing new.", "", resume));
  }
  if (isComplete) findings.push(...progressFinding(group, digest, findings, nowMs));
  else findings.push(finding("no-figures", "Its state is unknown, because one of its shards gave no figures."));
  findings.sort(worstFirst);
  // What was missed is history, and does not hide how the group is doing now.
  if (digest.missed > 0) {
    const text = `It missed ${counted(digest.missed, "message")}: purged, past a limit, or damaged before it got there.`;
    findings.push(finding("missed", text));
  }
  for (const one of findings) Object.assign(one, { topic: group.topic, group: group.name });
  return findings;
}

export function groupFigures(digest: GroupDigest): GroupFigures {
  const figures = create(GroupFiguresSchema);
  for (const key of [
    "ready",
    "blocked",
    "inFlight",
    "retrying",
    "deferred",
    "dead",
    "missed",
    "expired",
    "oldestStoredAtMs",
  ] as const)
    figures[key] = BigInt(digest[key]);
  figures.backlog = BigInt(backlogOf(digest));
  figures.members = digest.members;
  return figures;
}
