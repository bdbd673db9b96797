import { describe, expect, it } from "vitest";
import { Figures } from "../../../bench/figures.js";
import { formatReport } from "../../../bench/peers/report.js";
import { type Cell, ratioOf, type Results, type SystemResult } from "../../../bench/peers/results.js";
import { SUITES } from "../../../bench/peers/suites.js";

const suite = SUITES[0]!;

function cell(rounds: Record<string, number[]>): Cell {
  const figures = new Figures();
  for (const [name, values] of Object.entries(rounds)) for (const value of values) figures.add(name, value, "x/s");
  return { figures: figures.summarize() };
}

function system(id: string, cells: Record<string, Cell>): SystemResult {
  return { id, title: id, versions: [], figures: [], cells };
}

function results(...systems: SystemResult[]): Results {
  const run = {
    machine: "A machine",
    date: "2026-01-01",
    rounds: 3,
    quick: false,
    releaseRoot: "",
    profiles: "",
    seconds: 1,
  };
  return { suite: suite.id, workloads: suite.workloads, systems, ...run };
}

function sends(ours: number[], theirs: number[]): Results {
  return results(
    system("gantry", { "1k": cell({ send: ours }) }),
    system("rocketmq", { "1k": cell({ send: theirs }) }),
  );
}

const report = (of: Results) => formatReport(suite, of).replace(/ +/g, " ");
const SEND = "| 1k, send: rocketmq |";

describe("targets", () => {
  it("compares each round with the same round, so that drift cancels", () => {
    const ratio = ratioOf(sends([900, 300, 600], [300, 100, 400]), "rocketmq", "1k", "send");
    expect(ratio).toMatchObject({ median: 3, min: 1.5, max: 3 });
  });

  it.each([
    { ours: [200], theirs: [100], text: "2.00× | 2× | met |" },
    { ours: [1999], theirs: [1000], text: "1.99× | 2× | missed |" },
    { ours: [150, 190, 210], theirs: [100, 100, 100], text: "1.90× (1.50–2.10) | 2× | missed, within the spread |" },
    { ours: [220, 220, 220], theirs: [100, 100, 120], text: "2.20× (1.83–2.20) | 2× | met, within the spread |" },
    { ours: [100], theirs: [], text: "| 2× | not measured |" },
    { ours: [], theirs: [100], text: "| 2× | not measured |" },
  ])("judges $ours against $theirs", ({ ours, theirs, text }) => {
    expect(report(sends(ours, theirs))).toContain(`${SEND} ${text}`);
  });

  it.each(SUITES)("of $id name only cells that a run fills", ({ targets, systems, workloads }) => {
    for (const [workload, , other] of targets) {
      const both = [systems[0]!, systems.find(({ id }) => id === other)!];
      for (const { only } of both) expect(only ?? workloads.map(({ id }) => id)).toContain(workload);
    }
  });
});

describe("the report", () => {
  it("gives each median, and the ratio with its spread", () => {
    expect(report(sends([3000, 1000, 2000], [1000, 1000, 1000]))).toContain(
      "| 1 KiB: sent | 2,000 | 1,000; 2.00× (1.00–3.00) |",
    );
  });

  it("says why a cell has no figure, judges no target by it, and lists redeliveries", () => {
    const hung: Cell = { ...cell({ send: [10] }), problem: { kind: "timed out", reason: "A step\nhung." } };
    const text = report(
      results(
        system("gantry", { "1k": cell({ send: [100] }) }),
        system("rocketmq", { "1k": hung, "100b": cell({ redelivered: [1, 0, 2] }) }),
      ),
    );
    expect(text).toContain("| 1 KiB: sent | 100 | timed out |");
    expect(text).toContain(`${SEND} | 2× | not measured |`);
    expect(text).toContain(
      "- rocketmq; 1 KiB: timed out. A step hung.\n- rocketmq; 100 B: 3 messages were delivered again.\n",
    );
  });
});
