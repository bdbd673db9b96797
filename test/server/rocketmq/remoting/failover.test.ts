import { expect, it } from "vitest";
import { all, range } from "../../../client/harness.js";
import { PATIENT, ProcessCluster, SLOW } from "../../../cluster/process-cluster.js";
import { RemotingClient } from "../../../support/remoting-client.js";

const QUEUES = 6;

it(
  "loses no confirmed send, and keeps each queue's order, through a leader's kill and a rolling restart",
  SLOW,
  async () => {
    const cluster = await ProcessCluster.start("--rocketmq-remoting", "127.0.0.1:0");
    await cluster.client.admin.createTopic({ name: "orders", queues: QUEUES });
    const portOf = async (index: number) =>
      (
        await cluster.brokers[index % cluster.brokers.length]!.process.waitFor(
          "stdout",
          /RocketMQ name server: (\S+)\n/,
        )
      )[1]!;
    const confirmed = range(QUEUES).map((): string[] => []);
    let isOver = false;
    // One sender for each queue, which moves on to the next broker when its own fails.
    const sendTo = async (queue: number) => {
      for (let front = queue, count = 0; !isOver; front++) {
        const client = await RemotingClient.connect(await portOf(front)).catch(() => undefined);
        while (client && !isOver) {
          const body = String(count++);
          const answer = await client.send("orders", { queue, body }).catch(() => undefined);
          if (answer?.code !== 0) break;
          confirmed[queue]!.push(`${answer.fields.queueOffset}: ${body}`);
        }
        client?.socket.destroy();
      }
    };
    const flows = async () => {
      const before = confirmed.map(({ length }) => length);
      await expect.poll(() => confirmed.every(({ length }, queue) => length > before[queue]! + 5), PATIENT).toBe(true);
    };
    const senders = Promise.all(range(QUEUES).map(sendTo));
    try {
      await flows();
      const [{ leader }] = await cluster.shards();
      const killed = cluster.brokers.find(({ name }) => name === leader)!;
      await killed.kill();
      await flows();
      await killed.start();
      for (const broker of cluster.brokers) {
        await cluster.inSync();
        await broker.stop();
        await broker.start();
      }
      await flows();
    } finally {
      isOver = true;
      await senders;
    }

    const messages = await all(cluster.client.read({ topic: "orders" }));
    for (const [queue, expected] of confirmed.entries()) {
      const stored = messages.filter((message) => message.queue === queue).map((one) => `${one.offset}: ${one.text()}`);
      const wanted = new Set(expected);
      expect(stored.filter((one) => wanted.has(one))).toEqual(expected);
    }
  },
);
