import { execFileSync } from "node:child_process";
import { mkdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { inspect } from "node:util";
import { expect, it, onTestFinished } from "vitest";
import { startServer } from "../../../src/server/server.js";
import { makeTemporaryDirectory } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { Clients, collect, outcome, recordingLogger, writeClusterKey } from "./harness.js";

describeWith(["root", "mount"], "a principal with a topic of its own", () => {
  it("learns no other's names from lists, risks or errors, even on a full disk", async () => {
    const folder = await makeTemporaryDirectory();
    const mount = join(folder, "disk");
    mkdirSync(mount);
    execFileSync("mount", ["-t", "tmpfs", "-o", "size=16m", "tmpfs", mount]);
    onTestFinished(() => {
      execFileSync("umount", [mount]);
      rmSync(folder, { recursive: true });
    });
    const logger = recordingLogger();
    const server = await startServer({ data: join(mount, "data"), clusterKey: await writeClusterKey(folder), logger });
    const clients = new Clients(server.address);
    onTestFinished(() => clients.close().then(() => server.close()));

    const { client: other } = await clients.principal("secret-principal", { right: "admin", topic: "secret*" });
    await other.admin.createTopic({ name: "secret-topic", replication: "async" });
    await other.admin.createGroup({ topic: "secret-topic", name: "secret-group" });
    const { id } = await other.producer().send("secret-topic", { body: Buffer.alloc(1_000_000) });
    const half = await other
      .producer({ transactionGroup: "secret-checkers", checkTransaction: () => "unknown" })
      .prepare("secret-topic", { body: "x" });
    await clients.root.admin.createGroup({ topic: "mine", name: "secret-auditors" });
    const { client } = await clients.principal("me", { right: "send", topic: "mine" });
    const producer = client.producer();
    await producer.send("mine", { body: "x" });

    const send = () => producer.send("mine", { body: Buffer.alloc(300_000) }, { timeoutMs: 1000 });
    await expect.poll(() => outcome(send()), { interval: 1 }).toBe("DISK_FULL");
    const { admin, access } = client;
    const answers = await Promise.allSettled([
      send(),
      admin.describeCluster(),
      admin.describeTopic("mine"),
      collect(admin.listTopics()),
      collect(admin.listGroups()),
      collect(admin.listTransactions()),
      collect(access.listPrincipals()),
      admin.commitTransaction(half.id),
      producer.cancelDelayed("mine", id),
    ]);
    expect(answers[0]).toMatchObject({ reason: { code: "DISK_FULL" } });
    expect(inspect(answers, { depth: null })).not.toMatch(/secret-|TypeError/);
    const logged = logger.lines.filter(({ msg }) => msg === "Refused sends for lack of disk space");
    expect(logged).toMatchObject([{ reason: expect.stringContaining('Topic "secret-topic" holds') }]);
  });
});
