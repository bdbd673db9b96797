import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { accepting, HOST, type Stage, type Use } from "./stage.js";

const PORT = 4222;
const NODE_DRIVER = fileURLToPath(new URL("../node/nats.js", import.meta.url));

export async function withNats(stage: Stage, client: "go" | "node", use: Use): Promise<void> {
  const address = `${HOST}:${PORT}`;
  const config = `listen: ${address}\njetstream { store_dir: ${JSON.stringify(stage.directory)} }\n`;
  const server = stage.start(["--config", stage.write("nats.conf", config)], "nats-server");
  await accepting(server, PORT);
  await use({
    brokers: [server],
    startDriver: () =>
      client === "go"
        ? stage.start([address], join(stage.cache, "nats-go/driver"))
        : stage.nodeDriver([NODE_DRIVER, address, join(stage.cache, "nats-node/package.json")]),
  });
}
