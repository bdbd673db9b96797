// A command that is waiting ends on a signal. Each wait here would last longer than the test may.
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { open, rm } from "node:fs/promises";
import { type AddressInfo, createServer } from "node:net";
import { join } from "node:path";
import { afterAll, expect, it } from "vitest";
import { ServeProcess, makeTemporaryDirectory, spawnGantry } from "../support/gantry-process.js";
import { numbered, startHarness } from "./harness.js";

const { server, producer, terminal, backlog, shell } = await startHarness();
const folder = await makeTemporaryDirectory();
afterAll(() => rm(folder, { recursive: true }));

await Promise.all(numbered(200, 10_000).map((body) => producer.send("wide", { body })));

it.concurrent("ends a send to a frozen server, and says what may have been stored", async ({ onTestFinished }) => {
  const frozen = await ServeProcess.start();
  onTestFinished(() => frozen.dispose());
  const sending = frozen.spawn(["send", "t", "--receipts", "--timeout", "1h"]);
  sending.child.stdin.write("a\n");
  await sending.waitFor("stdout", /"line":1/);
  frozen.process.signal("SIGSTOP");
  // The pipe holds less than this, so the command has taken some of it by the time that it is written.
  await new Promise((resolve) => sending.child.stdin.write(`${"b".repeat(999)}\n`.repeat(1000), resolve));
  const result = await sending.end("SIGTERM");
  frozen.process.signal("SIGCONT");
  expect(result).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/line 2 .*1 message was sent.* may have been/),
  });
});

it.concurrent.each(["consume wide", "consume wide --group held"])(
  "ends %s while nobody reads its output",
  async (line) => {
    const consuming = server.spawn(line.split(" "));
    await once(consuming.child.stdout, "data");
    consuming.child.stdout.pause();
    consuming.signal("SIGTERM");
    await once(consuming.child, "exit");
    consuming.child.stdout.resume();
    const { stdout } = await consuming.exited;
    if (!line.includes("--group")) return expect(stdout.length).toBeLessThan(200 * 10_000);
    await expect.poll(() => backlog("wide", "held")).toMatchObject({ inFlight: 0, retrying: 0, dead: 0 });
    expect((await backlog("wide", "held")).ready).toBeGreaterThanOrEqual(200 - Math.floor(stdout.length / 10_001));
  },
);

it.concurrent.each([
  ["a signal", "", /interrupted by SIGINT/],
  ["a bad line", "{oops\n", /Bad line 2/],
])("ends a send from a quiet named pipe on %s", async (name, more, error) => {
  const path = join(folder, name);
  execFileSync("mkfifo", [path]);
  const sending = server.spawn(["send", "piped", "--file", path, "--format", "jsonl", "--receipts"]);
  const pipe = await open(path, "w");
  await pipe.write('{"body":"a"}\n');
  await sending.waitFor("stdout", /"line":1/);
  if (more) await pipe.write(more);
  else sending.signal("SIGINT");
  expect(await sending.exited).toMatchObject({ code: 1, stderr: expect.stringMatching(error) });
  await pipe.close();
});

it.concurrent.for([
  "topic list --timeout 1h --server SILENT",
  "consume t --timeout 1h --server SILENT",
  "consume t --group g --timeout 1h --server SILENT",
  "bench --timeout 1h --server SILENT",
  "metadata rebuild --brokers a --listen 127.0.0.1:0 --http off --etcd SILENT",
])("ends %s", async (line, { onTestFinished }) => {
  const silent = createServer((socket) => socket.on("error", () => undefined).resume()).listen(0, "127.0.0.1");
  onTestFinished(() => void silent.close());
  await once(silent, "listening");
  const waiting = spawnGantry(line.replace("SILENT", `127.0.0.1:${(silent.address() as AddressInfo).port}`).split(" "));
  await once(silent, "connection");
  const { code, signal } = await waiting.end("SIGTERM");
  expect([0, 1, "SIGTERM"]).toContain(signal ?? code);
});

it.concurrent("ends at a question on Ctrl-C, and changes nothing", async () => {
  const asking = terminal("gantry topic delete wide");
  await asking.waitFor("stdout", /\[y\/N\]/);
  asking.child.stdin.write("\x03");
  expect(await asking.exited).toMatchObject({ code: 1, stdout: expect.stringContaining("Nothing was changed") });
});

it.concurrent("writes all of its output to a slow reader before it exits", async () => {
  expect((await shell("gantry consume wide | (sleep 1; wc -c)")).stdout.trim()).toBe(String(200 * 10_001));
});
