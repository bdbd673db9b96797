import { type Figure, formatNumber, formatTable } from "../figures.js";
import type { Results } from "./results.js";
import { PEAK_MIB_MAX, type Row, ROWS, type SystemId, TURN_MS_MAX } from "./rows.js";

const TITLES: Record<SystemId, string> = { gantry: "Gantry", release: "Release", rocketmq: "RocketMQ", kafka: "Kafka" };
const COSTS = { "broker CPU": "Broker µs", "client CPU": "Client µs", read: "Bytes read for each" };

function figureOf({ cells }: Results, rowId: string, system: SystemId, name: string): Figure | undefined {
  return cells[rowId]?.[system]?.figures.find((figure) => figure.name === name);
}

function mainFigure(results: Results, { id, kind }: Row, system: SystemId): Figure | undefined {
  return figureOf(results, id, system, kind === "latency" ? "p99" : "rate");
}

function formatCell(results: Results, row: Row, system: SystemId): string {
  const cell = results.cells[row.id]?.[system];
  const figure = mainFigure(results, row, system);
  if (!figure) return cell?.problem ? "failed" : "";
  const [median, min, max] = [figure.median, figure.min, figure.max].map(formatNumber);
  const spread = figure.values.length > 1 ? ` (${min}–${max})` : "";
  return `${median}${row.kind === "latency" ? " ms" : ""}${spread}${cell?.isCutShort ? " †" : ""}`;
}

function formatTargets(results: Results, row: Row): string {
  const own = mainFigure(results, row, "gantry")?.median;
  const targets = (Object.entries(row.targets) as [SystemId, number][]).map(([system, target]) => {
    return { name: TITLES[system], target, other: mainFigure(results, row, system) };
  });
  if (row.share) {
    const { of, min } = row.share;
    targets.push({ name: `\`${of}\``, target: min, other: figureOf(results, of, "gantry", "rate") });
  }
  const outcomes = targets.map(({ name, target, other }) => {
    if (own === undefined || !other) return `${name}: not measured`;
    const ratio = own / other.median;
    const isMet = row.kind === "latency" ? ratio <= target : ratio >= target;
    return `${ratio.toFixed(2)}× ${name}: ${isMet ? "meets" : "misses"} ${target}×`;
  });
  return outcomes.join("; ");
}

function formatCosts(results: Results, { id }: Row, system: SystemId): string[] {
  const bounded = (name: string, limit: number): string => {
    const value = figureOf(results, id, system, name)?.max;
    return value === undefined ? "" : `${formatNumber(value)}${system === "gantry" && value > limit ? " (over)" : ""}`;
  };
  const costs = Object.keys(COSTS).map((name) => figureOf(results, id, system, name));
  const medians = costs.map((figure) => (figure ? formatNumber(figure.median) : ""));
  const turns = ["longest turn", "longest turn, CPU"].map((name) => bounded(name, TURN_MS_MAX));
  return [bounded("peak memory", PEAK_MIB_MAX), ...turns, ...medians];
}

export function formatReport(results: Results): string {
  const { systems, cells, machine, rounds, roundMs, scale } = results;
  const rows = ROWS.filter(({ id }) => id in cells);
  const rates = formatTable(
    ["Consumed and acknowledged, a second", ...systems.map((system) => TITLES[system]), "Target"],
    rows.map((row) => [row.title, ...systems.map((one) => formatCell(results, row, one)), formatTargets(results, row)]),
    (column) => column >= 1 && column <= systems.length,
  );
  const builds = systems.filter((system) => system === "gantry" || system === "release");
  const costs = formatTable(
    ["Row", "Build", "Peak MiB", "Longest turn, ms", "In CPU ms", ...Object.values(COSTS)],
    rows.flatMap((row) => builds.map((system) => [row.id, TITLES[system], ...formatCosts(results, row, system)])),
    (column) => column >= 2,
  );
  const problems = rows.flatMap(({ id }) =>
    systems.flatMap((system) => cells[id]?.[system]?.problem?.replace(/^/, `- ${id}, ${TITLES[system]}: `) ?? []),
  );
  const head = `${machine}. Rounds: ${rounds}${scale < 1 ? ", at the quick scale" : ""}.`;
  const note = rates.includes("†") ? [`† Stopped after ${roundMs / 1000} s, before the backlog's end.`] : [];
  return `${[head, rates, ...note, costs, ...problems].join("\n\n")}\n`;
}
