// Sends, runs a transaction, and consumes until it is stopped. It uses buf's output, and not the SDK.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { Code, ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { Consumer } from "./gantry/v1/consumer_pb.js";
import { Producer } from "./gantry/v1/producer_pb.js";
import { Outcome } from "./gantry/v1/transaction_pb.js";

// Connect has more than one code for a broken connection.
const PASSING = [Code.Unavailable, Code.DeadlineExceeded, Code.Aborted, Code.Canceled, Code.Internal];
const DEADLINE = { timeoutMs: 10_000 };

// Pings notice a connection that has gone silent.
const baseUrl = `http://${process.env.GANTRY_SERVER ?? "127.0.0.1:7440"}`;
const transport = createGrpcTransport({ baseUrl, pingIntervalMs: 10_000 });
const producer = createClient(Producer, transport);
const consumer = createClient(Consumer, transport);

// Stands for a table in your database, with the transaction's id as its primary key. The first outcome stands.
const outcomes = new Map<string, Outcome>();

async function retry<Result>(work: () => Promise<Result>): Promise<Result> {
  for (;;) {
    try {
      return await work();
    } catch (error) {
      if (!(error instanceof ConnectError && PASSING.includes(error.code))) throw error;
      console.error("trying again:", error.message);
      await sleep(1000);
    }
  }
}

async function send(body: string, transaction?: { group: string }): Promise<string> {
  // The idempotency key makes it safe to send again.
  const messages = [{ body: Buffer.from(body), orderKey: "order-17", idempotencyKey: randomUUID() }];
  const { results } = await retry(() => producer.send({ topic: "orders", messages, transaction }, DEADLINE));
  return results[0]!.id;
}

async function end(id: string, wanted: Outcome): Promise<void> {
  if (!outcomes.has(id)) outcomes.set(id, wanted);
  await retry(() => producer.endTransaction({ id, outcome: outcomes.get(id) }, DEADLINE));
}

async function answerCheckBacks(): Promise<void> {
  for await (const { transaction } of producer.checkTransactions({ group: "checkout" })) {
    if (transaction) await end(transaction.id, Outcome.ROLLBACK);
  }
}

async function consume(): Promise<void> {
  for await (const { messages } of consumer.pull({ topic: "orders", group: "billing", maxMessages: 16 })) {
    for (const { body, lease } of messages) {
      console.log("received", Buffer.from(body).toString());
      await retry(() => consumer.ack({ leases: [lease] }, DEADLINE));
    }
  }
}

void retry(answerCheckBacks);
await send("placed");
await end(await send("paid", { group: "checkout" }), Outcome.COMMIT);
await retry(consume);
