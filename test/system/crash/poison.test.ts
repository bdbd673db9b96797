// A message that crashes its consumers, with a neighbour on each other shard, and one attempt for each.
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { expect, it, onTestFinished } from "vitest";
import { connect } from "../../../src/client/index.js";
import { PATIENT, ProcessCluster, SLOW } from "../../cluster/process-cluster.js";
import { RawClient } from "../../server/rocketmq/raw-client.js";
import { RunningProcess, ServeProcess } from "../../support/gantry-process.js";
import { plainClient, textOf } from "../../support/plain-client.js";
import { TcpProxy } from "../../support/tcp-proxy.js";

const MEMBER_SCRIPT = fileURLToPath(new URL("poisoned-member.js", import.meta.url));
const GATEWAY = ["--rocketmq", "127.0.0.1:0"];
const HANDLER_MS = 100;
const group = "workers";

interface Addresses {
  address: string;
  gateway: string;
}

/** One life of a consumer. It resolves when the consumer has crashed, or soon after `signal` has aborted. */
type Life = (addresses: Addresses, topic: string, signal: AbortSignal) => Promise<unknown>;

/** Works on what has arrived, and finishes none of it if the poison has arrived by then. */
async function handleUntilPoison<Message>(
  held: Message[],
  isPoison: (message: Message) => boolean,
  ack: (messages: Message[]) => Promise<unknown>,
  signal: AbortSignal,
) {
  while (!signal.aborted) {
    const { length } = held;
    await sleep(HANDLER_MS);
    if (held.some(isPoison)) return;
    if (length > 0) await ack(held.splice(0, length));
  }
}

const LIVES: Record<string, Life> = {
  sdk({ address }, topic, signal) {
    const member = new RunningProcess(process.execPath, [MEMBER_SCRIPT, address, topic, group]);
    signal.addEventListener("abort", () => member.signal("SIGKILL"));
    return member.exited;
  },

  async plain({ address }, topic, signal) {
    const client = plainClient(address);
    onTestFinished(() => client.close());
    const stream = client.consumer.pull({ topic, group, concurrency: 8, maxMessages: 100 });
    const held: Awaited<ReturnType<typeof stream.take>> = [];
    const receiving = stream.until(({ messages }) => void held.push(...messages)).catch(() => undefined);
    const ack = (messages: typeof held) => client.consumer.ack({ leases: messages.map(({ lease }) => lease) });
    await handleUntilPoison(held, (message) => textOf(message) === "poison", ack, signal);
    stream.cancel();
    await receiving;
  },

  async gateway({ gateway }, topic, signal) {
    const proxy = await TcpProxy.start(gateway);
    const client = new RawClient(proxy.address, { "x-mq-client-id": crypto.randomUUID() });
    const settings = { clientType: "PUSH_CONSUMER", subscription: { group: { name: group } } };
    await client.telemetry(settings);
    const held: { body: Buffer; receiptHandle: string }[] = [];
    let isAlive = true;
    const receive = async () => {
      const fields = { autoRenew: true, invisibleDuration: undefined, longPollingTimeout: { nanos: 50e6 } };
      while (isAlive) held.push(...(await client.receive(topic, fields)).messages);
    };
    const receiving = receive();
    const ack = (messages: typeof held) => client.ack(...messages);
    await handleUntilPoison(held, ({ body }) => body.toString() === "poison", ack, signal);
    isAlive = false;
    await receiving;
    await proxy.close();
    client.close();
  },
};

async function addressesOf(address: string, process: RunningProcess): Promise<Addresses> {
  return { address, gateway: (await process.waitFor("stdout", /RocketMQ clients: (\S+)\n/))[1]! };
}

async function serve(...args: string[]) {
  const server = await ServeProcess.start({ args: [...args, ...GATEWAY] });
  onTestFinished(() => server.dispose());
  return addressesOf(server.address, server.process);
}

async function startThree() {
  const [broker] = (await ProcessCluster.start(...GATEWAY)).brokers;
  return addressesOf(broker!.address, broker!.process);
}

it.each([
  ["one broker", () => serve("--shards", "3")],
  ["two cores", () => serve("--cores", "2")],
  ["three brokers", startThree],
])("on %s, it alone becomes a dead letter, whatever the client", SLOW, async (_, start) => {
  const addresses = await start();
  const client = connect(addresses.address, { timeoutMs: PATIENT.timeout });
  onTestFinished(() => client.close({ timeoutMs: 0 }));

  const consume = async ([topic, live]: [string, Life], index: number) => {
    await client.admin.createTopic({ name: topic, queues: 6 });
    await client.admin.createGroup({ topic, name: group, maxAttempts: 1, ackTimeoutMs: 600_000 });
    const { queues } = (await client.admin.describeTopic(topic)).status;
    const onEachShard = [...new Map(queues.map(({ shard, queue }) => [shard, queue])).values()];
    expect(onEachShard.length).toBeGreaterThan(1);
    for (const [at, queue] of onEachShard.entries())
      await client.producer().send(topic, { queue, body: at === index % onEachShard.length ? "poison" : "fine" });

    const drained = new AbortController();
    const lives = (async () => {
      while (!drained.signal.aborted) await live(addresses, topic, drained.signal);
    })();
    const status = async () => (await client.admin.describeGroup({ topic, name: group })).status.queues;
    const isDrained = async () => (await status()).every((row) => row.ready + row.inFlight + row.retrying === 0);
    await Promise.race([lives, expect.poll(isDrained, PATIENT).toBe(true)]).finally(() => drained.abort());
    await lives;
    const letters = [];
    for await (const { message } of client.admin.listDeadLetters({ topic, group })) letters.push(message.text());
    expect(letters, topic).toEqual(["poison"]);
  };
  await Promise.all(Object.entries(LIVES).map(consume));
});
