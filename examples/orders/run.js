// Places three orders with the service in service.js. It needs no running server: node examples/orders/run.js
import { connect } from "gantrymq";
import { startServer } from "gantrymq/server";
import { startService } from "./service.js";

const server = await startServer();
const client = connect(server.address);

// Stands in for a payment provider. It is busy at first, and declines the third order.
const paid = new Set();
let calls = 0;
const provider = {
  async charge({ idempotencyKey }) {
    if (calls++ === 0) return { status: 429, retryAfterMs: 200 };
    if (idempotencyKey === "order-3") return { status: 402 };
    paid.add(idempotencyKey);
    return { status: 200 };
  },
  isPaid: async (id) => paid.has(id),
};

const notices = new Set();
let finish;
const finished = new Promise((resolve) => (finish = resolve));
const notify = (text) => notices.add(text).size === 3 && finish();

const service = await startService(client, { regions: ["eu"], provider, notify });
for (const order of [
  { id: "order-1", region: "eu", item: "book" },
  { id: "order-2", region: "us", item: "lamp", express: true },
  { id: "order-3", region: "eu", item: "lamp", payWithinMs: 500 },
]) {
  console.log(`Placed ${order.id} for ${await service.placeOrder(order)} cents.`);
}
await finished;
for (const text of [...notices].sort()) console.log(`Notice: ${text}.`);

const invoices = [];
for await (const message of client.read({ topic: "invoices" })) invoices.push(message.json().id);
const { delayed } = (await client.admin.describeTopic("timeouts")).status;
console.log(`Invoices: ${invoices.sort().join(", ")}. Pending timeouts: ${delayed}.`);

await client.close();
await server.close();
