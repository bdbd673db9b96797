import { badValue, parseDuration, parseInteger } from "../common/model/quantities.js";

export type Start = "earliest" | "latest" | Date | number;

const TIME_HINT = 'Write a time with its zone, such as 2026-03-01T09:30:00Z, or one like "5m ago".';
const ISO_TIME =
  /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)?)? ?(Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?$/i;

/** ISO 8601 with a zone, `now`, or a duration back from now: `5m ago` or `-5m`. */
export function parseTime(text: string, nowMs: number = Date.now()): Date {
  const value = text.trim();
  if (value.toLowerCase() === "now") return new Date(nowMs);
  const back = /^-(\d.*)$/.exec(value) ?? /^(\d.*)ago$/i.exec(value);
  const timeMs = back ? nowMs - parseDuration(back[1]!) : parseIsoTimeMs(value);
  if (timeMs < 0) throw badValue(text, "is before 1970", TIME_HINT);
  return new Date(timeMs);
}

function parseIsoTimeMs(text: string): number {
  const match = ISO_TIME.exec(text);
  if (!match) {
    const eitherOrder = /^\d\d?[./-]\d\d?[./-]\d{2,4}\b/.test(text);
    throw badValue(text, eitherOrder ? "could put the day or the month first" : "is not a time", TIME_HINT);
  }
  const [, date, minute = "00:00", second = "00", fraction = "", zone] = match;
  const clock = `${date}T${minute}:${second}`;
  if (!zone) {
    throw badValue(text, "has no time zone", `Write ${clock}Z for UTC, or add an offset, as in ${clock}+02:00.`);
  }
  const asUtc = `${clock}.${fraction.padEnd(3, "0").slice(0, 3)}Z`;
  const [, sign = "+", hours = "0", minutes = "0"] = /^([+-])(\d\d):?(\d\d)?$/.exec(zone) ?? [];
  // Date would quietly turn 30 February into a day of March.
  if (new Date(asUtc).toJSON() !== asUtc || Number(hours) > 23 || Number(minutes) > 59) {
    throw badValue(text, "is not on the calendar", TIME_HINT);
  }
  return Date.parse(asUtc) - Number(`${sign}1`) * (Number(hours) * 60 + Number(minutes)) * 60_000;
}

/** Either end, a time, or an offset. */
export function parseStart(text: string): Start {
  const value = text.trim().toLowerCase();
  if (["earliest", "start", "beginning"].includes(value)) return "earliest";
  if (["latest", "end"].includes(value)) return "latest";
  if (/^\d+$/.test(value)) return parseInteger(value);
  if (/^(now$|-?\d)/.test(value)) return parseTime(text);
  throw badValue(text, "is not a place in a topic", "Use earliest, latest, a time, or with --queue an offset.");
}
