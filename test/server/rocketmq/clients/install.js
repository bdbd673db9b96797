// Installs RocketMQ's official clients at their pinned versions, and builds the driver of each:
//   node test/server/rocketmq/clients/install.js [python] [java] [go] [classic-java] [classic-go]
// The default is all but go.
// Nothing is written outside node_modules/.cache, and a client whose files have not changed is not built again.
import { execFile } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, renameSync, rmSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

const JAVA_CLIENT = "org.apache.rocketmq:rocketmq-client-java:5.2.2";
const MAVEN_PLUGIN = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1";
/** The sources in classic-java for each profile of its pom.xml. */
const CLASSIC_SOURCES = { java4: ["both/"], java5: ["both/", "java5/"], spring: ["both/Report", "spring/"] };
/** For a JVM that runs briefly, or mostly waits. */
export const LIGHT_JVM = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Dfile.encoding=UTF-8"];

const SELF = fileURLToPath(import.meta.url);
const CACHE = fileURLToPath(new URL("../../../../node_modules/.cache/rocketmq-clients", import.meta.url));

export const sourceOf = (language) => join(SELF, "..", language);

const run = (program, args, options) => promisify(execFile)(program, args, { maxBuffer: 2 ** 26, ...options });

const filesIn = (folder) => readdirSync(folder, { recursive: true }).filter((name) => name.includes("."));

function maven(goal, options, cwd, scratch) {
  const env = { ...process.env, MAVEN_OPTS: [process.env.MAVEN_OPTS ?? "", ...LIGHT_JVM].join(" ") };
  return run("mvn", ["-B", "-q", `-Dmaven.repo.local=${scratch}`, `${MAVEN_PLUGIN}:${goal}`, ...options], { cwd, env });
}

/** Compiles against the jars in `target`, and puts the classes beside them. */
function javac(sources, target) {
  const light = LIGHT_JVM.map((flag) => `-J${flag}`);
  return run("javac", [...light, "-proc:none", "-cp", join(target, "*"), "-d", target, ...sources]);
}

async function buildGo(source, target, scratch) {
  const homes = { GOPATH: join(scratch, "path"), GOCACHE: join(scratch, "cache"), XDG_CONFIG_HOME: scratch };
  const env = { ...process.env, ...homes, GOMODCACHE: join(scratch, "modules"), CGO_ENABLED: "0" };
  // Without optimisation it builds in about half the time.
  const flags = ["-modcacherw", "-buildvcs=false", "-gcflags=all=-N -l", "-ldflags=-s -w"];
  await run("go", ["build", ...flags, "-o", join(target, "driver"), "."], { cwd: source, env });
}

/** Each fills `target`, and may use `scratch`. */
const BUILDS = {
  async python(source, target) {
    await run("python3", ["-m", "venv", target]);
    const pinned = ["--no-deps", "--only-binary", ":all:", "-r", join(source, "requirements.txt")];
    await run(join(target, "bin/python"), ["-m", "pip", "install", "--no-cache-dir", "--no-compile", ...pinned]);
  },
  async java(source, target, scratch) {
    await maven("copy", [`-Dartifact=${JAVA_CLIENT}`, `-DoutputDirectory=${target}`], target, scratch);
    await javac([join(source, "Driver.java")], target);
  },
  go: buildGo,
  async "classic-java"(source, target, scratch) {
    for (const [profile, prefixes] of Object.entries(CLASSIC_SOURCES)) {
      const folder = join(target, profile);
      await maven("copy-dependencies", [`-P${profile}`, `-DoutputDirectory=${folder}`], source, scratch);
      const names = filesIn(source).filter((name) => prefixes.some((prefix) => name.startsWith(prefix)));
      const sources = names.map((name) => join(source, name));
      await javac(sources, folder);
    }
  },
  "classic-go": buildGo,
};

/** Returns the folder that holds the client. It appears whole or not at all, so two callers may race. */
export async function install(language) {
  const source = sourceOf(language);
  const hash = createHash("sha256").update(JAVA_CLIENT);
  const inputs = filesIn(source).filter((name) => !name.endsWith(".py"));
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
  const languages = process.argv.length > 2 ? process.argv.slice(2) : ["python", "java", "classic-java", "classic-go"];
  for (const folder of await Promise.all(languages.map(install))) console.log(folder);
}
