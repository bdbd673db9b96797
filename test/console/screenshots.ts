// Fills a cluster with a shop's traffic, and photographs every page of the console wide, dark, at 1,024 px and on a phone:
// npx tsx test/console/screenshots.ts FOLDER [PAGE…]
import { join } from "node:path";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { startBroker, startNameServer } from "../../src/server/node/start-node.js";
import { connect } from "../../src/client/index.js";
import { systemClock } from "../../src/common/util/clock.js";
import { nodeDisk } from "../../src/engine/log/disk/node-disk.js";
import { launchBrowser } from "./browser.js";
import { startServer } from "../../src/server/server.js";
import { Clients, writeClusterKey } from "../server/security/harness.js";

const [folder = ".", ...only] = process.argv.slice(2);
const root = await mkdtemp(join(tmpdir(), "gantry-screenshots-"));
const common = { disk: nodeDisk, clock: systemClock };
const LONG = "emea.checkout.payment-authorisations.card-present.settlement-events";
const nameServer = await startNameServer({ ...common, data: join(root, "ns"), http: "127.0.0.1:0" });
const nodes = [nameServer];
for (const name of ["a", "b", "c"]) {
  const place = { name, zone: `eu-west-1${name}`, data: join(root, name), nameServers: [nameServer.address] };
  nodes.push(await startBroker({ ...common, ...place }));
}
const client = connect(nameServer.address);
const { admin } = client;
while ((await admin.describeCluster()).shards.filter(({ inSync }) => inSync.length === 3).length < 3) await sleep(100);

for (const name of ["orders", "payments", "reminders"]) await admin.createTopic({ name, queues: 6 });
await admin.createGroup({ topic: "orders", name: "billing", maxAttempts: 3, backoffMs: [50] });
const consume = (topic: string, group: string, handler: Parameters<typeof client.consume>[1], concurrency = 16) =>
  client.consume({ topic, group, concurrency, member: `${group}-7f9c-1`, onError: () => undefined }, handler);
consume("orders", "billing", ({ orderKey }) => {
  if (orderKey === "order-48213") throw new Error("Card processor answered 422: currency XTS is not supported");
  if (orderKey === "order-48227") throw new Error('duplicate key value violates unique constraint "invoices_pkey"');
});
consume("orders", "shipping", () => sleep(20), 16);
consume("orders", "analytics", () => sleep(80), 2);
consume("payments", "ledger", () => undefined);
consume("payments", "fraud-check", () => sleep(10));

for (const end of ["v1", "v2"]) {
  await admin.createTopic({ name: `${LONG}.${end}` });
  await admin.createGroup({ topic: `${LONG}.${end}`, name: `${LONG}.reconciler` });
}
// Principals need authentication, so those pages come from a server of their own.
const guarded = await startServer({ http: "127.0.0.1:0", clusterKey: await writeClusterKey(root) });
const clients = new Clients(guarded.address);
const { token } = await clients.principal("ops", { right: "admin", cluster: true });
await clients.principal(
  "checkout",
  { right: "send", topic: "orders" },
  { right: "consume", topic: `${LONG}.*`, group: "checkout" },
);
await clients.root.access.createToken({
  principal: "checkout",
  note: "Kubernetes secret checkout-prod",
  expiresInMs: 90 * 86_400_000,
});

const producer = client.producer();
let number = 48_200;
function order(orderNumber: number, tag: string) {
  const items = [{ sku: `TEA-${100 + (orderNumber % 70)}`, quantity: 1 + (orderNumber % 3) }];
  const [orderKey, total] = [`order-${orderNumber}`, ((orderNumber * 7919) % 20_000) / 100];
  const body = JSON.stringify({ orderId: orderKey, status: tag, total, currency: "EUR", items });
  return { body, tag, orderKey, lookupKeys: [`invoice-${orderNumber + 900}`], properties: { region: "eu" } };
}
const traffic = setInterval(() => {
  for (let left = Math.round(6 + 3 * Math.sin(Date.now() / 3000)); left > 0; left--) {
    for (const tag of ["placed", "paid"]) producer.send("orders", order(number, tag)).catch(() => undefined);
    producer.send("payments", order(number++, "captured")).catch(() => undefined);
  }
}, 400);
for (const minutes of [12, 45, 180, 1440])
  await producer.send("reminders", { ...order(48_000 + minutes, "unpaid"), delayMs: minutes * 60_000 });
for (const checkIntervalMs of [100, 600_000, 600_000]) {
  const options = { transactionGroup: "checkout", firstCheckMs: 100, checkIntervalMs, maxChecks: 3 };
  await client.producer({ ...options, checkTransaction: () => "unknown" }).prepare("orders", order(47_990, "placed"));
}

const PAGES = {
  topics: "topics",
  tail: "topics/orders?live=1",
  message: "topics/orders?q=invoice-49113",
  send: "topics/orders?tab=settings",
  groups: "groups",
  group: "groups/orders/billing",
  "dead-letters": "groups/orders/billing?tab=dead-letters",
  seek: "groups/orders/shipping?tab=settings",
  transactions: "transactions",
  timers: "timers?topic=reminders",
  brokers: "brokers",
  "edit-topic": "topics/orders?tab=settings",
  "create-group": "groups",
  "long-names": `groups/${LONG}.v2/${LONG}.reconciler?tab=settings`,
  principals: "access",
  principal: "access/checkout",
  overview: "",
};
const CLICKS: Record<string, string> = {
  send: "Send a message",
  seek: "Seek",
  "edit-topic": "Edit",
  "create-group": "Create group",
};
const LOOKS = [
  ["light", 1280],
  ["dark", 1280],
  ["light", 1024],
  ["light", 390],
] as const;
const browser = await launchBrowser();
try {
  const page = await browser.newPage({ viewport: { width: 1280, height: 900 } });
  await page.addInitScript(
    `if (location.origin === "${guarded.url}") sessionStorage.setItem("gantry.token", "${token}")`,
  );
  page.on("pageerror", console.error);
  for (const [name, path] of Object.entries(PAGES)) {
    if (only.length > 0 && !only.includes(name)) continue;
    // This picture goes into the docs.
    if (name === "overview") for (const end of ["v1", "v2"]) await admin.deleteTopic(`${LONG}.${end}`);
    await page.goto(`${name.startsWith("principal") ? guarded.url : nameServer.url}/#/${path}`);
    if (CLICKS[name]) await page.getByRole("button", { name: CLICKS[name] }).click();
    if (name === "edit-topic") await page.getByLabel("Max age").fill("10m");
    if (name === "message") await page.locator(".row-link").first().click();
    await page.locator(".loading").first().waitFor({ state: "detached" });
    await sleep(name === "overview" ? 50_000 : 1000);
    for (const [colorScheme, width] of LOOKS) {
      await page.setViewportSize({ width, height: 900 });
      await page.emulateMedia({ colorScheme });
      await page.locator(`html[data-theme=${colorScheme}]`).waitFor();
      await page.screenshot({ path: join(folder, `${name}-${colorScheme}-${width}.png`) });
    }
    await page.keyboard.press("Escape");
    await page.setViewportSize({ width: 1280, height: 900 });
  }
} finally {
  clearInterval(traffic);
  await browser.close();
  await client.close({ timeoutMs: 0 });
  await clients.close();
  for (const node of [...nodes, guarded]) await node.close();
  await rm(root, { recursive: true });
}
