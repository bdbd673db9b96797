import { type Metric, Registry } from "prom-client";
import { DURATION_BOUNDS_MS, type Histogram } from "../../common/util/histogram.js";

export type Labels = Readonly<Record<string, string | number>>;

interface Family {
  readonly name: string;
  readonly help: string;
  readonly type: "counter" | "gauge" | "histogram";
  readonly values: { metricName?: string; labels: Labels; value: number }[];
}

/** Gathers the values of one scrape. They are counted elsewhere, so prom-client only writes them out. */
export class Exposition {
  private readonly families: Map<string, Family> = new Map();

  counter(name: string, help: string, labels: Labels, value: number): void {
    this.valuesOf(name, help, "counter").push({ labels, value });
  }

  gauge(name: string, help: string, labels: Labels, value: number | bigint): void {
    this.valuesOf(name, help, "gauge").push({ labels, value: Number(value) });
  }

  histogram(name: string, help: string, labels: Labels, { counts, sumMs }: Histogram): void {
    const values = this.valuesOf(name, help, "histogram");
    let total = 0;
    for (const [bucket, count] of counts.entries()) {
      const boundMs = DURATION_BOUNDS_MS[bucket];
      const le = boundMs === undefined ? "+Inf" : boundMs / 1000;
      values.push({ metricName: `${name}_bucket`, labels: { ...labels, le }, value: (total += count) });
    }
    values.push({ metricName: `${name}_sum`, labels, value: sumMs / 1000 });
    values.push({ metricName: `${name}_count`, labels, value: total });
  }

  render(): Promise<string> {
    const registry = new Registry();
    for (const family of this.families.values()) {
      registry.registerMetric({ name: family.name, get: (): Family => family } as unknown as Metric);
    }
    return registry.metrics();
  }

  private valuesOf(name: string, help: string, type: Family["type"]): Family["values"] {
    if (!this.families.has(name)) this.families.set(name, { name, help, type, values: [] });
    return this.families.get(name)!.values;
  }
}
