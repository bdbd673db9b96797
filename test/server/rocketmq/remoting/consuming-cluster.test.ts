import { rm } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, beforeAll, expect, it, vi } from "vitest";
import { type Client, connect } from "../../../../src/client/index.js";
import { freePort, makeTemporaryDirectory, type RunningProcess, spawnGantry } from "../../../support/gantry-process.js";
import { bodiesOf, ClassicConsumer, eventually } from "./consumer.js";

const NAMES = ["a", "b", "c"];
const processes = new Map<string, RunningProcess>();
const ports = new Map<string, { listen: string; remoting: string }>();
let root: string;
let nameServer: string;
let gantry: Client;

async function startBroker(name: string) {
  const address = async () => `127.0.0.1:${await freePort()}`;
  if (!ports.has(name)) ports.set(name, { listen: await address(), remoting: await address() });
  const { listen, remoting } = ports.get(name)!;
  const places = ["--data", join(root, name), "--listen", listen, "--rocketmq-remoting", remoting];
  const broker = spawnGantry([
    "broker",
    "--name",
    name,
    "--nameserver",
    nameServer,
    "--cores",
    name === "a" ? "2" : "1",
    ...places,
  ]);
  processes.set(name, broker);
  await broker.waitFor("stdout", /listening on/);
}

async function settled() {
  const sizes = async () => (await gantry.admin.describeCluster()).shards.map(({ inSync }) => inSync.length);
  await vi.waitFor(async () => expect(new Set(await sizes())).toEqual(new Set([3])), { timeout: 60_000 });
}

beforeAll(async () => {
  root = await makeTemporaryDirectory();
  processes.set("names", spawnGantry(["nameserver", "--data", join(root, "names"), "--listen", "127.0.0.1:0"]));
  nameServer = (await processes.get("names")!.waitFor("stdout", /listening on (\S+),/))[1]!;
  await Promise.all(NAMES.map(startBroker));
  gantry = connect(nameServer);
  await settled();
}, 120_000);

afterAll(async () => {
  await gantry.close();
  await Promise.all([...processes.values()].map((process) => process.end("SIGKILL")));
  await rm(root, { recursive: true, force: true });
});

it("shows the clients of all brokers and workers one list, and gives each lock to one of them", async () => {
  await gantry.admin.createTopic({ name: "shared", queues: 6 });
  const consumers = [];
  for (const [index, name] of ["a", "a", "b", "c"].entries())
    consumers.push(await ClassicConsumer.start(ports.get(name)!.remoting, "shared", { id: `c${index}` }));
  for (const consumer of consumers) await eventually(() => consumer.list()).toEqual(["c0", "c1", "c2", "c3"]);
  const queues = [0, 1, 2, 3, 4, 5];
  const all = consumers;
  await eventually(async () => (await Promise.all(all.map((one) => one.lock(queues)))).flat().sort()).toEqual(queues);
  consumers[0]!.client.requests.length = 0;
  await consumers.pop()!.client.close();
  await consumers[0]!.client.nextRequest(40);
  await eventually(() => all[0]!.list()).toEqual(["c0", "c1", "c2"]);
});

it.each(["SIGTERM", "SIGKILL"] as const)(
  "keeps commits, failures, seeks and locks when the leader gets %s",
  async (signal) => {
    const topic = signal;
    await gantry.admin.createTopic({ name: topic, queues: 1 });
    const producer = gantry.producer();
    await Promise.all(["done", "bad", "open"].map((body) => producer.send(topic, { body })));
    await producer.close();
    const { shard } = (await gantry.admin.describeTopic(topic)).status.queues[0]!;
    const { leader } = (await gantry.admin.describeCluster()).shards.find(({ id }) => id === shard)!;
    const [first, second] = NAMES.filter((name) => name !== leader).map((name) => ports.get(name)!.remoting);
    const consumer = await ClassicConsumer.start(first!, topic, { id: "holder" });
    const rival = await ClassicConsumer.start(second!, topic, { id: "rival" });
    const sought = await ClassicConsumer.start(first!, topic, { group: "sought" });

    await eventually(() => consumer.lock([0])).toEqual([0]);
    await gantry.admin.updateGroup({ topic, name: "g", backoffMs: [1] });
    await consumer.sendBack((await consumer.pull(0)).records[1]!);
    await consumer.commit(1);
    await consumer.retries();
    await sought.pull(0);
    await sought.commit(3);
    await gantry.admin.seekGroup({ topic, name: "sought", to: "earliest" });

    await processes.get(leader!)!.end(signal);
    // A client that gets no answer asks again. Any answer but the offset would make it skip messages.
    const asked = () =>
      Promise.race([consumer.offset(), new Promise((resolve) => setTimeout(resolve, 12_000).unref())]);
    expect((await asked()) ?? (await asked())).toBe(2);
    expect(await rival.lock([0])).toEqual([]);
    await eventually(() => consumer.lock([0])).toEqual([0]);
    expect((await consumer.pull(2)).bodies).toEqual(["open"]);
    expect(await sought.pull(3, { commit: 3 })).toMatchObject({ code: 21, next: 0 });
    // The lease has gone with its leader, so this commit settles nothing.
    await consumer.commitRetries();
    expect(bodiesOf(await consumer.retries())).toEqual(["bad"]);
    await eventually(() => rival.list()).toEqual(["holder", "rival"]);
    if (signal === "SIGTERM") await startBroker(leader!).then(settled);
  },
  120_000,
);
