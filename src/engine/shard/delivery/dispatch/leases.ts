/** The ways in which a member's leases end or are moved. */
import type { Group } from "../../../../../gen/gantry/v1/group_pb.js";
import type { LeaseSpan } from "../../../../common/model/ids.js";
import type { Settlement } from "../../../../common/model/shard-api.js";
import type { Backlog } from "./backlog.js";
import type { Entry } from "./entry.js";
import type { Member } from "./member.js";

export interface LeaseContext {
  readonly backlog: Backlog;
  readonly settings: Group;
  readonly nowMs: number;
}

/** The member's leases within rising spans. It takes no longer than the shorter of the two, however long a span is. */
function heldIn(member: Member, spans: readonly LeaseSpan[]): Entry[] {
  const held: Entry[] = [];
  if (spans.reduce((sum, { count }) => sum + count, 0) <= member.leases.size) {
    for (const { first, count } of spans) {
      for (let number = first; number < first + count; number++) {
        const entry = member.leases.get(number);
        if (entry) held.push(entry);
      }
    }
    return held;
  }
  let index = 0;
  for (const entry of member.leases.values()) {
    const number = entry.lease;
    while (index < spans.length && number >= spans[index]!.first + spans[index]!.count) index++;
    if (index === spans.length) break;
    if (number >= spans[index]!.first) held.push(entry);
  }
  return held;
}

/** Sorted, with overlaps joined. */
function normalise(spans: readonly LeaseSpan[]): LeaseSpan[] {
  const joined: { member: string; first: number; count: number }[] = [];
  for (const span of [...spans].sort((a, b) => a.first - b.first)) {
    const last = joined.at(-1);
    if (last && span.first <= last.first + last.count)
      last.count = Math.max(last.count, span.first + span.count - last.first);
    else joined.push({ ...span });
  }
  return joined;
}

/** What is left of rising spans without these rising numbers. */
function without(spans: readonly LeaseSpan[], numbers: readonly number[]): LeaseSpan[] {
  const left: LeaseSpan[] = [];
  let index = 0;
  for (const { member, first, count } of spans) {
    let from = first;
    for (; index < numbers.length && numbers[index]! < first + count; from = numbers[index++]! + 1) {
      if (numbers[index]! > from) left.push({ member, first: from, count: numbers[index]! - from });
    }
    if (from < first + count) left.push({ member, first: from, count: first + count - from });
  }
  return left;
}

/** Returns the leases that it had no effect on. */
export function settleLeases(
  { backlog, settings, nowMs }: LeaseContext,
  member: Member,
  given: readonly LeaseSpan[],
  settlement: Settlement,
): LeaseSpan[] {
  const spans = normalise(given);
  const settled: number[] = [];
  for (const entry of heldIn(member, spans)) {
    if (settlement.kind === "extend") {
      const capMs = entry.sinceMs + Math.max(Number(settings.maxLeaseMs), Number(settings.ackTimeoutMs));
      entry.deadlineMs = Math.min(capMs, nowMs + (settlement.durationMs || Number(settings.ackTimeoutMs)));
      member.deadlineMs = Math.min(member.deadlineMs, entry.deadlineMs);
    } else if (!entry.member) {
      // Withdrawn a moment ago, with one ahead of it. A release asked for no more than that.
      if (settlement.kind !== "release") continue;
    } else if (settlement.kind === "release") backlog.recall(entry, "released");
    else if (!entry.isFirst) {
      // Settled out of turn: it has to come again after the one ahead of it.
      backlog.recall(entry, "withdrawn");
      continue;
    } else if (settlement.kind === "ack") backlog.acknowledge(entry);
    else backlog.fail(entry, settlement, "settled");
    settled.push(entry.lease);
  }
  return without(spans, settled);
}

export function expireLeases({ backlog, nowMs }: LeaseContext, member: Member): void {
  if (member.deadlineMs > nowMs) return;
  member.deadlineMs = Infinity;
  for (const entry of member.leases.values()) {
    if (entry.deadlineMs > nowMs) member.deadlineMs = Math.min(member.deadlineMs, entry.deadlineMs);
    else if (!entry.isFirst) backlog.recall(entry, "withdrawn");
    else {
      const error = `Not acknowledged within ${Math.round(entry.deadlineMs - entry.sinceMs)} ms.`;
      backlog.fail(entry, { error, delayMs: member.options.retriesExpiredAtOnce ? 0 : undefined }, "withdrawn");
    }
  }
}

/** Takes back all that a member held. If it was lost, it may have crashed on any one of them. */
export function abandonLeases(backlog: Backlog, member: Member, lost: boolean): void {
  const { suspect } = member;
  if (lost) for (const entry of member.leases.values()) backlog.markSuspect(entry);
  if (lost && suspect)
    backlog.fail(suspect, { error: "The consumer was lost while it held this message." }, "withdrawn", true);
  for (const entry of member.leases.values()) backlog.recall(entry, "withdrawn");
}
