import { expect, it, onTestFinished } from "vitest";
import { PATIENT, ProcessCluster, SLOW } from "../../../cluster/process-cluster.js";
import { freePort } from "../../../support/gantry-process.js";
import { describeWith } from "../../../support/outside-programs.js";
import { needsOf, Program } from "./programs.js";

const TOPIC = "orders";
const GROUP = { topic: TOPIC, name: TOPIC };

describeWith([...needsOf("java4"), ...needsOf("java5")], "classic Java clients on three brokers", () => {
  it("share a group across brokers, obey its operator, and lose nothing to a leader's kill", SLOW, async () => {
    const cluster = await ProcessCluster.plan();
    const { admin } = cluster.client;
    const producer = cluster.client.producer();
    const ports = new Map<string, string>();
    await cluster.nameServer.start();
    await Promise.all(
      cluster.brokers.map(async (broker) => {
        const address = `127.0.0.1:${await freePort()}`;
        await broker.start("--rocketmq-remoting", address);
        ports.set(broker.name, address);
      }),
    );
    await cluster.inSync();
    await admin.createTopic({ name: TOPIC, queues: 6 });

    // One worker knows only a broker that will live. The other may use any, and so also the one that is killed.
    const leader = await cluster.busiest();
    const [survivor, other] = [...ports].filter(([name]) => name !== leader.name).map(([, address]) => address);
    const workers = await Promise.all([
      Program.start("java5", [survivor!, TOPIC], { main: "Worker" }),
      Program.start("java4", [`${ports.get(leader.name)};${other}`, TOPIC], { main: "Worker" }),
    ]);
    onTestFinished(async () => void (await Promise.all(workers.map((worker) => worker.stop()))));
    const printed = (field: string) => workers.flatMap(({ lines }) => lines.flatMap((line) => line[field] ?? []));
    const timesGot = (body: string) => printed("got").filter((got) => got === body).length;
    const figures = async () => (await admin.describeGroup(GROUP)).figures;
    const settled = () => expect.poll(figures, PATIENT).toMatchObject({ backlog: 0 });

    /** Sends a message to each queue with Gantry's SDK, and returns how many of them each worker got. */
    let rounds = 0;
    async function shares(): Promise<number[]> {
      const body = `round-${rounds++}`;
      for (let queue = 0; queue < 6; queue++) await producer.send(TOPIC, { body, queue });
      const queues = () =>
        workers.map(({ lines }) => lines.filter(({ got }) => got === body).map(({ queue }) => queue));
      await expect.poll(() => new Set(queues().flat()).size, PATIENT).toBe(6);
      return queues().map(({ length }) => length);
    }
    await expect.poll(shares, PATIENT).toEqual([3, 3]);

    await producer.send(TOPIC, { body: "poison" });
    await expect.poll(figures, PATIENT).toMatchObject({ dead: 1, backlog: 0, members: 2 });
    const beforeRedrive = timesGot("poison");
    await admin.redriveDeadLetters({ topic: TOPIC, group: TOPIC, all: true });
    await expect.poll(() => timesGot("poison"), PATIENT).toBeGreaterThan(beforeRedrive);
    await settled();

    await admin.updateGroup({ ...GROUP, paused: true });
    await producer.send(TOPIC, { body: "held" });
    await new Promise((resolve) => setTimeout(resolve, 1000));
    expect([timesGot("held"), await figures()]).toMatchObject([0, { backlog: 1 }]);
    await admin.updateGroup({ ...GROUP, paused: false });
    await settled();
    const beforeSeek = timesGot("held");
    expect(beforeSeek).toBeGreaterThan(0);
    await admin.seekGroup({ ...GROUP, to: "earliest" });
    await expect.poll(() => timesGot("held"), PATIENT).toBeGreaterThan(beforeSeek);

    const bodies = workers.map((_, index) => Array.from({ length: 200 }, (_, n) => `${index}-${n}`));
    workers.forEach((worker, index) => worker.write(bodies[index]!.slice(0, 150)));
    await expect.poll(() => printed("sent").length, { ...PATIENT, interval: 10 }).toBeGreaterThan(40);
    await leader.kill();
    workers.forEach((worker, index) => worker.write(bodies[index]!.slice(150)));
    await expect.poll(() => printed("sent").sort(), PATIENT).toEqual(bodies.flat().sort());
    await expect.poll(() => printed("got"), PATIENT).toEqual(expect.arrayContaining(bodies.flat()));
    await settled();
  });
});
