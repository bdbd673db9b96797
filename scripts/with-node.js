// Runs a command on another version of Node: node scripts/with-node.js 24 vitest run test/common/rpc
// The official build comes from npm, and is kept in .nodes/. Delete that folder to get newer ones.
import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync, mkdtempSync, renameSync, rmSync } from "node:fs";
import { delimiter, join } from "node:path";
import { root } from "./project.js";

const [version = "", program, ...args] = process.argv.slice(2);
if (!/^\d+(\.\d+){0,2}$/.test(version) || program === undefined) {
  console.error("Usage: node scripts/with-node.js VERSION COMMAND…, such as: 24 vitest run test/common/rpc");
  process.exit(2);
}

const platform = `${process.platform}-${process.arch}`;
const name = platform === "darwin-arm64" ? `node-bin-${platform}` : `node-${platform}`;
const folder = join(root, ".nodes", version);

/** Returns the exit status. */
function run(program, args, options) {
  const { status, error } = spawnSync(program, args, options);
  if (error) console.error(`Could not run ${program}: ${error.message}`);
  return status ?? 1;
}

if (!existsSync(folder)) {
  // An install that is cut short must not pass for a whole one.
  mkdirSync(join(root, ".nodes"), { recursive: true });
  const staging = mkdtempSync(`${folder}-`);
  const flags = ["--prefix", staging, "--no-save", "--ignore-scripts", "--no-audit", "--no-fund"];
  const status = run("npm", ["install", ...flags, `${name}@${version}`], { stdio: ["ignore", 2, 2] });
  if (status === 0 && !existsSync(folder)) renameSync(staging, folder);
  rmSync(staging, { recursive: true, force: true });
  if (status !== 0) process.exit(status);
}

const PATH = [join(folder, "node_modules", name, "bin"), join(root, "node_modules/.bin"), process.env.PATH];
process.exitCode = run(program, args, { env: { ...process.env, PATH: PATH.join(delimiter) }, stdio: "inherit" });
