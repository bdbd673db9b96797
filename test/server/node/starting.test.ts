import { rm } from "node:fs/promises";
import { expect, onTestFinished, test } from "vitest";
import type { Broker } from "../../../src/cluster/broker/broker.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { runNode } from "../../../src/server/node/node.js";
import { newBroker } from "../../../src/server/node/roles/broker.js";
import { startBothRoles } from "../../../src/server/node/roles/lone-server.js";
import { placeOf } from "../../../src/server/node/start-node.js";
import { makeTemporaryDirectory } from "../../support/gantry-process.js";

// With several cores, the first worker that is up takes calls while the others still start.
test("a lone server has its broker's reports before its start has ended", async () => {
  const data = await makeTemporaryDirectory();
  onTestFinished(() => rm(data, { recursive: true, force: true }));
  const options = {
    data,
    listen: "127.0.0.1:0",
    http: "off",
    disk: nodeDisk,
    clock: systemClock,
    logger: silentLogger,
  };
  let reported: number[] = [];
  const node = await runNode(options, async (site) => {
    await startBothRoles({ ...options, ...site, ...placeOf(options, site) }, (place, identity, nameServer): Broker => {
      const broker = newBroker(place, identity, nameServer);
      const serve = broker.loneShardsServe.bind(broker);
      broker.loneShardsServe = async () => {
        await serve();
        reported = (await nameServer.reports()).map(({ shard }) => shard);
      };
      return broker;
    });
  });
  await node.close();
  expect(reported).toEqual([0]);
});
