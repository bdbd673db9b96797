export type Count = number | bigint;

export function count(value: Count): string {
  return value.toLocaleString("en-US");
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

const UNITS: readonly [string, number][] = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["m", 60_000],
  ["s", 1000],
];

/** In its two largest units. */
export function duration(length: Count): string {
  const ms = Number(length);
  const index = UNITS.findIndex(([, unitMs]) => ms >= unitMs);
  if (index < 0) return `${Math.round(ms)}ms`;
  const [[name, unitMs], smaller] = [UNITS[index]!, UNITS[index + 1]];
  const rest = smaller ? Math.floor((ms % unitMs) / smaller[1]) : 0;
  return `${Math.floor(ms / unitMs)}${name}${rest > 0 ? ` ${rest}${smaller![0]}` : ""}`;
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
export function timestamp(timeMs: Count): string {
  const offsetMs = new Date(Number(timeMs)).getTimezoneOffset() * 60_000;
  return new Date(Number(timeMs) - offsetMs).toISOString().replace("T", " ").slice(0, -1);
}

/** Without the date if that is today's. */
export function clockTime(timeMs: Count): string {
  const text = timestamp(timeMs);
  return text.startsWith(timestamp(Date.now()).slice(0, 10)) ? text.slice(11) : text.slice(0, -4);
}

export function sum<Item>(items: readonly Item[], valueOf: (item: Item) => Count): number {
  return items.reduce((total, item) => total + Number(valueOf(item)), 0);
}
