import { expect, it, onTestFinished } from "vitest";
import { type Client, connect, type ReadOptions } from "../../../src/client/index.js";
import { PROJECT_ROOT, RunningProcess } from "../../support/gantry-process.js";
import { LocalCluster } from "../../support/local-cluster.js";
import { TcpProxy } from "../../support/tcp-proxy.js";
import { PATIENT, ProcessCluster, SLOW } from "../process-cluster.js";

const quiet = { onError: () => undefined };

async function texts(client: Client, options: ReadOptions): Promise<string[]> {
  const found: string[] = [];
  for await (const message of client.read(options)) found.push(message.text());
  return found.sort();
}

function follow(client: Client, options: ReadOptions): string[] {
  const found: string[] = [];
  void (async () => {
    for await (const message of client.read({ ...options, follow: true })) found.push(message.text());
  })();
  return found;
}

/** One message to each of a topic's three queues, and so to each shard. */
async function sendAround(client: Client, topic: string, word: string): Promise<string[]> {
  const producer = client.producer();
  const bodies = [0, 1, 2].map((queue) => `${word} ${queue}`);
  await Promise.all(bodies.map((body, queue) => producer.send(topic, { body, queue })));
  await producer.close();
  return bodies;
}

it("names the broker of a single topic while it is down, and then resumes", SLOW, async () => {
  const cluster = await ProcessCluster.start();
  const client = cluster.connect();
  const checked = client.producer({
    transactionGroup: "t",
    firstCheckMs: 100,
    checkTransaction: () => "commit",
    ...quiet,
  });
  await expect(checked.send("absent", {})).rejects.toMatchObject({ code: "TOPIC_NOT_FOUND" });

  const created = await cluster.run("topic create lone --queues 1 --routing broadcast --broker b");
  expect(created).toMatchObject({ code: 0, stdout: expect.stringContaining("one replica, on broker b") });
  expect(await client.admin.describeTopic("lone")).toMatchObject({ routing: "single", broker: "b" });
  const { shards } = await client.admin.describeCluster();
  expect(shards.filter(({ single }) => single)).toMatchObject([{ leader: "b", replicas: ["b"], lagBytes: {} }]);

  // Its shard is newer than the stream of check-backs.
  const seen = new Set<string>();
  const troubles: string[] = [];
  const onError = (error: Error) => void troubles.push(error.message);
  client.consume({ topic: "lone", group: "g", onError }, (message) => void seen.add(message.text()));
  await checked.prepare("lone", { body: "checked" });
  await expect.poll(() => [...seen], PATIENT).toEqual(["checked"]);

  await cluster.broker("b").kill();
  const naming = { message: expect.stringMatching(/roker "b"/) };
  const impatient = { timeoutMs: 1500 };
  for (const direct of [true, false]) {
    const other = cluster.connect(undefined, { direct });
    await other.admin.listTopics();
    await expect
      .poll(() =>
        other
          .producer()
          .send("lone", {}, impatient)
          .catch((error: unknown) => error),
      )
      .toMatchObject(naming);
  }
  await expect.poll(() => troubles.join()).toMatch(/roker "b"/);
  await cluster.without(cluster.broker("b"));
  expect((await cluster.run("cluster status")).stdout).toMatch(/^b .* down[^]*b=\?.* degraded[^]* unavailable$/m);

  const waiting = checked.send("lone", { body: "waited" }, { timeoutMs: PATIENT.timeout });
  await cluster.broker("b").start();
  await waiting;
  await expect.poll(() => [...seen], PATIENT).toEqual(["checked", "waited"]);
  expect(await texts(client, { topic: "lone" })).toEqual(["checked", "waited"]);
});

it("answers an async send without its followers, and shows it only once they have it", SLOW, async () => {
  const cluster = await ProcessCluster.start();
  const { client } = cluster;
  await client.admin.createTopic({ name: "quick", queues: 1, replication: "async" });
  const producer = client.producer();
  const seen = follow(client, { topic: "quick" });
  await producer.send("quick", { body: "before" });
  await expect.poll(() => seen, PATIENT).toEqual(["before"]);
  const { leader } = await cluster.shardOf("quick");
  const followers = cluster.brokers.filter(({ name }) => name !== leader);

  for (const follower of followers) follower.freeze();
  expect(await producer.send("quick", { body: "alone" })).toMatchObject({ offset: 1 });
  // The set stays at two or more, so the leader ends up refusing, and says for whom it waits.
  const refusal = () => producer.send("quick", { body: "extra" }, { timeoutMs: 500 }).catch((error: unknown) => error);
  await expect
    .poll(refusal, PATIENT)
    .toMatchObject({ message: expect.stringContaining("needs a second in-sync replica") });
  expect(seen).toEqual(["before"]);
  for (const { inSync } of await cluster.shards()) expect(inSync.length).toBeGreaterThanOrEqual(2);

  for (const follower of followers) follower.thaw();
  await cluster.inSync();
  await producer.send("quick", { body: "after" });
  await expect.poll(() => seen.at(-1), PATIENT).toBe("after");
  expect(seen.toSorted()).toEqual(await texts(client, { topic: "quick" }));
});

it("leaves a frozen broker even if it is the only address that it was given", SLOW, async () => {
  const cluster = await ProcessCluster.start();
  await cluster.client.admin.createTopic({ name: "t", queues: 3 });
  const frozen = await cluster.busiest();
  const other = cluster.brokers.find((broker) => broker !== frozen)!;
  // Shorter than the transport takes to notice a frozen peer by itself.
  const options = { timeoutMs: 15_000 };
  const clients = [
    cluster.connect(frozen.address, options),
    cluster.connect([frozen.address, other.address], { ...options, direct: false }),
    cluster.connect(other.address, { ...options, direct: false }),
  ];
  const consumed = clients.map(() => new Set<string>());
  const followed = clients.map((client) => follow(client, { topic: "t" }));
  const fromReplica = follow(cluster.client, { topic: "t", preferReplica: frozen.name });
  for (const [index, client] of clients.entries()) {
    await client.consume({ topic: "t", group: `g${index}`, ...quiet }, (message) =>
      consumed[index]!.add(message.text()),
    ).ready;
  }
  const prepare = (client: Client, index: number) =>
    [0, 1, 2].map((queue) =>
      client.producer({ transactionGroup: "x" }).prepare("t", { body: `half ${index} ${queue}`, queue }),
    );
  const transactions = await Promise.all(clients.flatMap(prepare));

  frozen.freeze();
  await Promise.all([
    ...clients.map((client, index) => sendAround(client, "t", `sent ${index}`)),
    ...clients.map((client) => client.admin.describeTopic("t")),
    ...transactions.map((transaction) => transaction.commit()),
  ]);
  const stored = await texts(cluster.connect([frozen.address, other.address], options), { topic: "t" });
  expect(new Set(stored).size).toBe(18);
  expect(stored).toHaveLength(18);
  for (const seen of [...consumed, ...followed, fromReplica]) {
    await expect.poll(() => [...seen].sort(), PATIENT).toEqual(stored);
  }
});

it("carries on without the name server, and reads from a follower", SLOW, async () => {
  const cluster = await ProcessCluster.start();
  const { client } = cluster;
  for (const name of ["t", "unused"]) await client.admin.createTopic({ name, queues: 3 });
  await client.admin.createGroup({ name: "g", topic: "t" });

  await cluster.nameServer.kill();
  const sent = await sendAround(client, "unused", "late");
  expect(await client.admin.listTopics()).toHaveLength(2);
  const newcomer = cluster.connect([cluster.nameServer.address, cluster.broker("a").address]);
  expect(await texts(newcomer, { topic: "unused" })).toEqual(sent);
  const creating = () => client.admin.createTopic({ name: "new" }, { timeoutMs: 500 }).catch((error: unknown) => error);
  await expect.poll(creating).toMatchObject({ message: expect.stringContaining(cluster.nameServer.address) });

  // Nobody can replace a leader now, so only its follower can answer.
  await sendAround(client, "t", "stored");
  const { id, leader } = await cluster.shardOf("t");
  const replica = cluster.brokers.find(({ name }) => name !== leader)!;
  const fromFollower = { topic: "t", queue: 0, preferReplica: replica.name };
  await expect.poll(() => texts(client, fromFollower), PATIENT).toEqual(["stored 0"]);
  cluster.broker(leader).freeze();
  expect(await texts(client, fromFollower), `shard ${id} from its follower`).toEqual(["stored 0"]);
  const seen = new Set<string>();
  client.consume({ topic: "t", group: "g", ...quiet }, (message) => seen.add(message.text()));
  await cluster.nameServer.start();
  await expect.poll(() => [...seen].sort(), PATIENT).toEqual(["stored 0", "stored 1", "stored 2"]);

  const printed = await cluster.run("consume t --prefer-replica any");
  expect(printed.stdout.split("\n").sort()).toEqual(["", "stored 0", "stored 1", "stored 2"]);
  expect(await cluster.run("consume t --prefer-replica d")).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("no broker"),
  });

  const script = `
    import { connect } from "gantrymq";
    const client = connect(${JSON.stringify(cluster.nameServer.address)});
    await client.producer().send("t", { body: "last" });
    await client.consume({ topic: "t", group: "brief", limit: 1 }, () => {}).closed;
    await client.close();`;
  const child = new RunningProcess(process.execPath, ["--input-type=module", "-e", script], { cwd: PROJECT_ROOT });
  expect(await child.exited).toMatchObject({ code: 0, stderr: "" });
});

it.each([true, false])(
  "keeps a consumer going on its other shards while one is down, with direct: %s",
  async (direct) => {
    const cluster = await LocalCluster.start(undefined, { replicas: 1 });
    const client = connect(cluster.nameServer.address, { direct });
    onTestFinished(() => client.close().then(() => cluster.close()));
    await client.admin.createTopic({ name: "t", queues: 3 });
    await client.admin.createGroup({ name: "g", topic: "t" });
    const sent = await sendAround(client, "t", "stored");

    await cluster.brokers.get("a")!.close();
    const seen = new Set<string>();
    await client.consume({ topic: "t", group: "g", ...quiet }, (message) => seen.add(message.text())).ready;
    await expect.poll(() => seen.size).toBe(2);
    await cluster.startBroker("a");
    await expect.poll(() => [...seen].sort()).toEqual(sent);
  },
);

it("works behind a port mapping, and names an advertised address that is not reachable", SLOW, async () => {
  const cluster = await ProcessCluster.start();
  const broker = cluster.broker("a");
  const mapping = await TcpProxy.start(broker.address);
  onTestFinished(() => mapping.close());
  await cluster.client.admin.createTopic({ name: "lone", queues: 1, routing: "single", broker: "a" });

  // Without --advertise, whoever came through the mapping keeps using it, whatever the other servers say.
  const mapped = cluster.connect(mapping.address);
  const producer = mapped.producer();
  await producer.send("lone", { body: "mapped" });
  mapping.dropReplies();
  const held = producer.send("lone", { body: "held" });
  await expect.poll(() => texts(cluster.client, { topic: "lone" })).toEqual(["held", "mapped"]);
  await expect(producer.send("lone", { body: "held" }, { timeoutMs: 300 })).rejects.toThrow(mapping.address);
  mapping.cut();
  expect(await held).toMatchObject({ offset: 1 });

  await broker.stop();
  await broker.start("--advertise", mapping.address);
  await cluster.inSync();
  const { brokers } = await cluster.connect().admin.describeCluster();
  expect(brokers.find(({ name }) => name === "a")).toMatchObject({ address: mapping.address });
  await cluster.connect().producer().send("lone", { body: "advertised" });

  const advertised = mapping.address;
  await mapping.close();
  const stranded = cluster.connect(undefined, { connectTimeoutMs: 0 });
  await expect(stranded.producer().send("lone", {})).rejects.toMatchObject({
    outcomeUnknown: false,
    reason: expect.stringMatching(new RegExp(`"a".*${advertised}`)),
    hint: expect.stringContaining("--advertise"),
  });
  await cluster.connect(broker.address, { direct: false }).producer().send("lone", { body: "indirect" });
});
