import { rm } from "node:fs/promises";
import { afterAll, expect, it, onTestFinished } from "vitest";
import { GiveUpError } from "../../src/client/index.js";
import { SharedWork } from "../../src/server/api/diagnosis/shared-work.js";
import { ManualClock } from "../support/manual-clock.js";
import { Rates } from "../../src/server/api/diagnosis/rates.js";
import { startServer } from "../../src/server/server.js";
import { makeTemporaryDirectory, runGantry } from "../support/gantry-process.js";
import { Clients, CLUSTER_KEY, collect, writeClusterKey } from "./security/harness.js";

const folder = await makeTemporaryDirectory();
const server = await startServer({ clusterKey: await writeClusterKey(folder), http: "127.0.0.1:0" });
const clients = new Clients(server.address);
const { root } = clients;
afterAll(async () => {
  await clients.close();
  await server.close();
  await rm(folder, { recursive: true });
});

const gantry = (words: string) => runGantry([...words.split(" "), "--server", server.address, "--token", CLUSTER_KEY]);

/** Each key's first message becomes a dead letter, with one message behind it. */
async function block(topic: string, group: string, keys: string[]) {
  await root.admin.createTopic({ name: topic, queues: 2 });
  await root.admin.createGroup({ topic, name: group, maxAttempts: 1, from: "latest" });
  const producer = root.producer();
  await Promise.all([...keys, ...keys].map((orderKey) => producer.send(topic, { body: "", orderKey })));
  const fail = () => Promise.reject(new Error(`secret of ${topic}`));
  const consumer = root.consume({ topic, group, onError: () => undefined }, fail);
  onTestFinished(() => consumer.close());
  const figures = async () => (await root.admin.describeGroup({ topic, name: group })).figures;
  await expect.poll(figures).toMatchObject({ dead: keys.length, inFlight: 0 });
}

it("gives the same findings to the SDK, the command and the metrics, and to a caller only what it may see", async () => {
  await block("payroll", "bank", ["k"]);
  await block("orders", "billing", ["k"]);
  await root.admin.createGroup({ topic: "orders", name: "mail", from: "latest" });
  const expected = {
    severity: "problem",
    findingCount: 2,
    totals: { topics: 2, groups: 3, messages: 4, backlog: 2, dead: 2, complete: true },
  };
  await expect.poll(() => root.admin.diagnose()).toMatchObject(expected);
  const [found] = (await root.admin.diagnose()).findings;
  expect((await root.admin.describeGroup({ topic: "orders", name: "billing" })).findings).toEqual([found]);
  expect((await gantry("group status billing")).stdout).toContain(found!.text);
  const { stdout } = await gantry("cluster status");
  expect(stdout).toContain(`Group billing of orders: o${found!.text.slice(1)}`);
  expect(stdout).toMatch(new RegExp(`gantry group skip billing --topic orders .* --server ${server.address}`));
  const metrics = await fetch(`${server.url}/metrics`, { headers: { authorization: `Bearer ${CLUSTER_KEY}` } });
  expect(await metrics.text()).toContain('gantry_findings{kind="blocked"} 2');

  const { client: mailer } = await clients.principal("mailer", { right: "consume", topic: "orders", group: "mail" });
  expect(await mailer.admin.diagnose()).toMatchObject({
    summary: "Healthy: the broker is up, and no group that you may see is stuck.",
    findings: [],
    totals: { topics: 1, groups: 1, messages: 2, backlog: 0, dead: 0 },
  });
  expect(await collect(mailer.admin.listTopicSummaries())).toMatchObject([{ name: "orders", groups: 1 }]);
  expect(await collect(mailer.admin.listGroupSummaries())).toMatchObject([{ name: "mail" }]);
});

it("shows a transaction's message only to a caller that may consume it, also through a search", async () => {
  const producer = root.producer({ transactionGroup: "checkout", checkTransaction: () => "unknown" });
  await producer.prepare("half", { body: "confidential".padEnd(5000), orderKey: "k" });
  const { client: watcher } = await clients.principal("watcher", { right: "inspect", topic: "half" });
  const query = { withPreviews: true, search: "confidential" };
  expect(await collect(root.admin.listTransactions(query))).toMatchObject([
    { preview: { orderKey: "k", bodyBytes: 5000, body: { length: 1024 } } },
  ]);
  expect(await collect(watcher.admin.listTransactions(query))).toEqual([]);
  expect((await collect(watcher.admin.listTransactions({ withPreviews: true }))).map(({ preview }) => preview)).toEqual(
    [undefined],
  );
});

it("lists blocked keys past those that a group's status holds, and counts dead letters to their end", async () => {
  const keys = Array.from({ length: 2100 }, (_, index) => `key-${index}`);
  await block("wide", "worker", keys);
  const blockers = await collect(root.admin.listBlockers({ topic: "wide", name: "worker", pageSize: 400 }));
  expect(blockers.map(({ orderKey }) => orderKey).sort()).toEqual(keys.toSorted());
  expect((await gantry("group blockers worker --search KEY-2099")).stdout).toMatch(/^BLOCKED KEY.*\nkey-2099 .*\n$/);
  expect((await gantry("dead-letter count worker")).stdout).toContain(
    "2,100  secret of wide\n2,100 dead letters in all.",
  );
  expect((await gantry("dead-letter purge worker --all")).stderr).toContain(
    "all dead letters in group worker of wide (2,100 messages)",
  );
  expect((await gantry("group skip worker --order-key none --yes")).stdout).toContain(
    "Skipped 0 messages. No such message",
  );
});

it("lists a topic as soon as it is created or deleted, while others poll", async () => {
  const names = async () => (await collect(root.admin.listTopicSummaries({ search: "NEW" }))).map(({ name }) => name);
  for (let round = 0; round < 5; round++) {
    await Promise.all([root.admin.diagnose(), root.admin.createTopic({ name: "new" }), root.admin.diagnose()]);
    expect(await names()).toEqual(["new"]);
    await root.admin.deleteTopic("new");
    expect(await names()).toEqual([]);
  }
});

it("finds a dead letter that blocks its key behind a thousand keys that only wait for a retry", async () => {
  const group = { topic: "crowd", name: "worker" };
  await root.admin.createTopic({ name: "crowd", queues: 1 });
  await root.admin.createGroup({ ...group, backoffMs: [59_000] });
  const producer = root.producer();
  await Promise.all(Array.from({ length: 1100 }, (_, at) => producer.send("crowd", { body: "", orderKey: `k${at}` })));
  const consumer = root.consume({ topic: "crowd", group: "worker", onError: () => undefined }, ({ orderKey }) => {
    throw orderKey === "k1050" ? new GiveUpError("declined") : new Error("busy");
  });
  onTestFinished(() => consumer.close());
  await expect.poll(async () => (await root.admin.describeGroup(group)).status.blockerCount).toBe(1100);
  const { findings, status } = await root.admin.describeGroup(group);
  expect(status.blockers).toHaveLength(1000);
  expect(findings[0]).toMatchObject({ kind: "blocked", text: expect.stringContaining("k1050") });
  expect(findings[1]).toMatchObject({ kind: "failing", severity: "warning", text: expect.stringContaining("1,099") });
});

it("shows what an operator has just done, though it changes no definition", async () => {
  await block("fresh", "worker", ["k"]);
  // Otherwise the message behind the purged dead letter would become the next one.
  await root.admin.pauseGroup({ topic: "fresh", name: "worker" });
  const dead = async () => (await collect(root.admin.listGroupSummaries({ topic: "fresh" })))[0]!.figures?.dead;
  await expect.poll(dead).toBe(1);
  await root.admin.purgeDeadLetters({ topic: "fresh", group: "worker", all: true });
  expect(await dead()).toBe(0);
});

it("gives a seek's counts as upper bounds if the group has a filter", async () => {
  await root.producer().send("mixed", { body: "", tag: "other" });
  for (const [name, filter] of Object.entries({ tags: { tags: ["paid"] }, sql: { filter: "a > 1" }, none: {} })) {
    await root.admin.createGroup({ topic: "mixed", name, from: "latest", ...filter });
    const [move] = await root.admin.seekGroup({ topic: "mixed", name, to: "earliest", dryRun: true });
    expect(move!.effect!.approximate).toBe(name !== "none");
  }
});

it("surveys again after a change, but for a bounded share of the time under constant changes", async () => {
  const clock = new ManualClock();
  let runs = 0;
  const surveys = new SharedWork(clock, () => Promise.resolve({ result: ++runs, workMs: 1000 }));
  expect([await surveys.result(), await surveys.result()]).toEqual([1, 1]);
  surveys.noteChange();
  expect(await Promise.all([surveys.result(), surveys.result()])).toEqual([2, 2]);
  for (let step = 0; step < 1800; step++) {
    await clock.advance(500);
    surveys.noteChange();
    await surveys.result();
  }
  expect(runs).toBeGreaterThan(90);
  expect(runs).toBeLessThan(210);
});

it("gives no rate without an earlier reading that is recent", () => {
  const rates = new Rates();
  const read = (timeMs: number, count: number) => (rates.begin(timeMs), rates.of("t", count));
  expect([read(0, 0), read(2000, 10), read(2100, 11), read(4000, 50), read(90_000, 60)]).toEqual([
    undefined,
    5,
    5,
    20,
    undefined,
  ]);
});
