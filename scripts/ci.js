// Every check. The last line counts each test, and each other check once.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { root } from "./project.js";
import { releaseRoot } from "./release.js";

/** It only catches a hang, so it leaves room for a slow machine. */
const STEP_TIMEOUT_MS = 60 * 60_000;
/** HTTP/2, TLS and npm differ between versions of Node, so these tests also run on the ones that most users have. */
const OTHER_NODES = [24, 26];
const TRANSPORT_TESTS = [
  "test/common/rpc/",
  "test/system/connections/shutdown",
  "test/system/connections/resets",
  "test/system/connections/dialing",
  "test/system/connections/liveness",
  "test/server/grpc/streams",
  "test/cluster/peers/faults",
  "test/cli/commands/serve",
  "test/server/security/tls",
  "test/cluster/nameserver/stores",
];
const PACKAGE_TESTS = ["test/system/package/install"];

const scratch = mkdtempSync(join(tmpdir(), "gantry-ci-"));
const failedSteps = [];
let passed = 0;
let failed = 0;

async function run(command) {
  const env = { ...process.env, PATH: `${join(root, "node_modules/.bin")}:${process.env.PATH}` };
  const stdio = ["ignore", "inherit", "inherit"];
  const [status] = await once(spawn(command, { cwd: root, env, shell: true, stdio, timeout: STEP_TIMEOUT_MS }), "exit");
  return status === 0;
}

async function step(name, count) {
  const startMs = Date.now();
  const counts = await count();
  passed += counts.passed;
  failed += counts.failed;
  if (counts.failed > 0) failedSteps.push(name);
  console.log(`== ${name}: ${counts.failed > 0 ? "FAILED" : "ok"} in ${Math.round((Date.now() - startMs) / 1000)} s`);
  return counts.failed === 0;
}

function check(name, command) {
  return step(name, async () => ((await run(command)) ? { passed: 1, failed: 0 } : { passed: 0, failed: 1 }));
}

function tests(name, command) {
  return step(name, async () => {
    const report = join(scratch, `${name}.json`);
    const succeeded = await run(`${command} -- --reporter=default --reporter=json --outputFile.json="${report}"`);
    if (!existsSync(report)) return { passed: 0, failed: 1 };
    const { numPassedTests, numTotalTests } = JSON.parse(readFileSync(report, "utf8"));
    // A skipped test has not passed, and a run can fail outside any test.
    return { passed: numPassedTests, failed: Math.max(numTotalTests - numPassedTests, succeeded ? 0 : 1) };
  });
}

async function checkSources() {
  await check("no registry in the lock file", `! grep '"resolved":' package-lock.json`);
  await check("format", "prettier --check .");
  await check("types", "tsc --noEmit");
  await check("console types", "tsc --project src/console");
  await check("protos", "buf lint");
  await check("gen/ is current", `buf generate --output "${scratch}" && diff -r gen "${scratch}/gen"`);
  await check("direction of imports", "node scripts/check-imports.js");
}

async function checkAgainstRelease() {
  if (await check("the release's build", "node scripts/release.js"))
    await check("protos against the release", `buf breaking --against "${releaseRoot}"`);
}

async function installOtherNodes() {
  for (const version of OTHER_NODES)
    await check(`Node ${version}`, `node scripts/with-node.js ${version} node --version`);
}

async function testOnOtherNodes() {
  const npmOn = (version) => `node scripts/with-node.js ${version} npm`;
  for (const version of OTHER_NODES)
    await tests(`transport on Node ${version}`, `${npmOn(version)} test ${TRANSPORT_TESTS.join(" ")}`);
  // Installing builds the project several times, so beside the oldest Node only the newest does it.
  const newest = OTHER_NODES.at(-1);
  await tests(`package on Node ${newest}`, `${npmOn(newest)} run test:package ${PACKAGE_TESTS.join(" ")}`);
}

// Installing mostly waits for downloads, and each check uses one core, so they run side by side.
const programs = check("outside programs", "node scripts/install-programs.js");
if (await check("install", "npm ci --engine-strict --include=dev --no-audit --no-fund")) {
  const clients = programs.then(() => check("RocketMQ's clients", "node test/server/rocketmq/clients/install.js"));
  const downloads = clients.then(installOtherNodes);
  await Promise.all([check("lint", "eslint --max-warnings 0 ."), checkSources(), downloads, checkAgainstRelease()]);
  // Tests often wait, so two runs at once keep the cores busy. Both need the build.
  await check("build", "node scripts/ready.js");
  const slow = tests("package", "npm run test:package")
    .then(() => tests("chaos", "npm run chaos"))
    .then(() => tests("release", "npm run test:release"))
    .then(testOnOtherNodes);
  await Promise.all([tests("tests", "npm test"), slow]);
}
await programs;

rmSync(scratch, { recursive: true, force: true });
console.log(failedSteps.length > 0 ? `\nFailed: ${failedSteps.join(", ")}` : "");
console.log(`${passed} passed, ${failed} failed`);
process.exitCode = failed > 0 ? 1 : 0;
