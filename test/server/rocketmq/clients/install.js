// Installs RocketMQ's official clients at their pinned versions, and builds the driver of each:
//   node test/server/rocketmq/clients/install.js [python] [java] [go]   (default: python and java)
// Nothing is written outside node_modules/.cache, and a client whose files have not changed is not built again.
import { execFile } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, renameSync, rmSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

const JAVA_CLIENT = "org.apache.rocketmq:rocketmq-client-java:5.2.2";
const COPY_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy";

const SELF = fileURLToPath(import.meta.url);
const CACHE = fileURLToPath(new URL("../../../../node_modules/.cache/rocketmq-clients", import.meta.url));

export const sourceOf = (language) => join(SELF, "..", language);

const run = (program, args, options) => promisify(execFile)(program, args, { maxBuffer: 2 ** 26, ...options });

/** Each fills `target`, and may use `scratch`. */
const BUILDS = {
  async python(source, target) {
    await run("python3", ["-m", "venv", target]);
    const pinned = ["--no-deps", "--only-binary", ":all:", "-r", join(source, "requirements.txt")];
    await run(join(target, "bin/python"), ["-m", "pip", "install", "--no-cache-dir", "--no-compile", ...pinned]);
  },
  async java(source, target, scratch) {
    const copy = [COPY_GOAL, `-Dartifact=${JAVA_CLIENT}`, `-DoutputDirectory=${target}`];
    await run("mvn", ["-B", "-q", `-Dmaven.repo.local=${scratch}`, ...copy], { cwd: target });
    await run("javac", ["-cp", join(target, "*"), "-d", target, join(source, "Driver.java")]);
  },
  async go(source, target, scratch) {
    const homes = { GOPATH: join(scratch, "path"), GOCACHE: join(scratch, "cache"), XDG_CONFIG_HOME: scratch };
    const env = { ...process.env, ...homes, GOMODCACHE: join(scratch, "modules"), CGO_ENABLED: "0" };
    // Without optimisation it builds in about half the time.
    const flags = ["-modcacherw", "-buildvcs=false", "-gcflags=all=-N -l", "-ldflags=-s -w"];
    await run("go", ["build", ...flags, "-o", join(target, "driver"), "."], { cwd: source, env });
  },
};

/** Returns the folder that holds the client. It appears whole or not at all, so two callers may race. */
export async function install(language) {
  const source = sourceOf(language);
  const hash = createHash("sha256").update(JAVA_CLIENT);
  const inputs = readdirSync(source).filter((name) => !name.endsWith(".py"));
  for (const name of inputs.sort()) hash.update(readFileSync(join(source, name)));
  const folder = join(CACHE, `${language}-${hash.digest("hex").slice(0, 12)}`);
  if (existsSync(folder)) return folder;
  mkdirSync(CACHE, { recursive: true });
  const work = mkdtempSync(join(CACHE, "building-"));
  try {
    const target = join(work, "target");
    mkdirSync(target);
    await BUILDS[language](source, target, join(work, "scratch"));
    if (!existsSync(folder)) renameSync(target, folder);
    return folder;
  } finally {
    rmSync(work, { recursive: true, force: true });
  }
}

if (process.argv[1] === SELF) {
  const languages = process.argv.length > 2 ? process.argv.slice(2) : ["python", "java"];
  for (const folder of await Promise.all(languages.map(install))) console.log(folder);
}
