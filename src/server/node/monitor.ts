import type { MetricsSource } from "../http/metrics.js";
import type { MetricLines } from "../http/exposition.js";
import { type Clock, systemClock, type Timer } from "../../common/util/clock.js";
import { Histogram } from "../../common/util/histogram.js";
import type { Disk } from "../../engine/log/disk/disk.js";
import { timedDisk } from "../../engine/log/disk/timed-disk.js";

const PROBE_MS = 100;

/** Measures sync times and event-loop delay from the process's start, and renders the metrics page on request. */
export class Monitor {
  /** Set once the port is served. */
  remoting: MetricsSource["remoting"];
  private readonly syncs: Histogram = new Histogram();
  private readonly eventLoopDelays: Histogram = new Histogram();
  private probe: Timer | undefined;
  private scraping: Promise<string> | undefined;

  constructor(
    private readonly disk: Disk,
    private readonly data: string,
    private readonly clock: Clock = systemClock,
  ) {
    this.startProbe();
  }

  /** The same disk, with its synced writes counted. */
  timed(disk: Disk): Disk {
    return timedDisk(disk, this.clock, this.syncs);
  }

  /** Scrapes that overlap share one answer, so that many of them cost no more than one. */
  scrape(
    parts: Pick<MetricsSource, "directory" | "diagnose" | "broker" | "unsecured" | "measureProcesses">,
  ): Promise<string> {
    const { syncs, eventLoopDelays, remoting, disk, data } = this;
    const source = {
      ...parts,
      syncs,
      eventLoopDelays,
      remoting,
      freeBytes: (): Promise<number> => disk.freeBytes(data),
    };
    return (this.scraping ??= import("../http/metrics.js")
      .then(({ renderMetrics }): Promise<string> => renderMetrics(source))
      .finally((): void => (this.scraping = undefined)));
  }

  /** This process's part of the page, where a broker has several. */
  async measure(worker: string | number, broker?: MetricsSource["broker"]): Promise<MetricLines> {
    const { measureProcess } = await import("../http/metrics.js");
    const { syncs, eventLoopDelays, remoting } = this;
    return measureProcess({ broker, syncs, eventLoopDelays, remoting }, { worker });
  }

  close(): void {
    this.probe?.cancel();
  }

  private startProbe(): void {
    const dueMs = this.clock.monotonicMs() + PROBE_MS;
    this.probe = this.clock.after(PROBE_MS, (): void => {
      this.eventLoopDelays.add(Math.max(0, this.clock.monotonicMs() - dueMs));
      this.startProbe();
    });
  }
}
