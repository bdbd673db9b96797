// Every check, in order. The last line counts each test, and each other check once.
import { spawnSync } from "node:child_process";
import { existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { root } from "./project.js";

const STEP_TIMEOUT_MS = 30 * 60_000;

const scratch = mkdtempSync(join(tmpdir(), "gantry-ci-"));
const failedSteps = [];
let passed = 0;
let failed = 0;

function run(command) {
  const env = { ...process.env, PATH: `${join(root, "node_modules/.bin")}:${process.env.PATH}` };
  const stdio = ["ignore", "inherit", "inherit"];
  return spawnSync(command, { cwd: root, env, shell: true, stdio, timeout: STEP_TIMEOUT_MS }).status === 0;
}

function step(name, count) {
  console.log(`\n== ${name}`);
  const startMs = Date.now();
  const counts = count();
  passed += counts.passed;
  failed += counts.failed;
  if (counts.failed > 0) failedSteps.push(name);
  console.log(`== ${name}: ${counts.failed > 0 ? "FAILED" : "ok"} in ${Math.round((Date.now() - startMs) / 1000)} s`);
  return counts.failed === 0;
}

function check(name, holds) {
  return step(name, () => (holds() ? { passed: 1, failed: 0 } : { passed: 0, failed: 1 }));
}

function tests(name, command) {
  return step(name, () => {
    const report = join(scratch, `${name}.json`);
    const succeeded = run(`${command} -- --reporter=default --reporter=json --outputFile.json="${report}"`);
    if (!existsSync(report)) return { passed: 0, failed: 1 };
    const { numPassedTests, numTotalTests } = JSON.parse(readFileSync(report, "utf8"));
    // A skipped test has not passed, and a run can fail outside any test.
    return { passed: numPassedTests, failed: Math.max(numTotalTests - numPassedTests, succeeded ? 0 : 1) };
  });
}

if (check("install", () => run("npm ci --engine-strict --include=dev --no-audit --no-fund"))) {
  check(
    "no registry in the lock file",
    () => !readFileSync(join(root, "package-lock.json"), "utf8").includes('"resolved":'),
  );
  check("format", () => run("prettier --check ."));
  check("lint", () => run("eslint --max-warnings 0 ."));
  check("types", () => run("tsc --noEmit"));
  check("protos", () => run("buf lint"));
  check("gen/ is current", () => run(`buf generate --output "${scratch}" && diff -r gen "${scratch}/gen"`));
  check("direction of imports", () => run("node scripts/check-imports.js"));
  tests("tests", "npm test");
  tests("package", "npm run test:package");
}

rmSync(scratch, { recursive: true, force: true });
console.log(failedSteps.length > 0 ? `\nFailed: ${failedSteps.join(", ")}` : "");
console.log(`${passed} passed, ${failed} failed`);
process.exitCode = failed > 0 ? 1 : 0;
