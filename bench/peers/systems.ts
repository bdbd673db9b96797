import type { Part } from "./install.js";
import { withGantry, withGantryCluster, withGantryGateway } from "./servers/gantry.js";
import { withKafka } from "./servers/kafka.js";
import { withNats } from "./servers/nats.js";
import { withRocketMq, withRocketMqProxy } from "./servers/rocketmq.js";
import type { Stage, Use } from "./servers/stage.js";
import { GATEWAY_WORKLOADS, PEER_WORKLOADS, type Workload } from "./workloads.js";

export interface System {
  id: string;
  title: string;
  /** What has happened to a message when its send is answered. */
  durability: string;
  synced: boolean;
  client: string;
  parts: Part[];
  /** Its share of the suite's time, with three rounds. */
  seconds: number;
  warmUpSeconds: number;
  /** The workloads that it runs, if not all. */
  only?: string[];
  /** By workload, where it lacks the feature. */
  lacks?: Record<string, string>;
  /** By workload, where its feature is not quite the same. */
  notes?: Record<string, string>;
  /** Absent for the ceiling, which is no broker. */
  run?: (stage: Stage, use: Use) => Promise<void>;
}

export interface Suite {
  /** In the order of the tables. */
  systems: System[];
  /** What the targets need comes first, and before all the system whose peak sets a rate for the others. */
  runFirst: string[];
  workloads: Workload[];
}

const gantry = { synced: true, durability: "synced", client: "Node SDK", parts: [], warmUpSeconds: 5 };
const rocketMq = { client: "Java, Remoting", parts: ["rocketmq" as const], warmUpSeconds: 45 };
const kafka = {
  client: "Java",
  parts: ["kafka" as const],
  warmUpSeconds: 45,
  seconds: 300,
  notes: { transactions: "Kafka has no check-back. Each transaction holds one message." },
};
const NO_QUEUES = "A NATS stream has no queues. Keys are spread over as many subjects.";
const nats = {
  synced: false,
  durability: "not synced",
  warmUpSeconds: 3,
  lacks: { transactions: "no transactions" },
  notes: { "queues-1": NO_QUEUES, "queues-100": NO_QUEUES, "queues-10000": NO_QUEUES },
};
const BASICS = ["1k", "100b", "single"];

const PEERS: Suite = {
  workloads: PEER_WORKLOADS,
  runFirst: ["rocketmq-sync", "gantry", "ceiling", "rocketmq-async", "nats", "nats-node", "gantry-3", "rocketmq-3"],
  systems: [
    { ...gantry, id: "gantry", title: "Gantry", seconds: 130, run: withGantry },
    {
      ...rocketMq,
      id: "rocketmq-sync",
      title: "RocketMQ, sync flush",
      synced: true,
      durability: "synced",
      seconds: 300,
      run: (stage, use) => withRocketMq(stage, "SYNC_FLUSH", 0, use),
    },
    {
      ...rocketMq,
      id: "rocketmq-async",
      title: "RocketMQ, async flush",
      synced: false,
      durability: "not synced",
      seconds: 300,
      run: (stage, use) => withRocketMq(stage, "ASYNC_FLUSH", 0, use),
    },
    {
      ...kafka,
      id: "kafka-flush",
      title: "Kafka, flush on append",
      synced: true,
      durability: "synced",
      run: (stage, use) => withKafka(stage, "every-append", use),
    },
    {
      ...kafka,
      id: "kafka",
      title: "Kafka, defaults",
      synced: false,
      durability: "not synced",
      run: (stage, use) => withKafka(stage, "never", use),
    },
    {
      ...nats,
      id: "nats",
      title: "NATS, Go client",
      client: "Go",
      parts: ["nats-server", "nats-go"],
      seconds: 130,
      run: (stage, use) => withNats(stage, "go", use),
    },
    {
      ...nats,
      id: "nats-node",
      title: "NATS, Node client",
      client: "Node",
      parts: ["nats-server", "nats-node"],
      seconds: 45,
      only: BASICS,
      run: (stage, use) => withNats(stage, "node", use),
    },
    { ...gantry, id: "ceiling", title: "The ceiling", client: "bare grpc-js", seconds: 35, only: BASICS },
    {
      ...gantry,
      id: "gantry-3",
      title: "Gantry, three brokers",
      durability: "synced on three",
      seconds: 55,
      only: BASICS,
      run: withGantryCluster,
    },
    {
      ...rocketMq,
      id: "rocketmq-3",
      title: "RocketMQ, three copies",
      synced: true,
      durability: "synced on one, written on three",
      seconds: 150,
      only: BASICS,
      run: (stage, use) => withRocketMq(stage, "SYNC_FLUSH", 2, use),
    },
  ],
};

const viaGrpc = { synced: true, durability: "synced", client: "Java, gRPC", warmUpSeconds: 60 };
const GATEWAY: Suite = {
  workloads: GATEWAY_WORKLOADS,
  runFirst: [],
  systems: [
    {
      ...viaGrpc,
      id: "gantry",
      title: "Gantry's gateway",
      parts: ["rocketmq-grpc"],
      seconds: 150,
      run: withGantryGateway,
    },
    {
      ...viaGrpc,
      id: "rocketmq-proxy",
      title: "RocketMQ's proxy",
      parts: ["rocketmq", "rocketmq-grpc"],
      seconds: 240,
      run: withRocketMqProxy,
    },
  ],
};

export const SUITES: Record<"peers" | "gateway", Suite> = { peers: PEERS, gateway: GATEWAY };
