import { once } from "node:events";
import { type AddressInfo, createConnection, createServer } from "node:net";
import { create } from "@bufbuild/protobuf";
import { describe, expect, it, onTestFinished } from "vitest";
import { BrokerSchema } from "../../../gen/gantry/v1/name_server_pb.js";
import { connect, GantryError } from "../../../src/client/index.js";
import { all, backlog, bodies, clientOf, failure, quiet, range, SETTLED, setUp } from "../harness.js";
import { Relay } from "../relay.js";

/** Refuses connections. The port is one end of an open connection, so no other test's server can take it meanwhile. */
async function unusedAddress() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const socket = createConnection((server.address() as AddressInfo).port, "127.0.0.1");
  const [[accepted]] = await Promise.all([once(server, "connection"), once(socket, "connect")]);
  server.close();
  onTestFinished(() => [socket, accepted].forEach((end) => end.destroy()));
  return `127.0.0.1:${socket.localPort}`;
}

describe("options", () => {
  it("that are unknown or of the wrong type throw, and suggest the right one", async () => {
    const address = await unusedAddress();
    const client = clientOf(address);
    const handler = () => undefined;
    expect(() => connect(address, { timeout: 5 } as never)).toThrow(/Did you mean "timeoutMs"/);
    expect(() => connect("http://127.0.0.1")).toThrow(/HOST:PORT/);
    expect(() => connect([])).toThrow(GantryError);
    expect(() => client.producer({ transactiongroup: "a" } as never)).toThrow(/Did you mean "transactionGroup"/);
    expect(() => client.consume({ topic: "t", group: "g", concurency: 2 } as never, handler)).toThrow(/"concurrency"/);
    expect(() => client.consume({ topic: "t", group: "g", concurrency: 0 }, handler)).toThrow(/whole number from 1/);
    expect(() => client.consume({ topic: "t" } as never, handler)).toThrow(/"group" is missing/);
    expect(() => client.consume({ topic: "t", group: "g" }, undefined as never)).toThrow(/handler must be a function/);
    expect(() => client.read({ topic: "t", tag: "a" } as never)).toThrow(/Did you mean "tags"/);
    await expect(client.admin.createTopic({ name: "t", partitions: 2 } as never)).rejects.toThrow(/"queues"/);
    await expect(client.admin.createGroup({ name: "g", topic: "t", order: "KEY" as never })).rejects.toThrow(
      /one of "key"/,
    );
    await expect(client.producer().send("t", {}, { timeout: 1 } as never)).rejects.toThrow(/"timeoutMs"/);
    await expect(client.producer().send("a/b", {})).rejects.toThrow(/not a valid topic name/);
  });

  it("carry the token on every call", async () => {
    const relay = await Relay.start((await setUp()).address);
    const client = clientOf(relay.address, { token: "sesame" });
    await client.producer().send("t", {});
    await client.consume({ topic: "t", group: "g", limit: 1 }, () => undefined).closed;
    expect(new Set(relay.calls.map(({ call }) => call.metadata.get("authorization")[0]))).toEqual(
      new Set(["Bearer sesame"]),
    );
  });
});

describe("an unreachable server", () => {
  it("gets one plain sentence from admin calls and reads, long before their timeout", async () => {
    const address = await unusedAddress();
    const client = clientOf(address, { timeoutMs: 3_600_000 });
    for (const error of await Promise.all([client.admin.listTopics(), all(client.read({ topic: "t" }))].map(failure))) {
      expect(error).toMatchObject({
        code: "UNAVAILABLE",
        outcomeUnknown: false,
        hint: expect.stringContaining("gantry serve"),
      });
      expect(error.reason).toBe(`Cannot reach a Gantry server at ${address} (connection refused).`);
    }
  });

  it("fails sends and consumers at once if asked to", async () => {
    const client = clientOf(await unusedAddress(), { timeoutMs: 3_600_000, connectTimeoutMs: 0 });
    const consumer = client.consume({ topic: "t", group: "g", ...quiet }, () => undefined);
    const errors = await Promise.all([client.producer().send("t", {}), consumer.ready, consumer.closed].map(failure));
    expect(errors).toMatchObject(Array(3).fill({ code: "UNAVAILABLE", outcomeUnknown: false }));
  });

  it("is waited for by sends and consumers, and passed over among several", async () => {
    const server = await setUp();
    await server.stop();
    const client = clientOf([await unusedAddress(), server.address]);
    const errors: Error[] = [];
    const sending = client.producer().send("t", {});
    const consumer = client.consume(
      { topic: "t", group: "g", limit: 1, onError: (error) => errors.push(error) },
      () => undefined,
    );
    await expect.poll(() => errors).not.toEqual([]);
    await server.restart();
    await Promise.all([sending, consumer.closed]);
    expect(await backlog(client, { topic: "t", name: "g" })).toEqual(SETTLED);
  });

  it("is named with --advertise when a route gave its address, and avoided without direct", async () => {
    const advertise = await unusedAddress();
    const { address } = await setUp({ advertise });
    await clientOf(address, { direct: false }).admin.createTopic({ name: "t" });
    const client = clientOf(address, { connectTimeoutMs: 0 });
    for (const error of await Promise.all([client.producer().send("t", {}), bodies(client, "t")].map(failure))) {
      expect(error).toMatchObject({
        outcomeUnknown: false,
        reason: expect.stringContaining(advertise),
        hint: expect.stringContaining("--advertise"),
      });
    }
    const indirect = clientOf(address, { direct: false });
    await indirect.producer().send("t", { body: "x" });
    await indirect.consume({ topic: "t", group: "g", limit: 1 }, () => undefined).closed;
    expect(await bodies(indirect, "t")).toEqual(["x"]);
  });
});

/** Two brokers, "a" and "b", before the same two real shards. Each refuses what it does not lead. */
async function twoBrokers() {
  const server = await setUp();
  const brokers = { a: await Relay.start(server.address), b: await Relay.start(server.address) };
  const leaders = ["a", "b"];
  const frozen = new Set<string>();
  for (const [self, relay] of Object.entries(brokers)) {
    relay.onRequest = (_, request) => {
      const shards: number[] = request.sequence ? [request.sequence.shard] : (request.shards ?? []);
      if (shards.some((shard) => leaders[shard] !== self)) throw new GantryError("NOT_LEADER", "Not here.");
    };
    relay.onResponse = (name, response) => {
      if (frozen.has(self)) return new Promise(() => undefined);
      const cluster = response.route ?? response;
      if (!["GetRoute", "DescribeCluster", "WatchCluster"].includes(name) || cluster.shards.length === 0) return;
      cluster.brokers = Object.entries(brokers).map(([name, { address }]) =>
        create(BrokerSchema, { name, address, live: true }),
      );
      for (const shard of cluster.shards) shard.leader = leaders[shard.id];
    };
  }
  return { server, brokers, leaders, frozen };
}

describe("several brokers", () => {
  it.each(["dies", "freezes", "steps down"])("carry on in order when the one that was dialled %s", async (fault) => {
    const { server, brokers, leaders, frozen } = await twoBrokers();
    const client = clientOf(brokers.a.address);
    const producer = client.producer();
    const consumed = new Set<string>();
    const followed: string[] = [];
    const consumer = client.consume({ topic: "t", group: "g", ...quiet }, ({ id }) => consumed.add(id));
    await consumer.ready;
    void (async () => {
      for await (const { id } of client.read({ topic: "t", follow: true })) followed.push(id);
    })();
    const burst = (from: number) =>
      range(500).map((index) => producer.send("t", { body: `${from + index}`, orderKey: `k${index % 10}` }));
    await Promise.all(burst(0));
    expect([brokers.a, brokers.b].map((relay) => relay.requests("Pull").map(({ shards }) => shards))).toEqual([
      [[0]],
      [[1]],
    ]);

    if (fault !== "steps down") frozen.add("a");
    const during = burst(500);
    await expect.poll(() => bodies(server.client, "t")).toHaveLength(1000);
    leaders[0] = "b";
    if (fault === "dies") void brokers.a.close();
    await Promise.all([...during, ...burst(1000)]);

    const messages = await all(server.client.read({ topic: "t" }));
    for (const key of range(10)) {
      const ofKey = messages.filter(({ orderKey }) => orderKey === `k${key}`).map((message) => Number(message.text()));
      expect(ofKey).toEqual(range(150).map((index) => index * 10 + key));
    }
    const counts = () => [consumed.size, followed.length, new Set(followed).size];
    await Promise.race([consumer.closed, expect.poll(counts).toEqual([1500, 1500, 1500])]);
  });

  it("carry on with the routes they have while no name server answers", async () => {
    const { server, brokers } = await twoBrokers();
    const client = clientOf(brokers.a.address);
    await client.producer().send("t", {});
    for (const relay of Object.values(brokers)) {
      relay.onRequest = (name) => {
        if (name === "GetRoute") throw new GantryError("UNAVAILABLE", "No name server.");
      };
    }
    await server.restart();
    await client.producer().send("t", {});
    await client.consume({ topic: "t", group: "g", limit: 2 }, () => undefined).closed;
    expect(await bodies(client, "t")).toHaveLength(2);
  });
});
