// There is no container engine here. The Dockerfile's steps run in folders, and each container's command runs as a
// process in one private network namespace, where its host name resolves to an address of its own beyond loopback.
import { execSync, spawnSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { cpSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { parse, parseAllDocuments } from "yaml";
import { makeTemporaryDirectory, PROJECT_ROOT } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { PrivateNetwork } from "../../support/private-network.js";

interface Container {
  host: string;
  isEtcd: boolean;
  args: string[];
  env: Record<string, string>;
  /** By path in the container, the files of the user's folder that are mounted there. */
  mounts: Record<string, string>;
  readyAt?: { port: number; path: string; scheme?: string };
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
const gantry = () => join(root, "image/dist/src/cli/gantry.cjs");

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
});

afterAll(() => rmSync(root, { recursive: true, force: true }));

/** The words of each line in a section of the manual that starts with `start`. */
function documented(section: string, start: string) {
  const text = read("docs/deployment.md")
    .split(/^## /m)
    .find((part) => part.startsWith(section))!;
  return text.split("\n").flatMap((line) => (line.startsWith(start) ? [line.split(" ")] : []));
}

/** The user's folder, after the manual's steps. */
function prepare(section: string) {
  const cwd = mkdtempSync(join(root, "user-"));
  writeFileSync(join(cwd, "gantry.key"), randomBytes(32).toString("hex"));
  for (const [, ...args] of documented(section, "gantry tls init")) {
    expect(spawnSync(gantry(), args, { cwd }).status).toBe(0);
  }
  return cwd;
}

/** Each container's files are in `folder`, under its host name. `aliases` are more names of the first broker. */
async function start(folder: string, containers: Container[], aliases: string[] = []) {
  const broker = containers.find(({ args }) => args[0] === "broker");
  const network = await PrivateNetwork.start(containers.map((one) => [one.host, ...(one === broker ? aliases : [])]));
  onTestFinished(() => network.close());
  for (const { host, isEtcd, args, env, mounts } of containers) {
    mkdirSync(join(folder, host, "data"), { recursive: true });
    for (const [path, source] of Object.entries(mounts)) cpSync(join(folder, source), join(folder, host, path));
    const local = (text: string) =>
      text.replace("0.0.0.0", network.addressOf(host)).replace(/(?<=^|=)(?=\/(data|run|etc))/, join(folder, host));
    const settings = Object.entries<string>({ ...IMAGE_ENV, ...env }).map(([name, value]) => [name, local(value)]);
    network.spawn(isEtcd ? "etcd" : gantry(), args.map(local), { env: Object.fromEntries(settings) });
  }
  return network;
}

async function expectCluster(cwd: string, containers: Container[], service?: string) {
  const network = await start(cwd, containers, service ? [service] : []);
  const ca = join(cwd, "tls/ca.pem");
  for (const { host, readyAt } of containers) {
    if (!readyAt) continue;
    const url = `${readyAt.scheme ?? "http"}://${host}:${readyAt.port}${readyAt.path}`;
    await expect.poll(() => network.get(url, { ca }), { timeout: 120_000, interval: 500 }).toBeDefined();
  }
  const broker = service ?? containers.find(({ args }) => args[0] === "broker")!.host;
  const env: Record<string, string> = { GANTRY_SERVER: `${broker}:7440`, GANTRY_TLS_CA: ca };
  const run = async (...args: string[]) => {
    const { code, stdout, stderr } = await network.spawn(gantry(), args, { cwd, env, input: "" }).exited;
    if (code !== 0) throw new Error(stderr);
    return stdout;
  };
  const token = (env.GANTRY_TOKEN = (await run("token", "bootstrap", "--cluster-key", "gantry.key")).trim());
  await expect
    .poll(async () => JSON.parse(await run("cluster", "status", "--json")))
    .toMatchObject({ brokers: [{ live: true }, { live: true }, { live: true }], risks: [] });
  await run("topic", "create", "orders");
  await run("send", "orders", "hello");
  expect(await run("consume", "orders", "--group", "billing", "--count", "1")).toBe("hello\n");
  expect(await network.get(`https://${broker}:7441/`, { ca })).toContain("<title>");
  expect(await network.get(`http://${broker}:7441/healthz`)).toBeUndefined();
  await expect
    .poll(() => network.get(`https://${broker}:7441/metrics`, { ca, token }))
    .toMatch(/^gantry_replica_lag_bytes.* 0$/m);
}

describeWith(["root", "ip"], "the image", () => {
  it("starts a server that speaks only TLS and asks for a token", async () => {
    const folder = mkdtempSync(join(root, "user-"));
    const args = JSON.parse(/^CMD (.*)/m.exec(dockerfile)![1]!);
    const network = await start(folder, [{ host: "gantry", isEtcd: false, args, env: {}, mounts: {} }]);
    const [address, data] = [network.addressOf("gantry"), join(folder, "gantry/data")];
    const ca = join(data, "tls/ca.pem");
    await expect.poll(() => network.get(`https://${address}:7441/readyz`, { ca }), { interval: 500 }).toBeDefined();
    const run = (...words: string[]) => network.spawn(gantry(), [...words, "--server", `${address}:7440`]).exited;
    const bootstrap = ["token", "bootstrap", "--cluster-key", join(data, "gantry.key")];
    expect(await run("topic", "list", "--tls-ca", ca)).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/token/),
    });
    expect((await run(...bootstrap)).stderr).toMatch(/without TLS/);
    expect((await run(...bootstrap, "--allow-plaintext")).code).not.toBe(0);
    expect((await run(...bootstrap, "--tls-ca", ca)).stdout).toMatch(/^gantry_/);
  });
});

describeWith(["root", "ip", "etcd"], "a cluster with no single point of failure", () => {
  it("comes of the Compose file", async () => {
    const { services, secrets } = parse(read("deploy/compose.yaml"), { merge: true });
    await expectCluster(
      prepare("Compose"),
      Object.keys(services).map((host) => {
        const { build, command: args = [], environment: env, secrets: names } = services[host];
        const isEtcd = build.target === "etcd";
        const mounts = Object.fromEntries(names.map((name) => [`/run/secrets/${name}`, secrets[name].file]));
        const readyAt = isEtcd ? undefined : { port: 7441, path: "/readyz", scheme: "https" };
        return { host, isEtcd, args, env, mounts, readyAt };
      }),
    );
  });

  it("comes of the Kubernetes manifests", async () => {
    const secrets = new Map(
      documented("Kubernetes", "kubectl create secret").map((words) => [words[4], words.at(-1)!.split(",")]),
    );
    const sets = readdirSync(join(PROJECT_ROOT, "deploy/kubernetes"))
      .flatMap((name) => parseAllDocuments(read(`deploy/kubernetes/${name}`)).map((document) => document.toJS()))
      .filter(({ kind }) => kind === "StatefulSet");
    const containers = sets.flatMap(({ metadata, spec: { replicas, serviceName, template } }) =>
      Array.from({ length: replicas }, (_, index) => {
        const pod = `${metadata.name}-${index}`;
        const [{ image, args, readinessProbe, volumeMounts }] = template.spec.containers;
        const mounts = template.spec.volumes.flatMap(({ name, secret }) => {
          const { mountPath } = volumeMounts.find((mount) => mount.name === name);
          return secrets.get(secret.secretName)!.map((file) => [join(mountPath, basename(file)), file]);
        });
        return {
          host: `${pod}.${serviceName}`,
          isEtcd: image.includes("etcd"),
          args: args.map((text) => text.replace("$(POD)", pod)),
          env: {},
          mounts: Object.fromEntries(mounts),
          readyAt: readinessProbe.httpGet,
        };
      }),
    );
    await expectCluster(prepare("Kubernetes"), containers, "gantry");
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
