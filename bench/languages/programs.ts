// Builds each example as docs/languages.md does, with a load program in place of its main one.
import { execFileSync } from "node:child_process";
import { cpSync, rmSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

/** This file runs from dist/bench/languages. */
const ROOT = fileURLToPath(new URL("../../..", import.meta.url));

export interface Language {
  readonly id: string;
  readonly name: string;
  /** In one round without keys. */
  readonly messages: number;
  /** The example's main file, and what replaces it. */
  readonly swap?: { readonly main: string; readonly load: string };
  readonly build?: string;
  readonly run: string;
}

export const LANGUAGES: Language[] = [
  {
    id: "go",
    name: "Go",
    messages: 200_000,
    swap: { main: "shop.go", load: "load.go" },
    build: `"${ROOT}/node_modules/.bin/buf" generate && go build`,
    run: "./shop",
  },
  {
    id: "java",
    name: "Java",
    messages: 200_000,
    swap: { main: "src/main/java/Shop.java", load: "src/main/java/Load.java" },
    build: "mvn --quiet compile dependency:copy-dependencies",
    run: "java -cp 'target/classes:target/dependency/*' Load",
  },
  {
    id: "python",
    name: "Python",
    messages: 48_000,
    swap: { main: "shop.py", load: "load.py" },
    build: `python3 -m venv .venv && .venv/bin/pip install --quiet --disable-pip-version-check -r requirements.txt &&
      .venv/bin/python -m grpc_tools.protoc -I ../../proto --python_out=. --grpc_python_out=. ../../proto/gantry/v1/*.proto`,
    run: ".venv/bin/python load.py",
  },
  {
    id: "typescript",
    name: "TypeScript",
    messages: 64_000,
    run: `"${process.execPath}" "${ROOT}/dist/bench/languages/load.js"`,
  },
];

/** Returns the folder to run it in. What an earlier run has built in `work` makes this faster. */
export function build(
  { id, swap, build: commands }: Language,
  work: string,
  loads: string = "bench/languages",
): string {
  if (!swap || !commands) return ROOT;
  const folder = join(work, "examples", id);
  const isSource = (path: string): boolean => !/\/(\.venv|target|gantry|shop)$/.test(path);
  cpSync(join(ROOT, "proto"), join(work, "proto"), { recursive: true });
  cpSync(join(ROOT, "examples", id), folder, { recursive: true, filter: isSource });
  cpSync(join(ROOT, "examples/service-config.json"), join(folder, "../service-config.json"));
  rmSync(join(folder, swap.main));
  cpSync(join(ROOT, loads, swap.load.split("/").at(-1)!), join(folder, swap.load));
  execFileSync("sh", ["-ec", commands], { cwd: folder, stdio: ["ignore", 2, 2] });
  return folder;
}
