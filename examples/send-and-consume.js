// Sends three messages and consumes them. Start a server with `npm start`, then: node examples/send-and-consume.js
import { connect } from "gantrymq";

const client = connect(process.env.GANTRY_SERVER ?? "127.0.0.1:7440", { connectTimeoutMs: 2000 });

const producer = client.producer();
for (const step of ["placed", "paid", "shipped"]) {
  // Resolves once the message is on disk.
  await producer.send("orders", { body: step, orderKey: "order-17" });
}

// Returning acknowledges, throwing retries. Without a limit it runs until it is closed.
const consumer = client.consume({ topic: "orders", group: "billing", limit: 3 }, async (message) => {
  console.log(`${message.orderKey}: ${message.text()}`);
});
await consumer.closed;

await client.close();
