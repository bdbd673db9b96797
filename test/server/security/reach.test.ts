import { createHmac } from "node:crypto";
import { rm } from "node:fs/promises";
import { afterAll, expect, it, onTestFinished } from "vitest";
import { startServer } from "../../../src/server/server.js";
import { RawClient } from "../rocketmq/raw-client.js";
import { makeTemporaryDirectory } from "../../support/gantry-process.js";
import { Clients, collect, writeClusterKey } from "./harness.js";

const folder = await makeTemporaryDirectory();
const server = await startServer({ clusterKey: await writeClusterKey(folder), rocketmq: "127.0.0.1:0" });
const clients = new Clients(server.address);
const { admin, access } = clients.root;
afterAll(async () => {
  await clients.close();
  await server.close();
  await rm(folder, { recursive: true });
});

it("says where a found message stands only in the groups that the caller may inspect", async () => {
  const topic = "orders";
  for (const name of ["billing", "fraud"]) await admin.createGroup({ topic, name });
  const { id } = await clients.root.producer().send(topic, { body: "x" });
  const { client } = await clients.principal("billing", { right: "consume", topic, group: "billing" });
  const groupsSeenBy = async (caller = client) =>
    (await collect(caller.admin.findMessages({ topic, id }))).flatMap(({ standings }) =>
      standings.map((one) => one.group),
    );
  expect(await groupsSeenBy()).toEqual(["billing"]);
  expect((await groupsSeenBy(clients.root)).sort()).toEqual(["billing", "fraud"]);
});

it("takes back what a RocketMQ consumer holds when its rule is revoked, and serves it again when it is granted", async () => {
  const topic = "payments";
  const rule = { right: "consume", topic } as const;
  await clients.root.producer().send(topic, { body: "x" });
  await access.createPrincipal({ name: "worker", rules: [rule] });
  const { id, secret } = await access.createAccessKey({ principal: "worker" });
  const date = "20260101T000000Z";
  const signature = createHmac("sha1", secret).update(date).digest("hex");
  const raw = new RawClient(server.rocketmq!, {
    authorization: `MQv2-HMAC-SHA1 Credential=${id}, SignedHeaders=x-mq-date-time, Signature=${signature}`,
    "x-mq-date-time": date,
  });
  onTestFinished(() => raw.close());
  const inFlight = async () =>
    (await admin.describeGroup({ topic, name: "workers" })).status.queues.reduce((sum, one) => sum + one.inFlight, 0);
  expect((await raw.receive(topic)).messages).toHaveLength(1);
  expect(await inFlight()).toBe(1);

  await access.updatePrincipal({ name: "worker", revoke: [rule] });
  await expect.poll(inFlight).toBe(0);
  expect((await raw.receive(topic)).status.code).toBe("FORBIDDEN");

  await access.updatePrincipal({ name: "worker", grant: [rule] });
  const { messages } = await raw.receive(topic);
  expect(messages).toMatchObject([{ deliveryAttempt: 1 }]);
  expect((await raw.ack(...messages)).status.code).toBe("OK");
});
