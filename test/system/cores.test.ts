// Servers with several cores, as real processes.
import { once } from "node:events";
import { readFile, rm } from "node:fs/promises";
import { Agent, get } from "node:http";
import { join } from "node:path";
import { describe, expect, it, onTestFinished } from "vitest";
import { type Client, connect, type ConnectOptions } from "../../src/client/index.js";
import { PATIENT, ProcessCluster, SLOW } from "../cluster/process-cluster.js";
import { RawClient } from "../server/rocketmq/raw-client.js";
import { RemotingClient } from "../support/remoting-client.js";
import { TcpProxy } from "../support/tcp-proxy.js";
import { freePort, makeTemporaryDirectory, runGantry, ServeProcess, workerPids } from "../support/gantry-process.js";
import { Traffic } from "../support/keyed-traffic.js";

function open(address: string, options: ConnectOptions = {}): Client {
  const client = connect(address, { timeoutMs: PATIENT.timeout, connectTimeoutMs: PATIENT.timeout, ...options });
  onTestFinished(() => client.close({ timeoutMs: 0 }));
  return client;
}

async function serve(args: string[], env: Record<string, string> = {}): Promise<ServeProcess> {
  const server = await ServeProcess.start({ args, env });
  onTestFinished(() => server.dispose());
  return server;
}

async function scratch(): Promise<string> {
  const folder = await makeTemporaryDirectory();
  onTestFinished(() => rm(folder, { recursive: true, force: true }));
  return folder;
}

describe("gantry serve --cores", SLOW, () => {
  it("loses nothing when a worker or the supervisor is killed, or the number changes", async () => {
    const env = { GANTRY_CORES: "1" };
    const server = await serve([], env);
    const client = open(server.address);
    await client.admin.createTopic({ name: "old" });
    const old = new Traffic(client, "old");
    await old.flows();

    env.GANTRY_CORES = "3";
    await server.restart();
    expect((await client.admin.describeCluster()).shards).toHaveLength(3);
    await client.admin.createTopic({ name: "new" });
    const spread = new Traffic(client, "new");
    const flows = () => Promise.all([old.flows(), spread.flows()]);
    await flows();
    for (const pid of workerPids(server.process.stderr)) {
      process.kill(pid, "SIGKILL");
      await expect.poll(() => workerPids(server.process.stderr), PATIENT).not.toContain(pid);
      await flows();
    }

    // The kill returns only once the workers have let go of the log's pipe too.
    env.GANTRY_CORES = "2";
    await server.restart();
    await flows();
    await Promise.all([old.stop(), spread.stop()]);
    await spread.expectStored(client, "on-two");
    expect(await server.stop()).toMatchObject({ code: 0 });
    for (const command of ["verify", "repair"])
      expect(await runGantry([command, "--data", server.data])).toMatchObject({ code: 0 });

    env.GANTRY_CORES = "1";
    await server.restart();
    expect(workerPids(server.process.stderr)).toEqual([]);
    expect((await client.admin.describeCluster()).shards).toHaveLength(3);
    await Promise.all([old.expectStored(client, "on-one"), spread.expectStored(client, "on-one")]);
  });

  it("is one server to clients, scrapers and backups, with TLS and authentication", async () => {
    const folder = await scratch();
    const [key, tls] = [join(folder, "key"), join(folder, "tls")];
    const server = await serve(["--cores", "2", "--cluster-key", key, "--tls-dir", tls]);
    const env: Record<string, string> = { GANTRY_TLS_CA: join(tls, "ca.pem") };
    const token = (await server.run(["token", "bootstrap", "--cluster-key", key], { env })).stdout.trim();
    const secure = { tls: { ca: await readFile(env.GANTRY_TLS_CA!) } };
    // Connections go to the workers in turn.
    const proxy = await TcpProxy.start(server.address);
    onTestFinished(() => proxy.close());
    const clients = [0, 1].map(() => open(proxy.address, { ...secure, token }));
    const { brokers, shards } = await clients[0]!.admin.describeCluster();
    expect(brokers).toMatchObject([{ name: "main" }]);
    expect(shards).toHaveLength(2);
    await clients[1]!.admin.createTopic({ name: "orders" });
    const traffic = new Traffic(clients[0]!, "orders");
    await traffic.flows();
    await traffic.stop();
    await traffic.expectStored(clients[1]!, "billing");
    for (const stranger of [0, 1].map(() => open(server.address, secure)))
      await expect(stranger.admin.describeTopic("orders")).rejects.toMatchObject({ code: "UNAUTHENTICATED" });

    const backup = ["backup", "--server", server.address, "--cluster-key", key, "--to", join(folder, "remote")];
    expect(await runGantry(backup, { env })).toMatchObject({ code: 0 });
    const copy = join(folder, "copy");
    expect(await runGantry(["backup", "--data", server.data, "--to", copy])).toMatchObject({ code: 0 });
    const restored = await ServeProcess.start({ data: copy, args: ["--insecure"] });
    onTestFinished(() => restored.dispose());
    await traffic.expectStored(open(restored.address), "restored");
  });

  it("has one HTTP port, one port for each RocketMQ protocol and one page of metrics, and keeps its directory locked while a worker lives", async () => {
    const http = `127.0.0.1:${await freePort()}`;
    const url = `http://${http}`;
    const starting = serve([
      "--cores",
      "2",
      "--http",
      http,
      "--rocketmq",
      "127.0.0.1:0",
      "--rocketmq-remoting",
      "127.0.0.1:0",
    ]);
    // On one connection for as long as the server allows, from before the workers are up.
    const agent = new Agent({ keepAlive: true, maxSockets: 1 });
    onTestFinished(() => agent.destroy());
    const readiness = async () => (await once(get(`${url}/readyz`, { agent }), "response"))[0].resume().statusCode;
    await expect.poll(readiness, PATIENT).toBe(200);
    const server = await starting;
    const messages = Array.from({ length: 8 }, () => ({ body: "" }));
    const sent = await fetch(`${url}/api/gantry.v1.Producer/Send`, {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ topic: "orders", messages }),
    });
    expect(sent.status).toBe(200);
    const page = await (await fetch(`${url}/metrics`)).text();
    const series = page
      .split("\n")
      .filter((line) => line !== "")
      .map((line) => line.replace(/ \S+$/, ""));
    expect(new Set(series).size).toBe(series.length);
    for (const worker of ["supervisor", 0, 1])
      expect(series).toContain(`process_cpu_seconds_total{worker="${worker}"}`);
    // The worker that got the unkeyed messages stored them all.
    const counts = page.matchAll(/^gantry_messages_in_total\{shard="[01]",topic="orders"\} ([1-9]\d*)$/gm);
    expect([...counts].map(([, count]) => count)).toEqual(["8"]);

    const [, gateway] = await server.process.waitFor("stdout", /RocketMQ clients: (\S+)/);
    for (const raw of [0, 1].map(() => new RawClient(gateway!))) {
      const message = { topic: { name: "orders" }, systemProperties: { messageId: "one" }, body: Buffer.from("one") };
      expect((await raw.call("SendMessage", { messages: [message] })).status.code).toBe("OK");
      raw.close();
    }
    const [, nameServer] = await server.process.waitFor("stdout", /RocketMQ name server: (\S+)/);
    for (const classic of await Promise.all([0, 1].map(() => RemotingClient.connect(nameServer!)))) {
      expect((await classic.call(105, { topic: "orders" })).body.toString()).toContain(`"${nameServer}"`);
      for (const queue of [0, 1]) expect((await classic.send("orders", { queue })).code).toBe(0);
      await classic.close();
    }
    expect(await (await fetch(`${url}/metrics`)).text()).toMatch(/^gantry_remoting_requests_total\{.*worker="1"/m);

    const [pid] = workerPids(server.process.stderr);
    process.kill(pid!, "SIGSTOP");
    const killed = server.kill();
    const second = await runGantry(["serve", "--data", server.data, "--listen", "127.0.0.1:0"]);
    process.kill(pid!, "SIGCONT");
    expect(second).toMatchObject({ code: 1, stderr: expect.stringContaining("Another Gantry process") });
    await killed;
  });
});

describe("gantry broker --cores", SLOW, () => {
  it("replicates between brokers, and fails over from a worker that is killed", async () => {
    const cluster = await ProcessCluster.start("--cores", "2");
    await cluster.inSync();
    const shards = await cluster.shards();
    expect(shards.map(({ replicas }) => replicas.toSorted().join())).toEqual(Array(6).fill("a,b,c"));
    await cluster.client.admin.createTopic({ name: "orders", queues: 12 });
    const traffic = new Traffic(cluster.client, "orders");
    await traffic.flows();
    process.kill(workerPids(cluster.broker("a").log)[0]!, "SIGKILL");
    await traffic.flows();
    await cluster.inSync();
    await cluster.broker("b").stop();
    await traffic.flows();
    await traffic.stop();
    await traffic.expectStored(cluster.client, "billing");
  });
});
