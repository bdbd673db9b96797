// Three brokers and a name server, with mutual TLS and authentication.
import { copyFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { createSecureContext } from "node:tls";
import { afterAll, beforeAll, expect, it, onTestFinished, vi } from "vitest";
import { Consumer } from "../../../gen/gantry/v1/consumer_pb.js";
import { NameServer } from "../../../gen/gantry/v1/name_server_pb.js";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { type RunningNode, startBroker, startNameServer } from "../../../src/server/node/start-node.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { openChannel } from "../../../src/common/rpc/client/channel.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { makeTemporaryDirectory } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { Clients, CLUSTER_KEY, collect, makeAuthority, outcome, recordingLogger, writeClusterKey } from "./harness.js";

const DENIED = "PERMISSION_DENIED";

describeWith(["openssl"], "a secured cluster", () => {
  const logger = recordingLogger();
  const base = { disk: nodeDisk, clock: systemClock, logger };
  const brokers = new Map<string, RunningNode>();
  let folder: string;
  let nameServer: RunningNode;
  let clients: Clients;
  let tls: { ca: string; cert: string; key: string };
  let secured: { clusterKey: string; tlsCert: string; tlsKey: string; tlsCa: string; tlsRequireClientCert: true };

  const runNameServer = async () => {
    nameServer = await startNameServer({ ...base, ...secured, data: join(folder, "ns"), listen: nameServer?.address });
  };
  const runBroker = (name: string, changes: object = {}) =>
    startBroker({ ...base, ...secured, name, data: join(folder, name), nameServers: [nameServer.address], ...changes });
  const settled = (client = clients.root) =>
    vi.waitFor(
      async () =>
        expect((await client.admin.describeCluster()).shards.map(({ inSync }) => inSync.length)).toEqual([3, 3, 3]),
      50_000,
    );
  const addresses = () => [nameServer, ...brokers.values()].map(({ address }) => address);

  /** By default to the name server, which leads nothing and so forwards every call. */
  function channelAs(token: string, address = nameServer.address) {
    const channel = openChannel(address, { token, tls: { context: createSecureContext(tls) } });
    onTestFinished(() => channel.close());
    return channel;
  }

  beforeAll(async () => {
    folder = await makeTemporaryDirectory();
    const authority = await makeAuthority(folder, "first");
    const [node, client] = await Promise.all([authority.issue("node"), authority.issue("client")]);
    tls = client.tls;
    secured = { ...node.files, clusterKey: await writeClusterKey(folder), tlsRequireClientCert: true };
    await runNameServer();
    for (const name of ["a", "b", "c"]) brokers.set(name, await runBroker(name));
    clients = new Clients(nameServer.address, { tls });
    await settled();
    for (const name of ["orders", "leases", "half", "numbers"])
      await clients.root.admin.createTopic({ name, queues: 3 });
  });

  afterAll(async () => {
    await clients?.close();
    await Promise.all([nameServer, ...brokers.values()].map((node) => node?.close()));
    await rm(folder, { recursive: true });
  });

  it("takes a new token at every node at once, and ends its streams at every node when it is revoked", async () => {
    const { id, token } = await clients.principal(
      "app",
      { right: "send", topic: "orders" },
      { right: "consume", topic: "orders" },
    );
    const everywhere = addresses().map((address) => clients.connect({ token, direct: false }, address));
    for (const client of everywhere) {
      for (const queue of [0, 1, 2]) await client.producer().send("orders", { body: "x", queue });
      expect(await outcome(client.producer().send("leases", { body: "x" }))).toBe(DENIED);
    }
    let received = 0;
    const consumers = everywhere.map((client, n) =>
      client.consume({ topic: "orders", group: `g${n}` }, () => void received++),
    );
    const ends = Promise.all(consumers.map(({ closed }) => outcome(closed)));
    await expect.poll(() => received).toBe(4 * 12);
    await clients.connect({ token: CLUSTER_KEY, direct: false }, brokers.get("b")!.address).access.revokeCredential(id);
    expect(await ends).toEqual(Array(4).fill("UNAUTHENTICATED"));
    for (const client of everywhere) expect(await outcome(client.access.whoAmI())).toBe("UNAUTHENTICATED");
  });

  it("lets nobody settle another's lease, at its leader or by way of another node", async () => {
    const billing = await clients.principal("billing", { right: "consume", topic: "leases", group: "billing" });
    const rival = await clients.principal("rival", { right: "consume", topic: "leases", group: "rival" });
    await clients.root.producer().send("leases", { body: "x" });
    const own = channelAs(billing.token);
    const [leases, members]: string[][] = [[], []];
    own.serverStream(
      Consumer.method.pull,
      { topic: "leases", group: "billing" },
      {
        message: (response) =>
          void (members!.push(...response.members), leases!.push(...response.messages.map(({ lease }) => lease))),
        end: () => undefined,
      },
    );
    await expect.poll(() => leases).toHaveLength(1);
    const { ack, nack, extend, release } = Consumer.method;
    for (const channel of addresses().map((address) => channelAs(rival.token, address))) {
      const tries = [ack, nack, extend, release].map((method) => channel.unary(method as typeof ack, { leases }));
      expect(await Promise.all([...tries, channel.unary(release, { members })].map(outcome))).toEqual(
        Array(5).fill(DENIED),
      );
    }
    expect((await channelAs(billing.token, brokers.get("a")!.address).unary(ack, { leases })).stale).toEqual([]);
  });

  it("leaves a transaction and its check-backs to its sender, and to the topic's administrator", async () => {
    const send = { right: "send", topic: "half" } as const;
    const [shop, rival] = [await clients.principal("shop", send), await clients.principal("rival2", send)];
    const boss = await clients.principal("boss", { right: "admin", topic: "half" });
    const otherBoss = await clients.principal("other-boss", { right: "admin", topic: "orders" });
    const asked = { shop: new Set<string>(), rival: new Set<string>() };
    const prepare = async (token: string, seen: Set<string>, watchFirst: boolean) => {
      const channel = channelAs(token);
      const watch = () =>
        channel.serverStream(
          Producer.method.checkTransactions,
          { group: "checkout" },
          {
            message: ({ transaction }) => void (transaction && seen.add(transaction.id)),
            end: () => undefined,
          },
        );
      if (watchFirst) watch();
      const transaction = { group: "checkout", firstCheckMs: 0n, checkIntervalMs: 20n, maxChecks: 10_000 };
      const { results } = await channel.unary(Producer.method.send, {
        topic: "half",
        messages: [{ queue: 0 }],
        transaction,
      });
      return { id: results[0]!.id, watch };
    };
    const { id, watch } = await prepare(shop.token, asked.shop, false);
    // The rival's own is due later on the same shard, so being asked about it shows that the first was passed over.
    const rivals = await prepare(rival.token, asked.rival, true);
    await expect.poll(() => asked.rival.size).toBeGreaterThan(0);
    watch();
    await expect.poll(() => asked.shop.size).toBeGreaterThan(0);
    expect(asked).toEqual({ shop: new Set([id]), rival: new Set([rivals.id]) });

    const end = (token: string, id: string, address?: string) =>
      outcome(channelAs(token, address).unary(Producer.method.endTransaction, { id, outcome: Outcome.COMMIT }));
    for (const address of addresses()) expect(await end(rival.token, id, address)).toBe(DENIED);
    expect(await end(otherBoss.token, id)).toBe(DENIED);
    expect([await end(shop.token, id), await end(shop.token, id), await end(rival.token, id)]).toEqual([
      "OK",
      "OK",
      DENIED,
    ]);
    await clients.root.access.updatePrincipal({
      name: "rival2",
      revoke: [send],
      grant: [{ right: "send", topic: "orders" }],
    });
    expect([await end(rival.token, rivals.id), await end(boss.token, rivals.id)]).toEqual([DENIED, "OK"]);
    expect(logger.lines).toContainEqual(
      expect.objectContaining({ audit: true, principal: "boss", transaction: rivals.id }),
    );
  });

  it("keeps one principal's producer id from spoiling another's sends", async () => {
    const send = { right: "send", topic: "numbers" } as const;
    const [honest, copier] = [await clients.principal("honest", send), await clients.principal("copier", send)];
    const { route } = await channelAs(honest.token).unary(NameServer.method.getRoute, { topic: "numbers" });
    const sequence = {
      producer: new Uint8Array(16).fill(7),
      number: 1n,
      firstPending: 1n,
      shard: route!.queueShards[0],
    };
    for (const [{ token }, body, address] of [
      [copier, "copied"],
      [honest, "real"],
      [honest, "real", brokers.get("a")!.address],
    ] as const) {
      await channelAs(token, address).unary(Producer.method.send, {
        topic: "numbers",
        messages: [{ body: Buffer.from(body), queue: 0 }],
        sequence,
      });
    }
    expect((await collect(clients.root.read({ topic: "numbers" }))).map((message) => message.text())).toEqual([
      "copied",
      "real",
    ]);
  });

  it("takes in no broker without the cluster key, and a broker with one trusts no open name server", async () => {
    const otherKey = await writeClusterKey(folder, "other.key", "0f".repeat(32));
    await expect(runBroker("d", { clusterKey: otherKey })).rejects.toThrow(/cluster key is missing or wrong/);
    await expect(runBroker("d", { clusterKey: undefined })).rejects.toThrow(/cluster key is missing or wrong/);
    await expect(runBroker("d", { clusterKey: join(folder, "absent") })).rejects.toThrow(/does not exist/);
    const open = await startNameServer({ ...base, ...secured, clusterKey: undefined, data: join(folder, "open") });
    onTestFinished(() => open.close());
    await expect(runBroker("d", { nameServers: [open.address] })).rejects.toThrow(/node that it called has none/);
  });

  it("changes its authority, its certificates and its key while it runs", async () => {
    const { token } = await clients.principal("steady", { right: "admin", cluster: true });
    const second = await makeAuthority(folder, "second");
    const [node, client] = await Promise.all([second.issue("node"), second.issue("client")]);
    const newKey = "e2".repeat(32);
    const reloads = (file: string) =>
      logger.lines.filter(({ msg, files }) => msg === "Reloaded" && (files as string[]).includes(file)).length;
    await writeFile(secured.clusterKey, `${CLUSTER_KEY}\n${newKey}\n`);
    await expect.poll(() => reloads(secured.clusterKey)).toBe(4);
    const seen = new Set<string>();
    const forwarded = clients.connect({ token, direct: false });
    const consumer = forwarded.consume(
      { topic: "orders", group: "steady", from: "latest", onError: () => undefined },
      (message) => void seen.add(message.text()),
    );
    await consumer.ready;
    await writeFile(secured.clusterKey, newKey);
    await expect.poll(() => reloads(secured.clusterKey)).toBe(8);
    for (const queue of [0, 1, 2]) await forwarded.producer().send("orders", { body: `${queue}`, queue });
    await expect.poll(() => seen.size).toBe(3);

    for (const name of ["tlsCert", "tlsKey", "tlsCa"] as const) await copyFile(node.files[name], secured[name]);
    tls = client.tls;
    await clients.close();
    clients = new Clients(nameServer.address, { tls });
    for (const address of addresses()) {
      const withKey = (key: string) => outcome(clients.connect({ token: key, direct: false }, address).access.whoAmI());
      await expect
        .poll(async () => [await withKey(CLUSTER_KEY), await withKey(newKey)])
        .toEqual(["UNAUTHENTICATED", "OK"]);
    }

    // The nodes that stay must dial these two again, and only the new material gets them in.
    const { address: listen } = brokers.get("c")!;
    await Promise.all([nameServer.close(), brokers.get("c")!.close()]);
    expect(await outcome(clients.connect({ token, direct: false }, brokers.get("a")!.address).access.whoAmI())).toBe(
      "OK",
    );
    await runNameServer();
    brokers.set("c", await runBroker("c", { listen }));
    const viaA = clients.connect({ token, direct: false }, brokers.get("a")!.address);
    for (const queue of [0, 1, 2]) await viaA.producer().send("orders", { body: "after", queue });
    await viaA.admin.createTopic({ name: "afterwards" });
    await settled(viaA);
    expect(JSON.stringify(logger.lines)).not.toMatch(new RegExp(`${CLUSTER_KEY}|${newKey}|${token}`));
  });
});
