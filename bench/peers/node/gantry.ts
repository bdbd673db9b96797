// Gantry's public SDK, with its defaults. The arguments are the server's address, and the SDK's URL if it is another's.
import { setTimeout as sleep } from "node:timers/promises";
import { realisticMessage } from "../../../src/cli/commands/bench/realistic.js";
import type * as Sdk from "../../../src/client/index.js";
import { CONCURRENCY } from "../../scenario.js";
import type { Settings } from "../workloads.js";
import { fail, type Ledger } from "./ledger.js";
import { serve } from "./load.js";

const ADMIN_CALLS_AT_ONCE = 32;
const EARLIER_KEYS_AT_ONCE = 4096;
/** The fastest way to send before acknowledging: a promise for each batch, and several of those in flight. */
const PLAIN_FORWARDING = { batchSize: 512, concurrency: 16 };

const [address = "", sdkUrl = "gantrymq"] = process.argv.slice(2);
const { connect } = (await import(sdkUrl)) as typeof Sdk;
const shared = connect(address);
/** Counts the times that new groups were made. */
let generation = 0;

interface Group {
  topic: string;
  group: string;
  index: number;
}

function topicsOf({ topic, topics = 1 }: Settings): string[] {
  return Array.from({ length: topics }, (_, index) => (index === 0 ? topic : `${topic}-${index}`));
}

function groupsOf(settings: Settings): Group[] {
  const { consumedTopics, groups = 1 } = settings;
  return topicsOf(settings)
    .slice(0, consumedTopics)
    .flatMap((topic) =>
      Array.from({ length: groups }, (_, index) => ({ topic, group: `g${generation}-${index}`, index })),
    );
}

async function forAll<Item>(items: Item[], call: (item: Item) => Promise<unknown>): Promise<void> {
  const left = items.values();
  const work = async (): Promise<void> => {
    for (const item of left) await call(item);
  };
  await Promise.all(Array.from({ length: ADMIN_CALLS_AT_ONCE }, work));
}

function createGroups(settings: Settings): Promise<void> {
  const { handler } = settings;
  const policy =
    handler === "fail-once" ? { backoffMs: [1] } : handler && handler !== "batch" ? { maxAttempts: 1 } : {};
  return forAll(groupsOf(settings), ({ topic, group }) => shared.admin.createGroup({ name: group, topic, ...policy }));
}

function refuse(): never {
  throw new Error("The handler fails on purpose.");
}

function outputOf(topic: string): string {
  return `${topic}-out`;
}

/** An order key changes on the way, as it does between the stages of a real pipeline. */
function forward({ topic, group }: Group, settings: Settings, ledger: Ledger): Sdk.Consumer {
  const output = outputOf(topic);
  const onward = ({ body, orderKey }: Sdk.Delivery): Sdk.OutgoingMessage => {
    ledger.receive(body, 0);
    return orderKey ? { body, orderKey: `${orderKey}+` } : { body };
  };
  if (settings.forward === "atomic")
    return shared.consume({ topic, group, concurrency: CONCURRENCY }, (message) =>
      message.emit(output, onward(message)),
    );
  const producer = shared.producer();
  return shared.consumeBatches({ topic, group, ...PLAIN_FORWARDING }, (messages) =>
    producer.sendBatch(output, messages.map(onward)),
  );
}

async function expectForwarded({ topic }: Settings, count: number): Promise<void> {
  const { queues } = (await shared.admin.describeTopic(outputOf(topic))).status;
  const stored = queues.reduce((sum, { nextOffset }) => sum + nextOffset, 0);
  if (stored !== count) fail(`${count} messages were consumed, and ${stored} sent on.`);
}

function consume({ topic, group, index }: Group, { handler }: Settings, ledger: Ledger): Sdk.Consumer {
  if (handler === "batch") {
    return shared.consumeBatches({ topic, group }, (messages) => {
      for (const { body } of messages) ledger.receive(body, index);
    });
  }
  const options = { topic, group, concurrency: CONCURRENCY, ...(handler && { onError: () => undefined }) };
  if (handler === "fail-once")
    return shared.consume(options, ({ body, attempt }) => (attempt === 1 ? refuse() : ledger.receive(body, index)));
  return shared.consume(options, ({ body }) => {
    ledger.receive(body, index);
    if (handler === "dead-letter") refuse();
  });
}

/** Resolves once every message is a dead letter. */
async function allDead({ topic, group }: Group, count: number): Promise<void> {
  for (; ; await sleep(5)) {
    const { queues } = (await shared.admin.describeGroup({ topic, name: group })).status;
    if (queues.reduce((sum, { dead }) => sum + dead, 0) >= count) return;
  }
}

async function redriveAll({ topic, group }: Group): Promise<void> {
  while ((await shared.admin.redriveDeadLetters({ topic, group, all: true })).left > 0) await sleep(5);
}

/** As long as a UUID, and in no order. */
function idempotencyKey(number: number): string {
  return `${(Math.imul(number, 0x9e3779b1) >>> 0).toString(16)}-7d2c-4e5f-9a1b-${number}`;
}

async function useIdempotencyKeys({ topic, idempotencyKeys = 0 }: Settings): Promise<void> {
  const producer = shared.producer();
  let used = 0;
  const work = async (): Promise<void> => {
    while (used < idempotencyKeys) await producer.send(topic, { body: "", idempotencyKey: idempotencyKey(used++) });
  };
  await Promise.all(Array.from({ length: EARLIER_KEYS_AT_ONCE }, work));
  await producer.close();
}

function messageMaker(settings: Settings): (body: Buffer, key: number, number: number) => Sdk.OutgoingMessage {
  const { keys, bodies, delayMs, idempotencyKeys } = settings;
  const orderKeys = Array.from({ length: keys }, (_, key) => `key-${key}`);
  if (bodies) return (body, key, number) => realisticMessage(body, orderKeys[key], number);
  if (delayMs) return (body) => ({ body, delayMs });
  if (idempotencyKeys === undefined) return (body, key) => (key < 0 ? { body } : { body, orderKey: orderKeys[key] });
  return (body, _, number) => ({ body, idempotencyKey: idempotencyKey(idempotencyKeys + number) });
}

await serve({
  async createTopic(settings) {
    await forAll(topicsOf(settings), (name) => shared.admin.createTopic({ name, queues: settings.queues }));
    if (settings.forward) await shared.admin.createTopic({ name: outputOf(settings.topic), queues: settings.queues });
    await useIdempotencyKeys(settings);
    await createGroups(settings);
  },

  async prepare(settings, ledger) {
    await forAll(groupsOf(settings), ({ topic, group }) => shared.admin.deleteGroup({ topic, name: group }));
    generation++;
    await createGroups(settings);
    for (const group of settings.handler === "redrive" ? groupsOf(settings) : []) {
      const consumer = shared.consume(
        { topic: group.topic, group: group.group, concurrency: CONCURRENCY, onError: () => undefined },
        refuse,
      );
      await allDead(group, ledger.sent);
      await consumer.close();
    }
  },

  async connect(settings) {
    const { topic, transactions } = settings;
    const client = connect(address);
    const close = (): Promise<void> => client.close();
    if (transactions) {
      const producer = client.producer({ transactionGroup: topic, checkTransaction: () => "commit" });
      return { send: async (body) => (await producer.prepare(topic, { body })).commit(), close };
    }
    const producer = client.producer();
    const topics = topicsOf(settings);
    const messageOf = messageMaker(settings);
    return {
      send: (body, key, number) => producer.send(topics[number % topics.length]!, messageOf(body, key, number)),
      sendBatch: (bodies, first) =>
        producer.sendBatch(
          topic,
          bodies.map((body, index) => messageOf(body, -1, first + index)),
        ),
      close,
    };
  },

  async subscribe(settings, ledger) {
    const groups = groupsOf(settings);
    const consumers = groups.map((group) => (settings.forward ? forward : consume)(group, settings, ledger));
    for (const { closed } of consumers) closed.catch(fail);
    await Promise.all(consumers.map(({ ready }) => ready));
    const redriven = Promise.all(settings.handler === "redrive" ? groups.map(redriveAll) : []).catch(fail);
    return async () => {
      await redriven;
      await Promise.all(consumers.map((consumer) => consumer.close()));
      if (settings.forward) await expectForwarded(settings, ledger.received);
      if (settings.handler === "dead-letter") await allDead(groups[0]!, ledger.received);
    };
  },
});
