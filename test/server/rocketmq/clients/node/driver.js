// Runs the commands of ../../driver.ts with the official Node client.
import { createInterface } from "node:readline";
import rocketmq from "rocketmq-client-nodejs";

const { ConsumeResult, FilterExpression, Producer, PushConsumer, SimpleConsumer } = rocketmq;
const [COMMIT, ROLLBACK] = [1, 2];
const [TAG, SQL] = [1, 2];

const clients = new Map();
const transactions = new Map();
const received = new Map();
const logger = { debug() {}, info() {}, warn() {}, error() {} };

const emit = (line) => console.log(JSON.stringify(line));

function view({ messageId: id, topic, body, tag, keys, messageGroup: group, properties, deliveryAttempt: attempt }) {
  return { id, topic, body: `${body}`, tag, keys, group, properties: Object.fromEntries(properties), attempt };
}

const COMMANDS = {
  async open({ client, kind, endpoints, namespace, tls, key, secret, topic, group, filter, sql, timeoutS }) {
    const options = {
      endpoints,
      namespace,
      logger,
      sslEnabled: tls,
      requestTimeout: timeoutS * 1000,
      sessionCredentials: key ? { accessKey: key, accessSecret: secret } : undefined,
      consumerGroup: group,
      subscriptions: new Map([[topic, new FilterExpression(filter, sql ? SQL : TAG)]]),
    };
    async function consume(message) {
      emit({ client, message: view(message) });
      const fails = message.deliveryAttempt <= Number(message.properties.get("failures") ?? 0);
      return fails ? ConsumeResult.FAILURE : ConsumeResult.SUCCESS;
    }
    async function check(message) {
      emit({ client, message: view(message) });
      return message.properties.get("outcome") === "commit" ? COMMIT : ROLLBACK;
    }
    const opened = {
      producer: () => new Producer({ ...options, topic, checker: { check } }),
      simple: () => new SimpleConsumer({ ...options, awaitDuration: 1000 }),
      push: () => new PushConsumer({ ...options, messageListener: { consume } }),
    }[kind]();
    await opened.startup();
    clients.set(client, opened);
  },
  async send({ client, topic, body, tag, keys, group, properties, deliverAtMs, transaction: isTransaction }) {
    const producer = clients.get(client);
    const transaction = isTransaction ? producer.beginTransaction() : undefined;
    const message = {
      ...{ topic, keys, body: Buffer.from(body), properties: new Map(Object.entries(properties)) },
      tag: tag || undefined,
      messageGroup: group || undefined,
      deliveryTimestamp: deliverAtMs ? new Date(deliverAtMs) : undefined,
    };
    const { messageId: id, recallHandle } = await producer.send(message, transaction);
    transactions.set(id, transaction);
    return { id, recallHandle };
  },
  async receive({ client, max, invisibleS }) {
    const messages = await clients.get(client).receive(max, invisibleS * 1000);
    for (const message of messages) received.set(client + message.messageId, message);
    return messages.map(view);
  },
  commit: ({ id }) => transactions.get(id).commit(),
  rollback: ({ id }) => transactions.get(id).rollback(),
  recall: async ({ client, topic, recallHandle }) =>
    (await clients.get(client).recallMessage(topic, recallHandle)).messageId,
  ack: ({ client, id }) => clients.get(client).ack(received.get(client + id)),
  change: ({ client, id, invisibleS }) =>
    clients.get(client).changeInvisibleDuration(received.get(client + id), invisibleS * 1000),
  close: ({ client }) => clients.get(client).shutdown(),
};

async function run({ call, command, ...fields }) {
  try {
    emit({ call, result: await COMMANDS[command](fields) });
  } catch (error) {
    emit({ call, error: `${error} ${error.code} ${error.cause ?? ""}` });
  }
}

for await (const line of createInterface(process.stdin)) run(JSON.parse(line));
process.exit(0);
