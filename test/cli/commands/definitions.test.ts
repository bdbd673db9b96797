import { rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, beforeAll, expect, it } from "vitest";
import { startServer } from "../../../src/server/server.js";
import { blocksOf } from "../../project/docs/pages.js";
import { CLUSTER_KEY, Clients, writeClusterKey } from "../../server/security/harness.js";
import { makeTemporaryDirectory, runGantry } from "../../support/gantry-process.js";

let root: string;
let server: Awaited<ReturnType<typeof startServer>>;
let clients: Clients;

beforeAll(async () => {
  root = await makeTemporaryDirectory();
  server = await startServer({ clusterKey: await writeClusterKey(root) });
  clients = new Clients(server.address);
});
afterAll(async () => {
  await clients.close();
  await server.close();
  await rm(root, { recursive: true });
});

const run = (words: string[], input = "", token = CLUSTER_KEY) =>
  runGantry(words, { input, cwd: root, env: { GANTRY_SERVER: server.address, GANTRY_TOKEN: token } });
const apply = (text: string, ...flags: string[]) => run(["apply", "-f", "-", ...flags], text);

const FILE = `topics:
  - &usual { name: orders, queues: 2, retention: 7d, maxBytes: 1500001 }
  - <<: *usual
    name: "007"
groups:
  - name: billing
    topic: orders
    tags: [paid, "a,b", 1.0]
    filter: amount > 5
    from: 2026-03-01T09:30:00Z
    backoff: 1s, 90s
  - { name: audit, topic: orders, mode: Broadcast, from: { 0: 0 }, max-idle: never }
principals:
  - name: shop
    bytesPerSecond: 1MB
    rules: [{ right: send, topic: "orders*" }]
`;

it("applies a file, and exports one that holds no secret and changes nothing", async () => {
  const { admin, access } = clients.root;
  expect((await apply(FILE, "--dry-run")).stdout).toContain("+ group billing of topic orders\n");
  expect(await admin.listTopics()).toEqual([]);
  expect((await apply(FILE)).stdout).toContain("Made 5 changes.");
  expect(await admin.describeTopic("007")).toMatchObject({ queues: 2, retentionMs: 604_800_000, maxBytes: 1_500_001 });
  expect(await admin.describeGroup({ topic: "orders", name: "billing" })).toMatchObject({
    tags: ["paid", "a,b", "1.0"],
    from: new Date("2026-03-01T09:30:00Z"),
    backoffMs: [1000, 90_000],
  });
  const key = await access.createAccessKey({ principal: "shop" });
  const { stdout } = await run(["export"]);
  expect(stdout).toContain("bytesPerSecond: 1MB");
  expect(stdout).not.toMatch(new RegExp(`${key.secret}|${key.id}`));
  await admin.pauseGroup({ topic: "orders", name: "billing" });
  await writeFile(join(root, "saved.yaml"), `\ufeff${stdout.replaceAll("\n", "\r\n")}`, "utf16le");
  expect((await run(["apply", "-f", "saved.yaml", "--prune"])).stdout).toBe("Nothing to change.\n");
});

it("names every mistake with its line, and changes nothing", async () => {
  const typed = await apply("topics:\n  - name: fresh\n    retension: 1d\n    maxAge: 5\n");
  expect(typed.stderr).toMatch(/line 3: "retension".*Did you mean "retention"\?\n.*line 4: "maxAge": "5" has no unit/);
  const { stderr, code } = await apply(`topics:
  - name: fresh
  - name: orders
    queues: 1
  - name: fresh
groups:
  - { name: g, topic: absent }
  - name: g
    topic: fresh
    filter: amount >
principals:
  - name: p
    rules: [{ right: send, cluster: true }]
`);
  expect([...stderr.matchAll(/^"-", line (\d+)/gm)].map(([, line]) => +line!)).toEqual([4, 5, 7, 10, 13]);
  expect(code).toBe(1);
  const { token } = await clients.principal("team", { right: "admin", topic: "fresh" });
  const denied = await run(["apply", "-f", "-"], "topics: [{ name: fresh }, { name: other }]", token);
  expect(denied.stderr).toContain('Principal "team" has no right');
  expect((await clients.root.admin.listTopics()).map(({ name }) => name)).toEqual(["007", "orders"]);
});

it("removes no message, rule or topic unless it is asked to", async () => {
  const { admin, access } = clients.root;
  await clients.root.producer().send("orders", { body: "kept" });
  for (const [text, loss, ...flags] of [
    ["topics: [{ name: orders, maxAge: 1m }]", "remove 1 message"],
    ["principals: [{ name: shop, rules: [] }]", "revoke send"],
    ["topics: [{ name: orders }]", 'delete topic "007"', "--prune"],
  ]) {
    expect(await apply(text!, ...flags)).toMatchObject({ code: 2, stderr: expect.stringContaining(loss!) });
  }
  expect((await apply("topics: [{ name: orders }]")).stdout).toBe("Nothing to change.\n");
  expect((await apply("topics: [{ name: orders }]", "--prune", "--yes")).code).toBe(0);
  expect(await admin.listTopics()).toMatchObject([{ name: "orders", maxAgeMs: 0 }]);
  expect(await admin.listGroups()).toHaveLength(2);
  expect((await access.describePrincipal("shop")).rules).toHaveLength(1);
});

it("takes the manual's example", async () => {
  const { code } = blocksOf("yaml").find(({ code }) => code.startsWith("topics:"))!;
  expect((await apply(code, "--dry-run")).stdout).toContain("queues: 2 -> 16");
});

it("takes anchors under x- keys, lists of merges, a closing ---, and names that YAML would take for other things", async () => {
  const names = ["123", "no", "1e3", "0x10"];
  const { stdout, stderr } = await apply(`---
x-week: &week { retention: 7D, queues: 2 } # for most
.small: &small { <<: *week, queues: 1, maxBytes: 10gb }
topics:
${names.map((name) => `  - { name: ${name}, <<: [*small, *week], retention: 1H30M }`).join("\n")}
---
`);
  expect(stdout, stderr).toContain("Made 4 changes.");
  for (const name of names)
    expect(await clients.root.admin.describeTopic(name)).toMatchObject({
      queues: 1,
      retentionMs: 5.4e6,
      maxBytes: 1e10,
    });
  expect((await apply((await run(["export"])).stdout)).stdout).toBe("Nothing to change.\n");
  expect((await apply("usual: &usual { queues: 1 }\ntopics: [{ name: null }]")).stderr).toMatch(
    /"x-usual".*\n.*in quotes/,
  );
});
