// How groups are shown to people.
import type { Group, GroupDescription } from "../../../client/index.js";
import { GROUP_SETTINGS, type Setting } from "../../../common/model/settings.js";
import { fields, table } from "../../output/output.js";
import { formatAge, formatWait, shorten } from "../../output/text.js";
import { settingFields } from "../setting-flags.js";
import { type Diagnosis, oldestOf, totalsOf } from "./group-diagnosis.js";

const BLOCKER_ROWS_MAX = 20;
const ERROR_CHARACTERS_MAX = 80;

/** `paused` has the commands pause and resume instead of a flag, and is shown beside the name. */
export const GROUP_FLAGS: readonly Setting[] = GROUP_SETTINGS.filter(({ key }) => key !== "paused");

export function settingLines(group: Group): string[] {
  return fields({
    Group: group.paused ? `${group.name} (paused)` : group.name,
    Topic: group.topic,
    Mode: group.mode,
    Order: group.order,
    Tags: group.tags.join(","),
    Filter: group.filter,
    ...settingFields(GROUP_FLAGS, group),
  });
}

function backlogLines({ mode, status: { queues } }: GroupDescription): string[] {
  const memberColumn = (cell: string | undefined): (string | undefined)[] => (mode === "broadcast" ? [cell] : []);
  const counts = (some: typeof queues): (number | string | undefined)[] => {
    const { ready, blocked, inFlight, retrying, dead, missed, skipped } = totalsOf(some);
    const oldest = oldestOf(some);
    return [ready, blocked, inFlight, retrying, dead, missed, skipped, oldest && formatAge(oldest)];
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
      "DEAD",
      "MISSED",
      "SKIPPED",
      "OLDEST",
    ],
    [
      ...queues.map((queue) => [
        queue.queue,
        ...memberColumn(queue.member),
        queue.offset,
        queue.nextOffset,
        ...counts([queue]),
      ]),
      ["all", ...memberColumn(undefined), undefined, undefined, ...counts(queues)],
    ],
  );
}

function memberLines({ status: { members } }: GroupDescription): string[] {
  if (members.length === 0) return ["Members: none"];
  return table(
    ["MEMBER", "ID", "STATE", "FOR", "IN FLIGHT"],
    members.map(({ name, id, connected, since, inFlight }) => [
      name,
      id,
      connected ? "connected" : "away",
      formatAge(since),
      inFlight,
    ]),
  );
}

function blockerLines({ status: { blockers, blockerCount } }: GroupDescription): string[] {
  if (blockers.length === 0) return [];
  const shown = blockers.slice(0, BLOCKER_ROWS_MAX);
  const rows = shown.map(({ orderKey, queue, offset, attempts, waiting, dead, retryAt, error }) => [
    orderKey,
    queue,
    offset,
    attempts,
    waiting,
    dead ? "dead" : `retry in ${formatWait(retryAt ?? new Date())}`,
    shorten(error, ERROR_CHARACTERS_MAX),
  ]);
  return [
    "",
    ...table(["BLOCKED KEY", "QUEUE", "OFFSET", "ATTEMPTS", "BEHIND IT", "STATE", "LAST ERROR"], rows),
    ...(blockerCount > shown.length
      ? [`… and ${blockerCount - shown.length} more; --json lists up to 1,000 a shard.`]
      : []),
  ];
}

/** The findings come last, where they stay on the screen however many queues there are. */
export function reportLines(group: GroupDescription, findings: readonly Diagnosis[]): string[] {
  return [
    ...settingLines(group),
    "",
    ...backlogLines(group),
    "",
    ...memberLines(group),
    ...blockerLines(group),
    ...findings.flatMap(({ text, next }) => [
      "",
      text,
      ...next.map(({ purpose, command }) => `  ${purpose}: ${command}`),
    ]),
  ];
}
