// The traffic that production has, a row for each kind, and what each must reach.
import type { Settings } from "../peers/workloads.js";
import { IN_FLIGHT } from "../scenario.js";

export type SystemId = "gantry" | "release" | "rocketmq" | "kafka";

export interface Row {
  id: string;
  title: string;
  settings: Omit<Settings, "topic">;
  /** "backlog": written once, and drained by new groups in each round. The others send during the round. */
  kind: "backlog" | "both" | "latency";
  messages: number;
  /** The least ratio to each system's rate. For a latency, the most. */
  targets: Partial<Record<SystemId, number>>;
  /** The least ratio to Gantry's own rate in another row. */
  share?: { of: string; min: number };
}

export const PEAK_MIB_MAX = 400;
export const TURN_MS_MAX = 100;
const KEYS = 100_000;

function row(
  id: string,
  title: string,
  messages: number,
  targets: Row["targets"],
  differences: Partial<Settings>,
  kind: Row["kind"] = "backlog",
): Row {
  const usual = { queues: 8, bodyBytes: 1024, keys: 0, inFlight: IN_FLIGHT, connections: 1, rate: 0 };
  return { id, title, kind, messages, targets, settings: { ...usual, transactions: false, ...differences } };
}

const SMALL = { bodyBytes: 100 };
/** Few sends in flight for each topic, so that the topics' messages lie between each other in the log. */
const TOPICS_10 = { topics: 10, inFlight: 64 };
const TOPICS_100 = { topics: 100, inFlight: 256 };
const TOPICS_1000 = { topics: 1000, inFlight: 1024 };

export const ROWS: Row[] = [
  row("100b", "One topic, 100 B", 1_500_000, { release: 3, rocketmq: 2 }, SMALL),
  row("batches", "The same with `consumeBatches`", 1_500_000, { kafka: 0.7 }, { ...SMALL, handler: "batch" }),
  row("1k", "One topic", 500_000, { release: 1.4, rocketmq: 1.2 }, {}),
  row("keyed-100b", "100,000 order keys, 100 B", 1_000_000, { release: 3 }, { ...SMALL, keys: KEYS }),
  row("keyed-1k", "100,000 order keys", 400_000, { release: 1.7 }, { keys: KEYS }),
  row("small-sends", "Written by 16 senders that await each send", 100_000, { release: 2 }, { inFlight: 16 }),
  row("one-of-10", "One of 10 topics written together", 200_000, { release: 5 }, { ...TOPICS_10, consumedTopics: 1 }),
  row("topics-10", "10 such topics at once", 150_000, { release: 4, rocketmq: 1 }, TOPICS_10),
  row("topics-100", "100 such topics at once", 100_000, { release: 6, rocketmq: 1 }, TOPICS_100),
  row("topics-1000", "1,000 such topics at once", 100_000, { release: 25, rocketmq: 1 }, TOPICS_1000),
  row("both-1000", "Sending and consuming, 1,000 topics", 30_000, { release: 5 }, TOPICS_1000, "both"),
  row("groups-50", "50 groups on one topic", 10_000, { release: 3 }, { groups: 50 }),
  row("fail-once", "Every message fails once", 20_000, { release: 4 }, { handler: "fail-once" }),
  row("dead-letter", "Every message is dead-lettered", 15_000, { release: 4 }, { handler: "dead-letter" }),
  row("redrive", "Every message is redriven", 15_000, { release: 4 }, { handler: "redrive" }),
  {
    ...row("queues-10000", "100,000 order keys, 10,000 queues", 200_000, {}, { keys: KEYS, queues: 10_000 }),
    share: { of: "keyed-1k", min: 0.7 },
  },
  row("latency-1000", "p99 at 1,000 a second", 1500, { release: 1 }, { rate: 1000 }, "latency"),
  row("latency-10000", "p99 at 10,000 a second", 10_000, { release: 1 }, { rate: 10_000 }, "latency"),
];
