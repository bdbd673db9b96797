// An order service. Each step is a consumer, and could be a process of its own.
import { DeferError } from "gantrymq";

const PRICES = { book: 1200, lamp: 4500 };
const MINUTE_MS = 60_000;

export async function startService(client, { regions, provider, notify }) {
  const checkout = client.producer({
    transactionGroup: "checkout",
    // With a database, look the order up there: see ../transaction.
    checkTransaction: () => "unknown",
  });
  const producer = client.producer();

  // The payment provider allows 50 calls a second and 10 at a time, however many copies of this service run.
  await client.admin.createTopic({ name: "charges" });
  await client.admin.createGroup({ topic: "charges", name: "provider", rateLimit: 50, maxInFlight: 10 });
  for (const region of regions) await client.admin.createTopic({ name: `orders.${region}` });

  const consumers = [
    client.consume({ topic: "quotes", group: "prices" }, (message) =>
      message.reply({ body: JSON.stringify(PRICES[message.text()]) }),
    ),

    // One consumer takes every region, also those that open later. What it emits is stored with the acknowledgement,
    // so a crash charges no order twice, and forgets none.
    client.consume({ topic: "orders.*", group: "billing", concurrency: 16 }, (message) => {
      const order = message.json();
      message.emit("charges", { body: message.body, orderKey: order.id, priority: order.express ? 9 : 0 });
    }),

    client.consume({ topic: "charges", group: "provider", concurrency: 10 }, async (message) => {
      const order = message.json();
      // The handler may run again after a crash, so the provider gets a key by which to know a repeat.
      const { status, retryAfterMs } = await provider.charge({ cents: order.cents, idempotencyKey: order.id });
      if (status === 429) throw new DeferError(retryAfterMs);
      if (status !== 200) return;
      await producer.cancelDelayed("timeouts", { lookupKey: order.id });
      message.emit("invoices", { body: message.body, lookupKeys: [order.id] });
      // Nobody wants to hear of this ten minutes late.
      message.emit("notices", { body: `${order.id} is paid`, ttlMs: 10 * MINUTE_MS });
    }),

    // A timer can fire just before it is cancelled, so this asks before it gives an order up.
    client.consume({ topic: "timeouts", group: "expiry" }, async (message) => {
      const id = message.text();
      if (!(await provider.isPaid(id))) message.emit("notices", { body: `${id} was not paid in time` });
    }),

    client.consume({ topic: "notices", group: "mail" }, (message) => notify(message.text())),
  ];
  await Promise.all(consumers.map((consumer) => consumer.ready));

  return {
    async placeOrder({ id, region, item, express = false, payWithinMs = 30 * MINUTE_MS }) {
      const cents = (await client.request("quotes", { body: item }, { timeoutMs: 30_000 })).json();
      // The order and its timeout have one outcome.
      const transaction = await checkout.prepareAll([
        { topic: `orders.${region}`, body: JSON.stringify({ id, cents, express }), orderKey: id },
        { topic: "timeouts", body: id, delayMs: payWithinMs, lookupKeys: [id] },
      ]);
      // A real service stores the order in its database here.
      await transaction.commit();
      return cents;
    },
  };
}
