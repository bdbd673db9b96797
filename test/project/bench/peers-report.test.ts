import { describe, expect, it } from "vitest";
import { Figures } from "../../../bench/figures.js";
import { formatReport } from "../../../bench/peers/report.js";
import type { Cell, Results, SystemResult } from "../../../bench/peers/results.js";
import { SUITES } from "../../../bench/peers/systems.js";
import { judge } from "../../../bench/peers/targets.js";

function cell(rounds: Record<string, number[]>): Cell {
  const figures = new Figures();
  for (const [name, values] of Object.entries(rounds)) for (const value of values) figures.add(name, value, "x/s");
  return { figures: figures.summarize() };
}

function system(id: string, cells: Record<string, Cell>, own: Record<string, number[]> = {}): SystemResult {
  return { id, title: id, durability: "synced", synced: true, client: "", versions: [], cells, ...cell(own) };
}

function results(...systems: SystemResult[]): Results {
  const run = { machine: "A machine", date: "2026-01-01", rounds: 3, quick: false, secondsMax: 60, seconds: 1 };
  return { format: 1, suite: "peers", workloads: SUITES.peers.workloads, systems, ...run };
}

function sends(ours: number[], theirs: number[]): Results {
  return results(
    system("gantry", { "1k": cell({ send: ours }) }),
    system("rocketmq-sync", { "1k": cell({ send: theirs }) }),
  );
}

const verdict = (of: Results, title: string) => judge(of).find((each) => each.title.startsWith(title));
const SEND = "Send, 1 KiB: RocketMQ, sync";

describe("targets", () => {
  it.each([
    { ours: [900, 300, 290], theirs: [100, 110, 10], ratio: 3, outcome: "met", close: false },
    { ours: [200], theirs: [100], ratio: 2, outcome: "met", close: false },
    { ours: [199], theirs: [100], ratio: 1.99, outcome: "missed", close: false },
    { ours: [150, 190, 210], theirs: [100, 100, 100], ratio: 1.9, outcome: "missed", close: true },
    { ours: [220, 220, 220], theirs: [100, 100, 120], ratio: 2.2, outcome: "met", close: true },
  ])("judges $ours against $theirs by their medians", ({ ours, theirs, ...expected }) => {
    expect(verdict(sends(ours, theirs), SEND)).toMatchObject(expected);
  });

  it.each([
    [4, "met"],
    [5, "met"],
    [6, "missed"],
  ])("takes a p99 of %i against 5 as %s", (p99, outcome) => {
    const latencies = results(
      system("gantry", { "latency-half": cell({ p99: [p99] }) }),
      system("rocketmq-sync", { "latency-half": cell({ p99: [5] }) }),
    );
    expect(verdict(latencies, "p99")?.outcome).toBe(outcome);
  });

  it("holds memory to its own bound", () => {
    const memory = results(system("gantry", {}, { "idle memory": [100], "peak memory": [399] }));
    expect(verdict(memory, "Memory when idle")?.outcome).toBe("missed");
    expect(verdict(memory, "Memory at its peak")?.outcome).toBe("met");
  });

  it("never counts a peer without a figure as beaten", () => {
    expect(verdict(sends([100], []), SEND)?.outcome).toBe("not measured");
    expect(verdict(sends([], [100]), SEND)?.outcome).toBe("not measured");
  });

  it.each(["peers", "gateway"] as const)("of %s name only cells that a run fills", (suite) => {
    const every = { send: [1], consume: [1], p99: [1] };
    const systems = SUITES[suite].systems.map(({ id, only }) => {
      const ids = only ?? SUITES[suite].workloads.map((workload) => workload.id);
      const cells = Object.fromEntries(ids.map((workload) => [workload, cell(every)]));
      return system(id, cells, { "idle memory": [1], "peak memory": [1] });
    });
    expect(judge({ ...results(...systems), suite }).map(({ outcome }) => outcome)).not.toContain("not measured");
  });
});

describe("the report", () => {
  it("gives the median and the spread beside the durability", () => {
    expect(formatReport(sends([3000, 1000, 2000], []))).toContain("| gantry | synced | 2,000 (1,000–3,000) |");
  });

  it.each([
    [1999, "1.99 | at least 2 | missed"],
    [2300, "2.30 | at least 2 | met"],
  ])("does not round %i against 1,000 across the target", (ours, text) => {
    expect(formatReport(sends([ours], [1000]))).toContain(text);
  });

  it("shows the rounds before a timeout, and judges no target by them", () => {
    const cutShort: Cell = { ...cell({ send: [10] }), problem: { kind: "timed out", reason: "" } };
    const run = results(system("gantry", { "1k": cell({ send: [100] }) }), system("rocketmq-sync", { "1k": cutShort }));
    expect(formatReport(run)).toContain("| rocketmq-sync | synced | 10, then timed out | timed out |");
    expect(verdict(run, SEND)?.outcome).toBe("not measured");
  });

  it("says in a cell why it has no figure, and lists failures and redeliveries", () => {
    const report = formatReport(
      results(
        system("a", {
          "1k": { figures: [], problem: { kind: "timed out", reason: "A step\nhung." } },
          transactions: { figures: [], problem: { kind: "not supported", reason: "no transactions" } },
          "100b": cell({ redelivered: [1, 0, 2] }),
        }),
      ),
    );
    expect(report).toContain("| a | synced | timed out | timed out |");
    expect(report).toContain("| a | synced | no transactions |");
    expect(report).toContain("- a; 1 KiB: timed out. A step hung.\n- a; 100 B: 3 messages were delivered again.\n");
  });
});
