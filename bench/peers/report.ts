import { type Figure, formatNumber } from "../figures.js";
import { figureOf, type Results, type SystemResult } from "./results.js";
import { judge, type Verdict } from "./targets.js";

/** A column shows figures of one workload. Several share a cell, and then go without their spread. */
type Column = [heading: string, workload: string, ...figures: string[]];

function rates(workload: string, title: string): Column[] {
  return [
    [`Send, ${title}`, workload, "send"],
    [`Consume, ${title}`, workload, "consume"],
  ];
}

function cpu(step: "send" | "consume", workload: string, heading: string): Column {
  return [heading, workload, `${step}: server CPU`, `${step}: client CPU`];
}

function latency(workload: string): Column[] {
  const percentiles = ["p50", "p99", "p99.9"].map((name): Column => [`${name}, ms`, workload, name]);
  return [["Offered a second", workload, "offered"], ["Delivered a second", workload, "both"], ...percentiles];
}

const SECTIONS: Record<string, Column[]> = {
  "Messages a second": [...rates("1k", "1 KiB"), ...rates("100b", "100 B"), ["One send at a time", "single", "send"]],
  "With order keys": [...rates("keyed-1k", "1 KiB"), ...rates("keyed-100b", "100 B")],
  "Sending and consuming at once": [
    ["1 KiB", "both-1k", "both"],
    ["100 B", "both-100b", "both"],
  ],
  "End-to-end latency at 1,000 a second": latency("latency-1000"),
  "End-to-end latency at 10,000 a second": latency("latency-10000"),
  "End-to-end latency at half of RocketMQ's sync-flush peak": latency("latency-half"),
  "By number of queues, keyed": [
    ...rates("queues-1", "1"),
    ...rates("queues-100", "100"),
    ...rates("queues-10000", "10,000"),
  ],
  "Connections and transactions": [
    ["Send, 100 connections", "connections", "send"],
    ["Transactions, 64 in flight", "transactions", "send"],
  ],
  "A cold backlog, while 10,000 a second are sent": [
    ["Drained a second", "backlog", "drain"],
    ["Read from disk, % of its size", "backlog", "read from disk"],
  ],
  "CPU for each message, in µs: server + client": [
    cpu("send", "1k", "Send, 1 KiB"),
    cpu("consume", "1k", "Consume, 1 KiB"),
    cpu("send", "100b", "Send, 100 B"),
    cpu("consume", "100b", "Consume, 100 B"),
  ],
  "Start-up and memory": [
    ["Start-up, s", "", "start-up"],
    ["Idle, MiB", "", "idle memory"],
    ["Peak, MiB", "", "peak memory"],
    ["Peak without mapped files, MiB", "", "peak without mapped files"],
  ],
};

function table(head: string[], rows: string[][]): string {
  return [head, head.map(() => "---"), ...rows].map((cells) => `| ${cells.join(" | ")} |`).join("\n");
}

function withSpread({ median, min, max, values }: Figure): string {
  return formatNumber(median) + (values.length > 1 ? ` (${formatNumber(min)}–${formatNumber(max)})` : "");
}

function cellText(results: Results, system: SystemResult, [, workload, ...names]: Column): string {
  const problem = system.cells[workload]?.problem;
  const figures = names.flatMap((name) => figureOf(results, system.id, workload, name) ?? []);
  const text =
    figures.length === 1
      ? withSpread(figures[0] as Figure)
      : figures.map(({ median }) => formatNumber(median)).join(" + ");
  if (!problem) return text;
  if (problem.kind === "not supported") return problem.reason;
  return text ? `${text}, then ${problem.kind}` : problem.kind;
}

function section(results: Results, title: string, all: Column[]): string[] {
  const columns = all.filter((column) => results.systems.some((system) => cellText(results, system, column)));
  const rows = results.systems
    .map((system) => [system.title, system.durability, ...columns.map((column) => cellText(results, system, column))])
    .filter((row) => row.slice(2).some(Boolean));
  if (rows.length === 0) return [];
  const notes = new Set(results.systems.flatMap(({ cells }) => columns.flatMap(([, id]) => cells[id]?.note ?? [])));
  return [`### ${title}`, table(["", "Durability", ...columns.map(([heading]) => heading)], rows), ...notes];
}

/** Rounds away from the target's side, so that a miss never reads as the bound itself. */
function formatRatio(ratio: number, relation: Verdict["relation"]): string {
  const hundredths = Number((ratio * 100).toFixed(6));
  return Number.isNaN(ratio)
    ? "n/a"
    : ((relation === "at least" ? Math.floor : Math.ceil)(hundredths) / 100).toFixed(2);
}

function targetRow({ title, ours, theirs, unit, ratio, relation, bound, outcome, close }: Verdict): string[] {
  const shown = (value: number): string => formatNumber(value) + (value >= 0 && !unit.includes("/") ? ` ${unit}` : "");
  return [
    title,
    shown(ours),
    theirs === undefined ? "" : shown(theirs),
    ratio === undefined ? "" : formatRatio(ratio, relation),
    `${relation} ${bound}${ratio === undefined ? " MiB" : ""}`,
    outcome + (close ? ", within the spread" : ""),
  ];
}

function irregularities({ systems, workloads }: Results): string[] {
  return systems.flatMap((system) =>
    workloads.flatMap(({ id, title }) => {
      const { problem, figures = [] } = system.cells[id] ?? {};
      const repeated = figures.find(({ name }) => name === "redelivered")?.values.reduce((a, b) => a + b) ?? 0;
      const where = `- ${system.title}; ${title}:`;
      if (repeated > 0) return [`${where} ${repeated} messages were delivered again.`];
      if (!problem || problem.kind === "not supported") return [];
      return [`${where} ${problem.kind}. ${problem.reason.replace(/\s+/g, " ").slice(0, 300)}`];
    }),
  );
}

export function formatReport(results: Results): string {
  const { machine, date, rounds, quick, seconds, systems } = results;
  const irregular = irregularities(results);
  const blocks = [
    `${machine}. ${date}. Rounds: ${rounds}${quick ? ", at the quick scale, so the figures mean nothing" : ""}. ` +
      `The run took ${seconds} s. A figure is the median, with the lowest and highest in brackets.`,
    "### Targets",
    table(["Gantry against", "Gantry", "The other", "Ratio", "Target", "Outcome"], judge(results).map(targetRow)),
    ...Object.entries(SECTIONS).flatMap(([title, columns]) => section(results, title, columns)),
    "### Versions",
    table(
      ["", "Client", "Installed"],
      systems.map(({ title, client, versions }) => [title, client, versions.join(", ")]),
    ),
    ...(irregular.length > 0 ? ["### What went wrong", irregular.join("\n")] : []),
  ];
  return `${blocks.join("\n\n")}\n`;
}
