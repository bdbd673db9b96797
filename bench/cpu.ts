import type { Broker } from "./broker.js";

export interface Cost {
  brokerMicroseconds: number;
  clientMicroseconds: number;
}

/** Runs `work`, and says how much CPU time each of its `count` operations took, on all threads of either side. */
export async function withCost<T>(broker: Broker, count: number, work: () => Promise<T>): Promise<T & Cost> {
  const [brokerMs, client] = [broker.process.cpuMs(), process.cpuUsage()];
  const result = await work();
  const { user, system } = process.cpuUsage(client);
  const brokerMicroseconds = ((broker.process.cpuMs() - brokerMs) * 1000) / count;
  return { ...result, brokerMicroseconds, clientMicroseconds: (user + system) / count };
}
