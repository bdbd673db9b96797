import type { QueueBacklog } from "../../../../gen/gantry/v1/group_pb.js";

/** With this, a row for each of the most queues that a topic can have fits one response. */
const SHORT_STALLED_CHARACTERS = 60;
/** The fields of a row that count messages, and so can be added up. */
export const BACKLOG_COUNTS = [
  "ready",
  "blocked",
  "inFlight",
  "retrying",
  "deferred",
  "dead",
  "missed",
  "skipped",
  "expired",
] as const;

/** Adds one broadcast member's row to its queue's row for all members. */
export function addBacklog(byQueue: Map<number, QueueBacklog>, row: QueueBacklog): void {
  const stalled = row.stalled.slice(0, SHORT_STALLED_CHARACTERS);
  const total = byQueue.get(row.queue);
  if (!total) return void byQueue.set(row.queue, { ...row, member: "", stalled });
  for (const count of BACKLOG_COUNTS) total[count] += row[count];
  if (row.offset < total.offset) total.offset = row.offset;
  if (row.nextOffset > total.nextOffset) total.nextOffset = row.nextOffset;
  if (row.oldestStoredAtMs > 0n && (total.oldestStoredAtMs === 0n || row.oldestStoredAtMs < total.oldestStoredAtMs)) {
    total.oldestStoredAtMs = row.oldestStoredAtMs;
  }
  total.stalled ||= stalled;
}
