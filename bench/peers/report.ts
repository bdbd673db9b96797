import { type Figure, formatNumber, formatTable } from "../figures.js";
import { figureOf, ratioOf, type Results, type SystemResult } from "./results.js";
import type { Suite, Target } from "./suite.js";

/** By figure, the words that follow a workload's title in its row. */
const RATES = { send: "sent", consume: "consumed", both: "delivered", drain: "drained" };
const BOUNDS = { "peak memory": "peak MiB", "longest turn": "longest turn, ms" };
const LATENCIES = { p50: "p50, ms", p99: "p99, ms" };

function table(head: string[], rows: string[][]): string[] {
  return rows.length > 0 ? [formatTable(head, rows, (column) => column > 0)] : [];
}

/** Rounds down, so that a miss never reads as the target itself. */
function formatRatio(ratio: number): string {
  return ratio >= 10
    ? formatNumber(Math.floor(ratio))
    : (Math.floor(Number((ratio * 100).toFixed(6))) / 100).toFixed(2);
}

function withSpread({ median, min, max, values }: Figure): string {
  return `${formatRatio(median)}×` + (values.length > 1 ? ` (${formatRatio(min)}–${formatRatio(max)})` : "");
}

/** A row for each workload and each of the named figures that some system has. */
function rowsOf(
  { workloads, systems }: Results,
  names: Record<string, string>,
  text: (system: SystemResult, workload: string, name: string) => string | undefined,
): string[][] {
  return workloads.flatMap(({ id, title }) =>
    Object.entries(names)
      .filter(([name]) => systems.some((system) => figureOf(system, id, name)))
      .map(([name, words]) => [
        `${title}: ${words}`,
        ...systems.map((system) => system.cells[id]?.problem?.kind ?? text(system, id, name) ?? ""),
      ]),
  );
}

function median(system: SystemResult, workload: string, name: string): string | undefined {
  const figure = figureOf(system, workload, name);
  return figure && formatNumber(figure.median);
}

function highest(system: SystemResult, workload: string, name: string): string | undefined {
  const figure = figureOf(system, workload, name);
  return figure && formatNumber(figure.max);
}

function targetRow(results: Results, [workload, name, other, least]: Target): string[] {
  const ratio = ratioOf(results, other, workload, name);
  const outcome = !ratio ? "not measured" : ratio.median >= least ? "met" : "missed";
  const isClose = ratio && ratio.min >= least !== ratio.max >= least;
  const result = ratio ? withSpread(ratio) : "";
  return [`${workload}, ${name}: ${other}`, result, `${least}×`, outcome + (isClose ? ", within the spread" : "")];
}

function irregularities({ systems, workloads }: Results): string[] {
  return systems.flatMap((system) =>
    workloads.flatMap(({ id, title }) => {
      const problem = system.cells[id]?.problem;
      const repeated = figureOf(system, id, "redelivered")?.values.reduce((a, b) => a + b) ?? 0;
      const where = `- ${system.title}; ${title}:`;
      if (problem) return [`${where} ${problem.kind}. ${problem.reason.replace(/\s+/g, " ").slice(0, 300)}`];
      if (figureOf(system, id, "cut short")) return [`${where} a round ended before the backlog did.`];
      return repeated > 0 ? [`${where} ${repeated} messages were delivered again.`] : [];
    }),
  );
}

export function formatReport(suite: Suite, results: Results): string {
  const { machine, date, rounds, quick, seconds, systems } = results;
  const titles = systems.map(({ title }) => title);
  const rate = (system: SystemResult, workload: string, name: string): string | undefined => {
    const ratio = system === systems[0] ? undefined : ratioOf(results, system.id, workload, name);
    return ratio ? `${median(system, workload, name)}; ${withSpread(ratio)}` : median(system, workload, name);
  };
  const cpu = (system: SystemResult, workload: string, name: string): string =>
    ["server", "client"].flatMap((side) => median(system, workload, `${name}: ${side} CPU`) ?? []).join(" + ");
  const own = (systems[0]?.figures ?? []).map(({ name, unit }, index) => [
    `${name}, ${unit}`,
    ...systems.map(({ figures }) => formatNumber(figures[index]?.median ?? NaN)),
  ]);
  const blocks = [
    `### ${suite.title}`,
    `${machine}. ${date}. Rounds: ${rounds}${quick ? ", at the quick scale, so the figures mean nothing" : ""}. ` +
      `The run took ${seconds} s. A figure is the median. After it comes the first column's rate as a multiple of it: ` +
      "the median of the rounds' ratios, with the lowest and highest in brackets.",
    ...table(["Messages a second", ...titles], rowsOf(results, RATES, rate)),
    ...table(["From send to handler", ...titles], rowsOf(results, LATENCIES, median)),
    ...table(
      ["Target", "Result", "At least", "Outcome"],
      suite.targets.map((target) => targetRow(results, target)),
    ),
    ...table(["CPU a message, µs: server + client", ...titles], rowsOf(results, RATES, cpu)),
    ...table(["The broker, at most", ...titles], rowsOf(results, BOUNDS, highest)),
    ...table(
      ["The servers", ...titles],
      [...own, ["installed", ...systems.map(({ versions }) => versions.join(", "))]],
    ),
    irregularities(results).join("\n"),
  ];
  return `${blocks.filter(Boolean).join("\n\n")}\n`;
}
