// How groups are shown to people.
import type { Blocker, Group, GroupDescription, QueueBacklog } from "../../../client/index.js";
import { BACKLOG_COUNTS } from "../../../common/model/reports/backlog-rows.js";
import { BY_OFFSETS_NOTE } from "../../../common/model/reports/offset-members.js";
import { GROUP_SETTINGS, type Setting } from "../../../common/model/settings.js";
import { formatCount } from "../../../common/util/count-text.js";
import { type Cell, fields, table } from "../../output/output.js";
import { formatAge, formatWait, shorten } from "../../output/text.js";
import { settingFields } from "../setting-flags.js";
import { type AimedFinding, findingLines } from "../../output/findings.js";

const BLOCKER_ROWS_MAX = 20;
const ERROR_CHARACTERS_MAX = 80;

/** `paused` has the commands pause and resume instead of a flag, and is shown beside the name. */
export const GROUP_FLAGS: readonly Setting[] = GROUP_SETTINGS.filter(({ key }) => key !== "paused");

type Totals = Pick<QueueBacklog, (typeof BACKLOG_COUNTS)[number]>;

export function totalsOf(queues: readonly QueueBacklog[]): Totals {
  const totals = BACKLOG_COUNTS.map((key) => [key, queues.reduce((sum, queue) => sum + queue[key], 0)]);
  return Object.fromEntries(totals) as Totals;
}

export function settingLines(group: Group): string[] {
  return fields({
    Group: group.paused ? `${group.name} (paused)` : group.name,
    Topic: group.topic,
    Mode: group.mode,
    Order: group.order,
    Tags: group.tags.join(","),
    Filter: group.filter,
    ...settingFields(GROUP_FLAGS, group),
    "Rate limit": group.rateLimit ? `${formatCount(group.rateLimit)} a second` : "",
  });
}

function backlogLines({ mode, figures, status: { queues } }: GroupDescription): string[] {
  const memberColumn = (cell: string | undefined): (string | undefined)[] => (mode === "broadcast" ? [cell] : []);
  const counts = (some: typeof queues, oldest: Date | undefined): (number | string | undefined)[] => {
    const { ready, blocked, inFlight, retrying, deferred, dead, missed, skipped, expired } = totalsOf(some);
    return [ready, blocked, inFlight, retrying, deferred, dead, missed, skipped, expired, oldest && formatAge(oldest)];
  };
  return table(
    [
      "QUEUE",
      ...(mode === "broadcast" ? ["MEMBER"] : []),
      "OFFSET",
      "NEXT",
      "READY",
      "BLOCKED",
      "IN FLIGHT",
      "RETRYING",
      "DEFERRED",
      "DEAD",
      "MISSED",
      "SKIPPED",
      "EXPIRED",
      "OLDEST",
    ],
    [
      ...queues.map((queue) => [
        queue.queue,
        ...memberColumn(queue.member),
        queue.offset,
        queue.nextOffset,
        ...counts([queue], queue.oldestStoredAt),
      ]),
      ["all", ...memberColumn(undefined), undefined, undefined, ...counts(queues, figures?.oldestStoredAt)],
    ],
  );
}

function emittedLines({ status: { emitted, outbox } }: GroupDescription): string[] {
  if (emitted + outbox === 0) return [];
  return ["", ...fields({ "Emitted since the leaders took over": emitted, "On their way to other shards": outbox })];
}

function memberLines({ status: { members } }: GroupDescription): string[] {
  if (members.length === 0) return ["Members: none"];
  const rows = table(
    ["MEMBER", "ID", "STATE", "FOR", "IN FLIGHT"],
    members.map(({ name, id, connected, since, inFlight }) => [
      name,
      id,
      connected ? "connected" : "away",
      formatAge(since),
      inFlight,
    ]),
  );
  return members.some(({ commitsOffsets }) => commitsOffsets) ? [...rows, "", ...BY_OFFSETS_NOTE] : rows;
}

export const BLOCKER_HEADINGS: readonly string[] = [
  "BLOCKED KEY",
  "QUEUE",
  "OFFSET",
  "ATTEMPTS",
  "BEHIND IT",
  "STATE",
  "LAST ERROR",
];

function blockerState({ dead, damaged, running, deferred, retryAt }: Blocker): string {
  if (dead || damaged) return dead ? "dead" : "damaged";
  return running ? "being tried" : `${deferred ? "deferred for" : "retry in"} ${formatWait(retryAt ?? new Date())}`;
}

export function blockerRow(blocker: Blocker): Cell[] {
  const { orderKey, queue, offset, attempts, waiting, error } = blocker;
  return [orderKey, queue, offset, attempts, waiting, blockerState(blocker), shorten(error, ERROR_CHARACTERS_MAX)];
}

function blockerLines({ status: { blockers, blockerCount } }: GroupDescription, listCommand: string): string[] {
  if (blockers.length === 0) return [];
  const shown = blockers.slice(0, BLOCKER_ROWS_MAX);
  const more = blockerCount > shown.length ? [`… and ${blockerCount - shown.length} more: ${listCommand}`] : [];
  return ["", ...table(BLOCKER_HEADINGS, shown.map(blockerRow)), ...more];
}

/** The findings come last, where they stay on the screen however many queues there are. */
export function reportLines(
  group: GroupDescription,
  findings: readonly AimedFinding[],
  blockersCommand: string,
): string[] {
  return [
    ...settingLines(group),
    "",
    ...backlogLines(group),
    ...emittedLines(group),
    "",
    ...memberLines(group),
    ...blockerLines(group, blockersCommand),
    ...findings.flatMap((finding) => ["", ...findingLines(finding)]),
  ];
}
