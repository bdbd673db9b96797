import { IN_FLIGHT } from "../scenario.js";

/** What a driver is told about a workload. */
export interface Settings {
  topic: string;
  queues: number;
  bodyBytes: number;
  /** Message n has key n modulo this, and each key must arrive in order. 0: no keys. */
  keys: number;
  /** Unanswered sends, over all connections. */
  inFlight: number;
  connections: number;
  /** Messages a second offered while a consumer runs. 0: as many as are taken. */
  rate: number;
  transactions: boolean;
  /** Message n goes to topic n modulo this. Default 1. Only Gantry's and RocketMQ's drivers know more. */
  topics?: number;
  /** How many of the topics are consumed. Default: all. The rest of these settings are for Gantry's driver alone. */
  consumedTopics?: number;
  /** For each topic. Default 1. */
  groups?: number;
  /** Default: a call for each message, which succeeds. */
  handler?: "batch" | "fail-once" | "dead-letter" | "redrive";
}

export interface Workload extends Omit<Settings, "topic" | "rate"> {
  id: string;
  title: string;
  kind: "send-then-consume" | "both" | "latency" | "cold-backlog";
  rate: number | "half-of-rocketmq";
  /** How long a round sends. */
  ms: number;
}

const KEYS = 100_000;

function workload(id: string, title: string, differences: Partial<Workload> = {}): Workload {
  const usual = { queues: 8, bodyBytes: 1024, keys: 0, inFlight: IN_FLIGHT, connections: 1, rate: 0, ms: 1000 };
  return { id, title, kind: "send-then-consume", transactions: false, ...usual, ...differences };
}

/** Those with a target come first, in case time runs out. 10,000 queues come last, as they slow what follows them. */
export const PEER_WORKLOADS: Workload[] = [
  workload("1k", "1 KiB", { ms: 2000 }),
  workload("100b", "100 B", { bodyBytes: 100, ms: 2000 }),
  workload("single", "One send at a time", { inFlight: 1 }),
  workload("latency-half", "Half of RocketMQ's sync-flush peak", {
    kind: "latency",
    rate: "half-of-rocketmq",
    ms: 2000,
  }),
  workload("latency-1000", "1,000 a second", { kind: "latency", rate: 1000, ms: 2000 }),
  workload("latency-10000", "10,000 a second", { kind: "latency", rate: 10_000 }),
  workload("keyed-1k", "Keyed, 1 KiB", { keys: KEYS }),
  workload("keyed-100b", "Keyed, 100 B", { keys: KEYS, bodyBytes: 100 }),
  workload("both-1k", "Both at once, 1 KiB", { kind: "both" }),
  workload("both-100b", "Both at once, 100 B", { kind: "both", bodyBytes: 100 }),
  workload("queues-1", "Keyed, 1 queue", { keys: KEYS, queues: 1 }),
  workload("queues-100", "Keyed, 100 queues", { keys: KEYS, queues: 100 }),
  workload("backlog", "Cold backlog", { kind: "cold-backlog", rate: 10_000 }),
  workload("transactions", "Transactions", { transactions: true, inFlight: 64 }),
  workload("connections", "100 connections", { connections: 100 }),
  workload("queues-10000", "Keyed, 10,000 queues", { keys: KEYS, queues: 10_000 }),
];

/** The gRPC client makes a call for each message, so more in flight would only queue. */
export const GATEWAY_WORKLOADS: Workload[] = [
  workload("1k", "1 KiB", { inFlight: 256, ms: 2000 }),
  workload("100b", "100 B", { inFlight: 256, bodyBytes: 100, ms: 2000 }),
  workload("single", "One send at a time", { inFlight: 1 }),
];

export const WARM_UP_TOPIC = "warm-up";
