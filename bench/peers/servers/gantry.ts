import { fileURLToPath } from "node:url";
import { Broker } from "../../broker.js";
import { Cluster } from "../../cluster.js";
import { HOST, type Stage, type Use } from "./stage.js";

const DRIVER = fileURLToPath(new URL("../node/gantry.js", import.meta.url));
const GATEWAY = `${HOST}:8081`;

export function withGantry(stage: Stage, use: Use): Promise<void> {
  return Broker.with({ nodeFlags: [] }, ({ process, address }) =>
    use({ brokers: [process], startDriver: () => stage.nodeDriver([DRIVER, address]) }),
  );
}

export function withGantryCluster(stage: Stage, use: Use): Promise<void> {
  return Cluster.with((cluster) =>
    use({
      brokers: ["a", "b", "c"].map((name) => cluster.process(name)),
      startDriver: () => stage.nodeDriver([DRIVER, cluster.address]),
    }),
  );
}

export function withGantryGateway(stage: Stage, use: Use): Promise<void> {
  return Broker.with({ nodeFlags: [], serveFlags: ["--rocketmq", GATEWAY] }, ({ process, client }) =>
    use({
      brokers: [process],
      startDriver: () => stage.javaDriver("rocketmq-grpc", ["RocketMqGrpcDriver", GATEWAY]),
      async createTopics(names: string[]): Promise<void> {
        for (const name of names) {
          await client.admin.createTopic({ name, queues: 8 });
          await client.admin.createGroup({ name, topic: name });
        }
      },
    }),
  );
}
