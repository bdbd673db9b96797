import { createHash } from "node:crypto";
import { readFile, readdir, rm, stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, it, onTestFinished } from "vitest";
import {
  ServeProcess,
  type ServeOptions,
  makeTemporaryDirectory,
  runGantry,
  spawnGantry,
} from "../../support/gantry-process.js";
import { linesOf } from "../harness.js";

async function temporaryFolder() {
  const folder = await makeTemporaryDirectory();
  onTestFinished(() => rm(folder, { recursive: true }));
  return folder;
}

async function serve(options?: ServeOptions) {
  const server = await ServeProcess.start(options);
  onTestFinished(() => server.dispose());
  return server;
}

async function filesOf(folder: string) {
  const files = new Map<string, { bytes: Buffer; changedMs: number }>();
  for (const name of (await readdir(folder, { recursive: true })).sort()) {
    const path = join(folder, name);
    const stats = await stat(path);
    files.set(path, { bytes: stats.isFile() ? await readFile(path) : Buffer.alloc(0), changedMs: stats.mtimeMs });
  }
  return files;
}

async function fingerprint(folder: string) {
  return [...(await filesOf(folder))].map(([path, { bytes, changedMs }]) => [
    path,
    changedMs,
    createHash("sha1").update(bytes).digest("hex"),
  ]);
}

const oneSentence = (pattern: string) => ({
  code: 1,
  stdout: "",
  stderr: expect.stringMatching(new RegExp(`^error: .*${pattern}.*\\n$`)),
});

it.each(["SIGINT", "SIGTERM"] as const)(
  "prints commands that work, logs JSON, and stops cleanly on %s",
  async (signal) => {
    const cwd = await temporaryFolder();
    const server = spawnGantry(["serve"], { cwd, env: { GANTRY_LISTEN: "127.0.0.1:0" } });
    onTestFinished(() => server.signal("SIGKILL"));
    const [, send, consume] = await server.waitFor("stdout", /gantry (send .*)\n.*gantry (consume .*)\n/);
    await runGantry(send!.split(" "));
    expect((await runGantry(consume!.split(" "))).stdout).toBe("hello\n");
    const { code, stderr } = await server.end(signal);
    expect(code).toBe(0);
    expect(linesOf(stderr).map((line) => JSON.parse(line))).toContainEqual(
      expect.objectContaining({ level: "info", signal }),
    );
    expect(await readdir(cwd)).toEqual(["gantry-data"]);
  },
);

it("takes its settings from a file", async () => {
  const config = join(await temporaryFolder(), "gantry.yaml");
  await writeFile(config, "autoCreateTopics: false\nlogFormat: text\n");
  const server = await serve({ args: ["--config", config] });
  expect(await server.run(["send", "new", "a"])).toMatchObject(oneSentence("gantry topic create new"));
  expect((await server.stop()).stderr).toMatch(/Z INFO +Stopping signal=SIGTERM\n/);
});

it("keeps messages and progress through kill -9", async () => {
  const server = await serve();
  await server.run(["send", "t", "-k", "k"], { input: "a\nb\nc\n" });
  expect((await server.run(["consume", "t", "-g", "g", "-n", "1"])).stdout).toBe("a\n");
  await server.restart();
  expect((await server.run(["consume", "t", "-g", "g", "-n", "2"])).stdout).toBe("b\nc\n");
});

it("says in one line that a port is taken or a directory is locked", async () => {
  const { address, data } = await serve();
  const other = await temporaryFolder();
  expect(await runGantry(["serve", "--data", other, "--listen", address])).toMatchObject(oneSentence("--listen"));
  expect(await runGantry(["serve", "--data", data, "--listen", "127.0.0.1:0"])).toMatchObject(oneSentence("--data"));
  expect(await runGantry(["verify", "--data", data])).toMatchObject(oneSentence("Stop it first"));
  expect(await runGantry(["verify", "--data", join(other, "absent")])).toMatchObject(oneSentence("no Gantry data"));
  expect(await readdir(other)).toEqual([]);
});

it("verifies a directory without changing it, and names what is damaged", async () => {
  const server = await serve({ args: ["--segment-size", "64KiB", "--shards", "2"] });
  const verify = async () => {
    const before = await fingerprint(server.data);
    const result = await runGantry(["verify", "--data", server.data, "--json"]);
    expect(await fingerprint(server.data)).toEqual(before);
    return { code: result.code, ...JSON.parse(result.stdout) };
  };
  await server.run(["send", "t"], { input: `${"needle".repeat(100)}\n`.repeat(500) });
  await server.kill();
  expect(await verify()).toMatchObject({ code: 0, ok: true });
  await server.restart();
  await server.stop();
  expect(await verify()).toMatchObject({ code: 0, ok: true, findings: [] });
  expect((await runGantry(["verify", "--data", server.data])).stdout).toContain("No damage");

  const [file, { bytes }] = [...(await filesOf(server.data))].find(([, { bytes }]) => bytes.includes("needle"))!;
  bytes[bytes.indexOf("needle")]! ^= 1;
  await writeFile(file, bytes);
  await rm(join(server.data, "shards/1"), { recursive: true });
  const report = await verify();
  expect(report).toMatchObject({ code: 1, ok: false });
  for (const damaged of [file, join(server.data, "shards/1")]) {
    expect(report.findings).toContainEqual(expect.objectContaining({ severity: "damage", file: damaged }));
  }
});

it("backs up and verifies the directory that the config file names", async () => {
  const cwd = await makeTemporaryDirectory();
  onTestFinished(() => rm(cwd, { recursive: true }));
  for (const name of ["gantry-data", "real"]) await (await ServeProcess.start({ data: join(cwd, name) })).stop();
  await writeFile(join(cwd, "gantry.yaml"), "data: real\nlisten: 127.0.0.1:0\n");
  const json = async (line: string, env = {}) => JSON.parse((await runGantry(line.split(" "), { cwd, env })).stdout);
  expect(await json("backup --config gantry.yaml --to copy --json")).toMatchObject({
    from: expect.stringMatching(/real$/),
  });
  const env = { GANTRY_CONFIG: "gantry.yaml" };
  expect(await json("verify --json", env)).toMatchObject({ data: expect.stringMatching(/real$/) });
  expect(await json("repair --json", env)).toMatchObject({ found: { data: expect.stringMatching(/real$/) } });
});
