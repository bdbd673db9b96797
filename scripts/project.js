// Installs and builds the project. Runs on a fresh clone, so it imports nothing but Node itself.
import { spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import { chmodSync, existsSync, readFileSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

export const root = fileURLToPath(new URL("..", import.meta.url));
export const command = join(root, "dist/src/cli/main.js");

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
  for (const file of ["tsconfig.json", "package-lock.json", ...SOURCE_FOLDERS.flatMap(filesIn)]) {
    if (existsSync(join(root, file))) hash.update(`${file}\0`).update(readFileSync(join(root, file)));
  }
  return hash.digest("hex");
}

export function isBuilt() {
  return existsSync(command) && existsSync(stampFile) && readFileSync(stampFile, "utf8") === hashSources();
}

/** The compiler leaves the output of a deleted source file behind, and it would be packed. */
function removeOrphans() {
  for (const file of SOURCE_FOLDERS.flatMap((folder) => filesIn(`dist/${folder}`))) {
    const source = file.slice("dist/".length).replace(/\.(js|d\.ts)$/, ".ts");
    if (!existsSync(join(root, source))) rmSync(join(root, file), { force: true });
  }
}

export function build({ checkTypes }) {
  const sources = hashSources();
  const compiler = createRequire(import.meta.url).resolve("typescript/bin/tsc");
  rmSync(stampFile, { force: true });
  run(process.execPath, [compiler, ...(checkTypes ? [] : ["--noCheck"])]);
  removeOrphans();
  if (existsSync(command)) chmodSync(command, 0o755);
  writeFileSync(stampFile, sources);
}

/** Installs and builds whatever is missing or out of date. */
export function makeReady() {
  if (!isInstalled()) {
    console.error("Installing dependencies…");
    const verb = existsSync(join(root, "node_modules")) ? ["install", "--no-save"] : ["ci"];
    const flags = ["--include=dev", "--ignore-scripts", "--no-audit", "--no-fund"];
    run("npm", [...verb, ...flags], { shell: process.platform === "win32" });
  }
  if (!isBuilt()) {
    console.error("Building…");
    build({ checkTypes: false });
  }
}
