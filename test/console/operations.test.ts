import { rm } from "node:fs/promises";
import { join } from "node:path";
import type { Browser, Page } from "playwright-core";
import { afterAll, afterEach, beforeAll, expect, it, onTestFinished } from "vitest";
import { type Client, connect } from "../../src/client/index.js";
import { TOPIC_SETTINGS } from "../../src/common/model/settings.js";
import { type Server, startServer } from "../../src/server/server.js";
import { LocalCluster } from "../support/local-cluster.js";
import { describeWith } from "../support/outside-programs.js";
import { actionsOn } from "./actions.js";
import { launchBrowser } from "./browser.js";

describeWith(["chromium"], "an operator in the console", () => {
  let [browser, page, server, client] = [] as unknown as [Browser, Page, Server, Client];
  const errors: string[] = [];

  beforeAll(async () => {
    [browser, server] = await Promise.all([launchBrowser(), startServer({ http: "127.0.0.1:0" })]);
    client = connect(server.address);
    page = await browser.newPage({ timezoneId: "Asia/Kolkata", permissions: ["clipboard-read", "clipboard-write"] });
    page.on("pageerror", (error) => errors.push(error.message));
  });

  afterEach(() => expect(errors.splice(0)).toEqual([]));

  afterAll(async () => {
    await browser.close();
    await client.close();
    await server.close();
  });

  const visit = (path: string, url = server.url) => page.goto(`${url}/#/${path}`);
  const { button, shows, confirm } = actionsOn(() => page);
  const dialog = () => page.getByRole("dialog");
  const fill = (label: string, text: string) => dialog().getByLabel(label, { exact: true }).fill(text);
  const bodies = () => page.locator("td.fill").allInnerTexts();
  async function submit(verb: string) {
    await button(verb, dialog()).click();
    await dialog().waitFor({ state: "detached" });
  }

  it("creates a topic and a group, and is told what an edit would remove", async () => {
    await visit("topics");
    await button("Create topic").click();
    await fill("Name", "orders");
    expect(await dialog().locator("input, select").count()).toBe(1 + TOPIC_SETTINGS.length);
    await fill("Retention", "7");
    await button("Create", dialog()).click();
    await shows('Retention: "7" has no unit.', "dialog");
    await fill("Retention", "7d");
    await submit("Create");
    await visit("topics/orders?tab=groups");
    await button("Create group").click();
    await fill("Name", "billing");
    await fill("Backoff", "1s, 2m");
    await fill("Filter", "region = 'eu'");
    await submit("Create");
    for (const body of ["a", "b"]) await client.producer().send("orders", { body, properties: { region: "eu" } });

    await visit("groups/orders/billing?tab=settings");
    await button("Edit").click();
    await fill("Tags", "paid");
    await shows("pass over its waiting messages", "dialog");
    await page.getByLabel("I accept this").check();
    await submit("Save");
    const group = await client.admin.describeGroup({ topic: "orders", name: "billing" });
    expect(group).toMatchObject({ tags: ["paid"], filter: "region = 'eu'", backoffMs: [1000, 120_000] });

    await visit("topics/orders?tab=settings");
    await shows("Idempotency window");
    await button("Edit").click();
    await client.admin.updateTopic({ name: "orders", queues: 9 });
    await fill("Max age", "30m");
    await shows('This would remove 2 messages of topic "orders" within an hour, even if unread.', "dialog");
    await button("Save", dialog()).click();
    await shows("Nothing was changed.", "dialog");
    await page.getByLabel("I accept this").check();
    await submit("Save");
    const topic = await client.admin.describeTopic("orders");
    expect(topic).toMatchObject({ queues: 9, retentionMs: 7 * 86_400_000, maxAgeMs: 1_800_000 });
  });

  it("rebalances a topic after a preview, and names a refused setting as its form does", async () => {
    await client.admin.createTopic({ name: "spread", queues: 2 });
    await visit("topics/spread?tab=settings");
    await button("Rebalance").click();
    await fill("Queues", "5");
    await shows("The order keys of spread would use 5 queues", "dialog");
    expect(await client.admin.describeTopic("spread")).toMatchObject({ queues: 2 });
    await button("Rebalance", dialog()).click();
    await shows("now use 5 queues", "dialog");
    await submit("Close");
    expect(await client.admin.describeTopic("spread")).toMatchObject({ queues: 5 });

    await client.admin.createGroup({ topic: "spread", name: "g" });
    await visit("groups/spread/g?tab=settings");
    await button("Edit").click();
    await fill("Max lease", "1s");
    await button("Save", dialog()).click();
    await shows("Max lease: 1s is less than Ack timeout, which is 30s.", "dialog");
    await submit("Cancel");
  });

  it("seeks one queue to an offset, and leaves the other", async () => {
    const group = { topic: "replay", name: "g" };
    await client.admin.createTopic({ name: group.topic, queues: 2 });
    await client.admin.createGroup(group);
    for (const queue of [0, 1, 1]) await client.producer().send(group.topic, { body: "a", queue });
    await visit("groups/replay/g");
    await button("Seek").click();
    await dialog().getByRole("combobox").selectOption("offset");
    await fill("Queue", "1");
    await fill("Offset", "1");
    await shows("skips 1 message", "dialog");
    await submit("Seek");
    expect((await client.admin.describeGroup(group)).status.queues).toMatchObject([{ offset: 0 }, { offset: 1 }]);
  });

  it("goes to a time, shares the place, pages forward without holes, and pauses the tail", async () => {
    const send = (prefix: string, length: number) =>
      Promise.all(
        Array.from({ length }, (_, index) =>
          client.producer().send("clock", { body: prefix + index, orderKey: `${index}` }),
        ),
      );
    await send("early", 3);
    const local = new Date(Date.now() + 60_000 + 5.5 * 3_600_000).toISOString().slice(0, 16);
    await server.advanceClock(120_000);
    await send("late", 120);
    await visit("topics/clock");
    await shows("Stored (UTC+5:30)");
    await button("Go to time").click();
    await page.getByLabel("Time in Asia/").fill(local);
    await submit("Go");
    await expect.poll(async () => (await bodies()).sort()).toEqual(["early0", "early1", "early2"]);
    await page.locator(".row-link").first().click();
    await button("Copy link", page.locator("aside")).click();
    await button("Copied").waitFor();
    const link = await page.evaluate<string>("navigator.clipboard.readText()");
    await page.goto("about:blank");
    await page.goto(link);
    await shows("early", "pre");
    await shows(" UTC+5:30", "aside");
    const seen = new Set(await bodies());
    expect(seen.size).toBe(3);
    for (const size of [53, 103, 123]) {
      await button("Newer").click();
      await expect.poll(async () => (await bodies()).reduce((all, body) => all.add(body), seen).size).toBe(size);
    }

    await button("Live tail").click();
    await send("tailed", 1);
    await shows("tailed0");
    const rows = await bodies();
    await button("Live tail").click();
    await expect.poll(() => page.url()).toContain("before=");
    await send("unseen", 60);
    await page.reload();
    await shows("60 newer messages");
    expect(await bodies()).toEqual(rows);
  });

  it("keeps a list's page in the URL, and the keyboard's focus through actions", async () => {
    await Promise.all(
      Array.from({ length: 102 }, (_, index) =>
        client.producer().send("later", { body: `${index}`, delayMs: 86_400_000 }),
      ),
    );
    await visit("timers?topic=later");
    await button("Next").click();
    await page.reload();
    await shows("Page 2");
    await expect.poll(bodies).toHaveLength(2);
    await button("Cancel timer").first().press("Enter");
    await button("Drop the message").press("Enter");
    await expect.poll(bodies).toHaveLength(1);
    await shows("Cancel timer", "button:focus");
  });

  it("opens zero bytes as hex, formats large JSON, fetches a body once, and refuses one too large", async () => {
    const zeros = await client.producer().send("bodies", { body: new Uint8Array(1_000_000), orderKey: "zeros" });
    const json = JSON.stringify({ first: 1, text: "two words ".repeat(10_000) });
    await client.producer().send("bodies", { body: json, orderKey: "json" });
    const sizes: number[] = [];
    await page.route("**/FindMessages", async (route) => {
      const response = await route.fetch();
      sizes.push((await response.body()).length);
      await route.fulfill({ response });
    });
    await visit("topics/bodies?q=zeros");
    await shows(zeros.id, "aside h2");
    await shows("Hex", "aside [aria-pressed=true]");
    const calls = sizes.length;
    await expect.poll(() => sizes.length).toBeGreaterThan(calls + 2);
    expect(sizes.filter((size) => size > 10_000)).toHaveLength(1);
    await page.unrouteAll({ behavior: "wait" });
    await visit("topics/bodies?q=json");
    await shows('{ "first": 1, "text": "two words two words', "pre");
    await button("Send a message").click();
    await page.evaluate(
      `Object.assign(document.querySelector("dialog textarea"), { hidden: true, value: "x".repeat(5e6) }).rows`,
    );
    await button("Send", dialog()).click();
    await shows("4,000,000", "dialog [role=alert]");
    await button("Cancel").click();
  });

  it.each([1024, 390])(
    "brings a clicked message into view at %i px, and keeps long keys and buttons in it",
    async (width) => {
      const [topic, key] = [`narrow-${width}`, "customer/emea/".repeat(12)];
      await Promise.all(Array.from({ length: 40 }, () => client.producer().send(topic, { body: "x" })));
      await client.producer().send(topic, { body: "x", orderKey: `${key}1`, delayMs: 86_400_000 });
      await page.setViewportSize({ width, height: 700 });
      await visit(`topics/${topic}`);
      await expect.poll(bodies).toHaveLength(40);
      await page.locator(".row-link").last().click();
      await page.getByLabel("Body", { exact: true }).waitFor();
      const { y } = (await page.locator("aside h2").boundingBox())!;
      expect(y).toBeGreaterThanOrEqual(0);
      expect(y).toBeLessThan(350);
      await visit(`timers?topic=${topic}`);
      const cancel = (await button("Cancel timer").boundingBox())!;
      expect(cancel.x + cancel.width).toBeLessThanOrEqual(width);
      expect((await page.getByText(key).boundingBox())!.width).toBeLessThanOrEqual(280);
      expect(await page.evaluate("document.documentElement.scrollWidth")).toBe(width);
    },
  );

  it("drains, undrains and removes a broker", async () => {
    const cluster = await LocalCluster.start(["a", "b", "c"], { http: "127.0.0.1:0" });
    onTestFinished(() => cluster.close());
    await page.setViewportSize({ width: 1280, height: 900 });
    await visit("brokers", cluster.brokers.get("a")!.url);
    await shows("c · in sync");
    await button("Drain").last().click();
    await shows("leaving each shard with two replicas", "dialog");
    await submit("Drain");
    await confirm("Undrain");
    await expect.poll(() => button("Drain").count()).toBe(3);
    await button("Drain").last().click();
    await submit("Drain");
    await confirm("Remove");
    await expect.poll(() => page.locator("td .name").allInnerTexts()).toEqual(["a", "b"]);
    await button("Edit").click();
    await fill("Replace after", "never");
    await submit("Save");
    await shows("Replace after never");
  });

  it("forces a leader for a shard that lost its only replica, after saying what is lost", async () => {
    const cluster = await LocalCluster.start(["a"], { http: "127.0.0.1:0" });
    const own = connect(cluster.nameServer.address);
    onTestFinished(() => own.close({ timeoutMs: 0 }).then(() => cluster.close()));
    await own.admin.createTopic({ name: "solo", routing: "single", broker: "a" });
    await own.producer().send("solo", { body: "lost" });
    const shard = (await own.admin.describeTopic("solo")).status.queues[0]!.shard;
    await cluster.brokers.get("a")!.close();
    await rm(join(cluster.root, "a", "shards", `${shard}`), { recursive: true });
    await cluster.startBroker("a");
    await visit("brokers", cluster.brokers.get("a")!.url);
    await button("Force a leader", page.getByRole("row", { name: "Single" })).click();
    await shows("All of them are lost, acknowledged or not.", "dialog");
    await page.getByLabel("to confirm").fill(`shard ${shard}`);
    await submit("Force a leader");
    await own.producer().send("solo", { body: "new" });
    await visit("topics/solo", cluster.brokers.get("a")!.url);
    await expect.poll(bodies).toEqual(["new"]);
  });
});
