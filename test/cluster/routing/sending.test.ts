import { expect, it, onTestFinished } from "vitest";
import { all, bodies, clientOf, failure, range, setUp } from "../../client/harness.js";
import { LocalCluster } from "../../support/local-cluster.js";

it("answers keys and counts check-backs on three brokers as on one", async () => {
  const cluster = await LocalCluster.start();
  onTestFinished(() => cluster.close());
  await cluster.settled();
  for (const client of [(await setUp({ shards: 1 })).client, clientOf(cluster.address("a"), { direct: false })]) {
    await client.admin.createTopic({ name: "t" });
    const checks = { firstCheckMs: 20, checkIntervalMs: 50, maxChecks: 2, checkTransaction: () => "unknown" as const };
    const producer = client.producer({ transactionGroup: "shop", ...checks });
    const messages = (idempotencyKey: string) => range(12).map((n) => ({ orderKey: `order-${n}`, idempotencyKey }));
    for (const duplicate of [false, true]) {
      const receipts = await Promise.all(messages("paid").map((message) => producer.send("t", message)));
      expect(receipts).toMatchObject(Array(12).fill({ duplicate }));
    }
    await Promise.all(messages("placed").map((message) => producer.prepare("t", message)));
    const refusals = await Promise.all(messages("placed").map((message) => failure(producer.send("t", message))));
    expect(refusals).toMatchObject(Array(12).fill({ code: "TRANSACTION_UNDECIDED" }));
    expect(await bodies(client, "t")).toHaveLength(12);
    await expect
      .poll(() => all(client.admin.listTransactions()))
      .toMatchObject(Array(12).fill({ checks: 2, parked: true }));
  }
});
