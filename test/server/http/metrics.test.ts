import { execFileSync } from "node:child_process";
import { readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { startServer } from "../../../src/server/server.js";
import { connect } from "../../../src/client/index.js";
import { MEASURED_MAX } from "../../../src/engine/shard/queries/measures.js";
import { makeTemporaryDirectory, PROJECT_ROOT } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { RemotingClient } from "../../support/remoting-client.js";

const CLUSTER_INFO = 106;
const ALERTS = join(PROJECT_ROOT, "deploy/alerts.yml");
const scrape = async ({ url }) => (await fetch(`${url}/metrics`)).text();
const seriesIn = (text) =>
  Object.fromEntries([...text.matchAll(/^(\w\S*) (\S+)$/gm)].map(([, name, value]) => [name, +value]));
const namesIn = (text) =>
  new Set(text.match(/\b(gantry|process)_[a-z_]+/g).map((name) => name.replace(/_(bucket|sum|count)$/, "")));

let page: string;
let startedMs: number;
let server;

beforeAll(async () => {
  server = await startServer({ http: "127.0.0.1:0", rocketmqRemoting: "127.0.0.1:0" });
  const client = connect(server.address);
  startedMs = Date.now();
  const classic = await RemotingClient.connect(server.rocketmqRemoting);
  await classic.call(CLUSTER_INFO);
  classic.socket.destroy();
  await client.admin.createTopic({ name: "orders", queues: 1 });
  await client.admin.createGroup({ topic: "orders", name: "billing", maxAttempts: 2, backoffMs: [1] });
  await client.admin.createGroup({ topic: "orders", name: "audit" });
  const producer = client.producer({ transactionGroup: "shop" });
  for (const body of ["good", "good", "bad"]) await producer.send("orders", { body });
  await producer.send("orders", { delayMs: 3_600_000 });
  await (await producer.prepare("orders", { body: "good" })).commit();
  await (await producer.prepare("orders", {})).rollback();
  await producer.prepare("orders", {});
  client.consume({ topic: "orders", group: "billing", onError() {} }, (message) => {
    if (message.text() === "bad") throw new Error("declined");
  });
  const isDone = ({ offset, dead }) => offset === 4 && dead === 1;
  const billing = () => client.admin.describeGroup({ topic: "orders", name: "billing" });
  while (!(await billing()).status.queues.every(isDone));
  page = await scrape(server);
  await client.close();
});

afterAll(() => server.close());

it("counts what happened", () => {
  const series = seriesIn(page);
  const topic = 'shard="0",topic="orders"';
  expect(series).toMatchObject({
    [`gantry_messages_in_total{${topic}}`]: 4,
    [`gantry_topic_messages{${topic}}`]: 4,
    [`gantry_delayed_messages{${topic}}`]: 1,
    [`gantry_half_messages{${topic}}`]: 1,
    [`gantry_transactions_total{${topic},step="prepared"}`]: 3,
    [`gantry_transactions_total{${topic},step="committed"}`]: 1,
    [`gantry_transactions_total{${topic},step="rolled_back"}`]: 1,
    [`gantry_group_acknowledged_total{${topic},group="billing"}`]: 3,
    [`gantry_group_failed_attempts_total{${topic},group="billing"}`]: 2,
    [`gantry_group_dead_lettered_total{${topic},group="billing"}`]: 1,
    [`gantry_group_dead_letters{${topic},group="billing"}`]: 1,
    [`gantry_group_members{${topic},group="billing"}`]: 1,
    [`gantry_group_stalled_queues{${topic},group="billing"}`]: 0,
    [`gantry_group_backlog_messages{${topic},group="billing",state="ready"}`]: 0,
    [`gantry_group_backlog_messages{${topic},group="audit",state="ready"}`]: 4,
    'gantry_send_duration_seconds_count{shard="0"}': 7,
    'gantry_shard_in_sync_replicas{shard="0"}': 1,
  });
  expect(series[`gantry_group_oldest_timestamp_seconds{${topic},group="audit"}`]).toBeGreaterThan(startedMs / 1000 - 1);
  expect(series[`gantry_group_oldest_timestamp_seconds{${topic},group="billing"}`]).toBeUndefined();
  expect(series.gantry_sync_duration_seconds_count).toBeGreaterThanOrEqual(7);
  expect(series.gantry_disk_free_bytes).toBeGreaterThan(0);
});

it("has the metrics that the manual lists, and all that the alerts use", () => {
  const served = namesIn(page).add("gantry_replica_lag_bytes"); // The Compose test sees that one.
  served.add("gantry_group_abandoned_messages"); // And cli/abandoned this one.
  served.add("gantry_group_limit").add("gantry_group_limit_reached"); // And cli/group-limits these.
  served.add("gantry_credential_expiry_timestamp_seconds"); // And security/rollout this one.
  expect(namesIn(readFileSync(join(PROJECT_ROOT, "docs/monitoring.md"), "utf8"))).toEqual(served);
  expect([...served]).toEqual(expect.arrayContaining([...namesIn(readFileSync(ALERTS, "utf8"))]));
});

it("gives series to a bounded number of topics, and counts the rest", async () => {
  const client = connect(server.address);
  onTestFinished(() => client.close());
  for (let made = 0; made < MEASURED_MAX; made += 100) {
    await Promise.all(
      Array.from({ length: 100 }, (_, index) => client.admin.createTopic({ name: `t${made + index}`, queues: 1 })),
    );
  }
  const text = await scrape(server);
  expect(text.match(/^gantry_messages_in_total/gm)).toHaveLength(MEASURED_MAX);
  expect(seriesIn(text)['gantry_metrics_omitted{shard="0"}']).toBe(1);
});

it("asks for a token that may inspect the cluster", async () => {
  const folder = await makeTemporaryDirectory();
  const clusterKey = join(folder, "key");
  const guarded = await startServer({ http: "127.0.0.1:0", clusterKey });
  const client = connect(guarded.address, { token: readFileSync(clusterKey, "utf8").trim() });
  onTestFinished(async () => {
    await client.close();
    await guarded.close();
    rmSync(folder, { recursive: true });
  });
  const statusFor = async (name, rule) => {
    await client.access.createPrincipal({ name, rules: [rule] });
    const { token } = await client.access.createToken({ principal: name });
    return (await fetch(`${guarded.url}/metrics`, { headers: { authorization: `Bearer ${token}` } })).status;
  };
  const refused = await fetch(`${guarded.url}/metrics`);
  expect([refused.status, refused.headers.get("www-authenticate")]).toEqual([401, "Bearer"]);
  expect((await refused.json()).error.hint).toContain("Authorization: Bearer TOKEN");
  expect(await statusFor("shop", { right: "send", topic: "orders" })).toBe(403);
  expect(await statusFor("prometheus", { right: "inspect", cluster: true })).toBe(200);
});

describeWith(["promtool"], "promtool", () => {
  const promtool = (args, input = "") => execFileSync("promtool", args, { input, encoding: "utf8" });

  it("finds no fault in the metrics", () => expect(promtool(["check", "metrics"], page)).toBe(""));

  it("accepts the alerts, which fire when they should", () => {
    expect(promtool(["check", "rules", ALERTS])).toContain("SUCCESS");
    expect(promtool(["test", "rules", join(PROJECT_ROOT, "test/server/http/alerts-test.yml")])).toContain("SUCCESS");
  });
});
