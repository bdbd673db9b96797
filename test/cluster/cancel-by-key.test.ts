import { expect, it, onTestFinished } from "vitest";
import { Producer } from "../../gen/gantry/v1/producer_pb.js";
import { connect } from "../../src/client/index.js";
import { createClient } from "../../src/client/v1/index.js";
import { LocalCluster } from "../support/local-cluster.js";

it("cancels the timers that it finds, and names a shard whose outbox it cannot ask", { timeout: 120_000 }, async () => {
  const cluster = await LocalCluster.start(["a", "b"], { replicas: 1 });
  onTestFinished(() => cluster.close());
  const client = connect(cluster.address("a"));
  onTestFinished(() => client.close());
  const stub = createClient(Producer, cluster.address("a"));
  onTestFinished(() => stub.close());
  await client.admin.createTopic({ name: "timeouts", routing: "single", broker: "a" });
  await client.producer().send("timeouts", { lookupKeys: ["order-17"], delayMs: 3_600_000 });
  const { id } = (await cluster.status()).shards.find(({ leader }) => leader === "b")!;
  const cancel = () => stub.cancelDelayed({ topic: "timeouts", lookupKey: "order-17" });

  await cluster.brokers.get("b")!.close();
  const unavailable = { code: "UNAVAILABLE", retryable: true };
  await expect(cancel()).rejects.toMatchObject(unavailable);
  expect((await client.admin.describeTopic("timeouts")).status.delayed).toBe(0);
  // The error names the first shard that does not answer in time. After a stall, that may be one of a's.
  await expect
    .poll(() => cancel().catch((error: unknown) => error), { timeout: 60_000 })
    .toMatchObject({ ...unavailable, message: expect.stringContaining(`Shard ${id} does not answer`) });
  await cluster.startBroker("b");
  await expect.poll(cancel, { timeout: 60_000 }).toMatchObject({ count: 0n });
});
