import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { type Client, connect, GiveUpError, type GroupSettings } from "../../src/client/index.js";
import { PATIENT } from "../cluster/process-cluster.js";
import { ServeProcess } from "../support/gantry-process.js";
import { plainClient, textOf } from "../support/plain-client.js";

const KEYS = Array.from({ length: 24 }, (_, index) => `key${index}`);
const LONG = { timeout: 200_000 };
let server: ServeProcess;
let client: Client;

beforeAll(async () => {
  server = await ServeProcess.start({ args: ["--shards", "2"] });
  client = connect(server.address, { timeoutMs: 60_000, connectTimeoutMs: 60_000 });
});
afterAll(async () => {
  await client.close({ timeoutMs: 0 });
  await server.dispose();
});

function sendRound(topic: string, round: number) {
  const producer = client.producer();
  return Promise.all(KEYS.map((orderKey) => producer.send(topic, { body: String(round), orderKey })));
}

/** A topic with rounds 0 and 1 in its one queue, round 2 over four queues, and rounds 3 and 4 over nine. */
async function spreadTopic(topic: string, group: Partial<GroupSettings> = {}) {
  await client.admin.createTopic({ name: topic, queues: 1 });
  await client.admin.createGroup({ name: "billing", topic, ...group });
  for (const round of [0, 1]) await sendRound(topic, round);
  await client.admin.rebalanceTopic({ name: topic, queues: 4 });
  await sendRound(topic, 2);
  await client.admin.rebalanceTopic({ name: topic, queues: 9 });
  await sendRound(topic, 3);
  return sendRound(topic, 4);
}

function consumeRounds(topic: string, fails: (key: string) => boolean = () => false, member?: string) {
  const rounds: Record<string, string> = {};
  const options = { topic, group: "billing", member, concurrency: 8, onError: () => undefined };
  const consumer = client.consume(options, (message) => {
    const key = message.orderKey!;
    if (fails(key)) throw new GiveUpError("not yet");
    rounds[key] = (rounds[key] ?? "") + message.text();
  });
  return { rounds, consumer };
}

const inOrder = (keys: readonly string[]) => Object.fromEntries(keys.map((key) => [key, "01234"]));

it("holds up only the key that is blocked in its old queue, also across a kill", LONG, async () => {
  const topic = "blocked";
  const receipts = await spreadTopic(topic);
  const stuck = KEYS[receipts.findIndex(({ queue }) => queue >= 4)]!;
  const others = KEYS.filter((key) => key !== stuck);
  let isStuck = true;
  const first = consumeRounds(topic, (key) => isStuck && key === stuck);
  await expect.poll(() => first.rounds, PATIENT).toEqual(inOrder(others));
  await first.consumer.close();

  await server.kill();
  await server.restart();
  isStuck = false;
  const second = consumeRounds(topic);
  await client.producer().send(topic, { body: "5", orderKey: others[0]! });
  await expect.poll(() => second.rounds, PATIENT).toEqual({ [others[0]!]: "5" });
  await client.admin.redriveDeadLetters({ topic, group: "billing", all: true });
  await expect.poll(() => second.rounds[stuck], PATIENT).toBe("01234");
  await second.consumer.close();
});

it.each([
  ["key", {}, undefined],
  ["queue", { order: "queue" }, undefined],
  ["broadcast", { mode: "broadcast" }, "cache"],
] as const)("keeps each key's order for a %s group, and again after a seek", LONG, async (topic, settings, member) => {
  await spreadTopic(topic, settings);
  const { rounds, consumer } = consumeRounds(topic, () => false, member);
  await expect.poll(() => rounds, PATIENT).toEqual(inOrder(KEYS));
  await consumer.close();
  await client.admin.seekGroup({ topic, name: "billing", to: "earliest" });
  const again = consumeRounds(topic, () => false, member);
  await expect.poll(() => again.rounds, PATIENT).toEqual(inOrder(KEYS));
  await again.consumer.close();
});

it("finds a key's messages in all of its queues, a page at a time", LONG, async () => {
  await spreadTopic("lookups");
  const plain = plainClient(server.address);
  onTestFinished(() => plain.close());
  for (const orderKey of KEYS) {
    const bodies: string[] = [];
    const request = { topic: "lookups", by: { case: "orderKey", value: orderKey }, pageSize: 1 } as const;
    let pageToken = "";
    do {
      const page = await plain.admin.findMessages({ ...request, pageToken });
      bodies.push(...page.messages.map(({ message }) => textOf(message)));
      pageToken = page.nextPageToken;
    } while (pageToken !== "");
    expect(bodies.sort().join(""), orderKey).toBe("01234");
  }
});

it("leaves a key with a delayed message in place, and delays a moved key's in its new queue", LONG, async () => {
  const topic = "timers";
  const producer = client.producer();
  await client.admin.createTopic({ name: topic, queues: 1 });
  const [kept, free] = [KEYS.slice(0, 12), KEYS.slice(12)];
  for (const orderKey of kept) await producer.send(topic, { body: "later", orderKey, delayMs: 3_600_000 });
  const { stayingKeys } = await client.admin.rebalanceTopic({ name: topic, queues: 8 });
  expect(stayingKeys).toBeGreaterThan(6);
  const queues = (await sendRound(topic, 0)).map(({ queue }) => queue);
  expect(queues.slice(0, 12)).toEqual(kept.map(() => 0));
  for (const [index, orderKey] of free.entries()) {
    const { id, queue } = await producer.send(topic, { body: "later", orderKey, delayMs: 3_600_000 });
    expect(queue).toBe(queues[12 + index]);
    expect(await producer.cancelDelayed(topic, id)).toBe(true);
  }
});

it("changes nothing in a dry run, and refuses what would shrink a topic or cost messages", LONG, async () => {
  const { admin } = client;
  await admin.createTopic({ name: "capped", queues: 1, maxBytes: 2 ** 20 });
  expect((await server.run(["topic", "rebalance", "capped", "--dry-run"])).stdout).toContain("would use 2 queues on 2");
  expect((await admin.describeTopic("capped")).queues).toBe(1);
  await client.producer().send("capped", { body: "x".repeat(700_000), orderKey: "big" });
  await expect(admin.rebalanceTopic({ name: "capped" })).rejects.toMatchObject({ code: "LIMIT_EXCEEDED" });
  await admin.createTopic({ name: "wide", queues: 4 });
  await expect(admin.rebalanceTopic({ name: "wide", queues: 3 })).rejects.toMatchObject({ code: "INVALID_ARGUMENT" });
});
