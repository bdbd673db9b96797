import { create } from "@bufbuild/protobuf";
import { expect, it, onTestFinished } from "vitest";
import { DescribeClusterResponseSchema, type Route } from "../../../gen/gantry/v1/name_server_pb.js";
import { connect } from "../../../src/client/index.js";
import { RouteCache } from "../../../src/common/rpc/client/route-cache.js";
import { Relay } from "../../client/relay.js";
import { LocalCluster } from "../../support/local-cluster.js";

function view(leader: string, version: number, answering = "") {
  return create(DescribeClusterResponseSchema, {
    brokers: ["a", "b"].map((name) => ({ name, address: `${name}:1`, live: true, answering: name === answering })),
    shards: [{ id: 0, leader, version, replicas: ["a", "b"] }],
  });
}

function emptyCache(): RouteCache {
  const unasked = () => Promise.reject(new Error("Nothing is fetched here."));
  return new RouteCache({ getRoute: unasked, describeCluster: unasked, changed: () => undefined });
}

it("keeps the newer of two answers, unless its leader cannot be reached", () => {
  const routes = emptyCache();
  routes.learnAll(view("b", 7), "ns:1");
  routes.learnAll(view("a", 6), "a:1");
  expect(routes.leaderOf(0)).toBe("b:1");
  routes.markUnreachable("b:1");
  routes.learnAll(view("a", 2), "ns:1");
  expect(routes.leaderOf(0)).toBe("a:1");
});

it("keeps the address by which a broker has answered, until the cluster lists another", () => {
  const routes = emptyCache();
  routes.learnAll(view("a", 1, "a"), "mapped:9");
  routes.learnAll(view("a", 1), "ns:1");
  expect(routes.leaderOf(0)).toBe("mapped:9");
  const moved = view("a", 1);
  moved.brokers[0]!.address = "elsewhere:1";
  routes.learnAll(moved, "ns:1");
  expect(routes.leaderOf(0)).toBe("elsewhere:1");
});

async function behindRelay(brokers: string[]) {
  const cluster = await LocalCluster.start(brokers);
  onTestFinished(() => cluster.close());
  const relay = await Relay.start(cluster.nameServer.address);
  const client = connect(relay.address);
  onTestFinished(() => client.close());
  await client.admin.createTopic({ name: "t", queues: 3 });
  const seen = new Set<string>();
  await client.consume({ topic: "t", group: "g", onError: () => undefined }, ({ id }) => seen.add(id)).ready;
  const sendAround = () => Promise.all([0, 1, 2].map((queue) => client.producer().send("t", { queue })));
  await sendAround();
  await expect.poll(() => seen.size).toBe(3);
  return { client, cluster, relay, seen, sendAround };
}

it("watches nothing with one broker", async () => {
  const { relay } = await behindRelay(["a"]);
  expect(relay.requests("WatchCluster")).toEqual([]);
});

it("shows a consumer that pulls from three leaders as one member", async () => {
  const { client } = await behindRelay(["a", "b", "c"]);
  const members = async () => (await client.admin.describeGroup({ topic: "t", name: "g" })).status.members;
  expect(await members()).toMatchObject([{ name: undefined, connected: true }]);
  await client.consume({ topic: "t", group: "g" }, () => undefined).ready;
  expect(await members()).toHaveLength(2);
});

it("follows a failover by one pushed stream, while every lookup gives the old route", async () => {
  const { cluster, relay, seen, sendAround } = await behindRelay(["a", "b", "c"]);
  let old: Route | undefined;
  relay.onResponse = (name, response) => {
    if (name === "GetRoute") response.route = old ??= response.route;
  };
  await sendAround();
  expect(old).toBeDefined();

  await cluster.brokers.get("a")!.close();
  await sendAround();
  await expect.poll(() => seen.size).toBe(9);
  expect(relay.requests("WatchCluster")).toHaveLength(1);
});
