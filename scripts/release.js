// Builds the last release from this repository's history, for the tests that hold today's code to it.
import { execFileSync } from "node:child_process";
import { existsSync, mkdirSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { root } from "./project.js";

const RELEASE_COMMIT = "34a5dbcc7ff690f2f479413023d2dbc5afbeeb2c";

export const releaseRoot = join(root, ".release", RELEASE_COMMIT.slice(0, 7));

function buildRelease() {
  // The build writes this last.
  if (existsSync(join(releaseRoot, "dist/sources.sha256"))) return;
  mkdirSync(releaseRoot, { recursive: true });
  const archive = execFileSync("git", ["archive", RELEASE_COMMIT], { cwd: root, maxBuffer: 2 ** 28 });
  execFileSync("tar", ["-x"], { cwd: releaseRoot, input: archive });
  // It installs the dependencies that it was released with.
  execFileSync(process.execPath, ["scripts/ready.js"], { cwd: releaseRoot, stdio: "inherit" });
}

if (process.argv[1] === fileURLToPath(import.meta.url)) {
  buildRelease();
  console.log(releaseRoot);
}
