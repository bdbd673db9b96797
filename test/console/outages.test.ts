// What the console and the command say while processes are killed. The tests run in order, on one cluster.
import { rm } from "node:fs/promises";
import { join } from "node:path";
import type { Browser, Page } from "playwright-core";
import { afterAll, beforeAll, expect, it, vi } from "vitest";
import { type Client, connect } from "../../src/client/index.js";
import {
  freePort,
  makeTemporaryDirectory,
  runGantry,
  type RunningProcess,
  spawnGantry,
} from "../support/gantry-process.js";
import { describeWith } from "../support/outside-programs.js";
import { actionsOn } from "./actions.js";
import { launchBrowser } from "./browser.js";

describeWith(["chromium"], "the console during an outage", () => {
  let [browser, page, client, folder] = [] as unknown as [Browser, Page, Client, string];
  const nodes: Record<string, { address: string; http: string; process?: RunningProcess }> = {};
  const { button, textOf, shows } = actionsOn(() => page);
  const visit = (path: string) => page.goto(`http://${nodes.a!.http}/#/${path}`);
  const gantry = (words: string) => runGantry([...words.split(" "), "--server", nodes.a!.address]);
  const conditions = async () => (await client.admin.describeCluster()).shards.map(({ condition }) => condition);

  async function start(name: string) {
    const node = (nodes[name] ??= { address: `127.0.0.1:${await freePort()}`, http: `127.0.0.1:${await freePort()}` });
    const role = name === "ns" ? ["nameserver"] : ["broker", "--name", name, "--nameserver", nodes.ns!.address];
    node.process = spawnGantry([...role, "--listen", node.address, "--http", node.http, "--data", join(folder, name)]);
  }
  async function kill(name: string) {
    nodes[name]!.process!.child.kill("SIGKILL");
    await nodes[name]!.process!.exited;
  }

  beforeAll(async () => {
    folder = await makeTemporaryDirectory();
    for (const name of ["ns", "a", "b", "c"]) await start(name);
    browser = await launchBrowser();
    page = await browser.newPage();
    client = connect(nodes.a!.address, { direct: false });
    const inSync = async () => (await client.admin.describeCluster()).shards.map((shard) => shard.inSync.length);
    await vi.waitFor(async () => expect(await inSync()).toEqual([3, 3, 3]), { timeout: 50_000 });
    await client.admin.createTopic({ name: "orders", queues: 3 });
    await client.admin.createGroup({ topic: "orders", name: "billing" });
    for (const queue of [0, 1, 2]) await client.producer().send("orders", { body: `before-${queue}`, queue });
    await client.producer().send("orders", { body: "remind", delayMs: 3_600_000 });
  });

  afterAll(async () => {
    await browser.close();
    await client.close({ timeoutMs: 0 });
    await Promise.all(Object.keys(nodes).map(kill));
    await rm(folder, { recursive: true });
  });

  it("goes on through a failover, and shows other topics' transactions while a single topic is down", async () => {
    await client.admin.createTopic({ name: "solo", routing: "single", broker: "c" });
    const producer = client.producer({ transactionGroup: "checkout", checkTransaction: () => "unknown" });
    for (const topic of ["orders", "solo"]) await producer.prepare(topic, { body: `half of ${topic}` });
    expect((await client.admin.describeCluster()).shards.filter(({ leader }) => leader === "c").length).toBeGreaterThan(
      1,
    );
    await visit("topics/orders?live=1");
    await shows("before-2");

    await kill("c");
    for (const queue of [0, 1, 2]) await client.producer().send("orders", { body: `after-${queue}`, queue });
    await expect
      .poll(async () => (await page.locator("td.fill").allInnerTexts()).sort().join())
      .toBe("after-0,after-1,after-2,before-0,before-1,before-2");
    await expect.poll(() => page.getByRole("alert").count()).toBe(0);
    await visit("");
    await shows("Broker c is down.");
    await shows("The state of 1 topic and 0 groups is unknown: shard 3 gave no figures.");
    await shows("Backlog At least 6 Dead letters Unknown", ".stats");
    await shows(`gantry cluster force-leader 3 --server ${nodes.a!.address}`);

    await visit("transactions");
    await shows("half of orders");
    await shows("Shard 3 is down, so its transactions are unknown.");
    expect(await gantry("transaction list")).toMatchObject({
      code: 1,
      stdout: expect.stringContaining("half of orders"),
      stderr: expect.stringContaining(`gantry cluster status --server ${nodes.a!.address}`),
    });
    await button("Commit").click();
    await button("Commit", page.getByRole("dialog")).click();
    await shows("None on the shards that are up");
  });

  it("shows shards as down, and their contents as unknown, with two of three brokers gone", async () => {
    await kill("b");
    await visit("brokers");
    await expect
      .poll(() => page.locator("[aria-label=Shards] td:nth-child(2)").allInnerTexts())
      .toEqual(Array(4).fill("Down"));
    expect(
      await page
        .locator("[aria-label=Shards] .good")
        .filter({ hasText: /^[bc] / })
        .count(),
    ).toBe(0);
    await visit("timers");
    await shows("orders Unknown");
    await visit("groups");
    await shows("billing orders Unknown Unknown");
    await visit("");
    await shows("Backlog Unknown Dead letters Unknown Stored Unknown", ".stats");
    expect((await gantry("cluster status")).stdout).toContain("Messages: unknown. Backlog: unknown.");
    expect((await gantry("group list")).stdout).toMatch(/billing .* \? +\? +unknown/);
    expect(await (await fetch(`http://${nodes.a!.http}/metrics`)).text()).toContain(
      'gantry_health{severity="problem"} 1',
    );
  });

  it("says that the name server is down, and claims nothing about a broker that dies after it", async () => {
    await Promise.all([start("b"), start("c")]);
    await expect.poll(conditions).toEqual(["ok", "ok", "ok", "single"]);
    await kill("ns");
    await kill("c");
    const warning = "The name server is down; this may be out of date.";
    for (const path of ["", "topics", "brokers"]) {
      await visit(path);
      await shows(warning);
    }
    await shows("c Unknown");
    expect(await textOf("tbody")).not.toMatch(/Up|in sync|3 of 3/);
    const { stdout } = await gantry("cluster status");
    expect(stdout).toContain(warning);
    expect(stdout).not.toMatch(/ live | ok$/m);
  });
});
