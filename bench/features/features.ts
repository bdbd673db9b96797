// Every feature that moves messages, as a job that any client can be given.

/**
 * A client is a process that takes ADDRESS and, for a secure server, CA_FILE and its credential. It reads a job a line, as
 * NAME=VALUE words, and answers each with a line of JSON: `{"messages": N, "seconds": N}`.
 */
export interface Job {
  /**
   * send: batches of messages. transaction: prepare one and commit it. cancel: send one with a delay and cancel it.
   * consume: acknowledge the group's backlog. fail: fail its only attempt. read: read the topic. find: look up a key.
   * emit: consume, and send each message on with its acknowledgement. several: a transaction that also has a delayed message.
   * pattern: consume a pattern of topics. request: make one, and answer it. cancelByKey: as cancel, by lookup key.
   * defer: consume, and put each message back for an hour.
   */
  operation:
    | "send"
    | "transaction"
    | "cancel"
    | "consume"
    | "fail"
    | "defer"
    | "read"
    | "find"
    | "emit"
    | "several"
    | "pattern"
    | "request"
    | "cancelByKey";
  topic: string;
  group: string;
  bodyBytes: number;
  /** What each message that is sent has beside its body. */
  field: "none" | "orderKey" | "idempotencyKey" | "delay";
  /** The group has the filter `half = 'a'`, which passes every other message. */
  filtered?: true;
  /** Messages in each call, and calls at a time. */
  batch: number;
  callers: number;
  /** It starts nothing new after this long, or this many. Message n of a backlog has the lookup key `key-n`. */
  ms: number;
  count: number;
}

export interface Feature {
  id: string;
  title: string;
  operation: Job["operation"];
  field?: Job["field"];
  /** A call for each message, 64 at a time. Otherwise a client batches as its interface allows. */
  unary?: boolean;
  filtered?: true;
  /** The ids of the interfaces that it is timed through. Default: all that offer it. */
  only?: string[];
  /** The group's. */
  limits?: { rateLimit?: number; maxInFlight?: number };
  /** What message n of its backlog has beside its body. */
  backlog?: (n: number) => { priority?: number; ttlMs?: number };
}

export const PATTERN_TOPICS = 100;

export const FEATURES: Feature[] = [
  { id: "send", title: "Send in batches", operation: "send" },
  { id: "unary", title: "Send, 64 calls at a time", operation: "send", unary: true },
  { id: "keyed", title: "Send with order keys", operation: "send", field: "orderKey" },
  { id: "idempotent", title: "Send with idempotency keys", operation: "send", field: "idempotencyKey" },
  { id: "delayed", title: "Send with a delay", operation: "send", field: "delay" },
  { id: "cancel", title: "Send with a delay, and cancel", operation: "cancel", field: "delay", unary: true },
  {
    id: "cancel-key",
    title: "Send with a delay, and cancel by key",
    operation: "cancelByKey",
    field: "delay",
    unary: true,
    only: ["sdk"],
  },
  { id: "request", title: "Request and reply", operation: "request", unary: true, only: ["sdk"] },
  { id: "transaction", title: "Prepare and commit", operation: "transaction", unary: true },
  { id: "several", title: "Prepare and commit two messages", operation: "several", unary: true, only: ["sdk", "http"] },
  { id: "consume", title: "Consume", operation: "consume" },
  { id: "ordered", title: "Consume with order keys", operation: "consume", field: "orderKey" },
  { id: "filtered", title: "Consume with a filter", operation: "consume", filtered: true },
  { id: "pattern", title: `Consume ${PATTERN_TOPICS} topics by a pattern`, operation: "pattern", only: ["sdk"] },
  { id: "emit", title: "Consume and emit", operation: "emit", only: ["sdk", "http"] },
  { id: "rate-limit", title: "Consume, at most 50,000 a second", operation: "consume", limits: { rateLimit: 50_000 } },
  {
    id: "max-in-flight",
    title: "Consume, at most 1,000 in flight",
    operation: "consume",
    limits: { maxInFlight: 1000 },
  },
  { id: "defer", title: "Defer", operation: "defer", only: ["sdk", "http"] },
  {
    id: "priority",
    title: "Consume, every tenth urgent",
    operation: "consume",
    backlog: (n) => ({ priority: n % 10 ? 0 : 9 }),
  },
  { id: "expiry", title: "Consume with times to live", operation: "consume", backlog: () => ({ ttlMs: 3_600_000 }) },
  { id: "dead-letter", title: "Fail, into dead letters", operation: "fail" },
  { id: "read", title: "Read without a group", operation: "read" },
  { id: "find", title: "Find by lookup key", operation: "find", unary: true },
];

/** The second topic of a job that has two. */
export const OUTPUT_TOPIC = "output";
export const ORDER_KEYS = 10_000;
export const DELAY_MS = 3_600_000;
