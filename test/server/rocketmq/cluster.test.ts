import { once } from "node:events";
import { rm } from "node:fs/promises";
import { type AddressInfo, connect as dial, createServer, type Socket } from "node:net";
import { join } from "node:path";
import { pipeline } from "node:stream";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { type Client, connect } from "../../../src/client/index.js";
import { queueOfKey } from "../../../src/common/model/messages/key-hash.js";
import { makeTemporaryDirectory, type RunningProcess, spawnGantry } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { Driver, INSTALL_TIMEOUT_MS, LANGUAGES, NEEDS, type RemoteClient, until } from "./driver.js";
import { drained } from "./scenarios.js";

const KEY = "order-17";
const ROUNDS = 4;

/** A TCP load balancer that picks the first address that answers. */
async function balance(addresses: string[]): Promise<string> {
  const forward = async (client: Socket) => {
    client.on("error", () => undefined);
    for (const address of addresses) {
      const upstream = dial(Number(address.split(":")[1]), "127.0.0.1");
      const reached = await once(upstream, "connect").catch(() => undefined);
      if (reached) return pipeline(client, upstream, client, () => undefined);
    }
    client.destroy();
  };
  const server = createServer((client) => void forward(client));
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => void server.close());
  return `127.0.0.1:${(server.address() as AddressInfo).port}`;
}

describeWith(
  LANGUAGES.flatMap((language) => NEEDS[language]),
  "clients of every language on a cluster",
  () => {
    const processes = new Map<string, RunningProcess>();
    const gateways = new Map<string, string>();
    let root: string;
    let gantry: Client;
    let drivers: Driver[] = [];

    function start(name: string, ...args: string[]): RunningProcess {
      processes.set(name, spawnGantry([...args, "--data", join(root, name), "--listen", "127.0.0.1:0"]));
      return processes.get(name)!;
    }

    beforeAll(async () => {
      root = await makeTemporaryDirectory();
      const starting = Promise.all(LANGUAGES.map((language) => Driver.start(language)));
      const [, nameServer] = await start("names", "nameserver").waitFor("stdout", /listening on (\S+),/);
      await Promise.all(
        ["a", "b", "c"].map(async (name) => {
          const broker = start(
            name,
            "broker",
            "--name",
            name,
            "--nameserver",
            nameServer!,
            "--rocketmq",
            "127.0.0.1:0",
          );
          gateways.set(name, (await broker.waitFor("stdout", /RocketMQ clients: (\S+)\n/))[1]!);
        }),
      );
      gantry = connect(nameServer!);
      await until(async () => {
        const { shards } = await gantry.admin.describeCluster();
        expect(shards.map(({ inSync }) => inSync.length)).toEqual([3, 3, 3]);
      });
      drivers = await starting;
    }, INSTALL_TIMEOUT_MS);

    afterAll(async () => {
      await Promise.all(drivers.map((driver) => driver.stop()));
      await gantry?.close();
      await Promise.all([...processes.values()].map((child) => child.end("SIGKILL")));
      await rm(root, { recursive: true, force: true });
    });

    /** Producers take turns on one message group, and consumers share it, while its leader is killed. */
    it("keep one message group in order through the death of its leader, also when that was their gateway", async () => {
      const topic = "orders";
      await gantry.admin.createTopic({ name: topic, queues: 6 });
      const { queues } = (await gantry.admin.describeTopic(topic)).status;
      const { shards } = await gantry.admin.describeCluster();
      const { leader } = shards.find(({ id }) => id === queues[queueOfKey(KEY, 6)]!.shard)!;
      const others = [...gateways].filter(([name]) => name !== leader).map(([, address]) => address);
      const all = [gateways.get(leader!)!, ...others];
      // The Node client takes one address only.
      const balancer = await balance(all);
      // Clients of the group "near" start on the leader's gateway. Those of "far" know only one other.
      const openAll = (kind: "producer" | "push") =>
        Promise.all([
          ...drivers.map((driver, index) => {
            const endpoints = LANGUAGES[index] === "node" ? balancer : all.join(";");
            return driver.open(kind, { endpoints, topic, group: "near" });
          }),
          ...drivers.map((driver) => driver.open(kind, { endpoints: others[0]!, topic, group: "far" })),
        ]);
      const [producers, consumers] = await Promise.all([openAll("producer"), openAll("push")]);
      const allJoined = (name: string) =>
        until(async () => {
          const { members } = (await gantry.admin.describeGroup({ topic, name })).status;
          expect(new Set(members.map((member) => member.name)).size).toBe(drivers.length);
        });
      await Promise.all([allJoined("near"), allJoined("far")]);

      const sent: string[] = [];
      let refused = 0;
      const send = async (producer: RemoteClient) => {
        const body = String(sent.length);
        // A client's three tries can all fall on the connection that has just broken.
        await until(() => producer.send(body, { group: KEY }).catch((error) => Promise.reject((refused++, error))));
        sent.push(body);
      };
      for (let round = 0; round < ROUNDS; round++) {
        if (round === ROUNDS / 2) {
          await until(() =>
            expect(consumers.flatMap(({ seen }) => seen).length).toBeGreaterThanOrEqual(2 * sent.length),
          );
          await processes.get(leader!)!.end("SIGKILL");
        }
        for (const producer of producers) await send(producer);
      }
      await Promise.all([drained(gantry, topic, "near"), drained(gantry, topic, "far")]);

      const stored = [];
      for await (const message of gantry.read({ topic })) stored.push(message.text());
      const distinct = (bodies: string[]) => bodies.filter((body, index) => body !== bodies[index - 1]);
      // Only a new call of the application's has a new id.
      expect(distinct(stored)).toEqual(sent);
      expect(stored.length).toBeLessThanOrEqual(sent.length + refused);

      // Each process reports by itself, so the order is known within a consumer and not between them.
      for (const group of [consumers.slice(0, drivers.length), consumers.slice(drivers.length)]) {
        const seen = () => group.map((consumer) => consumer.seen.map(({ body }) => Number(body)));
        await until(() => expect(new Set(seen().flat()).size).toBe(sent.length));
        for (const numbers of seen()) expect(numbers).toEqual(numbers.toSorted((a, b) => a - b));
      }
      await Promise.all([allJoined("near"), allJoined("far")]);
    }, 120_000);
  },
);
