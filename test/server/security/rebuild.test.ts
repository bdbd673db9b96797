import { existsSync } from "node:fs";
import { rm } from "node:fs/promises";
import { join } from "node:path";
import { expect, it, onTestFinished } from "vitest";
import { rebuildMetadata } from "../../../src/server/maintenance/rebuild-metadata.js";
import { startBroker, startEtcdNameServer, startNameServer } from "../../../src/server/node/start-node.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { freePort, makeTemporaryDirectory, runGantry } from "../../support/gantry-process.js";
import { Clients, CLUSTER_KEY, collect, makeAuthority, outcome, writeClusterKey } from "./harness.js";

it("rebuilds lost metadata under authentication and TLS, with its principals and revocations", async () => {
  const folder = await makeTemporaryDirectory();
  onTestFinished(() => rm(folder, { recursive: true }));
  const clusterKey = await writeClusterKey(folder);
  const authority = await makeAuthority(folder, "ca");
  const { files } = await authority.issue("node");
  const common = { clusterKey, ...files, disk: nodeDisk, clock: systemClock };
  const [data, listen] = [join(folder, "nameserver"), `127.0.0.1:${await freePort()}`];
  let nameServer = await startNameServer({ ...common, data, listen });
  onTestFinished(() => nameServer.close());
  const broker = await startBroker({ ...common, name: "a", data: join(folder, "a"), nameServers: [listen] });
  onTestFinished(() => broker.close());
  const clients = new Clients(broker.address, { tls: { ca: authority.pem } });
  onTestFinished(() => clients.close());
  await expect.poll(() => outcome(clients.root.admin.createTopic({ name: "orders", queues: 1 }))).toBe("OK");
  const [kept, former] = [
    await clients.principal("kept", { right: "send", topic: "orders" }),
    await clients.principal("former"),
  ];
  await clients.root.access.revokeCredential(former.id);
  await kept.client.producer().send("orders", { body: "before" });

  await nameServer.close();
  await rm(data, { recursive: true });
  const mistyped = { ...common, clusterKey: `${clusterKey}x`, data, listen };
  await expect(rebuildMetadata({ ...mistyped, brokers: ["a"] })).rejects.toThrow(/--cluster-key.*does not exist/);
  const etcd = { etcd: [listen] };
  await expect(startEtcdNameServer({ ...mistyped, etcd })).rejects.toThrow(/--cluster-key.*does not exist/);
  expect(existsSync(mistyped.clusterKey)).toBe(false);
  const { code, stdout, stderr } = await runGantry([
    ...["metadata", "rebuild", "--brokers", "a", "--data", data, "--listen", listen, "--log-level", "debug"],
    ...["--cluster-key", clusterKey, "--tls-cert", files.tlsCert, "--tls-key", files.tlsKey, "--tls-ca", files.tlsCa],
  ]);
  expect(code, stderr).toBe(0);
  for (const secret of [CLUSTER_KEY, kept.token]) expect(stdout + stderr).not.toContain(secret);

  await expect(startNameServer({ ...common, clusterKey: undefined, data })).rejects.toThrow(/has principals/);
  nameServer = await startNameServer({ ...common, data, listen });
  expect(await outcome(clients.connect({ token: former.token }, listen).access.whoAmI())).toBe("UNAUTHENTICATED");
  await clients.connect({ token: kept.token }, listen).producer().send("orders", { body: "after" });
  expect((await collect(clients.root.read({ topic: "orders" }))).map((one) => one.text())).toEqual(["before", "after"]);
  // The broker follows the rebuilt store, whose revisions have leapt.
  await clients.connect({ token: CLUSTER_KEY }, listen).access.revokeCredential(kept.id);
  await expect.poll(() => outcome(kept.client.admin.describeTopic("orders"))).toBe("UNAUTHENTICATED");
}, 120_000);
