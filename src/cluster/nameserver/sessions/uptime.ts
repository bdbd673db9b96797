import type { BrokerRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";

/**
 * Counts how long each broker has been up, or down. A name server that takes over counts from 0, which only delays its
 * decisions.
 */
export class Uptime {
  private readonly brokers: Map<string, { live: boolean; ticks: number }> = new Map();

  ticksOf(broker: string, live: boolean): number {
    const seen = this.brokers.get(broker);
    return seen?.live === live ? seen.ticks : 0;
  }

  tick(brokers: ReadonlyMap<string, BrokerRecord>): void {
    for (const name of this.brokers.keys()) if (!brokers.has(name)) this.brokers.delete(name);
    for (const { name, live } of brokers.values())
      this.brokers.set(name, { live, ticks: this.ticksOf(name, live) + 1 });
  }
}
