import { roughDuration } from "../../common/util/rough-duration.js";

export type Count = number | bigint;

export const UNKNOWN = "Unknown";

export function count(value: Count): string {
  return value.toLocaleString("en-US");
}

/** A sum from which some parts may be missing. */
export function atLeast(value: Count, isComplete: boolean, format: (value: Count) => string = count): string {
  if (isComplete) return format(value);
  return value > 0 ? `At least ${format(value)}` : UNKNOWN;
}

export function compact(value: number): string {
  return value.toLocaleString("en-US", { notation: "compact", maximumFractionDigits: 1 });
}

export function rate(perSecond: number | undefined): string {
  return perSecond === undefined ? "–" : `${compact(perSecond < 10 ? perSecond : Math.round(perSecond))}/s`;
}

export function size(bytes: Count): string {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, Number(bytes))) / 10));
  return `${Number((Number(bytes) / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(length: Count): string {
  return length < 1000 ? `${Math.round(Number(length))}ms` : roughDuration(Number(length));
}

export function age(timeMs: Count): string {
  const ms = Date.now() - Number(timeMs);
  return ms < 1000 ? "<1s" : duration(ms);
}

export function wait(timeMs: Count): string {
  const ms = Number(timeMs) - Date.now();
  return ms < 1000 ? "now" : `in ${duration(ms)}`;
}

/** In the viewer's time zone, as 2026-03-01 14:05:09.120. */
export function localTime(timeMs: Count): string {
  const offsetMs = new Date(Number(timeMs)).getTimezoneOffset() * 60_000;
  return new Date(Number(timeMs) - offsetMs).toISOString().replace("T", " ").slice(0, -1);
}

/** The viewer's offset from UTC at that time, as UTC+1. */
export function zone(timeMs: Count = Date.now()): string {
  const minutes = -new Date(Number(timeMs)).getTimezoneOffset();
  const [hours, rest] = [Math.floor(Math.abs(minutes) / 60), Math.abs(minutes) % 60];
  return minutes === 0 ? "UTC" : `UTC${minutes < 0 ? "-" : "+"}${hours}${rest > 0 ? `:${rest}` : ""}`;
}

export function timestamp(timeMs: Count, precision: "seconds" | "ms" = "ms"): string {
  return `${localTime(timeMs).slice(0, precision === "ms" ? undefined : -4)} ${zone(timeMs)}`;
}

/** For a column whose title gives the zone. It leaves out today's date, and names the zone if clocks have changed since. */
export function clockTime(timeMs: Count): string {
  if (zone(timeMs) !== zone()) return timestamp(timeMs, "seconds");
  const text = localTime(timeMs);
  return text.startsWith(localTime(Date.now()).slice(0, 10)) ? text.slice(11) : text.slice(0, -4);
}

export function sum<Item>(items: readonly Item[], valueOf: (item: Item) => Count): number {
  return items.reduce((total, item) => total + Number(valueOf(item)), 0);
}
