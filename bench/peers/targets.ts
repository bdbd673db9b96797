import type { Figure } from "../figures.js";
import { figureOf, type Results } from "./results.js";

type Place = [system: string, workload: string, figure: string];

interface Target {
  title: string;
  ours: Place;
  /** Absent where the bound is on the figure itself. */
  theirs?: Place;
  relation: "at least" | "at most" | "under";
  bound: number;
}

export interface Verdict extends Pick<Target, "title" | "relation" | "bound"> {
  unit: string;
  ours: number;
  theirs?: number;
  /** Of the medians. NaN if either is missing. */
  ratio?: number;
  outcome: "met" | "missed" | "not measured";
  /** Some pair of rounds would have given the other outcome. */
  close: boolean;
}

const SIZES = Object.entries({ "1k": "1 KiB", "100b": "100 B" });

function atLeast(bound: number, title: string, ours: Place, theirs: Place): Target {
  return { title, ours, theirs, relation: "at least", bound };
}

function against(figure: "send" | "consume", peer: string, name: string, bound: number, us = "gantry"): Target[] {
  const verb = figure === "send" ? "Send" : "Consume";
  return SIZES.map(([id, size]) => atLeast(bound, `${verb}, ${size}: ${name}`, [us, id, figure], [peer, id, figure]));
}

function oneAtATime(peer: string, name: string, bound: number): Target {
  return atLeast(bound, `One send at a time: ${name}`, ["gantry", "single", "send"], [peer, "single", "send"]);
}

const TARGETS: Record<Results["suite"], Target[]> = {
  peers: [
    ...against("send", "rocketmq-sync", "RocketMQ, sync flush", 2),
    ...against("send", "rocketmq-async", "RocketMQ, async flush", 1),
    ...against("send", "kafka-flush", "Kafka, flush on append", 1),
    ...against("send", "nats", "NATS, Go client", 4),
    ...against("send", "nats-node", "NATS, Node client", 4),
    ...against("consume", "rocketmq-sync", "RocketMQ, sync flush", 1),
    ...against("consume", "nats", "NATS, Go client", 4),
    ...against("consume", "nats-node", "NATS, Node client", 4),
    atLeast(0.7, "Send, 1 KiB: the ceiling", ["gantry", "1k", "send"], ["ceiling", "1k", "send"]),
    atLeast(0.5, "Consume, 1 KiB: the ceiling", ["gantry", "1k", "consume"], ["ceiling", "1k", "consume"]),
    oneAtATime("ceiling", "the ceiling", 0.8),
    {
      title: "p99 at half of RocketMQ's peak: RocketMQ, sync flush",
      ours: ["gantry", "latency-half", "p99"],
      theirs: ["rocketmq-sync", "latency-half", "p99"],
      relation: "at most",
      bound: 1,
    },
    atLeast(0.7, "Send, 10,000 queues: 8 queues", ["gantry", "queues-10000", "send"], ["gantry", "keyed-1k", "send"]),
    atLeast(
      0.7,
      "Consume, 10,000 queues: 8 queues",
      ["gantry", "queues-10000", "consume"],
      ["gantry", "keyed-1k", "consume"],
    ),
    ...against("send", "rocketmq-3", "three brokers, RocketMQ with three copies", 1, "gantry-3"),
    { title: "Memory when idle", ours: ["gantry", "", "idle memory"], relation: "under", bound: 100 },
    { title: "Memory at its peak", ours: ["gantry", "", "peak memory"], relation: "under", bound: 400 },
  ],
  gateway: [
    ...against("send", "rocketmq-proxy", "RocketMQ's proxy", 1),
    ...against("consume", "rocketmq-proxy", "RocketMQ's proxy", 1),
    oneAtATime("rocketmq-proxy", "RocketMQ's proxy", 1),
  ],
};

/** Rounds that were cut short have not been checked, so they decide nothing. */
function wholeFigure(results: Results, [system, workload, name]: Place): Figure | undefined {
  const problem = results.systems.find(({ id }) => id === system)?.cells[workload]?.problem;
  return problem ? undefined : figureOf(results, system, workload, name);
}

export function judge(results: Results): Verdict[] {
  return TARGETS[results.suite].map(({ title, relation, bound, ...places }): Verdict => {
    const ours = wholeFigure(results, places.ours);
    const theirs = places.theirs ? wholeFigure(results, places.theirs) : { median: 1, min: 1, max: 1 };
    const holds = (value: number): boolean =>
      relation === "at least" ? value >= bound : relation === "at most" ? value <= bound : value < bound;
    const ratio = (ours?.median ?? NaN) / (theirs?.median ?? NaN);
    return {
      title,
      relation,
      bound,
      unit: ours?.unit ?? "",
      ours: ours?.median ?? NaN,
      ...(places.theirs && { theirs: theirs?.median ?? NaN, ratio }),
      outcome: Number.isNaN(ratio) ? "not measured" : holds(ratio) ? "met" : "missed",
      close: !!ours && !!theirs && holds(ours.min / theirs.max) !== holds(ours.max / theirs.min),
    };
  });
}
