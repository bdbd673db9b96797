import { execFileSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import net from "node:net";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { connect } from "../../../src/client/index.js";
import { availableBytes } from "../../../src/engine/log/disk/node-disk.js";
import { freePort, PROJECT_ROOT, RunningProcess } from "../../support/gantry-process.js";
import { body, readAll, useFolders } from "./harness.js";

const folder = useFolders();
const { bin } = JSON.parse(fs.readFileSync(join(PROJECT_ROOT, "package.json"), "utf8"));

/** Runs the command as npm installs it, after a line of shell. */
async function serve(setUp: string, nodeFlags: string[], flags: string[] = []) {
  const address = `127.0.0.1:${await freePort()}`;
  const command = [join(PROJECT_ROOT, bin.gantry), "serve", "--data", folder(), "--listen", address, ...flags];
  const server = new RunningProcess("sh", [
    "-c",
    `${setUp}; exec "$@"`,
    "sh",
    process.execPath,
    ...nodeFlags,
    ...command,
  ]);
  onTestFinished(async () => void (await server.end("SIGKILL")));
  await server.waitFor("stdout", /listening on/);
  const client = connect(address);
  onTestFinished(() => client.close());
  return { server, client, address };
}

test("four shards with more files than descriptors serve on, while every port is crowded", async () => {
  const httpPort = await freePort();
  const flags = ["--shards", "4", "--segment-size", "1MiB", "--http", `127.0.0.1:${httpPort}`];
  const { server, client, address } = await serve("ulimit -n 256", [], flags);
  const producer = client.producer();
  const send = () => producer.send("orders", { body: body("m", 600_000) });
  await send();
  const crowd = [httpPort, Number(address.split(":")[1])].flatMap((port) =>
    Array.from({ length: 150 }, () => net.connect(port, "127.0.0.1").on("error", () => undefined)),
  );
  onTestFinished(() => crowd.forEach((socket) => socket.destroy()));
  await Promise.allSettled(crowd.map((socket) => once(socket, "connect")));
  for (let count = 1; count < 200; count++) await send();
  expect((await readAll(client)).messages).toHaveLength(200);
  await send();
  expect(server.stderr).not.toMatch(/EMFILE|failed/);
});

test("a send is synced while eight threads of the pool are held, as by slow name look-ups", async () => {
  const [pipe, preload] = ["pipe", "hold.cjs"].map((name) => join(folder(), name)) as [string, string];
  execFileSync("mkfifo", [pipe]);
  // Opening a pipe that nobody writes to never returns.
  const hold = `for (let count = 0; count < 8; count++) require("fs").open(${JSON.stringify(pipe)}, () => {})`;
  fs.writeFileSync(preload, `process.on("SIGUSR2", () => { ${hold}; console.log("held"); });`);
  const { server, client } = await serve("unset UV_THREADPOOL_SIZE", ["--require", preload]);
  server.signal("SIGUSR2");
  await server.waitFor("stdout", /held/);
  expect(await client.producer().send("orders", { body: "x" })).toMatchObject({ offset: 0 });
});

test("free space is counted in fragments, where a file system's blocks are larger", () => {
  expect(availableBytes({ bavail: 10, bsize: 2 ** 20, frsize: 4096 })).toBe(40_960);
  expect(availableBytes({ bavail: 10, bsize: 4096 })).toBe(40_960);
});
