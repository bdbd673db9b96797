import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { accepting, HOST, type Stage, type Use } from "./stage.js";

const PORT = 4222;
const NODE_DRIVER = fileURLToPath(new URL("../node/nats.js", import.meta.url));

export async function withNats(stage: Stage, sync: "default" | "always", use: Use): Promise<void> {
  const address = `${HOST}:${PORT}`;
  const jetstream = { store_dir: stage.directory, ...(sync === "always" && { sync_interval: "always" }) };
  const config = JSON.stringify({ listen: address, jetstream });
  const server = stage.start(
    ["--config", stage.write("nats.conf", config)],
    join(stage.cache, "nats-server/nats-server"),
  );
  await accepting(server, PORT);
  await use({
    brokers: [server],
    startDriver: (client) =>
      client === "node"
        ? stage.nodeDriver([NODE_DRIVER, address, join(stage.cache, "nats-node/package.json")])
        : stage.start([address], join(stage.cache, "nats-go/driver")),
  });
}
