// Fetches and builds what the peers need. All of it, the tools' own caches included, stays in one folder.
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

/** This file runs from dist/bench/peers. */
const SOURCE = fileURLToPath(new URL("../../../bench/peers", import.meta.url));
const INSTALL_MS_MAX = 15 * 60_000;
const COPY_DEPENDENCIES = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies";

const JAVA_DRIVERS = {
  rocketmq: ["RocketMqDriver", "RocketMqBatcher"],
  "rocketmq-grpc": ["RocketMqGrpcDriver", "GatewayJobs"],
  kafka: ["KafkaDriver"],
};
const NPM_PACKAGES = {
  "nats-node": ["@nats-io/transport-node@3.5.0", "@nats-io/jetstream@3.4.0"],
  chart: ["echarts@6.1.0"],
};
const NATS_SERVER = "github.com/nats-io/nats-server/v2@v2.15.0";
const HOW_TO_GET: Record<string, string> = {
  mvn: "Install Maven, as with `apt-get install maven`.",
  javac: "Install a JDK of version 17 or later, as with `apt-get install default-jdk-headless`.",
  go: "Install Go 1.21 or later.",
};

export type JavaPart = keyof typeof JAVA_DRIVERS;
export type Part = JavaPart | keyof typeof NPM_PACKAGES | "nats-go" | "nats-server";

function run(program: string, args: string[], cwd: string, more: NodeJS.ProcessEnv = {}): string {
  try {
    const env = { ...process.env, ...more };
    return execFileSync(program, args, { cwd, env, encoding: "utf8", stdio: "pipe", timeout: INSTALL_MS_MAX });
  } catch (error) {
    const { code, stdout = "", stderr = "" } = error as { code?: string; stdout?: string; stderr?: string };
    const reason = code === "ENOENT" ? `is not on PATH. ${HOW_TO_GET[program] ?? ""}` : `failed: ${stderr}${stdout}`;
    throw new Error(`${program} ${reason.slice(0, 2000)}`, { cause: error });
  }
}

/** Runs `make`, unless it has succeeded with the same inputs before. */
function once(stamp: string, inputs: (string | Buffer)[], make: () => void): void {
  const digest = inputs.reduce((hash, input) => hash.update(input), createHash("sha256")).digest("hex");
  if (existsSync(stamp) && readFileSync(stamp, "utf8") === digest) return;
  console.error(`Installing ${stamp.replace(/\.done$/, "")}`);
  rmSync(stamp, { force: true });
  make();
  writeFileSync(stamp, digest);
}

function read(files: string[]): Buffer[] {
  return files.map((file) => readFileSync(file));
}

function installJava(part: JavaPart, cache: string): string {
  const [pom, jars] = [join(SOURCE, "java/pom.xml"), join(cache, part, "jars")];
  once(`${jars}.done`, read([pom]), () => {
    rmSync(jars, { recursive: true, force: true });
    writeFileSync(join(cache, part, "pom.xml"), readFileSync(pom));
    const options = [`-Dmaven.repo.local=${join(cache, "maven")}`, `-DoutputDirectory=${jars}`, `-P${part}`];
    run("mvn", ["--batch-mode", "--quiet", ...options, COPY_DEPENDENCIES], join(cache, part));
  });
  const classes = join(cache, part, "classes");
  const names = ["Load", "Ledger", "Settings", ...JAVA_DRIVERS[part]];
  const sources = names.map((name) => join(SOURCE, `java/${name}.java`));
  once(`${classes}.done`, read([pom, ...sources]), () => {
    run("javac", ["-proc:none", "-cp", join(jars, "*"), "-d", classes, ...sources], cache);
  });
  const main = readdirSync(jars).find((jar) => /^(kafka-clients|rocketmq-(broker|client-java))-\d/.test(jar));
  return main?.replace(/\.jar$/, "") ?? part;
}

function go(args: string[], cwd: string, cache: string, part: Part): void {
  run("go", args, cwd, {
    GOBIN: join(cache, part),
    GOPATH: join(cache, "go"),
    GOCACHE: join(cache, "go-build"),
    GOFLAGS: "-buildvcs=false -modcacherw",
    CGO_ENABLED: "0",
    // Go writes its usage counters beside the user's settings, which it should still read.
    GOENV: process.env.GOENV ?? join(process.env.XDG_CONFIG_HOME ?? join(homedir(), ".config"), "go/env"),
    XDG_CONFIG_HOME: join(cache, "go"),
  });
}

function installNatsDriver(cache: string): string {
  const source = join(SOURCE, "go");
  const program = join(cache, "nats-go/driver");
  once(`${program}.done`, read(readdirSync(source).map((file) => join(source, file))), () =>
    go(["build", "-o", program, "."], source, cache, "nats-go"),
  );
  return /nats\.go v\S+/.exec(readFileSync(join(source, "go.mod"), "utf8"))?.[0] ?? "nats.go";
}

/** Returns the name and version of what is installed. */
export function install(part: Part, cache: string): string {
  const directory = join(cache, part);
  mkdirSync(directory, { recursive: true });
  if (part === "nats-server") {
    once(join(directory, "nats-server.done"), [NATS_SERVER], () => go(["install", NATS_SERVER], cache, cache, part));
    return NATS_SERVER.replace(/.*@/, "nats-server ");
  }
  if (part === "nats-go") return installNatsDriver(cache);
  if (part !== "nats-node" && part !== "chart") return installJava(part, cache);
  once(join(directory, "node_modules.done"), NPM_PACKAGES[part], () => {
    writeFileSync(join(directory, "package.json"), "{}");
    const options = ["--prefix", directory, "--cache", join(cache, "npm"), "--ignore-scripts", "--no-audit"];
    run("npm", ["install", ...options, ...NPM_PACKAGES[part]], directory);
  });
  return NPM_PACKAGES[part].join(", ");
}
