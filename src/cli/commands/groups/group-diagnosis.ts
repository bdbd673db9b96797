// Answers "why is this group stuck?".
import type { Blocker, GroupDescription, QueueBacklog } from "../../../client/index.js";
import { quote } from "../../../common/model/errors.js";
import { type ClientOptions, commandLine } from "../../client.js";
import { formatAge, formatWait } from "../../output/text.js";
import { counted, formatCount } from "../../../common/util/count-text.js";

export interface Diagnosis {
  readonly text: string;
  /** What to run next. */
  readonly next: readonly { readonly purpose: string; readonly command: string }[];
}

export type Totals = Pick<QueueBacklog, "ready" | "blocked" | "inFlight" | "retrying" | "dead" | "missed" | "skipped">;

const FINDINGS_OF_A_KIND_MAX = 3;

export function totalsOf(queues: readonly QueueBacklog[]): Totals {
  const sum = (key: keyof Totals): number => queues.reduce((total, queue) => total + queue[key], 0);
  return {
    ready: sum("ready"),
    blocked: sum("blocked"),
    inFlight: sum("inFlight"),
    retrying: sum("retrying"),
    dead: sum("dead"),
    missed: sum("missed"),
    skipped: sum("skipped"),
  };
}

export function oldestOf(queues: readonly QueueBacklog[]): Date | undefined {
  return queues.flatMap((queue) => queue.oldestStoredAt ?? []).sort((a, b) => a.getTime() - b.getTime())[0];
}

function describeBlocker(group: GroupDescription, blocker: Blocker): string {
  const { queue, offset, orderKey, attempts, retryAt, waiting, member } = blocker;
  const sequence =
    group.order === "queue" || orderKey === undefined ? `Queue ${queue}` : `Order key ${quote(orderKey)}`;
  const failure = blocker.dead
    ? "a dead letter"
    : `a message that is retried ${retryAt ? `in ${formatWait(retryAt)}` : "now"}`;
  const cause = blocker.damaged ? "a damaged message" : failure;
  return (
    `${sequence} is blocked${member ? ` for ${member}` : ""} by ${cause} (queue ${queue}, offset ${offset})` +
    (waiting > 0 ? `, with ${formatCount(waiting)} or more behind it. ` : ". ") +
    (blocker.damaged
      ? "To list the damage, run: gantry verify"
      : `After ${counted(attempts, "attempt")}, its last error is ${quote(blocker.error)}.`)
  );
}

/** What holds the group up, worst first. There is always at least one finding. */
export function diagnose(group: GroupDescription, options: ClientOptions): Diagnosis[] {
  const { queues, members, blockers, blockerCount, abandoned } = group.status;
  const { ready, blocked, inFlight, retrying, dead, missed } = totalsOf(queues);
  const findings: Diagnosis[] = [];
  const found = (text: string, next: Record<string, string> = {}): void => {
    findings.push({ text, next: Object.entries(next).map(([purpose, command]) => ({ purpose, command })) });
  };
  const act = (noun: string, verb: string, ...flags: (string | number)[]): string =>
    commandLine(options, noun, verb, group.name, "--topic", group.topic, ...flags);
  // Never `consume --group`: whoever pasted that to have a look would acknowledge the whole backlog.
  const oldest = queues
    .filter((queue) => queue.oldestStoredAt)
    .sort((a, b) => Number(a.oldestStoredAt) - Number(b.oldestStoredAt))[0];
  const seeOldest: Record<string, string> = oldest
    ? {
        "See the oldest": commandLine(options, "find", group.topic, "--queue", oldest.queue, "--offset", oldest.offset),
      }
    : {};

  if (group.paused) found("The group is paused, and hands out nothing new.", { "Resume it": act("group", "resume") });

  for (const { queue, stalled } of queues.filter((backlog) => backlog.stalled).slice(0, FINDINGS_OF_A_KIND_MAX)) {
    found(`Queue ${queue} hands out nothing new: ${stalled}`, {
      "Retry its failed messages": act("group", "retry", "--queue", queue),
    });
  }

  const worst = blockers
    .toSorted((a, b) => Number(b.dead || b.damaged) - Number(a.dead || a.damaged) || b.waiting - a.waiting)
    .slice(0, FINDINGS_OF_A_KIND_MAX);
  for (const blocker of worst) {
    const which = [
      "--queue",
      blocker.queue,
      "--offset",
      blocker.offset,
      ...(blocker.member ? ["--member", blocker.member] : []),
    ];
    found(describeBlocker(group, blocker), {
      "Try it again now": act("group", "retry", ...which),
      "Or go on without it": act("group", "skip", ...which),
    });
  }
  if (blockerCount > worst.length) {
    found(`In all, ${counted(blockerCount, "sequence")} cannot go on.`, {
      "Try them all again now": act("group", "retry", "--all"),
    });
  }

  for (const { member, since, messages } of abandoned.slice(0, FINDINGS_OF_A_KIND_MAX)) {
    const absence = member === undefined ? "The group has had no consumer" : `Member ${member} has been away`;
    found(`${absence} for ${formatAge(since)}, and keeps ${counted(messages, "message")} on disk.`, {
      "If it is no longer used":
        member === undefined ? act("group", "delete") : act("group", "delete-member", "--member", member),
    });
  }

  const backlog = ready + blocked + retrying;
  if (!members.some((member) => member.connected) && backlog > 0) {
    found(
      `No consumer is connected, and the backlog is ${counted(backlog, "message")}. Start your consumer.`,
      seeOldest,
    );
  } else {
    const away = members.filter(
      ({ name, connected }) => !connected && !abandoned.some(({ member }) => member === name),
    );
    for (const { name, since } of away.slice(0, FINDINGS_OF_A_KIND_MAX)) {
      found(`Member ${name} has been away for ${formatAge(since)}, and its messages wait for it.`);
    }
  }

  if (retrying > 0 && !blockers.some((blocker) => !blocker.dead)) {
    found(`${counted(retrying, "message")} failed, and will be tried again after the backoff.`, {
      "Try now": act("group", "retry", "--all"),
    });
  }
  if (dead > 0) {
    found(`The group has ${counted(dead, "dead letter")}.`, {
      "See why": act("dead-letter", "list"),
      "Deliver again": act("dead-letter", "redrive"),
    });
  }

  if (findings.length === 0 && ready + inFlight === 0) found("The group is up to date.");
  else if (findings.length === 0) {
    found(
      `Nothing has failed. Members are working on ${counted(inFlight, "message")}, with ${formatCount(ready)} to come. ` +
        "If these numbers do not fall, the handlers are too slow or hang.",
      seeOldest,
    );
  }
  if (missed > 0)
    found(`It missed ${counted(missed, "message")}: purged, past a limit, or damaged before it got there.`);
  return findings;
}
