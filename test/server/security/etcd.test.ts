import { rm } from "node:fs/promises";
import { expect, it, onTestFinished } from "vitest";
import { startEtcdNameServer } from "../../../src/server/node/start-node.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { EtcdCluster } from "../../support/etcd-cluster.js";
import { makeTemporaryDirectory, runGantry } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { Clients, outcome, writeClusterKey } from "./harness.js";

describeWith(["etcd"], "name servers on etcd", () => {
  it("make the first token at a standby, and keep tokens and revocations through a change of the active one", async () => {
    const [etcd, folder] = await Promise.all([EtcdCluster.start({ members: 1 }), makeTemporaryDirectory()]);
    onTestFinished(() => etcd.dispose().then(() => rm(folder, { recursive: true })));
    const clusterKey = await writeClusterKey(folder);
    const start = async () => {
      const node = await startEtcdNameServer({
        etcd: { etcd: etcd.endpoints },
        clusterKey,
        disk: nodeDisk,
        clock: systemClock,
      });
      onTestFinished(() => node.close());
      return node;
    };
    const [active, standby] = [await start(), await start()];
    const clients = new Clients(standby.address);
    onTestFinished(() => clients.close());

    const { stdout, stderr } = await runGantry([
      "token",
      "bootstrap",
      "--cluster-key",
      clusterKey,
      "--server",
      standby.address,
    ]);
    expect(stdout, stderr).toMatch(/^gantry_\w+\n$/);
    const { access } = clients.connect({ token: stdout.trim() });
    const former = await clients.principal("former");
    await access.revokeCredential(former.id);
    await active.close();
    await access.createPrincipal({ name: "later" });
    expect(await outcome(former.client.access.whoAmI())).toBe("UNAUTHENTICATED");
  });
});
