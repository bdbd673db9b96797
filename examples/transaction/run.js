// A service crashes between its database's commit and Gantry's, and the two still agree in the end.
// It needs no running server: node examples/transaction/run.js
import { fork } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "gantrymq";
import { startServer } from "gantrymq/server";
import { openShop } from "./shop.js";

const server = await startServer();
const directory = await mkdtemp(join(tmpdir(), "gantry-shop-"));
const observer = connect(server.address);

async function list(items) {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
}
const announced = async () => (await list(observer.read({ topic: "orders" }))).map((message) => message.text()).sort();
const undecided = () => list(observer.admin.listTransactions());

const [code, signal] = await once(fork(new URL("crash.js", import.meta.url), [server.address, directory]), "exit");
const unfinished = await undecided();
console.log(`The service died (${signal ?? code}).`);
console.log(`Announced: ${await announced()}. Undecided: ${unfinished.length}.`);

console.log("The service starts again, and answers the broker's check-backs.");
const shop = await openShop(server.address, directory);
while ((await undecided()).length > 0) await sleep(100);

// Had the first process only been slow, it would try to store order-2 now.
const fenced = await shop.database.query("SELECT message_id FROM outcomes WHERE outcome = 'rollback'");
await shop.storeOrder("order-2", fenced.rows[0].message_id).catch((error) => {
  console.log(`A late order-2 is fenced off: ${error.message}`);
});

const stored = (await shop.database.query("SELECT id FROM orders ORDER BY id")).rows.map((row) => row.id);
const messages = await announced();
console.log(`Stored: ${stored}. Announced: ${messages}.`);
if (String(stored) !== String(messages)) process.exitCode = 1;

await shop.close();
await observer.close();
await server.close();
await rm(directory, { recursive: true });
