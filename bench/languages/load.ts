// Takes the place of examples/typescript/shop.ts. main.ts explains the arguments.
import { randomInt, randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { Consumer, createClient, Producer } from "gantrymq/v1";
import { address } from "../../examples/typescript/connection.js";
import { consume } from "../../examples/typescript/consumer.js";
import { send } from "../../examples/typescript/producer.js";

const topic = process.argv[2]!;
const [senders = 0, batches = 0, batchSize = 0, bodyBytes = 0, rounds = 0, orderKeys = 0] = process.argv
  .slice(3)
  .map(Number);
const body = Buffer.alloc(bodyBytes);
const [producer, consumer] = [createClient(Producer, address), createClient(Consumer, address)];

const message = (): object =>
  orderKeys > 0 ? { body, orderKey: `${randomInt(orderKeys)}`, idempotencyKey: randomUUID() } : { body };

async function sendBatches(): Promise<void> {
  for (let batch = 0; batch < batches; batch++)
    await send(producer, { topic, messages: Array.from({ length: batchSize }, message) });
}

for (let round = 0; round < rounds; round++) {
  console.log("start");
  await Promise.all(Array.from({ length: senders }, sendBatches));
  console.log("sent");

  const stop = new AbortController();
  let handled = 0;
  const request = { topic, group: "bench", concurrency: 32, maxMessages: 8192, renewLeases: true };
  await consume(stop.signal, consumer, request, async () => {
    if (++handled === senders * batches * batchSize) stop.abort();
  });
  console.log("consumed");
}
await sleep(3_600_000);
