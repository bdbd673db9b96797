import { expect, it } from "vitest";
import { startSimulated } from "../grpc/simulated-node.js";

it("gives out no offset twice when damage takes every trace of a topic", async () => {
  const first = await startSimulated(undefined, { shards: 1 });
  const used = await first.fill(2);
  // Later writes show that the damaged bytes had been synced.
  for (const body of [Buffer.alloc(20_000), Buffer.alloc(1)]) {
    await first.producer.send({ topic: "other", messages: [{ body }] });
  }
  const disk = first.disk.powerCut();
  await first.stop();
  const path = disk.paths().find((name) => name.endsWith(".log"))!;
  const log = disk.getFile(path);
  disk.setFile(path, Buffer.from(log).fill(0xff, log.indexOf("orders"), 8192));

  const second = await startSimulated(disk, { shards: 1 });
  const offsetsOf = (results: { offset?: bigint }[]) => results.map(({ offset }) => Number(offset));
  expect(Math.min(...offsetsOf(await second.fill(1)))).toBeGreaterThan(Math.max(...offsetsOf(used)));
});
