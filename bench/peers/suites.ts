import { DELIVERY } from "./delivery-suites.js";
import type { Suite, Target } from "./suite.js";
import {
  CEILING,
  GANTRY,
  GANTRY_3,
  GATEWAY,
  kafka,
  nats,
  RELEASE,
  REMOTING,
  rocketMq,
  ROCKETMQ_PROXY,
} from "./systems.js";
import { ALL, BASICS, COMMON, KEYS, type Workload, workload } from "./workloads.js";

const ids = (workloads: Workload[]): string[] => workloads.map(({ id }) => id);
const NATS = nats("default");
const HOUR_MS = 3_600_000;

const SYNCED: Suite = {
  id: "synced",
  title: "Brokers that sync before they answer",
  systems: [
    GANTRY,
    rocketMq("SYNC_FLUSH"),
    kafka("every-append"),
    { ...nats("always"), only: ids(ALL).filter((id) => id !== "transactions" && id !== "latency-10000") },
  ],
  workloads: ALL,
  targets: [
    ["1k", "send", "rocketmq", 2],
    ["1k", "send", "kafka", 2],
    ["100b", "send", "rocketmq", 2],
    ["100b", "send", "kafka", 1.2],
    ["batch-100b", "send", "kafka", 2],
    ["transactions", "send", "rocketmq", 2],
    ["1k", "consume", "rocketmq", 1.2],
    ["100b", "consume", "rocketmq", 2],
  ],
};

const UNSYNCED: Suite = {
  id: "unsynced",
  title: "Gantry, which syncs, beside brokers with their defaults, which do not",
  systems: [
    GANTRY,
    rocketMq("ASYNC_FLUSH"),
    kafka("never"),
    NATS,
    { ...NATS, id: "nats-node", title: "NATS from Node", parts: ["nats-node"], client: "node", only: ids(BASICS) },
  ],
  workloads: COMMON,
  targets: [
    ["1k", "send", "rocketmq", 1],
    ["100b", "send", "rocketmq", 1],
  ],
};

const REPLICATED: Suite = {
  id: "replicated",
  title: "Three replicas, which Gantry syncs on all three and RocketMQ on one",
  systems: [GANTRY_3, rocketMq("SYNC_FLUSH", 2)],
  workloads: BASICS,
  targets: [
    ["1k", "send", "rocketmq", 1],
    ["100b", "send", "rocketmq", 1],
  ],
};

const THROUGH_GATEWAY: Suite = {
  id: "gateway",
  title: "RocketMQ's gRPC client",
  systems: [GATEWAY, ROCKETMQ_PROXY],
  // The client makes a call for each message, so more in flight would only queue.
  workloads: BASICS.map((each) => ({
    ...each,
    settings: { ...each.settings, inFlight: Math.min(256, each.settings.inFlight) },
  })),
  targets: [
    ["1k", "send", "rocketmq", 1],
    ["100b", "send", "rocketmq", 1],
  ],
};

const CLASSIC: Suite = {
  id: "classic",
  title: "RocketMQ's classic Java client",
  systems: [REMOTING, rocketMq("SYNC_FLUSH")],
  workloads: [
    ...BASICS,
    workload("unbatched-1k", "1 KiB, a request for each", { unary: true, inFlight: 256 }, "send"),
    ...COMMON.filter(({ id }) => id === "keyed-1k" || id === "each-1k"),
  ],
  targets: [
    ["1k", "send", "rocketmq", 1.5],
    ["100b", "send", "rocketmq", 1.5],
    ["unbatched-1k", "send", "rocketmq", 1.5],
    ["1k", "consume", "rocketmq", 1],
    ["100b", "consume", "rocketmq", 1],
  ],
};

const SENDING: Suite = {
  id: "sending",
  title: "Sending, beside the last release and the transport's ceiling",
  systems: [
    GANTRY,
    { ...RELEASE, only: ["1k", "100b", "topics-1000", "queues-10000", "delayed", "fired", "transactions", "1m"] },
    {
      ...GANTRY,
      id: "plain",
      title: "8 queues, no idempotency keys",
      only: ["queues-10000", "idempotent"],
      settings: { queues: 8, idempotencyKeys: undefined },
    },
    { ...CEILING, only: [...ids(BASICS), "1m"] },
  ],
  workloads: [
    ...BASICS,
    workload("1m", "1 MiB", { bodyBytes: 2 ** 20, inFlight: 16 }),
    workload("transactions", "Transactions, 64 in flight", { transactions: true, inFlight: 64 }, "send"),
    workload("fired", "Delayed by 10 ms, and consumed", { delayMs: 10 }, "both"),
    workload("delayed", "Delayed by an hour", { delayMs: HOUR_MS }, "send"),
    workload("topics-1000", "1,000 topics", { topics: 1000 }, "send"),
    workload("queues-10000", "10,000 queues, order keys", { keys: KEYS, queues: 10_000 }, "send"),
    workload("idempotent", "Idempotency keys, 10 million stored", { idempotencyKeys: 10_000_000 }, "send"),
  ],
  targets: [
    ["topics-1000", "send", "release", 4],
    ["queues-10000", "send", "plain", 0.8],
    ["idempotent", "send", "plain", 0.6],
    ["delayed", "send", "release", 2],
    ["fired", "both", "release", 3],
    ["1m", "send", "ceiling", 0.8],
    ["1m", "consume", "ceiling", 0.8],
  ],
};

const PIPELINE_WORKLOADS: Workload[] = [
  workload("forward-1k", "1 KiB, sent on", { forward: "atomic" }),
  workload("forward-keyed-1k", "1 KiB, order keys, sent on", { forward: "atomic", keys: KEYS }),
];
const PLAIN_FORWARD = {
  id: "plain",
  title: "Gantry, send and then acknowledge",
  settings: { forward: "plain" },
} as const;
const pipelineTargets = (system: string, ratio: number): Target[] =>
  PIPELINE_WORKLOADS.map(({ id }) => [id, "consume", system, ratio]);

const PIPELINE: Suite = {
  id: "pipeline",
  title: "Consume and send, exactly once",
  systems: [
    GANTRY,
    { ...GANTRY, ...PLAIN_FORWARD },
    { ...kafka("every-append"), title: "Kafka's transactions, synced" },
    { ...kafka("never"), id: "kafka-unsynced", title: "Kafka's transactions, not synced" },
  ],
  workloads: PIPELINE_WORKLOADS,
  targets: [...pipelineTargets("plain", 0.5), ...pipelineTargets("kafka", 1)],
};

const PIPELINE_REPLICATED: Suite = {
  id: "pipeline-replicated",
  title: "Consume and send on three brokers, where keyed messages cross shards",
  systems: [GANTRY_3, { ...GANTRY_3, ...PLAIN_FORWARD }],
  workloads: PIPELINE_WORKLOADS,
  targets: pipelineTargets("plain", 0.5),
};

export const SUITES: Suite[] = [
  SYNCED,
  UNSYNCED,
  REPLICATED,
  THROUGH_GATEWAY,
  CLASSIC,
  SENDING,
  ...DELIVERY,
  PIPELINE,
  PIPELINE_REPLICATED,
];

/** Names for several suites, which run one after another. */
export const SERIES: Record<string, Suite[]> = { peers: [SYNCED, UNSYNCED, REPLICATED], delivery: DELIVERY };
