const UNITS: readonly [string, number][] = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["m", 60_000],
  ["s", 1000],
];

/** Rounded to a second, in its two largest units: "2h 5m". */
export function roughDuration(durationMs: number, separator: string = " "): string {
  const ms = Math.round(durationMs / 1000) * 1000;
  const index = UNITS.findIndex(([, unitMs]) => ms >= unitMs);
  if (index < 0) return "0s";
  const [[name, unitMs], smaller] = [UNITS[index]!, UNITS[index + 1]];
  const rest = smaller ? Math.floor((ms % unitMs) / smaller[1]) : 0;
  return `${Math.floor(ms / unitMs)}${name}${rest > 0 ? `${separator}${rest}${smaller![0]}` : ""}`;
}
