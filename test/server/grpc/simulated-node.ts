import { onTestFinished } from "vitest";
import type { CommonOptions } from "../../../src/server/node/node.js";
import { startNode } from "../../../src/server/node/start-node.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { SimulatedDisk } from "../../support/simulated-disk.js";
import { connectTo } from "./harness.js";

/** A server with two shards on a disk in memory, and a plain client of it over a real socket. */
export async function startSimulated(disk = new SimulatedDisk({ seed: 1 }), options: Partial<CommonOptions> = {}) {
  const lock = async () => ({ release: async () => undefined });
  const node = await startNode({
    data: "/data",
    shards: 2,
    segmentBytes: 1 << 20,
    disk,
    clock: systemClock,
    lock,
    ...options,
  });
  // Closing fails on a disk whose power was cut.
  const stop = () => node.close().catch((error) => (disk.isOff ? undefined : Promise.reject(error)));
  onTestFinished(stop);
  return { node, disk, stop, ...connectTo(node.address) };
}
