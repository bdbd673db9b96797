import { rm } from "node:fs/promises";
import type { Browser, Page } from "playwright-core";
import { afterAll, afterEach, beforeAll, expect, it, onTestFinished } from "vitest";
import { type Server, startServer } from "../../src/server/server.js";
import { type Client, connect } from "../../src/client/index.js";
import { ClassicConsumer } from "../server/rocketmq/remoting/consumer.js";
import { Clients, collect, writeClusterKey } from "../server/security/harness.js";
import { makeTemporaryDirectory } from "../support/gantry-process.js";
import { LocalCluster } from "../support/local-cluster.js";
import { describeWith } from "../support/outside-programs.js";
import { actionsOn } from "./actions.js";
import { launchBrowser } from "./browser.js";

describeWith(["chromium"], "the console", () => {
  let [browser, page, server, client] = [] as unknown as [Browser, Page, Server, Client];
  const complaints: string[] = [];

  beforeAll(async () => {
    [browser, server] = await Promise.all([launchBrowser(), startServer({ http: "127.0.0.1:0" })]);
    client = connect(server.address);
    page = await browser.newPage();
    page.on("pageerror", (error) => complaints.push(error.message));
    page.on("console", (line) => /Content Security|Trusted/.test(line.text()) && complaints.push(line.text()));
    page.on("request", (sent) => sent.url().includes("//127.0.0.1:") || complaints.push(sent.url()));
  });

  afterEach(() => expect(complaints.splice(0)).toEqual([]));

  afterAll(async () => {
    await browser.close();
    await client.close();
    await server.close();
  });

  const visit = (path: string, url = server.url) => page.goto(`${url}/#/${path}`);
  const { button, shows, confirm } = actionsOn(() => page);
  const bodies = async (topic: string) => (await collect(client.read({ topic }))).map((message) => message.text());

  it("says what to do on a new server, and sends a first message by keyboard", async () => {
    const response = await visit("");
    expect(response!.headers()["content-security-policy"]).toMatch(/default-src 'none'.*frame-ancestors 'none'/);
    await shows("Healthy: the broker is up.");
    await shows("gantry send orders hello");
    await button("Send a message").press("Enter");
    await page.getByRole("dialog").waitFor();
    for (const text of ["first", "one\ntwo"]) {
      await page.keyboard.insertText(text);
      await page.keyboard.press("Tab");
    }
    await page.keyboard.press("Enter");
    await page.getByLabel("Create the topic first").press("Space");
    await page.keyboard.press("Enter");
    await shows("The topic has no groups yet.");
    expect(await bodies("first")).toEqual(["one\ntwo"]);
    await page.keyboard.press("/");
    await page.keyboard.insertText("nothing");
    await page.keyboard.press("Enter");
    await shows("No message matches");
  });

  it("finds a message by any of its names, and shows its text as text", async () => {
    const body = '{"id":12345678901234567890,"price":19.90,"note":"<img src=x> \u202Egpj.exe"}';
    const message = { body, tag: "<b>\u001b", orderKey: "a/b?c#d", lookupKeys: ["invoice 81"] };
    const { id, queue } = await client.producer().send("texts", message);
    for (const query of [id, "a/b?c#d", "invoice 81", `${queue}/0`]) {
      await visit("topics/texts?q=none");
      await shows("No message matches");
      await visit(`topics/texts?q=${encodeURIComponent(query)}`);
      await shows(id, "aside");
    }
    await page.reload();
    await shows('"id": 12345678901234567890, "price": 19.90, "note": "<img src=x> U+202Egpj.exe"', "pre");
    await shows("<b>U+001B", "aside");
    expect(await page.locator("main img, main b").count()).toBe(0);
    await button("Hex").click();
    await shows("000000 7b 22 69 64", "pre");
  });

  it("pages back through every message once, and tails new ones", async () => {
    const producer = client.producer();
    const sent = Array.from({ length: 70 }, (_, index) => `m${index}`);
    await Promise.all(sent.map((body) => producer.send("stream", { body, orderKey: body })));
    await visit("topics/stream");
    const rows = page.locator("td.fill");
    await expect.poll(() => rows.count()).toBe(50);
    const newest = await rows.allInnerTexts();
    await button("Older").click();
    await expect.poll(() => rows.count()).toBe(20);
    expect([...newest, ...(await rows.allInnerTexts())].sort()).toEqual(sent.sort());
    await button("Live tail").click();
    await expect.poll(() => rows.count()).toBe(50);
    await producer.send("stream", { body: new Uint8Array([0xff, 0]) });
    await shows("2 B of binary data");
  });

  it("leads from the overview to why a group is stuck, and redrives its dead letter", async () => {
    await client.admin.createTopic({ name: "orders" });
    await client.admin.createGroup({ topic: "orders", name: "billing", maxAttempts: 1 });
    const done: string[] = [];
    let broken = true;
    const consumer = client.consume({ topic: "orders", group: "billing", onError: () => undefined }, (message) => {
      if (broken) throw new Error("card declined");
      done.push(message.text());
    });
    onTestFinished(() => consumer.close());
    for (const body of ["pay", "ship"]) await client.producer().send("orders", { body, orderKey: "order-17" });
    await visit("");
    await page
      .getByRole("link", { name: 'Group billing of orders: order key "order-17" is blocked by a dead letter' })
      .click();
    await shows("card declined");
    await page.getByRole("link", { name: "order-17", exact: true }).click();
    await shows("billing Dead letter 1 failed attempt", "aside");
    await page.locator("aside").getByRole("link", { name: "billing" }).click();
    await button("Purge all").click();
    await page.getByRole("dialog").press("Escape");
    broken = false;
    await confirm("Redrive all");
    await expect.poll(() => done).toEqual(["pay", "ship"]);
    await shows("No dead letters");
  });

  it("purges the dead letters that match the text in the box, entered or not, and says which", async () => {
    const group = { topic: "sorted", group: "sorter" };
    await client.admin.createGroup({ topic: group.topic, name: group.group, maxAttempts: 1 });
    const consumer = client.consume({ ...group, onError: () => undefined }, (message) => {
      throw new Error(message.text());
    });
    onTestFinished(() => consumer.close());
    for (const body of ["timeout", "timeout", "timeout", "junk"]) await client.producer().send(group.topic, { body });
    const left = async () => (await collect(client.admin.listDeadLetters(group))).map(({ message }) => message.text());
    await expect.poll(left).toHaveLength(4);
    await visit("groups/sorted/sorter?tab=dead-letters");
    const box = page.getByRole("searchbox", { name: "Find by text in the last error" });
    await box.fill("timeout");
    await box.press("Enter");
    await button("Purge matching").waitFor();
    await box.fill("junk");
    await button("Purge matching").click();
    await shows("That is 1 dead letter with junk in the last error.", "dialog");
    await button("Purge matching", page.getByRole("dialog")).click();
    await expect.poll(left).toEqual(["timeout", "timeout", "timeout"]);
  });

  it("seeks to the offsets of its preview, and deletes only once the name is typed", async () => {
    const group = { topic: "audit", name: "archive" };
    for (const body of ["a", "b", "c"]) await client.producer().send("audit", { body });
    await client.admin.createGroup(group);
    const ready = async () =>
      (await client.admin.describeGroup(group)).status.queues.reduce((sum, queue) => sum + queue.ready, 0);
    await visit("groups/audit/archive?tab=settings");
    await shows("No consumer is connected, with 3 messages waiting.");
    await button("Seek").click();
    await page.getByLabel("Move to").selectOption("latest");
    await shows("This replays none and skips 3 messages.", "dialog");
    expect(await ready()).toBe(3);
    await button("Seek", page.getByRole("dialog")).click();
    await expect.poll(ready).toBe(0);
    await button("Delete group").click();
    expect(await button("Delete group", page.getByRole("dialog")).isDisabled()).toBe(true);
    await page.getByLabel("to confirm").fill("archive");
    await button("Delete group", page.getByRole("dialog")).click();
    await page.waitForURL(/#\/groups$/);
    await visit("groups/audit/archive");
    await shows('"archive"', "[role=alert]");
  });

  it("names an abandoned member with the command that removes it, and deletes it", async () => {
    const own = await startServer({ http: "127.0.0.1:0" });
    const ownClient = connect(own.address);
    onTestFinished(() => visit("").then(() => ownClient.close().then(() => own.close())));
    const pod = ownClient.consume({ topic: "t", group: "cache", mode: "broadcast", member: "pod" }, () => undefined);
    await pod.ready;
    await pod.close();
    const members = async () => (await ownClient.admin.describeGroup({ topic: "t", name: "cache" })).status.members;
    await expect.poll(members).toMatchObject([{ connected: false }]);
    await ownClient.producer().send("t", { body: "" });
    await own.advanceClock(8 * 86_400_000);
    await visit("", own.url);
    await page.getByText("Group cache of t: member pod has been away for 8d").click();
    await page.getByText("From a terminal").first().click();
    await shows(`gantry group delete-member cache --topic t --member pod --server ${own.address}`);
    await confirm("Delete member");
    expect(await members()).toEqual([]);
  });

  it("says that a group's members commit offsets", async () => {
    const own = await startServer({ http: "127.0.0.1:0", rocketmqRemoting: "127.0.0.1:0" });
    const ownClient = connect(own.address);
    onTestFinished(() => visit("").then(() => ownClient.close().then(() => own.close())));
    await ownClient.admin.createTopic({ name: "t" });
    await (await ClassicConsumer.start(own.rocketmqRemoting!, "t")).pull(0);
    await visit("groups", own.url);
    await page.getByRole("link", { name: "g", exact: true }).click();
    await shows("These members are classic RocketMQ clients, which commit offsets.");
  });

  it("commits a transaction, and cancels a timer", async () => {
    const producer = client.producer({ transactionGroup: "checkout", checkTransaction: () => "unknown" });
    await producer.prepare("later", { body: "placed" });
    await producer.send("later", { body: "remind", delayMs: 3_600_000 });
    await visit("transactions");
    await confirm("Commit");
    await shows("Every transaction is decided");
    expect(await bodies("later")).toEqual(["placed"]);
    await visit("timers?topic=later");
    await shows("remind", "td.fill");
    await confirm("Cancel timer", "Drop the message");
    await shows("No timers are pending");
  });

  it("sends with a priority and a time to live, and shows that it has expired", async () => {
    const dialog = page.getByRole("dialog");
    await client.admin.createTopic({ name: "codes" });
    await client.admin.createGroup({ topic: "codes", name: "sms" });
    await visit("topics/codes");
    await button("Send a message").click();
    await dialog.getByLabel("Priority").fill("7");
    await dialog.getByLabel("Time to live").fill("1ms");
    await button("Send", dialog).click();
    await shows("Expired", ".detail");
    expect(await collect(client.read({ topic: "codes" }))).toMatchObject([{ priority: 7, ttlMs: 1 }]);
  });

  it("makes a request, answers one, and cancels timers by key", async () => {
    const dialog = page.getByRole("dialog");
    const responder = client.consume({ topic: "quotes", group: "prices" }, (message) =>
      message.reply({ body: "9.99" }),
    );
    await responder.ready;
    await visit("topics/quotes");
    await button("Send a message").click();
    await dialog.getByLabel("Send it as a request").check();
    await button("Send", dialog).click();
    await shows("9.99", "dialog");
    await button("Close", dialog).click();
    await responder.close();

    const waiting = client.request("quotes", { tag: "by-hand" });
    const byHand = async () => (await collect(client.read({ topic: "quotes", tags: ["by-hand"] })))[0]?.id;
    await expect.poll(byHand).toBeDefined();
    await page.keyboard.press("/");
    await page.keyboard.insertText((await byHand())!);
    await page.keyboard.press("Enter");
    await button("Reply").click();
    await dialog.getByLabel("Body").fill("sold out");
    await button("Send", dialog).click();
    expect((await waiting).text()).toBe("sold out");

    await client.producer().send("quotes", { lookupKeys: ["order-17"], delayMs: 3_600_000 });
    await visit("timers?topic=quotes");
    await shows("order-17");
    await button("Cancel by key").click();
    await dialog.getByLabel("Lookup key").fill("order-17");
    await button("Drop the messages", dialog).click();
    await shows("No timers are pending");
  });

  it("follows the system's theme until one is chosen", async () => {
    const scheme = () => page.evaluate("getComputedStyle(document.documentElement).colorScheme");
    await visit("");
    await page.emulateMedia({ colorScheme: "dark" });
    await expect.poll(scheme).toBe("dark");
    await button("Light mode").click();
    await page.reload();
    await shows("Messages a second");
    expect(await scheme()).toBe("light");
  });

  it("shows the whole cluster from a broker, and says when another broker or its own has gone", async () => {
    const cluster = await LocalCluster.start(["a", "b", "c"], { http: "127.0.0.1:0" });
    onTestFinished(() => cluster.close());
    await visit("brokers", cluster.brokers.get("a")!.url);
    await shows("c · in sync");
    await cluster.brokers.get("c")!.close();
    await visit("", cluster.brokers.get("a")!.url);
    await shows("Broker c is down.");
    await cluster.brokers.get("a")!.close();
    await shows("Health is unknown");
  });

  it("asks for a token, keeps to its rules, and signs out a revoked one", async () => {
    const folder = await makeTemporaryDirectory();
    const guarded = await startServer({ http: "127.0.0.1:0", clusterKey: await writeClusterKey(folder) });
    const clients = new Clients(guarded.address);
    onTestFinished(() =>
      clients
        .close()
        .then(guarded.close)
        .then(() => rm(folder, { recursive: true })),
    );
    await clients.root.producer().send("orders", { body: "confidential" });
    const { id, token } = await clients.principal("reader", { right: "consume", topic: "orders" });
    await visit("topics/orders?live=1", guarded.url);
    await page.getByLabel("Token").fill(token);
    await page.keyboard.press("Enter");
    await shows("confidential");
    await shows("Signed in as reader", ".sidebar");
    expect(await button("Send a message").count()).toBe(0);
    await clients.root.access.revokeCredential(id);
    await shows("has been revoked");
    expect(await page.content()).not.toContain("confidential");
  });
});
