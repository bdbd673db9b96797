// Connect with JSON over HTTP/1.1, as a browser calls it.
import { readFileSync } from "node:fs";
import { createClient } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-node";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { Consumer } from "../../../gen/gantry/v1/consumer_pb.js";
import { Producer, type SendResult } from "../../../gen/gantry/v1/producer_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { fail } from "../../peers/node/ledger.js";
import { DELAY_MS, type Job, OUTPUT_TOPIC } from "../features.js";
import { address, caFile, serve, token, type Work } from "./jobs.js";

const PREFETCH = 2048;

const transport = createConnectTransport({
  httpVersion: "1.1",
  baseUrl: `${caFile ? "https" : "http"}://${address}/api`,
  useBinaryFormat: false,
  acceptCompression: [],
  nodeOptions: caFile ? { ca: readFileSync(caFile) } : {},
  interceptors: [
    (next) => (request) => {
      if (token) request.header.set("authorization", `Bearer ${token}`);
      return next(request);
    },
  ],
});
const producer = createClient(Producer, transport);
const consumer = createClient(Consumer, transport);
const admin = createClient(Admin, transport);

async function send(work: Work, numbers: number[], transaction?: { group: string }): Promise<SendResult> {
  const messages = numbers.map((number) => {
    const { delayMs = 0, ...keys } = work.fieldsOf(number);
    return { body: work.body, delayMs: BigInt(delayMs), ...keys };
  });
  const { results } = await producer.send({ topic: work.job.topic, messages, transaction });
  return results.some(({ error }) => error) ? fail("A message was refused.") : results[0]!;
}

/** A stream ends with its call's signal, and not when the loop over it is left. */
async function withStream(use: (signal: AbortSignal) => Promise<void>): Promise<void> {
  const stream = new AbortController();
  await use(stream.signal).finally(() => stream.abort());
}

async function emit(received: readonly { lease: string; body: Uint8Array }[]): Promise<void> {
  const messages = received.map(({ body }) => ({ body }));
  const emissions = [{ topic: OUTPUT_TOPIC, messages, sources: [...received.keys()] }];
  if (received.length > 0) await consumer.ackAndSend({ leases: received.map(({ lease }) => lease), emissions });
}

function consume(work: Work, { operation, topic, group }: Job): Promise<void> {
  return withStream(async (signal) => {
    for await (const { messages } of consumer.pull({ topic, group, maxMessages: PREFETCH }, { signal })) {
      const goesOn = messages.map(({ body }) => work.received(body)).every(Boolean);
      const leases = messages.map(({ lease }) => lease);
      if (operation === "emit") await emit(messages);
      else if (operation === "defer" && leases.length > 0) await consumer.defer({ leases, delayMs: BigInt(DELAY_MS) });
      else if (leases.length > 0) await (operation === "fail" ? consumer.nack({ leases }) : consumer.ack({ leases }));
      if (!goesOn) return;
    }
  });
}

await serve({
  send: (work) => work.repeat((numbers) => send(work, numbers)),
  transaction: (work) =>
    work.repeat(async (numbers) => {
      const { id } = await send(work, numbers, { group: "bench" });
      await producer.endTransaction({ id, outcome: Outcome.COMMIT });
    }),
  cancel: (work, { topic }) =>
    work.repeat(async (numbers) => producer.cancelDelayed({ topic, id: (await send(work, numbers)).id })),
  consume,
  fail: consume,
  defer: consume,
  emit: consume,
  several: (work, { topic }) =>
    work.repeat(async () => {
      const timeout = { topic: OUTPUT_TOPIC, messages: [{ body: work.body, delayMs: BigInt(DELAY_MS) }] };
      const topics = [{ topic, messages: [{ body: work.body }] }, timeout];
      const { id } = await producer.prepareAll({ topics, transaction: { group: "bench" } });
      await producer.endTransaction({ id, outcome: Outcome.COMMIT });
    }),
  read: (work, { topic }) =>
    withStream(async (signal) => {
      for await (const { messages } of consumer.read({ topic }, { signal }))
        if (!messages.every(({ body }) => work.received(body))) return;
    }),
  find: (work, { topic }) =>
    work.repeat(async ([number]) => {
      const { messages } = await admin.findMessages({ topic, by: { case: "lookupKey", value: `key-${number}` } });
      if (messages.length === 0) fail("A key was not found.");
    }),
});
