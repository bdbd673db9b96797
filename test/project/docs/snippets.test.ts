import { spawnSync } from "node:child_process";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import typescript from "typescript";
import { expect, it, onTestFinished } from "vitest";
import { parse } from "yaml";
import { loadConfig } from "../../../src/server/config/config.js";
import { gantryLines, parseLine } from "../../support/command-lines.js";
import { PAGES, blocksOf } from "./pages.js";

it("compiles each page's TypeScript, as one module, against the built package", () => {
  const modules = new Map(
    PAGES.map((page) => [`${page.path}.ts`, page.blocks("ts").join("\n")]).filter(([, code]) => code),
  );
  const options = {
    strict: true,
    skipLibCheck: true,
    module: typescript.ModuleKind.NodeNext,
    target: typescript.ScriptTarget.ES2023,
    lib: ["lib.es2023.d.ts"],
    types: ["node"],
  };
  const host = typescript.createCompilerHost(options);
  host.readFile = (file) => modules.get(file) ?? typescript.sys.readFile(file);
  const problems = typescript.getPreEmitDiagnostics(typescript.createProgram([...modules.keys()], options, host));
  expect(modules.size).toBeGreaterThan(1);
  expect(typescript.formatDiagnostics(problems, host)).toBe("");
});

it("has shell blocks that a shell can parse", () => {
  const input = blocksOf("sh").map(({ code }) => code);
  expect(spawnSync("sh", ["-n"], { input: input.join(""), encoding: "utf8" })).toMatchObject({ status: 0, stderr: "" });
});

it("has only command lines that the command takes", async () => {
  const transcripts = blocksOf("").map(({ page, code }) => ({
    page,
    code: code.match(/(?<=^\$ ).*/gm)?.join("\n") ?? "",
  }));
  const lines = [...blocksOf("sh"), ...transcripts].flatMap(({ page, code }) =>
    gantryLines(code).map((line) => ({ page, line })),
  );
  const problems = [];
  for (const { page, line } of lines) {
    await parseLine(line).catch((error) => problems.push(`${page}: gantry ${line}: ${error.message}`));
  }
  expect(lines.length).toBeGreaterThan(50);
  expect(problems).toEqual([]);
});

it("would notice a wrong command line", async () => {
  const script = 'A=$(gantry topic lst)\ncat x | npx gantry send a "b | c" \\\n --tga x # y\ngantry serve --listen 80';
  const lines = gantryLines(script);
  expect(lines).toHaveLength(3);
  await expect(parseLine(lines[0])).rejects.toThrow("unknown command 'lst'");
  await expect(parseLine(lines[1])).rejects.toThrow("unknown option '--tga'");
  await expect(parseLine(lines[2])).rejects.toThrow("has no host");
});

it("has configuration files that load", async () => {
  const folder = await mkdtemp(join(tmpdir(), "gantry-docs-"));
  onTestFinished(() => rm(folder, { recursive: true }));
  const config = join(folder, "gantry.yaml");
  for (const { page, code } of blocksOf("yaml")) {
    if (code.startsWith("topics:")) continue; // For gantry apply, whose test reads it.
    const settings = parse(code);
    if (settings.scrape_configs || settings.plugins) continue; // Prometheus's own file, or buf's.
    await writeFile(config, code);
    const loading = loadConfig(settings.nameserver ? "broker" : "serve", { flags: { config }, environment: {} });
    await expect(loading, page).resolves.toMatchObject({ data: settings.data });
  }
});

it("has JSON that parses", () => {
  for (const { page, code } of blocksOf("json")) expect(() => JSON.parse(code), page).not.toThrow();
});
