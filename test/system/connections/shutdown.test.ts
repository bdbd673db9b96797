import { execFileSync } from "node:child_process";
import { constants, openSync, closeSync } from "node:fs";
import { rm } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { pathToFileURL } from "node:url";
import { expect, it, onTestFinished } from "vitest";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { openChannel } from "../../../src/common/rpc/client/channel.js";
import { Listener } from "../../../src/common/rpc/server/listener.js";
import { RpcServer } from "../../../src/common/rpc/server/rpc-server.js";
import { type Handlers, implement } from "../../../src/common/rpc/server/service.js";
import { gate } from "../../client/harness.js";
import { makeAuthority } from "../../server/security/harness.js";
import {
  makeTemporaryDirectory,
  PROJECT_ROOT,
  RunningProcess,
  ServeProcess,
  spawnGantry,
} from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { silentServer } from "./silent-server.js";

async function temporaryFolder() {
  const folder = await makeTemporaryDirectory();
  onTestFinished(() => rm(folder, { recursive: true }));
  return folder;
}

function start(...args: string[]) {
  const server = spawnGantry([...args, "--listen", "127.0.0.1:0"]);
  onTestFinished(async () => void (await server.end("SIGKILL")));
  return server;
}

it("a stopping server answers the call that it has begun", async () => {
  const begun = gate();
  const handlers = {
    async cancelDelayed() {
      begun.open();
      await sleep(100);
      return { cancelled: true };
    },
  } as unknown as Handlers<typeof Producer>;
  const listener = await Listener.bind("127.0.0.1:0");
  const server = new RpcServer(listener, [implement(Producer, handlers)], silentLogger);
  const channel = openChannel(listener.address);
  onTestFinished(() => channel.close());
  const answer = channel.unary(Producer.method.cancelDelayed, {});
  await begun.opened;
  await Promise.all([server.close(), expect(answer).resolves.toMatchObject({ cancelled: true })]);
});

it("a server stops though a consumer is frozen", async () => {
  const server = await ServeProcess.start();
  onTestFinished(() => server.dispose());
  await server.run(["send", "t", "hello"]);
  const consumer = server.spawn(["consume", "t", "--group", "g"]);
  onTestFinished(async () => void (await consumer.end("SIGKILL")));
  await consumer.waitFor("stdout", /hello/);
  consumer.signal("SIGSTOP");
  expect(await server.stop()).toMatchObject({ code: 0 });
});

/** Runs a program that has imported one module of the build as `gantry`. */
function runWith(module: string, program: string) {
  const url = pathToFileURL(join(PROJECT_ROOT, "dist/src", module));
  const code = `import * as gantry from "${url}"; ${program}`;
  const running = new RunningProcess(process.execPath, ["--input-type=module", "-e", code]);
  onTestFinished(async () => void (await running.end("SIGKILL")));
  return running;
}

it("a server whose stop is stuck is ended after 15 s, and says so", async () => {
  // The program's timers are simulated, and it reports how far it got.
  const server = runWith(
    "cli/stop-signal.js",
    `const { mock } = await import("node:test");
    const { signal, started } = gantry.serverStop();
    started();
    setInterval(() => undefined, 1000);
    mock.timers.enable({ apis: ["setTimeout"] });
    signal.addEventListener("abort", () => {
      mock.timers.tick(14_999);
      console.log("still stopping");
      mock.timers.tick(1);
      process.exit(0);
    });
    console.log("started");`,
  );
  await server.waitFor("stdout", /started/);
  expect(await server.end("SIGTERM")).toMatchObject({
    signal: "SIGTERM",
    stdout: "started\nstill stopping\n",
    stderr: expect.stringContaining("Stopped by SIGTERM"),
  });
});

it("a log that nobody reads holds nothing up, and accounts for every line when it is read again", async () => {
  const count = 10_000;
  const server = runWith(
    "server/node/logging.js",
    `const logger = gantry.createLogger({ level: "info", format: "json" });
    for (let line = 0; line < ${count}; line++) logger.info({ line }, "x".repeat(1000));
    console.log("logged");`,
  );
  server.child.stderr.pause();
  onTestFinished(() => void server.child.stderr.resume());
  await server.waitFor("stdout", /logged/);
  server.child.stderr.resume();
  const records = (await server.exited).stderr
    .trimEnd()
    .split("\n")
    .map((line) => JSON.parse(line));
  const { lines: dropped } = records.pop();
  expect(dropped).toBeGreaterThan(count / 2);
  expect(records.map(({ line }) => line)).toEqual([...Array(count - dropped).keys()]);
});

describeWith(["mkfifo"], "a server whose start is stuck", () => {
  it("ends on a signal", async () => {
    const folder = await temporaryFolder();
    const key = join(folder, "key");
    execFileSync("mkfifo", [key]);
    const server = start("serve", "--data", join(folder, "data"), "--cluster-key", key);
    // This opens only once the server has begun to read.
    let writer = -1;
    await expect.poll(() => (writer = openSync(key, constants.O_WRONLY | constants.O_NONBLOCK))).toBeGreaterThan(0);
    onTestFinished(() => closeSync(writer));
    expect(await server.end("SIGINT")).toMatchObject({ signal: "SIGINT" });
  });
});

describeWith(["openssl"], "a server whose peer accepts a connection and stays silent", () => {
  it("stops, as a broker with TLS", async () => {
    const [folder, peer] = [await temporaryFolder(), await silentServer()];
    const { tlsCert, tlsKey, tlsCa } = (await (await makeAuthority(folder, "ca")).issue("a")).files;
    const tls = ["--tls-cert", tlsCert, "--tls-key", tlsKey, "--tls-ca", tlsCa];
    const broker = start("broker", "--name", "a", "--data", join(folder, "a"), "--nameserver", peer.address, ...tls);
    await expect.poll(() => peer.sockets.length).toBeGreaterThan(0);
    expect(await broker.end("SIGTERM")).toMatchObject({ code: 0 });
  });

  it("stops, as a name server that waits for etcd over TLS", async () => {
    const peer = await silentServer();
    const nameServer = start("nameserver", "--etcd", `https://${peer.address}`);
    await expect.poll(() => peer.sockets.length).toBeGreaterThan(0);
    expect(await nameServer.end("SIGTERM")).toMatchObject({ code: 0 });
  });
});
