/**
 * Writes one scrape in Prometheus's text format. The broker counts in plain fields, which cost the hot path nothing
 * more than an addition, and their values are read here only when the page is asked for.
 */
import { DURATION_BOUNDS_MS, type Histogram } from "../../common/util/histogram.js";

export type Labels = Readonly<Record<string, string | number>>;

const LABEL_ESCAPES: Record<string, string> = { "\\": "\\\\", '"': '\\"', "\n": "\\n" };

function sample(name: string, labels: Labels, value: number | bigint): string {
  const pairs = Object.entries(labels).map(
    ([label, text]) => `${label}="${String(text).replace(/[\\"\n]/g, (character) => LABEL_ESCAPES[character]!)}"`,
  );
  return `${name}${pairs.length > 0 ? `{${pairs.join(",")}}` : ""} ${value}`;
}

/** The lines of each metric, by its name. The first is its heading. */
export type MetricLines = ReadonlyMap<string, readonly string[]>;

export class Exposition {
  /** The lines of each metric, by its name. The format wants a metric's samples together, under one heading. */
  private readonly metrics: Map<string, string[]> = new Map();

  /** `ofProcess` tells this process's series from its siblings'. A shard is in only one of them, and needs none. */
  constructor(private readonly ofProcess: Labels = {}) {}

  get lines(): MetricLines {
    return this.metrics;
  }

  /** Adds what another process has measured. */
  merge(other: MetricLines): void {
    for (const [name, lines] of other)
      this.metrics.set(name, this.metrics.get(name)?.concat(lines.slice(1)) ?? [...lines]);
  }

  counter(name: string, help: string, labels: Labels, value: number): void {
    this.linesOf(name, help, "counter").push(sample(name, this.labelled(labels), value));
  }

  gauge(name: string, help: string, labels: Labels, value: number | bigint): void {
    this.linesOf(name, help, "gauge").push(sample(name, this.labelled(labels), value));
  }

  histogram(name: string, help: string, given: Labels, { counts, sumMs }: Histogram): void {
    const labels = this.labelled(given);
    const lines = this.linesOf(name, help, "histogram");
    let total = 0;
    for (const [bucket, count] of counts.entries()) {
      const boundMs = DURATION_BOUNDS_MS[bucket];
      total += count;
      lines.push(sample(`${name}_bucket`, { ...labels, le: boundMs === undefined ? "+Inf" : boundMs / 1000 }, total));
    }
    lines.push(sample(`${name}_sum`, labels, sumMs / 1000), sample(`${name}_count`, labels, total));
  }

  render(): string {
    return [...this.metrics.values()].map((lines) => `${lines.join("\n")}\n`).join("\n");
  }

  private labelled(labels: Labels): Labels {
    return "shard" in labels ? labels : { ...this.ofProcess, ...labels };
  }

  private linesOf(name: string, help: string, type: "counter" | "gauge" | "histogram"): string[] {
    if (!this.metrics.has(name)) this.metrics.set(name, [`# HELP ${name} ${help}\n# TYPE ${name} ${type}`]);
    return this.metrics.get(name)!;
  }
}
