// Consuming the traffic that production has: a workload for each kind, and what each must reach.
import type { Suite, Target } from "./suite.js";
import { fresh, GANTRY, kafka, RELEASE, rocketMq } from "./systems.js";
import { KEYS, type Settings, type Workload, workload } from "./workloads.js";

/** The longest that a round drains a backlog. */
const DRAIN_MS = 3000;
/** For a round that ends by its count. */
const NO_LIMIT_MS = 180_000;

function replay(id: string, title: string, messages: number, differences: Partial<Settings> = {}): Workload {
  return { ...workload(id, title, differences, "replay", DRAIN_MS), messages };
}

const SMALL = { bodyBytes: 100 };
/** Few sends in flight for each topic, so that the topics' messages lie between each other in the log. */
const TOPICS_10 = { topics: 10, inFlight: 64 };
const TOPICS_100 = { topics: 100, inFlight: 256 };
const TOPICS_1000 = { topics: 1000, inFlight: 1024 };
const MANY_TOPICS = replay("topics-1000", "1,000 such topics at once", 100_000, TOPICS_1000);

const WORKLOADS: Workload[] = [
  replay("100b", "One topic, 100 B", 1_500_000, SMALL),
  replay("batches", "The same with `consumeBatches`", 1_500_000, { ...SMALL, handler: "batch" }),
  replay("1k", "One topic", 500_000),
  replay("keyed-100b", "100,000 order keys, 100 B", 1_000_000, { ...SMALL, keys: KEYS }),
  replay("keyed-1k", "100,000 order keys", 400_000, { keys: KEYS }),
  replay("small-sends", "Written by 16 senders that await each send", 100_000, { inFlight: 16 }),
  replay("one-of-10", "One of 10 topics written together", 200_000, { ...TOPICS_10, consumedTopics: 1 }),
  replay("topics-10", "10 such topics at once", 150_000, TOPICS_10),
  replay("topics-100", "100 such topics at once", 100_000, TOPICS_100),
  MANY_TOPICS,
  {
    ...workload("both-1000", "Sending and consuming, 1,000 topics", TOPICS_1000, "both", NO_LIMIT_MS),
    messages: 30_000,
  },
  replay("groups-50", "50 groups on one topic", 10_000, { groups: 50 }),
  replay("fail-once", "Every message fails once", 20_000, { handler: "fail-once" }),
  replay("dead-letter", "Every message is dead-lettered", 15_000, { handler: "dead-letter" }),
  replay("redrive", "Every message is redriven", 15_000, { handler: "redrive" }),
  replay("queues-10000", "100,000 order keys, 10,000 queues", 200_000, { keys: KEYS, queues: 10_000 }),
  workload("latency-1000", "1,000 a second", { rate: 1000 }, "latency", 1500),
  workload("latency-10000", "10,000 a second", { rate: 10_000 }, "latency"),
];

function consumed(other: string, ratios: Record<string, number>): Target[] {
  return Object.entries(ratios).map(([id, ratio]) => [id, "consume", other, ratio]);
}

const CONSUMING: Suite = {
  id: "consuming",
  title: "Consuming, beside the last release and the peers",
  systems: [
    fresh(GANTRY),
    { ...fresh(RELEASE), only: WORKLOADS.filter((each) => each !== MANY_TOPICS).map(({ id }) => id) },
    { ...rocketMq("SYNC_FLUSH"), only: ["100b", "1k", "topics-10", "topics-100", "topics-1000"] },
    { ...kafka("every-append"), only: ["100b", "batches"] },
    { ...fresh(GANTRY), id: "plain", title: "8 queues", only: ["queues-10000"], settings: { queues: 8 } },
  ],
  workloads: WORKLOADS,
  targets: [
    ...consumed("release", { "100b": 3, "1k": 1.4, "keyed-100b": 3, "keyed-1k": 1.7, "small-sends": 2 }),
    ...consumed("release", { "one-of-10": 5, "topics-10": 4, "topics-100": 6, "groups-50": 3 }),
    ...consumed("release", { "fail-once": 4, "dead-letter": 4, redrive: 4 }),
    ...consumed("rocketmq", { "100b": 2, "1k": 1.2, "topics-10": 1, "topics-100": 1, "topics-1000": 1 }),
    ...consumed("kafka", { batches: 0.7 }),
    ...consumed("plain", { "queues-10000": 0.7 }),
    ["both-1000", "both", "release", 5],
    ["latency-1000", "p99", "release", 1],
    ["latency-10000", "p99", "release", 1],
  ],
};

/** The release can take 17 GiB here, which leaves the peers no room. */
const MANY_TOPICS_ALONE: Suite = {
  id: "many-topics",
  title: "Consuming 1,000 topics, beside the last release",
  systems: [fresh(GANTRY), fresh(RELEASE)],
  workloads: [{ ...MANY_TOPICS, ms: 2000 }],
  targets: consumed("release", { "topics-1000": 25 }),
};

export const DELIVERY: Suite[] = [CONSUMING, MANY_TOPICS_ALONE];
