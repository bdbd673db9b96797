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
  /** Message n goes to topic n modulo this. Default 1. */
  topics?: number;
  /** A file with a JSON body on each line, to send instead of random bytes, with a tag, a lookup key and properties. */
  bodies?: string;
  /** The consumer acknowledges each message, and not a position. Gantry's always does. */
  acknowledgeEach?: boolean;
  /** The consumer sends each message on to another topic: as one step with its acknowledgement, or before that. */
  forward?: "atomic" | "plain";
  /** A call for each send, and no stream or batch. */
  unary?: boolean;
  /** How many messages one call sends. The rest of these settings are for Gantry's drivers alone. Default 1. */
  batch?: number;
  delayMs?: number;
  /** Each message has an idempotency key, and the topic has seen this many others before. */
  idempotencyKeys?: number;
  /** How many of the topics are consumed. Default: all. */
  consumedTopics?: number;
  /** For each topic. Default 1. */
  groups?: number;
  /** Default: a call for each message, which succeeds. */
  handler?: "batch" | "fail-once" | "dead-letter" | "redrive";
}

export interface Workload {
  id: string;
  title: string;
  /** "replay" writes a backlog once, and each round drains it with new groups. The peers write it anew each round. */
  kind: "send" | "send-then-consume" | "both" | "latency" | "cold-backlog" | "replay";
  /** The longest that a round sends, or replays. */
  ms: number;
  /** The most that a round sends. Default: what the disk takes well. */
  messages?: number;
  settings: Omit<Settings, "topic">;
}

export const KEYS = 100_000;
/** The harness writes this file into the drivers' working directory. */
export const JSON_BODIES = "bodies.jsonl";

export function workload(
  id: string,
  title: string,
  differences: Partial<Settings> = {},
  kind: Workload["kind"] = "send-then-consume",
  ms: number = 1000,
): Workload {
  const usual = { queues: 8, bodyBytes: 1024, keys: 0, inFlight: IN_FLIGHT, connections: 1, rate: 0 };
  return { id, title, kind, ms, settings: { ...usual, transactions: false, ...differences } };
}

export const BASICS: Workload[] = [
  workload("1k", "1 KiB"),
  workload("100b", "100 B", { bodyBytes: 100 }),
  workload("single", "One send at a time", { inFlight: 1 }, "send"),
];

export const REALISTIC: Partial<Settings> = { bodies: JSON_BODIES, topics: 100, queues: 4, keys: KEYS };

export const COMMON: Workload[] = [
  ...BASICS,
  workload("batch-100b", "100 B, `sendBatch`", { bodyBytes: 100, batch: 512 }, "send"),
  workload("each-1k", "1 KiB, each acknowledged", { acknowledgeEach: true }),
  workload("keyed-1k", "1 KiB, order keys", { keys: KEYS }),
  workload("realistic", "JSON over 100 topics", REALISTIC),
  workload("latency-1000", "1,000 a second", { rate: 1000 }, "latency", 2000),
];

/** 10,000 queues come last, as they slow what follows them. */
export const ALL: Workload[] = [
  ...COMMON,
  workload("latency-10000", "10,000 a second", { rate: 10_000 }, "latency"),
  workload("keyed-100b", "100 B, order keys", { keys: KEYS, bodyBytes: 100 }),
  workload("both-1k", "1 KiB, both at once", {}, "both"),
  workload("backlog", "Cold backlog", { rate: 10_000 }, "cold-backlog"),
  workload("transactions", "Transactions, 64 in flight", { transactions: true, inFlight: 64 }, "send"),
  workload("connections", "100 connections", { connections: 100 }, "send"),
  workload("queues-10000", "10,000 queues, order keys", { keys: KEYS, queues: 10_000 }),
];
