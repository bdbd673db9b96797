// Places three orders, and dies with two of them unfinished. run.js starts it.
import { openShop } from "./shop.js";

const [address, directory] = process.argv.slice(2);
const { producer, storeOrder } = await openShop(address, directory);

// The usual course: a half message, the local transaction, the commit.
await producer.transaction("orders", { body: "order-1" }, ({ id }) => storeOrder("order-1", id));

// The crash will come before this one has reached the database...
await new Promise((prepared) => {
  void producer.transaction("orders", { body: "order-2" }, () => new Promise(() => prepared()));
});

// ...and between this one's commit in the database and its commit in Gantry.
await producer.transaction("orders", { body: "order-3" }, async ({ id }) => {
  await storeOrder("order-3", id);
  process.kill(process.pid, "SIGKILL");
});
