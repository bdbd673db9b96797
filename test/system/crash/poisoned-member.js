// A consumer process that crashes on the message "poison": node poisoned-member.js ADDRESS TOPIC GROUP
// The other messages take longer than that one, so those that it holds at the time are lost with it.
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "../../../dist/src/client/index.js";

const [address, topic, group] = process.argv.slice(2);
connect(address).consume({ topic, group, concurrency: 8, onError: () => undefined }, async (message) => {
  await sleep(100);
  if (message.text() === "poison") process.kill(process.pid, "SIGKILL");
  await sleep(100);
});
