// Compiles this folder into dist, beside the built SDK, and runs it in plain Node. Under a TypeScript loader the same
// code is about a third slower, the ceiling included.
import { spawn } from "node:child_process";
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import typescript from "typescript";

const SOURCE = fileURLToPath(new URL(".", import.meta.url));
const OUTPUT = fileURLToPath(new URL("../dist/bench", import.meta.url));
const compilerOptions = { module: typescript.ModuleKind.ES2022, target: typescript.ScriptTarget.ES2023 };

const EXAMPLE = ["connection", "consumer", "producer"].map((name) => `../examples/typescript/${name}.ts`);
const BORROWED = [...EXAMPLE, "../test/support/etcd-cluster.ts", "../test/support/gantry-process.ts"];

for (const file of [...readdirSync(SOURCE, { recursive: true, encoding: "utf8" }), ...BORROWED]) {
  if (!file.endsWith(".ts") || file === "run.ts") continue;
  const target = join(OUTPUT, file.replace(/\.ts$/, ".js"));
  const { outputText } = typescript.transpileModule(readFileSync(join(SOURCE, file), "utf8"), { compilerOptions });
  mkdirSync(dirname(target), { recursive: true });
  writeFileSync(target, outputText);
}

const IN_TURNS = [
  "peers",
  "synced",
  "unsynced",
  "replicated",
  "gateway",
  "classic",
  "sending",
  "delivery",
  "consuming",
  "many-topics",
  "pipeline",
  "pipeline-replicated",
];
const SUITES: Record<string, string> = {
  ...Object.fromEntries(IN_TURNS.map((suite) => [suite, "peers/main.js"])),
  cores: "cores/main.js",
  features: "features/main.js",
  languages: "languages/main.js",
};
const main = SUITES[process.argv[2] ?? ""] ?? "main.js";
const child = spawn(process.execPath, [join(OUTPUT, main), ...process.argv.slice(2)], { stdio: "inherit" });
for (const signal of ["SIGINT", "SIGTERM"] as const) process.on(signal, () => child.kill(signal));
child.on("exit", (code: number | null) => (process.exitCode = code ?? 1));
