import { rm } from "node:fs/promises";
import { afterAll, expect, it } from "vitest";
import type { GantryError } from "../../../src/client/index.js";
import { startServer } from "../../../src/server/server.js";
import { makeTemporaryDirectory } from "../../support/gantry-process.js";
import { Clients, collect, outcome, writeClusterKey } from "./harness.js";

const folder = await makeTemporaryDirectory();
const server = await startServer({ clusterKey: await writeClusterKey(folder) });
const clients = new Clients(server.address);
const { root } = clients;
afterAll(async () => {
  await clients.close();
  await server.close();
  await rm(folder, { recursive: true });
});

it("applies the rules to each topic of a pattern, also as they change", async () => {
  const producer = root.producer();
  for (const topic of ["orders.eu", "orders.us"]) await producer.send(topic, { body: "1" });
  const [eu, us] = ["orders.eu", "orders.us"].map((topic) => ({ right: "consume", topic, group: "audit" }) as const);
  const { client } = await clients.principal("auditor", eu!);
  const [seen, errors] = [[] as string[], [] as string[]];
  const onError = (error: Error) => errors.push((error as GantryError).code);
  const join = (topic: string | string[]) =>
    client.consume({ topic, group: "audit", onError }, (message) => seen.push(`${message.topic} ${message.text()}`));
  for (const topic of [["orders.eu", "orders.us"], "payments.*"])
    expect(await outcome(join(topic).ready)).toBe("PERMISSION_DENIED");
  errors.length = 0;

  await join("orders.*").ready;
  await expect.poll(() => seen).toEqual(["orders.eu 1"]);
  expect(await collect(root.admin.listGroups({ topic: "orders.us" }))).toEqual([]);
  await root.access.updatePrincipal({ name: "auditor", grant: [us!], revoke: [eu!] });
  await expect.poll(() => errors).toContain("PERMISSION_DENIED");
  for (const topic of ["orders.eu", "orders.us"]) await producer.send(topic, { body: "2" });
  await expect.poll(() => seen.toSorted()).toEqual(["orders.eu 1", "orders.us 1", "orders.us 2"]);
});

it("lets only a topic's consumers reply, and only the requester have the reply", async () => {
  await root.admin.createTopic({ name: "quotes" });
  const asker = await clients.principal("asker", { right: "send", topic: "quotes" });
  const other = await clients.principal("other", { right: "send", topic: "quotes" }, { right: "consume", topic: "x" });
  const pricer = await clients.principal("pricer", { right: "consume", topic: "quotes", group: "prices" });
  await root.admin.createTopic({ name: "x" });
  const message = { idempotencyKey: "quote-1" };
  const waiting = asker.client.request("quotes", message);
  await expect.poll(() => collect(root.read({ topic: "quotes" }))).toHaveLength(1);
  const { id } = (await collect(root.read({ topic: "quotes" })))[0]!;
  expect(await outcome(other.client.reply({ topic: "quotes", id }, {}))).toBe("PERMISSION_DENIED");
  expect(await outcome(other.client.reply({ topic: "x", id }, {}))).toBe("MESSAGE_NOT_FOUND");
  expect(await outcome(other.client.request("quotes", message))).toBe("PERMISSION_DENIED");

  pricer.client.consume({ topic: "quotes", group: "prices" }, (request) => request.reply({ body: "9.99" }));
  expect((await waiting).text()).toBe("9.99");
  expect(await outcome(other.client.request("quotes", message))).toBe("PERMISSION_DENIED");
});
