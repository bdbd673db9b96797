// Sends, runs a transaction, and consumes until it is stopped. It uses the generated API, and not the SDK.
import { setTimeout as sleep } from "node:timers/promises";
import { Consumer, createClient, Outcome, Producer, type ReceivedMessage } from "gantrymq/v1";
import { address } from "./connection.js";
import { consume } from "./consumer.js";
import { answerCheckBacks, endTransaction, send } from "./producer.js";

async function bill({ body }: ReceivedMessage): Promise<void> {
  if (body.length === 0) throw new Error("the order is empty");
  console.log("received", Buffer.from(body).toString());
  await sleep(1000); // Stands for your work.
}

const order = (body: string) => ({
  topic: "orders",
  messages: [{ body: Buffer.from(body), orderKey: "order-17" }],
});

const stop = new AbortController();
for (const signal of ["SIGINT", "SIGTERM"]) process.once(signal, () => stop.abort());

const producer = createClient(Producer, address);
const answering = answerCheckBacks(stop.signal, producer, "checkout");
await send(producer, order("placed"));
const [half] = await send(producer, { ...order("paid"), transaction: { group: "checkout" } });
await endTransaction(producer, half!.id, Outcome.COMMIT);

const consumer = createClient(Consumer, address);
const request = { topic: "orders", group: "billing", concurrency: 32, maxMessages: 8192, renewLeases: true };
await consume(stop.signal, consumer, request, bill);
await answering;
consumer.close();
producer.close();
