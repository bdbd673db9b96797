// A system is a server and one of its clients.
import type { Part } from "./install.js";
import { gantry } from "./servers/gantry.js";
import { withKafka } from "./servers/kafka.js";
import { withNats } from "./servers/nats.js";
import { withRocketMq, withRocketMqProxy } from "./servers/rocketmq.js";
import type { Server } from "./servers/stage.js";
import type { Settings } from "./workloads.js";

export interface System {
  id: string;
  title: string;
  /** What it needs installed. */
  parts: Part[];
  warmUpSeconds: number;
  /** Systems with the same function share one server. Absent for the ceiling, which is no broker. */
  server?: Server;
  /** Which of the server's clients, if not its usual one. */
  client?: string;
  /** The workloads that it runs, if not all. */
  only?: string[];
  /** Overrides a workload's settings. */
  settings?: Partial<Settings>;
  /** Its server starts anew for each workload, so that the memory and the turns are that workload's. */
  isFresh?: boolean;
}

const JAVA_WARM_UP_SECONDS = 45;
const node = { parts: [], warmUpSeconds: 5 };

export const GANTRY: System = { ...node, id: "gantry", title: "Gantry", server: gantry({}) };
export const GANTRY_3: System = { ...GANTRY, server: gantry({ brokers: 3 }) };
export const RELEASE: System = { ...node, id: "release", title: "Last release", server: gantry({ release: true }) };
export const CEILING: System = { ...node, id: "ceiling", title: "Ceiling" };

export function fresh(build: System): System {
  return { ...build, isFresh: true, server: gantry({ release: build === RELEASE, probed: true }) };
}

export const GATEWAY: System = {
  id: "gantry",
  title: "Gantry's gateway",
  parts: ["rocketmq-grpc"],
  warmUpSeconds: JAVA_WARM_UP_SECONDS,
  server: gantry({ gateway: true }),
  client: "gateway",
};

export const REMOTING: System = {
  id: "gantry",
  title: "Gantry's Remoting port",
  parts: ["rocketmq"],
  warmUpSeconds: JAVA_WARM_UP_SECONDS,
  server: gantry({ remoting: true }),
};

export const ROCKETMQ_PROXY: System = {
  id: "rocketmq",
  title: "RocketMQ's proxy",
  parts: ["rocketmq", "rocketmq-grpc"],
  warmUpSeconds: JAVA_WARM_UP_SECONDS,
  server: withRocketMqProxy,
};

export function rocketMq(flush: "SYNC_FLUSH" | "ASYNC_FLUSH", replicas: number = 0): System {
  const server: Server = (stage, use) => withRocketMq(stage, flush, replicas, use);
  return { id: "rocketmq", title: "RocketMQ", parts: ["rocketmq"], warmUpSeconds: JAVA_WARM_UP_SECONDS, server };
}

export function kafka(flush: "never" | "every-append"): System {
  const server: Server = (stage, use) => withKafka(stage, flush, use);
  return { id: "kafka", title: "Kafka", parts: ["kafka"], warmUpSeconds: JAVA_WARM_UP_SECONDS, server };
}

export function nats(sync: "default" | "always"): System {
  const server: Server = (stage, use) => withNats(stage, sync, use);
  return { id: "nats", title: "NATS", parts: ["nats-server", "nats-go"], warmUpSeconds: 3, server };
}
