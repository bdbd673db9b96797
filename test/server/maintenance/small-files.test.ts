import fs from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { backUpData } from "../../../src/server/maintenance/backup-data.js";
import { repairData } from "../../../src/server/maintenance/repair-data.js";
import { verifyData } from "../../../src/server/maintenance/verify-data.js";
import { connect } from "../../../src/client/index.js";
import { LocalCluster } from "../../support/local-cluster.js";
import { damageText, fingerprint, HARMS, readAll, useFolders, withServer } from "../disks/harness.js";

const folder = useFolders();

test("a backup owns up to metadata that has rotted under the running server", async () => {
  const data = folder();
  await withServer(data, async ({ admin }) => {
    for (const name of ["a", "b", "c", "d"]) await admin.createTopic({ name, queues: 1 });
    HARMS["flipped in its middle"]!(join(data, "metadata"));
    const backup = await backUpData(data, folder());
    expect(await verifyData(backup)).toMatchObject({ ok: false, findings: [{ file: join(backup, "metadata") }] });
  });
});

test("a repair does not take a replica with a damaged identity for a lone broker, or for another cluster's", async () => {
  const cluster = await LocalCluster.start(["a", "b"]);
  const client = connect(cluster.nameServer.address);
  onTestFinished(() => client.close().then(() => cluster.close()));
  await client.admin.createTopic({ name: "orders", queues: 1 });
  await client.producer().send("orders", { body: "the order" });
  const { data } = cluster.brokers.get("b")!;
  await cluster.brokers.get("b")!.close();
  damageText(data, "the order");
  HARMS.halved!(join(data, "identity"));
  const before = fingerprint(join(data, "shards"));

  expect((await repairData(await verifyData(data))).left).toEqual([expect.stringContaining("has other replicas")]);
  expect([fingerprint(join(data, "shards")), fs.existsSync(join(data, "metadata"))]).toEqual([before, false]);
  await cluster.startBroker("b");
  await client.producer().send("orders", { body: "the next" });
  expect((await readAll(client)).messages.map((one) => one.text())).toEqual(["the order", "the next"]);
}, 120_000);
