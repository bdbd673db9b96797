export interface Latency {
  /** How many measurements the percentiles are computed from. */
  samples: number;
  p50Ms: number;
  p99Ms: number;
  p999Ms: number;
  maxMs: number;
}

/** Percentiles by nearest rank. */
export function summarizeLatency(samplesMs: readonly number[]): Latency {
  const sorted = Float64Array.from(samplesMs).sort();
  const at = (perMille: number): number => sorted[Math.ceil((sorted.length * perMille) / 1000) - 1] ?? NaN;
  return { samples: sorted.length, p50Ms: at(500), p99Ms: at(990), p999Ms: at(999), maxMs: at(1000) };
}
