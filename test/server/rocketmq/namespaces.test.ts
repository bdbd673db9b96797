import { rm } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, expect, it, onTestFinished } from "vitest";
import { TopicDefinitionSchema } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { metadataPath } from "../../../src/server/data/data-directory.js";
import { type ServerOptions, startServer } from "../../../src/server/server.js";
import { connect } from "../../../src/client/index.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { openFileStore } from "../../../src/cluster/nameserver/store/file-store.js";
import { decode, encode } from "../../../src/common/rpc/codec.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { Clients, collect, writeClusterKey } from "../security/harness.js";
import { makeTemporaryDirectory, ServeProcess } from "../../support/gantry-process.js";
import { RawClient, signed } from "./raw-client.js";

const folder = await makeTemporaryDirectory();
afterAll(() => rm(folder, { recursive: true }));

function open(address: string, namespace: string, headers = {}) {
  const raw = new RawClient(address, { "x-mq-namespace": namespace, ...headers });
  onTestFinished(() => raw.close());
  return raw;
}

async function start(options: ServerOptions = {}) {
  const server = await startServer({ rocketmq: "127.0.0.1:0", ...options });
  onTestFinished(() => server.close());
  return { server, tenant: (namespace: string, headers = {}) => open(server.rocketmq!, namespace, headers) };
}

const received = async (raw: RawClient, topic: string) =>
  (await raw.receive(topic)).messages.map((message) => `${message.topic.name}: ${message.body}`);
const inField = (resourceNamespace: string) => ({ topic: { name: "orders", resourceNamespace } });

it("gives each namespace its own topic, groups and message ids", async () => {
  const { server, tenant } = await start();
  const namespaces = ["", "shop", "bank"];
  for (const namespace of namespaces) {
    await tenant(namespace).send("orders", "same-id", {}, { body: Buffer.from(`of "${namespace}"`) });
  }
  for (const namespace of namespaces) {
    expect(await received(tenant(namespace), "orders")).toEqual([`orders: of "${namespace}"`]);
  }
  const gantry = connect(server.address);
  onTestFinished(() => gantry.close());
  const names = (await collect(gantry.admin.listTopics())).map(({ name }) => name);
  expect(names).toEqual(["bank.orders", "orders", "shop.orders"]);
});

it("takes the topic's own namespace without the header, and refuses two or an ambiguous one", async () => {
  const { tenant } = await start();
  expect((await tenant("").send("orders", "A", {}, inField("shop"))).status.code).toBe("OK");
  expect(await received(tenant("shop"), "orders")).toEqual(["orders: A"]);
  expect((await tenant("bank").send("orders", "B", {}, inField("shop"))).status.message).toMatch(/two namespaces/);
  for (const namespace of ["shop.eu", "a%b", "-a", "n".repeat(200)]) {
    expect((await tenant(namespace).send("orders", "C")).status).toMatchObject({ code: "BAD_REQUEST" });
  }
  expect((await tenant("shop").send("", "D")).status.code).toBe("ILLEGAL_TOPIC");
});

it("recalls and extends within the namespace", async () => {
  const { tenant } = await start();
  const [shop, bank] = [tenant("shop"), tenant("bank")];
  await Promise.all([shop.send("orders", "now"), bank.send("orders", "now")]);
  const [{ recallHandle }] = (
    await shop.send("orders", "A", { deliveryTimestamp: { seconds: Math.floor(Date.now() / 1000) + 3600 } })
  ).entries;
  const topic = { name: "orders" };
  expect((await bank.call("RecallMessage", { topic, recallHandle })).status.code).toBe("NOT_FOUND");
  expect((await shop.call("RecallMessage", { topic, recallHandle })).status.code).toBe("OK");
  const [{ receiptHandle }] = (await shop.receive("orders")).messages;
  const change = { topic, group: { name: "workers" }, receiptHandle, invisibleDuration: { seconds: 60 } };
  expect((await shop.call("ChangeInvisibleDuration", change)).status.code).toBe("OK");
});

it("holds a principal to the namespace that its rules name", async () => {
  const { server, tenant } = await start({ clusterKey: await writeClusterKey(folder) });
  const clients = new Clients(server.address);
  onTestFinished(() => clients.close());
  await clients.principal("shop", { right: "admin", topic: "shop.*" });
  const { id: key, secret } = await clients.root.access.createAccessKey({ principal: "shop" });
  const codes = async (namespace: string) => {
    const raw = tenant(namespace, signed({ key, secret }));
    return [(await raw.send("orders", "A")).status.code, (await raw.receive("orders")).status.code];
  };
  expect(await codes("shop")).toEqual(["OK", "OK"]);
  for (const namespace of ["bank", ""]) expect(await codes(namespace)).toEqual(["FORBIDDEN", "FORBIDDEN"]);
});

it("never leaves behind what a namespace stored while namespaces were ignored", async () => {
  const data = join(folder, "old");
  const old = await start({ data, rocketmqIgnoreNamespaces: ["shop"] });
  await old.tenant("shop").send("orders", "unread");
  await old.server.close();
  // The first release stored no format version with a topic.
  const store = await openFileStore(nodeDisk, metadataPath(data), silentLogger);
  const values = new Map((await store.list()).map(({ key, value }) => [key, value]));
  const key = [...values.keys()].find((one) => one.startsWith("topics/"))!;
  const topic = decode(TopicDefinitionSchema, Buffer.from(values.get(key)!));
  await store.replace(values.set(key, encode(TopicDefinitionSchema, { ...topic, createdInFormat: 0 })), store.revision);

  const upgraded = await start({ data });
  const [shop, bank] = [upgraded.tenant("shop"), upgraded.tenant("bank")];
  const route = () => shop.call("QueryRoute", { topic: { name: "orders" } });
  for (const { status } of [await shop.send("orders", "A"), await shop.receive("orders"), await route()]) {
    expect(status).toMatchObject({
      code: "BAD_REQUEST",
      message: expect.stringContaining("--rocketmq-ignore-namespaces shop"),
    });
  }
  const gantry = connect(upgraded.server.address);
  await gantry.admin.createTopic({ name: "bank.orders" });
  await gantry.close();
  expect((await bank.send("orders", "new")).status.code).toBe("OK");
  await upgraded.server.close();

  const server = await ServeProcess.start({
    data,
    args: ["--rocketmq", "127.0.0.1:0", "--rocketmq-ignore-namespaces", "shop, old.one"],
  });
  onTestFinished(() => server.dispose());
  const [, address] = await server.process.waitFor("stdout", /RocketMQ clients: (\S+)/);
  expect(await received(open(address!, "shop"), "orders")).toEqual(["orders: unread"]);
  expect(await received(open(address!, "bank"), "orders")).toEqual(["orders: new"]);
});
