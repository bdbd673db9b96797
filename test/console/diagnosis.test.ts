// The console must say what is so. Each test sets up a state in which it once said otherwise.
import type { Browser, Page } from "playwright-core";
import { afterAll, afterEach, beforeAll, expect, it, onTestFinished } from "vitest";
import { type Client, connect, type GroupSettings, type Handler } from "../../src/client/index.js";
import { type Server, startServer } from "../../src/server/server.js";
import { collect, outcome } from "../server/security/harness.js";
import { describeWith } from "../support/outside-programs.js";
import { actionsOn } from "./actions.js";
import { launchBrowser } from "./browser.js";

const range = (count: number) => Array.from({ length: count }, (_, index) => index);
const HOUR_MS = 3_600_000;

describeWith(["chromium"], "what the console says", () => {
  let [browser, page, server, client] = [] as unknown as [Browser, Page, Server, Client];
  const errors: string[] = [];
  const { button, textOf, shows } = actionsOn(() => page);
  const visit = (path: string) => page.goto(`${server.url}/#/${path}`);
  const inDialog = (name: string) => button(name, page.getByRole("dialog"));
  const send = (topic: string, messages: object[]) => {
    const producer = client.producer();
    return Promise.all(messages.map((message) => producer.send(topic, { body: "", ...message })));
  };
  const figures = async (topic: string) => (await client.admin.describeGroup({ topic, name: "g" })).figures;

  /** Makes the group "g", with a consumer. */
  async function consume(topic: string, settings: Partial<GroupSettings>, handler: Handler, queues = 1) {
    await client.admin.createTopic({ name: topic, queues });
    await client.admin.createGroup({ topic, name: "g", ...settings });
    const consumer = client.consume({ topic, group: "g", onError: () => undefined }, handler);
    onTestFinished(() => consumer.close({ timeoutMs: 0 }));
    return consumer;
  }
  const failWithBody: Handler = (message) => {
    if (message.text() !== "") throw new Error(message.text());
  };

  /** The cells of a column on every page of the listing. */
  async function allPages(selector: string) {
    const cells: string[] = [];
    for (let number = 1; ; number++) {
      await shows(`Page ${number} `);
      await page.locator(selector).first().waitFor();
      cells.push(...(await page.locator(selector).allInnerTexts()).map((text) => text.trim()));
      if (await button("Next").isDisabled()) return cells;
      await button("Next").click();
    }
  }

  beforeAll(async () => {
    [browser, server] = await Promise.all([launchBrowser(), startServer({ http: "127.0.0.1:0" })]);
    client = connect(server.address);
    page = await browser.newPage();
    page.on("pageerror", (error) => errors.push(error.message));
  });

  afterEach(() => expect(errors.splice(0)).toEqual([]));

  afterAll(async () => {
    await browser.close();
    await client.close();
    await server.close();
  });

  it("finds the blocked group of the 590th of 600 topics, with true totals", async () => {
    const names = range(600).map((index) => `t${String(index + 1).padStart(3, "0")}`);
    await Promise.all(names.map((name) => client.admin.createTopic({ name, queues: 1 })));
    await Promise.all(names.map((topic) => client.admin.createGroup({ topic, name: "g", maxAttempts: 1 })));
    await consume("t590", { maxAttempts: 1 }, failWithBody);
    await send("t590", [{ body: "declined", orderKey: "k" }, ...range(7).map(() => ({ orderKey: "k" }))]);
    await visit("");
    await shows('Group g of t590: order key "k" is blocked by a dead letter');
    await shows("Backlog 7 Dead letters 1", ".stats");
    expect(await textOf(".verdict.bad")).toContain("1 thing needs attention");
    await visit("topics");
    expect(await allPages("a.name")).toEqual(names);
    await client.admin.pauseGroup({ topic: "t590", name: "g" });
    await visit("groups?q=T59");
    await shows("g t590 Blocked Paused 7", "tbody tr:first-child");
    expect(await page.locator("tbody tr").count()).toBe(10);
  });

  it("names a key that has failed five times, with its error", async () => {
    await consume("failing", { backoffMs: [0, 0, 0, 0, HOUR_MS] }, failWithBody);
    await send("failing", [
      { body: "no such card", orderKey: "order-17" },
      ...range(9).map(() => ({ orderKey: "order-17" })),
    ]);
    await visit("");
    await shows('Group g of failing: order key "order-17" is blocked by a message that is retried in');
    await shows('with 9 or more behind it. After 5 attempts, its last error is "no such card".');
  });

  it("says what a seek back replays, and that the block ends", async () => {
    const consumer = await consume("replay", { maxAttempts: 1 }, failWithBody);
    await send("replay", [{ body: "poison", orderKey: "bad" }, ...range(20).map(() => ({})), { orderKey: "bad" }]);
    const timeMs = Math.ceil(Date.now() / 1000 + 0.01) * 1000;
    await expect.poll(() => Date.now()).toBeGreaterThan(timeMs);
    await send("replay", [{ orderKey: "bad" }, ...range(59).map(() => ({}))]);
    await expect.poll(() => figures("replay")).toMatchObject({ backlog: 2, blocked: 2 });
    await consumer.close();
    await visit("groups/replay/g");
    await button("Seek").click();
    const local = new Date(timeMs - new Date(timeMs).getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
    await page.getByLabel("Time in").fill(local.replace(/:00$/, ""));
    await shows("This replays 59 messages, skips 1 message, and ends the block on 1 sequence.", "dialog");
    await inDialog("Seek").click();
    await expect.poll(() => figures("replay")).toMatchObject({ ready: 60, blocked: 0 });
  });

  it("keeps a refusal on the screen when its row goes, or its dialog was closed", async () => {
    const producer = client.producer({ transactionGroup: "checkout", checkTransaction: () => "unknown" });
    const first = await producer.prepare("refused", { body: "the first", orderKey: "order-1" });
    await visit("transactions");
    await shows("order-1 the first", "tbody");
    await button("Roll back").click();
    await first.commit();
    await inDialog("Roll back").click();
    await shows("Every transaction is decided");
    await shows("committed", "dialog [role=alert]");
    await inDialog("Cancel").click();

    const second = await producer.prepare("refused", { body: "the second" });
    await page.route("**/EndTransaction", async (route) => {
      await inDialog("Close").click();
      await second.commit();
      await route.continue();
    });
    onTestFinished(() => page.unrouteAll());
    await button("Roll back").click();
    await inDialog("Roll back").click();
    await shows("“Roll back” failed", ".late-failures");
    await shows("committed", ".late-failures [role=alert]");
    await button("Dismiss").click();
  });

  it.each([
    { topic: "large", queues: 8, earlier: 40, bytes: 100_000 },
    { topic: "wide", queues: 64, earlier: 128, bytes: 10 },
  ])("lists the newest 50 of a $topic topic, and then the rest", async ({ topic, queues, earlier, bytes }) => {
    await client.admin.createTopic({ name: topic, queues });
    const body = (index: number) => `${index} `.padEnd(bytes, "x");
    await send(
      topic,
      range(earlier).map((index) => ({ body: body(index), queue: index % queues })),
    );
    const sentMs = Date.now();
    await expect.poll(() => Date.now()).toBeGreaterThan(sentMs + 1);
    await send(
      topic,
      range(60).map((index) => ({ body: body(earlier + index), queue: 3 })),
    );
    const listed = async () => (await page.locator("td.fill").allInnerTexts()).map((text) => parseInt(text));
    const newest = range(60).map((index) => earlier + 59 - index);
    await visit(`topics/${topic}`);
    await expect.poll(listed).toEqual(newest.slice(0, 50));
    await button("Older").click();
    await expect.poll(async () => (await listed()).slice(0, 10)).toEqual(newest.slice(50));
    expect(new Set(await listed()).size).toBe(50);
  });

  it("keeps the list and the header in step with sends and purges from elsewhere", async () => {
    await client.admin.createTopic({ name: "elsewhere" });
    await visit("topics/elsewhere");
    await shows("No messages");
    await send(
      "elsewhere",
      range(50).map(() => ({ body: "hello" })),
    );
    await shows("50 messages", ".page-head");
    await expect.poll(() => page.locator("td.fill").count()).toBe(50);
    await send("elsewhere", [{ body: "later" }]);
    await shows("1 newer message");
    await client.admin.purgeTopic("elsewhere");
    await shows("0 messages", ".page-head");
    await shows("No messages");
  });

  it("asks before a send creates a mistyped or deleted topic", async () => {
    await visit("topics");
    await button("Send a message").click();
    await page.getByLabel("Topic", { exact: true }).fill("odrers");
    await inDialog("Send").click();
    await shows('There is no topic "odrers", so nothing was sent.', "dialog");
    expect(await outcome(client.admin.describeTopic("odrers"))).toBe("TOPIC_NOT_FOUND");
    await page.getByLabel("Create the topic odrers").check();
    await inDialog("Send").click();
    await shows("1 message ·", ".page-head");

    await button("Send a message").click();
    await client.admin.deleteTopic("odrers");
    await inDialog("Send").click();
    await shows('There is no topic "odrers"', "dialog");
    expect(await outcome(client.admin.describeTopic("odrers"))).toBe("TOPIC_NOT_FOUND");
  });

  it("counts three consumers with one name as three members", async () => {
    const consumers = range(3).map(() =>
      client.consume({ topic: "named", group: "g", member: "pod" }, () => undefined),
    );
    for (const consumer of consumers) onTestFinished(() => consumer.close());
    await visit("groups/named/g");
    await expect.poll(() => page.getByRole("cell", { name: "pod", exact: true }).count()).toBe(3);
    await visit("groups?q=named");
    await shows("3", "tbody td:last-child");
  });

  it("says why a skip does nothing while an attempt runs", async () => {
    await consume("running", { backoffMs: [0] }, (message) =>
      message.attempt === 1 ? Promise.reject(new Error("once")) : new Promise(() => undefined),
    );
    await send("running", [{ orderKey: "k" }]);
    await visit("groups/running/g");
    await shows("Being tried");
    await button("Skip").click();
    await inDialog("Skip").click();
    await shows("Skipped 0 messages. 1 message is being tried right now", "dialog [role=alert]");
  });

  it("pages and searches blocked keys and dead letters, and purges those of one error", async () => {
    await consume("many", { maxAttempts: 1 }, failWithBody, 2);
    const keys = range(230).map((index) => `key-${index}`);
    await send(
      "many",
      keys.map((orderKey, index) => ({ orderKey, body: index < 200 ? "timeout again" : "timeout" })),
    );
    await expect.poll(() => figures("many")).toMatchObject({ dead: 230 });
    await visit("groups/many/g");
    expect((await allPages("td a.name")).sort()).toEqual(keys.toSorted());
    await page.getByRole("searchbox").fill("KEY-229");
    await expect.poll(() => page.locator("td a.name").allInnerTexts()).toEqual(["key-229"]);

    await visit("groups/many/g?tab=dead-letters");
    await shows("200 timeout again 30 timeout", ".scrolls");
    expect((await allPages(".split td:nth-child(2) bdi:first-child")).sort()).toEqual(keys.toSorted());
    await page.getByRole("link", { name: "timeout", exact: true }).click();
    await button("Purge matching").click();
    await shows("That is 30 dead letters whose last error is timeout.", "dialog");
    await inDialog("Purge matching").click();
    await expect.poll(() => figures("many")).toMatchObject({ dead: 200 });
  });

  it("pages and searches timers, transactions and one key's messages", async () => {
    const bodies = range(130).map((index) => `item-${index}`);
    const producer = client.producer({ transactionGroup: "lists", checkTransaction: () => "unknown" });
    await Promise.all(bodies.map((body) => producer.prepare("lists", { body })));
    await send(
      "lists",
      bodies.map((body) => ({ body, delayMs: HOUR_MS })),
    );
    await send(
      "lists",
      bodies.map((body) => ({ body, orderKey: "one" })),
    );
    for (const path of ["timers?topic=lists", "transactions?show=", "topics/lists?q=one"]) {
      await visit(path);
      expect((await allPages("td.fill")).sort(), path).toEqual(bodies.toSorted());
      if (path.startsWith("topics")) continue;
      await visit(`${path}&q=ITEM-129`);
      await expect.poll(() => page.locator("td.fill").allInnerTexts()).toEqual(["item-129"]);
    }
    expect(await collect(client.admin.listTransactions({ search: "item-12", withPreviews: true }))).toHaveLength(11);
  });
});
