import { once } from "node:events";
import { readFile, rm } from "node:fs/promises";
import { get } from "node:https";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { afterAll, beforeAll, expect, it } from "vitest";
import { type Client, connect, type ConnectOptions } from "../../../src/client/index.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { writeCertificate } from "../../../src/server/data/tls-directory.js";
import type { CommonOptions } from "../../../src/server/node/node.js";
import { type RunningNode, startBroker, startNameServer, startNode } from "../../../src/server/node/start-node.js";
import { makeTemporaryDirectory, runGantry } from "../../support/gantry-process.js";
import { CLUSTER_KEY, Clients, outcome, writeClusterKey } from "./harness.js";

let root: string;
let ca: string;
let secured: { clusterKey: string; tlsDir: string };
const base = { disk: nodeDisk, clock: systemClock };
const soon = { timeout: 60_000, interval: 50 };

beforeAll(async () => {
  root = await makeTemporaryDirectory();
  secured = { clusterKey: await writeClusterKey(root), tlsDir: join(root, "tls") };
  await writeCertificate(secured.tlsDir, { hosts: [] });
  ca = await readFile(join(secured.tlsDir, "ca.pem"), "utf8");
});
afterAll(() => rm(root, { recursive: true, force: true }));

it("turns TLS and authentication on in three brokers, one process at a time, with no failed call", async () => {
  const nodes = new Map<string, RunningNode>();
  const clients: Client[] = [];
  const address = (name: string) => nodes.get(name)!.address;
  const open = (options: ConnectOptions = {}) => {
    clients.push(connect(["a", "b", "c"].map(address), options));
    return clients.at(-1)!;
  };
  const start = async (name: string, extra: Partial<CommonOptions>) => {
    await nodes.get(name)?.close();
    const options = {
      ...base,
      data: join(root, name),
      listen: nodes.get(name)?.address,
      http: "127.0.0.1:0",
      ...extra,
    };
    const node = await (name === "ns"
      ? startNameServer(options)
      : startBroker({ ...options, name, nameServers: [address("ns")] }));
    nodes.set(name, node);
  };
  const inSync = (watcher: Client) =>
    expect
      .poll(async () => (await watcher.admin.describeCluster()).shards.map(({ inSync }) => inSync.length), soon)
      .toEqual([3, 3, 3]);

  const failures: unknown[] = [];
  const [sent, received] = [new Set<string>(), new Set<string>()];
  const work = (client: Client) => {
    const producer = client.producer();
    const consumer = client.consume({ topic: "orders", group: "billing" }, (message) => void received.add(message.id));
    consumer.closed.catch((error) => failures.push(error));
    let isRunning = true;
    const sending = (async () => {
      for (let n = 0; isRunning; n++, await sleep(10))
        await producer.send("orders", { body: "x", orderKey: `key-${n % 50}` }).then(
          ({ id }) => sent.add(id),
          (error) => failures.push(error),
        );
    })();
    return async () => {
      isRunning = false;
      await sending;
      await client.close();
    };
  };
  const roll = async (watcher: Client, extra: Partial<CommonOptions>) => {
    for (const name of nodes.keys()) {
      await start(name, { ...secured, ...extra });
      await inSync(watcher);
      const count = received.size;
      await expect.poll(() => received.size, soon).toBeGreaterThan(count + 10);
    }
  };

  try {
    for (const name of ["ns", "a", "b", "c"]) await start(name, {});
    const old = open();
    await inSync(old);
    await old.admin.createTopic({ name: "orders" });
    await old.admin.createGroup({ name: "billing", topic: "orders" });
    const stopOld = work(old);
    await roll(old, { tlsRollout: "accept", authRollout: "accept" });
    expect((await fetch(`${nodes.get("a")!.url!.replace("https", "http")}/healthz`)).status).toBe(200);
    expect(await outcome(old.access.createPrincipal({ name: "intruder" }))).toBe("UNAUTHENTICATED");
    await roll(old, { tlsRollout: "present", authRollout: "present" });

    const admin = open({ tls: { ca }, token: CLUSTER_KEY });
    const rules = (["send", "consume"] as const).map((right) => ({ right, topic: "orders" }));
    await admin.access.createPrincipal({ name: "shop", rules });
    const { token } = await admin.access.createToken({ principal: "shop" });
    for (const name of nodes.keys()) {
      clients.push(connect(address(name), { tls: { ca }, token, direct: false }));
      await expect.poll(() => outcome(clients.at(-1)!.access.whoAmI()), soon).toBe("OK");
    }
    const stopNew = work(open({ tls: { ca }, token }));
    const unsecured = () =>
      runGantry(["unsecured", "--within", "1ms", "--server", address("ns"), "--token", CLUSTER_KEY, "--json"], {
        env: { GANTRY_TLS_CA: join(secured.tlsDir, "ca.pem") },
      });
    const before = await unsecured();
    const listed = JSON.parse(before.stdout).nodes.flatMap((node) => node.callers);
    expect(new Set(listed.map(({ lacks }) => lacks))).toEqual(new Set(["tls", "credential"]));
    expect(listed.filter(({ via }) => via === "node")).toEqual([]);
    expect(before.code).toBe(1);
    await stopOld();
    await expect.poll(async () => (await unsecured()).code, soon).toBe(0);

    await roll(admin, {});
    const refused = (options: ConnectOptions) => outcome(open({ ...options, timeoutMs: 500 }).admin.describeCluster());
    expect(await refused({ token })).toBe("UNAVAILABLE");
    await expect.poll(() => refused({ tls: { ca } }), soon).toBe("UNAUTHENTICATED");
    const all = [...sent];
    await expect.poll(() => all.filter((id) => !received.has(id)), soon).toEqual([]);
    await stopNew();
    expect(failures).toEqual([]);
  } finally {
    await Promise.all(clients.map((client) => client.close({ timeoutMs: 0 })));
    await Promise.all([...nodes.values()].map((node) => node.close()));
  }
}, 180_000);

it.each([
  [{ authRollout: "accept", listen: "0.0.0.0:0" }, /lets anyone on the network in/],
  [{ tlsRollout: "present", listen: "0.0.0.0:0" }, /without TLS/],
  [{ authRollout: "accept", clusterKey: undefined }, /needs --cluster-key/],
  [{ tlsRollout: "accept", tlsDir: undefined }, /needs --tls-dir/],
] as const)("refuses to start with %j", async (extra, message) => {
  await expect(startNode({ ...base, data: join(root, "refused"), ...secured, ...extra })).rejects.toThrow(message);
});

it("announces a token's expiry, and then refuses it and ends its streams", async () => {
  const node = await startNode({ ...base, ...secured, data: join(root, "lone"), http: "127.0.0.1:0" });
  const clients = new Clients(node.address, { tls: { ca } });
  try {
    const { access, admin } = clients.root;
    await admin.createTopic({ name: "orders" });
    await access.createPrincipal({ name: "shop", rules: [{ right: "admin", topic: "orders" }] });
    const lasting = await access.createToken({ principal: "shop", expiresInMs: 3_600_000 });
    const brief = await access.createToken({ principal: "shop", expiresInMs: 2000 });
    const client = clients.connect({ token: brief.token });
    const consumer = client.consume({ topic: "orders", group: "billing" }, () => undefined);
    await expect(consumer.closed).rejects.toThrow(`expired at ${brief.expiresAt!.toISOString()}`);
    expect(Date.now()).toBeGreaterThanOrEqual(brief.expiresAt!.getTime());
    expect(await outcome(client.producer().send("orders", { body: "late" }))).toBe("UNAUTHENTICATED");
    expect(await outcome(clients.connect({ token: lasting.token }).access.whoAmI())).toBe("OK");
    const headers = { authorization: `Bearer ${CLUSTER_KEY}` };
    const [response] = await once(get(`${node.url}/metrics`, { ca, headers }), "response");
    const page = await text(response);
    expect(page).toContain(`{principal="shop",credential="${lasting.id}"} ${lasting.expiresAt!.getTime() / 1000}`);
  } finally {
    await clients.close();
    await node.close();
  }
});
