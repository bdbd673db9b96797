// Gantry's public SDK, with its defaults. The argument is the server's address.
import { connect } from "../../../src/client/index.js";
import { CONCURRENCY } from "../../scenario.js";
import { fail } from "./ledger.js";
import { serve } from "./load.js";

const address = process.argv[2] ?? "";
const shared = connect(address);

await serve({
  async createTopic({ topic, queues }) {
    await shared.admin.createTopic({ name: topic, queues });
    await shared.admin.createGroup({ name: topic, topic });
  },

  async connect({ topic, keys, transactions }) {
    const client = connect(address);
    const close = (): Promise<void> => client.close();
    if (transactions) {
      const producer = client.producer({ transactionGroup: topic, checkTransaction: () => "commit" });
      return { send: async (body) => (await producer.prepare(topic, { body })).commit(), close };
    }
    const producer = client.producer();
    const orderKeys = Array.from({ length: keys }, (_, key) => `key-${key}`);
    return {
      send: (body, key) => producer.send(topic, key < 0 ? { body } : { body, orderKey: orderKeys[key] }),
      close,
    };
  },

  async subscribe({ topic }, ledger) {
    const consumer = shared.consume({ topic, group: topic, concurrency: CONCURRENCY }, ({ body }) => {
      ledger.receive(body);
    });
    consumer.closed.catch(fail);
    await consumer.ready;
    return () => consumer.close();
  },
});
