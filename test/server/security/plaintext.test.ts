// Every refusal here comes before any address is dialled or bound.
import { rm } from "node:fs/promises";
import { request } from "node:http";
import { join } from "node:path";
import { afterAll, expect, it, onTestFinished } from "vitest";
import { type ServerOptions, startServer } from "../../../src/server/server.js";
import { connect } from "../../../src/client/index.js";
import { GrpcNetwork } from "../../../src/cluster/peers/grpc-network.js";
import { Registry } from "../../../gen/gantry/peer/v1/registry_pb.js";
import { isLoopback } from "../../../src/common/rpc/address.js";
import { GANTRY_COMMAND, makeTemporaryDirectory, RunningProcess } from "../../support/gantry-process.js";
import { Clients, CLUSTER_KEY, collect, writeClusterKey } from "./harness.js";

const folder = await makeTemporaryDirectory();
const clusterKey = await writeClusterKey(folder);
afterAll(() => rm(folder, { recursive: true }));

const FAR = "gantry.invalid:7440";
const REFUSAL = /would travel to \S+ without TLS\..*--allow-plaintext/;

async function start(options: ServerOptions) {
  const server = await startServer({ clusterKey, ...options });
  onTestFinished(() => server.close());
  return server;
}

it("counts as loopback only what cannot leave the machine", () => {
  const local = ["127.0.0.1", "127.8.9.1", "::1", "0:0:0:0:0:0:0:1", "::ffff:127.0.0.1", "localhost", "LocalHost"];
  const others = ["0.0.0.0", "::", "128.0.0.1", "127.0.0.1.example", "127.0.0.256", "a.localhost", "localhost.example"];
  expect([...local, ...others].filter(isLoopback)).toEqual(local);
});

it("makes no client that would send its token to another machine without TLS", async () => {
  for (const address of [FAR, `127.0.0.1:1,${FAR}`, "192.0.2.1:7440", "[2001:db8::1]:7440"]) {
    expect(() => connect(address, { token: "secret" })).toThrow(REFUSAL);
    expect(() => connect(address, { token: "secret", tls: false, allowPlaintext: false })).toThrow(REFUSAL);
  }
  // A client dials on its first use, and these are never used.
  for (const options of [{}, { token: "secret", tls: true }, { token: "secret", allowPlaintext: true }]) {
    await connect(FAR, options).close();
  }
});

it("does not follow a route to another machine with a token and without TLS", async () => {
  const { address } = await start({ advertise: FAR });
  const clients = new Clients(address);
  onTestFinished(() => clients.close());
  await clients.connect({ token: CLUSTER_KEY, direct: false }).producer().send("orders", { body: "x" });
  const client = clients.root;
  await expect(client.producer().send("orders", { body: "x" })).rejects.toThrow(REFUSAL);
  await expect(client.consume({ topic: "orders", group: "billing" }, () => undefined).closed).rejects.toThrow(REFUSAL);
  await expect(collect(client.read({ topic: "orders" }))).rejects.toThrow(REFUSAL);
});

it("opens no link to a node on another machine with the cluster key and without TLS", async () => {
  const network = new GrpcNetwork(() => ({ token: CLUSTER_KEY }));
  const error = await new Promise((closed) => network.dial(FAR, Registry.method.session, { message() {}, closed }));
  expect(String(error)).toMatch(REFUSAL);
});

it.each(["listen", "http", "rocketmq"])(
  "does not take credentials on --%s beyond loopback without TLS",
  async (key) => {
    for (const others of [{}, { insecure: true }]) {
      const refusal = new RegExp(`^--${key}: .*without TLS.*gantry tls init.*--allow-plaintext`);
      await expect(startServer({ clusterKey, [key]: "0.0.0.0:0", ...others })).rejects.toThrow(refusal);
    }
  },
);

it("keeps a console that a proxy serves without TLS from asking for a token", async () => {
  const statusOf = (url: string, origin: string, method = "POST", path = "/api/gantry.v1.Access/WhoAmI") =>
    new Promise((resolve) => {
      const headers = { origin, host: new URL(origin).host, "content-type": "application/json" };
      request(url + path, { method, headers, agent: false }, (response) => resolve(response.resume().statusCode)).end(
        method === "POST" ? "{}" : undefined,
      );
    });
  const strict = (await start({ http: "127.0.0.1:0" })).url!;
  const lenient = (await start({ http: "127.0.0.1:0", allowPlaintext: true })).url!;
  expect(await statusOf(strict, "http://192.0.2.1")).toBe(403);
  expect(await statusOf(strict, "http://192.0.2.1", "GET", "/console.js")).toBe(200);
  expect(await statusOf(strict, "https://192.0.2.1")).toBe(401);
  expect(await statusOf(strict, "http://gantry.localhost:8080")).toBe(401);
  expect(await statusOf(lenient, "http://192.0.2.1")).toBe(401);
});

const NODE = "--listen 127.0.0.1:0 --http off";

it.each([
  [`topic list --server ${FAR} --token secret`, {}],
  [`send orders hello`, { GANTRY_SERVER: FAR, GANTRY_TOKEN: "secret", GANTRY_ALLOW_PLAINTEXT: "false" }],
  [`token bootstrap --server ${FAR} --cluster-key gantry.key`, {}],
  [`broker --name a --data a --nameserver ${FAR} --cluster-key gantry.key ${NODE}`, {}],
  [`nameserver --etcd ${FAR} --etcd-user gantry ${NODE}`, { GANTRY_ETCD_PASSWORD: "secret" }],
  [`nameserver --etcd 127.0.0.1:1,http://${FAR} --cluster-key gantry.key ${NODE}`, {}],
  [`metadata rebuild --brokers a --etcd ${FAR} --cluster-key gantry.key ${NODE}`, {}],
])("refuses gantry %s", async (line, env) => {
  const { code, stderr } = await new RunningProcess(GANTRY_COMMAND, line.split(" "), { cwd: folder, env }).exited;
  expect(stderr).toMatch(REFUSAL);
  expect(code).not.toBe(0);
});

it("moves no principals to an etcd on another machine without TLS", async () => {
  const data = join(folder, "moving");
  const server = await start({ data });
  const clients = new Clients(server.address);
  await clients.principal("shop");
  await clients.close();
  await server.close();
  const move = new RunningProcess(GANTRY_COMMAND, ["metadata", "move", "--data", data, "--etcd", FAR]);
  expect((await move.exited).stderr).toMatch(REFUSAL);
});
