import { readFileSync } from "node:fs";
import { connect, type Consumer, DeferError, type OutgoingMessage } from "../../../src/client/index.js";
import { fail } from "../../peers/node/ledger.js";
import { CONCURRENCY } from "../../scenario.js";
import { DELAY_MS, type Job, OUTPUT_TOPIC } from "../features.js";
import { address, caFile, serve, token, type Work } from "./jobs.js";

const client = connect(address, caFile ? { token, tls: { ca: readFileSync(caFile) } } : {});
const producer = client.producer({ transactionGroup: "bench", checkTransaction: () => "commit" });

function messageOf(work: Work, number: number = 0): OutgoingMessage {
  return { body: work.body, ...work.fieldsOf(number) };
}

async function consume(work: Work, { operation, topic, group }: Job): Promise<void> {
  let stop: () => void;
  const isOver = new Promise<void>((resolve) => (stop = resolve));
  const consumer = client.consume({ topic, group, concurrency: CONCURRENCY, onError: () => undefined }, (message) => {
    const { body } = message;
    if (!work.received(body)) stop();
    if (operation === "emit") message.emit(OUTPUT_TOPIC, { body });
    if (operation === "defer") throw new DeferError(DELAY_MS);
    if (operation === "fail") throw new Error("The handler fails on purpose.");
  });
  await Promise.race([isOver, consumer.closed]);
  await consumer.close();
}

async function consumePattern(work: Work, { topic, group }: Job): Promise<void> {
  let stop: () => void;
  const isOver = new Promise<void>((resolve) => (stop = resolve));
  let hasJoined = false;
  const take = (body: Uint8Array): void => void (work.received(body) || stop());
  const consumer: Consumer = client.consume({ topic, group, concurrency: CONCURRENCY }, ({ body }) =>
    hasJoined ? take(body) : consumer.ready.then(() => take(body)),
  );
  await consumer.ready;
  hasJoined = true;
  work.restartClock();
  await Promise.race([isOver, consumer.closed]);
  await consumer.close();
}

async function request(work: Work, { topic, group, callers }: Job): Promise<void> {
  const responder = client.consume({ topic, group, concurrency: callers }, ({ reply, body }) => reply({ body }));
  await responder.ready;
  work.restartClock();
  await work.repeat(() => client.request(topic, messageOf(work)));
  await responder.close();
}

await serve({
  send: (work, { topic, batch }) =>
    work.repeat((numbers) => {
      const messages = numbers.map((number) => messageOf(work, number));
      return batch === 1 ? producer.send(topic, messages[0]!) : producer.sendBatch(topic, messages);
    }),
  transaction: (work, { topic }) => work.repeat(async () => (await producer.prepare(topic, messageOf(work))).commit()),
  cancel: (work, { topic }) =>
    work.repeat(async () => producer.cancelDelayed(topic, (await producer.send(topic, messageOf(work))).id)),
  cancelByKey: (work, { topic, group }) =>
    work.repeat(async ([number]) => {
      const lookupKey = `${group}-${number}`;
      await producer.send(topic, { ...messageOf(work), lookupKeys: [lookupKey] });
      if ((await producer.cancelDelayed(topic, { lookupKey })) !== 1) fail("A timer was not cancelled.");
    }),
  request,
  pattern: consumePattern,
  consume,
  fail: consume,
  defer: consume,
  emit: consume,
  several: (work, { topic }) =>
    work.repeat(async () => {
      const timeout = { topic: OUTPUT_TOPIC, body: work.body, delayMs: DELAY_MS };
      await (await producer.prepareAll([{ topic, body: work.body }, timeout])).commit();
    }),
  async read(work, { topic }) {
    for await (const { body } of client.read({ topic })) if (!work.received(body)) break;
  },
  find: (work, { topic }) =>
    work.repeat(async ([number]) => {
      for await (const _found of client.admin.findMessages({ topic, lookupKey: `key-${number}` })) return;
      fail("A key was not found.");
    }),
});
