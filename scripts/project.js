// Installs and builds the project. Runs on a fresh clone, so it imports nothing but Node itself.
import { spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import {
  chmodSync,
  existsSync,
  mkdirSync,
  readFileSync,
  readdirSync,
  renameSync,
  rmSync,
  writeFileSync,
} from "node:fs";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { bundleCommand } from "./bundle-command.js";
import { bundleConsole } from "./bundle-console.js";
import { bundleLibrary } from "./bundle-library.js";

export const root = fileURLToPath(new URL("..", import.meta.url));
export const command = join(root, "dist/src/cli/gantry.cjs");

const SOURCE_FOLDERS = ["src", "gen"];
const stampFile = join(root, "dist/sources.sha256");

/** The files below a folder of the project, as paths from its root. */
export function filesIn(folder) {
  if (!existsSync(join(root, folder))) return [];
  return readdirSync(join(root, folder), { withFileTypes: true })
    .flatMap((entry) => (entry.isDirectory() ? filesIn(`${folder}/${entry.name}`) : [`${folder}/${entry.name}`]))
    .sort();
}

function readJson(path) {
  return JSON.parse(readFileSync(join(root, path), "utf8"));
}

/** Output goes to stderr: stdout belongs to whatever runs next. */
function run(program, args, options = {}) {
  const { status, error } = spawnSync(program, args, { cwd: root, stdio: ["ignore", 2, 2], ...options });
  if (error) console.error(`Could not run ${program}: ${error.message}`);
  if (status !== 0) process.exit(status ?? 1);
}

function isInstalled() {
  return Object.entries(readJson("package-lock.json").packages).every(
    ([path, locked]) =>
      path === "" ||
      locked.optional ||
      (existsSync(join(root, path, "package.json")) && readJson(`${path}/package.json`).version === locked.version),
  );
}

function hashSources() {
  const hash = createHash("sha256");
  for (const file of ["tsconfig.json", "package-lock.json", ...[...SOURCE_FOLDERS, "scripts"].flatMap(filesIn)]) {
    if (existsSync(join(root, file))) hash.update(`${file}\0`).update(readFileSync(join(root, file)));
  }
  return hash.digest("hex");
}

export function isBuilt() {
  return existsSync(command) && existsSync(stampFile) && readFileSync(stampFile, "utf8") === hashSources();
}

/** Moves the new output in file by file, so that a test that is running never loads half of one. */
function publish(staging) {
  const built = new Set(filesIn(staging).map((file) => `dist${file.slice(staging.length)}`));
  for (const file of built) {
    const staged = join(root, staging, file.slice("dist".length));
    const target = join(root, file);
    if (readFileSync(staged, "latin1").startsWith("#!")) chmodSync(staged, 0o755);
    mkdirSync(dirname(target), { recursive: true });
    renameSync(staged, target);
  }
  // The output of a deleted source file would otherwise stay, and be packed.
  for (const file of [...SOURCE_FOLDERS, "lib"].flatMap((folder) => filesIn(`dist/${folder}`))) {
    if (!built.has(file)) rmSync(join(root, file), { force: true });
  }
}

export async function build({ checkTypes }) {
  const sources = hashSources();
  const compiler = createRequire(import.meta.url).resolve("typescript/bin/tsc");
  const staging = `dist/staging-${process.pid}`;
  process.once("exit", () => rmSync(join(root, staging), { recursive: true, force: true }));
  run(process.execPath, [compiler, "--outDir", staging, ...(checkTypes ? [] : ["--noCheck"])]);
  if (checkTypes) run(process.execPath, [compiler, "--project", "src/console"]);
  bundleConsole(staging);
  await bundleLibrary(staging);
  await bundleCommand(staging);
  rmSync(stampFile, { force: true });
  publish(staging);
  rmSync(join(root, staging), { recursive: true });
  writeFileSync(stampFile, sources);
}

/** Installs and builds whatever is missing or out of date. */
export async function makeReady() {
  if (!isInstalled()) {
    console.error("Installing dependencies…");
    const verb = existsSync(join(root, "node_modules")) ? ["install", "--no-save"] : ["ci"];
    const flags = ["--include=dev", "--ignore-scripts", "--no-audit", "--no-fund"];
    run("npm", [...verb, ...flags], { shell: process.platform === "win32" });
  }
  if (!isBuilt()) {
    console.error("Building…");
    await build({ checkTypes: false });
  }
}
