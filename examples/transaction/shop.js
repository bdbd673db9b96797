// A service that stores an order in PostgreSQL and announces it, so that both happen or neither does.
import { PGlite } from "@electric-sql/pglite";
import { connect } from "gantrymq";

export async function openShop(address, directory) {
  const database = await PGlite.create(directory);
  // One row in `outcomes` decides each message. Its primary key lets only the first writer win.
  await database.exec(`
    CREATE TABLE IF NOT EXISTS orders (id text PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS outcomes (message_id text PRIMARY KEY, outcome text NOT NULL);
  `);

  // Finding no row does not prove a rollback: the local transaction may still be on its way. So the check-back writes
  // the rollback first. If the local transaction comes later, its own insert fails and it cannot commit.
  async function checkTransaction({ id }) {
    await database.query("INSERT INTO outcomes VALUES ($1, 'rollback') ON CONFLICT DO NOTHING", [id]);
    const { rows } = await database.query("SELECT outcome FROM outcomes WHERE message_id = $1", [id]);
    return rows[0].outcome;
  }

  function storeOrder(orderId, messageId) {
    return database.transaction(async (sql) => {
      await sql.query("INSERT INTO outcomes VALUES ($1, 'commit')", [messageId]);
      await sql.query("INSERT INTO orders VALUES ($1)", [orderId]);
    });
  }

  const client = connect(address);
  const producer = client.producer({
    transactionGroup: "checkout",
    checkTransaction,
    // Sooner than the defaults, to keep the example short.
    firstCheckMs: 1000,
    checkIntervalMs: 1000,
  });

  async function close() {
    await client.close();
    await database.close();
  }

  return { database, client, producer, storeOrder, close };
}
