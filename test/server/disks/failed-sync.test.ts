import { expect, test } from "vitest";
import { startNode } from "../../../src/server/node/start-node.js";
import { connect } from "../../../src/client/index.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { SimulatedDisk } from "../../support/simulated-disk.js";
import { body, readAll, SEGMENT_BYTES } from "./harness.js";

function start(disk: SimulatedDisk) {
  const lock = () => Promise.resolve({ release: () => Promise.resolve() });
  return startNode({ data: "/data", disk, clock: systemClock, lock, segmentBytes: SEGMENT_BYTES });
}

test.each(["identity", "metadata", "reserve", "copy", "synced", "\\.log", "\\.index", "\\.snapshot", "shards/0$"])(
  "a lone broker whose sync of %s fails says so or recovers, and a power cut then takes nothing that it confirmed",
  async (kind) => {
    const disk = new SimulatedDisk({ seed: 1 });
    const isWrittenLater = !["identity", "reserve", "copy"].includes(kind);
    if (!isWrittenLater) disk.failNextSync(new RegExp(kind));
    const node = await start(disk).catch((error) => {
      expect(error).toMatchObject({ code: "STORAGE_FAILED", message: expect.stringContaining(kind) });
      return start(disk);
    });
    if (isWrittenLater) disk.failNext(kind.startsWith("shards") ? "syncDirectory" : "sync", new RegExp(kind));
    const client = connect(node.address);
    const producer = client.producer();
    const confirmed = [];
    for (let count = 0; count < 12; count++)
      confirmed.push((await producer.send("orders", { body: body("m", 20_000) })).id);
    await expect.poll(() => disk["faults"]).toEqual([]);
    await client.close();
    const after = disk.powerCut();
    await node.close().catch(() => undefined);

    const restarted = await start(after);
    const reader = connect(restarted.address);
    const { messages, gaps } = await readAll(reader);
    await reader.close();
    await restarted.close();
    expect([messages.map(({ id }) => id).sort(), gaps]).toEqual([confirmed.sort(), []]);
  },
);
