// There is no container engine here. The Dockerfile's steps run in folders, and each container's command runs as a
// process, with a loopback address of its own in the place of its host name.
import { execFileSync, execSync, spawnSync } from "node:child_process";
import { randomBytes, randomInt } from "node:crypto";
import { cpSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { parse, parseAllDocuments } from "yaml";
import { makeTemporaryDirectory, PROJECT_ROOT, RunningProcess } from "../support/gantry-process.js";
import { describeWith } from "../support/outside-programs.js";

interface Container {
  host: string;
  isEtcd: boolean;
  args: string[];
  env: Record<string, string>;
  readyAt?: { port: number; path: string };
}

const read = (path: string) => readFileSync(join(PROJECT_ROOT, path), "utf8");
const dockerfile = read("Dockerfile");
const IMAGE_ENV = Object.fromEntries(
  /^ENV (.*)/m
    .exec(dockerfile)![1]!
    .split(" ")
    .map((pair) => pair.split("=")),
);

let root: string;
const gantry = () => join(root, "image/dist/src/cli/main.js");

beforeAll(async () => {
  root = await makeTemporaryDirectory();
  const wanted = [...read(".dockerignore").matchAll(/^!(.*)/gm)].map(
    ([, name]) => new RegExp(`^${name!.replace("*", ".*")}$`),
  );
  for (const name of readdirSync(PROJECT_ROOT).filter((name) => wanted.some((pattern) => pattern.test(name)))) {
    cpSync(join(PROJECT_ROOT, name), join(root, "build", name), { recursive: true });
  }
  execSync(/^RUN (npm .*)/m.exec(dockerfile)![1]!, { cwd: join(root, "build"), stdio: "pipe" });
  mkdirSync(join(root, "image"));
  for (const [, from, to] of dockerfile.matchAll(/^COPY --from=build (\S+) (\S+)/gm)) {
    cpSync(join(root, from!), join(root, "image", to!), { recursive: true });
  }
  writeFileSync(join(root, "key"), randomBytes(32).toString("hex"));
});

afterAll(() => rmSync(root, { recursive: true, force: true }));

/** Returns each host's address. */
function start(containers: Container[]) {
  const network = `127.${randomInt(1, 255)}.${randomInt(1, 255)}`;
  const addresses = new Map(containers.map(({ host }, index) => [host, `${network}.${index + 1}`]));
  for (const { host, isEtcd, args, env } of containers) {
    mkdirSync(join(root, addresses.get(host)!));
    const local = (text: string) =>
      text
        .replace(/[\w.-]+(?=:\d{4})/g, (name) => addresses.get(name === "0.0.0.0" ? host : name)!)
        .replace(/(?<=^|=)\/data/, join(root, addresses.get(host)!))
        .replace(/\/(run\/secrets|etc\/gantry)\/.*key$/, join(root, "key"));
    const settings = Object.entries<string>({ ...IMAGE_ENV, ...env }).map(([name, value]) => [name, local(value)]);
    const running = new RunningProcess(isEtcd ? "etcd" : gantry(), args.map(local), {
      env: Object.fromEntries(settings),
    });
    onTestFinished(async () => void (await running.end("SIGKILL")));
  }
  return addresses;
}

async function get(url: string, token = "") {
  const response = await fetch(url, { headers: { authorization: `Bearer ${token}` } }).catch(() => undefined);
  return response?.ok ? response.text() : undefined;
}

async function expectCluster(containers: Container[]) {
  const addresses = start(containers);
  for (const { host, readyAt } of containers) {
    if (readyAt)
      await expect
        .poll(() => get(`http://${addresses.get(host)}:${readyAt.port}${readyAt.path}`), { timeout: 120_000 })
        .toBeDefined();
  }
  const broker = addresses.get(containers.find(({ args }) => args[0] === "broker")!.host);
  const env = { ...process.env, GANTRY_SERVER: `${broker}:7440`, GANTRY_DIRECT: "false", GANTRY_TOKEN: "" };
  const run = (...args: string[]) => execFileSync(gantry(), args, { env, encoding: "utf8", stdio: "pipe" });
  env.GANTRY_TOKEN = run("token", "bootstrap", "--cluster-key", join(root, "key")).trim();
  await expect
    .poll(() => JSON.parse(run("cluster", "status", "--json")))
    .toMatchObject({ brokers: [{ live: true }, { live: true }, { live: true }], risks: [] });
  run("topic", "create", "orders");
  run("send", "orders", "hello");
  expect(run("consume", "orders", "--group", "billing", "--count", "1")).toBe("hello\n");
  await expect.poll(() => get(`http://${broker}:7441/`)).toContain("<title>");
  await expect
    .poll(() => get(`http://${broker}:7441/metrics`, env.GANTRY_TOKEN))
    .toMatch(/^gantry_replica_lag_bytes.* 0$/m);
}

it("the image's own command starts a server that asks for a token", async () => {
  const args = JSON.parse(/^CMD (.*)/m.exec(dockerfile)![1]!);
  const address = start([{ host: "gantry", isEtcd: false, args, env: {} }]).get("gantry");
  await expect.poll(() => get(`http://${address}:7441/readyz`)).toBeDefined();
  const refused = spawnSync(gantry(), ["topic", "list", "--server", `${address}:7440`], { encoding: "utf8" });
  expect(refused).toMatchObject({ status: 1, stderr: expect.stringMatching(/token/) });
});

describeWith(["etcd"], "a cluster with no single point of failure", () => {
  it("comes of the Compose file", async () => {
    const { services } = parse(read("deploy/compose.yaml"), { merge: true });
    await expectCluster(
      Object.keys(services).map((host) => {
        const { build, command: args = [], environment: env } = services[host];
        const isEtcd = build.target === "etcd";
        return { host, isEtcd, args, env, readyAt: isEtcd ? undefined : { port: 7441, path: "/readyz" } };
      }),
    );
  });

  it("comes of the Kubernetes manifests", async () => {
    const sets = readdirSync(join(PROJECT_ROOT, "deploy/kubernetes"))
      .flatMap((name) => parseAllDocuments(read(`deploy/kubernetes/${name}`)).map((document) => document.toJS()))
      .filter(({ kind }) => kind === "StatefulSet");
    await expectCluster(
      sets.flatMap(({ metadata, spec: { replicas, serviceName, template } }) =>
        Array.from({ length: replicas }, (_, index) => {
          const pod = `${metadata.name}-${index}`;
          const [{ image, args, readinessProbe }] = template.spec.containers;
          return {
            host: `${pod}.${serviceName}`,
            isEtcd: image.includes("etcd"),
            args: args.map((text) => text.replace("$(POD)", pod)),
            env: {},
            readyAt: readinessProbe.httpGet,
          };
        }),
      ),
    );
  });
});

describeWith(["systemd-analyze"], "the systemd unit", () => {
  it("passes systemd's own check", () => {
    const { status, stderr } = spawnSync("systemd-analyze", ["verify", join(PROJECT_ROOT, "deploy/gantry.service")], {
      encoding: "utf8",
    });
    expect({ status, complaints: stderr.split("\n").filter((line) => line.includes("gantry")) }).toEqual({
      status: 0,
      complaints: [],
    });
  });
});
