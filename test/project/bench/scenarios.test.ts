import { readdir, rm } from "node:fs/promises";
import { join } from "node:path";
import { expect, it, onTestFinished } from "vitest";
import { type Figure, Figures } from "../../../bench/figures.js";
import { summarizeLatency } from "../../../src/cli/commands/bench/latency.js";
import { makeTemporaryDirectory, PROJECT_ROOT, RunningProcess } from "../../support/gantry-process.js";

it("takes percentiles by nearest rank", () => {
  const samples = Array.from({ length: 1000 }, (_, index) => 1000 - index);
  expect(summarizeLatency(samples)).toEqual({ samples: 1000, p50Ms: 500, p99Ms: 990, p999Ms: 999, maxMs: 1000 });
});

it("gives the median and the spread of a figure's rounds", () => {
  const figures = new Figures();
  for (const value of [9, 100, 10]) figures.add("odd", value, "ms");
  for (const value of [4, 1]) figures.add("even", value, "ms");
  expect(figures.summarize()).toMatchObject([
    { name: "odd", median: 10, min: 9, max: 100 },
    { name: "even", median: 2.5, min: 1, max: 4 },
  ]);
});

it("runs a scenario, writes its profiles, and leaves no data behind", { timeout: 180_000 }, async () => {
  const directory = await makeTemporaryDirectory();
  const args = [
    "--import",
    "tsx",
    "bench/run.ts",
    "ceiling",
    "--quick",
    "--json",
    "--cpu-prof",
    join(directory, "cpu"),
  ];
  const run = new RunningProcess(process.execPath, args, { cwd: PROJECT_ROOT, env: { TMPDIR: directory } });
  onTestFinished(async () => {
    await run.end("SIGTERM");
    await rm(directory, { recursive: true });
  });
  const { code, stdout, stderr } = await run.exited;
  expect(code, stderr).toBe(0);

  const { figures } = (JSON.parse(stdout) as { scenarios: { figures: Figure[] }[] }).scenarios[0]!;
  const median = (name: string) => figures.find((figure) => figure.name === `1 KiB: send, ${name}`)!.median;
  expect(median("share")).toBeCloseTo(median("Gantry") / median("ceiling"));
  expect(await readdir(join(directory, "cpu"))).toEqual(
    expect.arrayContaining(["ceiling-1-broker.cpuprofile", "ceiling-1-client.cpuprofile"]),
  );
  expect((await readdir(directory)).filter((name) => name.startsWith("gantry-bench-"))).toEqual([]);
});
