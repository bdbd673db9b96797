// A consumer process for the tests to lose: node member.js ADDRESS TOPIC GROUP NAME JOURNAL [SIGNAL VALUE]
// It sends itself SIGNAL in the handler of the message VALUE ("any" for its 50th), so the fault always strikes while it
// holds leases. All members append to one journal, which gives their events one order.
import { openSync, writeSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "../../../dist/src/client/index.js";

const [address, topic, group, member, journalPath, signal, fatalValue] = process.argv.slice(2);
const journal = openSync(journalPath, "a");
const note = (event) => writeSync(journal, `${JSON.stringify({ member, ...event })}\n`);

let started = 0;
const client = connect(address);
const consumer = client.consume({ topic, group, concurrency: 8, onError: () => undefined }, async (message) => {
  const { id, queue, offset, attempt } = message;
  const value = message.text().split(" ")[0];
  const lease = ++started;
  note({ type: "started", lease, attempt, message: { value, id, queue, offset } });
  message.signal.addEventListener("abort", () => note({ type: "aborted", lease }));
  if (value === fatalValue || (fatalValue === "any" && lease === 50)) {
    note({ type: "lost", lease });
    process.kill(process.pid, signal);
    // Thawed. The handler hangs until the SDK tells it that the lease is gone.
    await new Promise((resolve) => message.signal.addEventListener("abort", resolve));
    return;
  }
  await sleep(2);
  note({ type: "processed", lease });
});
process.on("SIGTERM", () => void client.close());
await consumer.ready;
console.log("ready");
await consumer.closed;
