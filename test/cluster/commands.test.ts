import { rm } from "node:fs/promises";
import { join } from "node:path";
import { expect, it, onTestFinished } from "vitest";
import { loadConfig } from "../../src/server/config/config.js";
import { isDirectoryLocked } from "../../src/engine/log/disk/directory-lock.js";
import { freePort, makeTemporaryDirectory, runGantry, ServeProcess, spawnGantry } from "../support/gantry-process.js";
import { BROKERS, PATIENT, SLOW } from "./process-cluster.js";

async function scratch(): Promise<string> {
  const directory = await makeTemporaryDirectory();
  onTestFinished(() => rm(directory, { recursive: true, force: true }));
  return directory;
}

function start(...words: string[]) {
  const running = spawnGantry(words);
  onTestFinished(async () => void (await running.end("SIGTERM")));
  return running;
}

it("reads the settings of a name server and of a broker", async () => {
  const environment = { GANTRY_NAMESERVER: "n:1, m:2", GANTRY_ZONE: "rack-1", GANTRY_HOME: "/opt/gantry" };
  const flags = { name: "a", data: "/d", listen: "h:3" };
  expect(await loadConfig("broker", { flags, environment })).toMatchObject({
    ...flags,
    nameServers: ["n:1", "m:2"],
    zone: "rack-1",
    autoCreateTopics: false,
  });
  const nameServer = (replicas: string) =>
    loadConfig("nameserver", { flags: { data: "/d", replicas }, environment: {} });
  expect(await nameServer("All")).toMatchObject({
    replicas: Infinity,
    listen: "127.0.0.1:7440",
    autoCreateTopics: false,
  });
  for (const wrong of ["0", "many"]) await expect(nameServer(wrong)).rejects.toThrow(/^--replicas/);
  await expect(loadConfig("broker", { flags: {}, environment: {} })).rejects.toThrow(
    "--name is required. --data is required. --nameserver is required. --listen is required.",
  );
});

it("says that it waits for its name server, stops on a signal meanwhile, and joins a lone server", SLOW, async () => {
  const data = await scratch();
  const broker = (nameServer: string) =>
    start("broker", "--name", "a", "--data", data, "--nameserver", nameServer, "--listen", "127.0.0.1:0");
  const absent = `127.0.0.1:${await freePort()}`;
  const waiting = broker(absent);
  await waiting.waitFor("stdout", new RegExp(`waiting for its name server at ${absent}`));
  expect(await waiting.end("SIGINT")).toMatchObject({ code: 0, stdout: expect.not.stringContaining("listening") });

  const server = await ServeProcess.start();
  onTestFinished(() => server.dispose());
  expect(await server.run(["send", "t", "early"])).toMatchObject({ code: 0 });
  const joined = broker(server.address);
  const inSync = async () =>
    /^ +0 +main +\d+ +main,a +main,a +a=0B +ok$/m.test((await server.run(["cluster", "status"])).stdout);
  await expect.poll(inSync, PATIENT).toBe(true);
  expect(await server.run(["consume", "t", "--prefer-replica", "a"])).toMatchObject({ code: 0, stdout: "early\n" });

  await joined.end("SIGTERM");
  await server.stop();
  for (const directory of [data, server.data]) {
    expect(await runGantry(["verify", "--data", directory])).toMatchObject({ code: 0, stderr: "" });
  }
  const mistaken = await runGantry(["nameserver", "--data", data, "--listen", "127.0.0.1:0"]);
  expect(mistaken).toMatchObject({ code: 1, stderr: expect.stringContaining("Start it with gantry broker") });
});

it("runs a local cluster that survives a kill, and leaves no process behind however it ends", SLOW, async () => {
  const data = await scratch();
  const running = () => Promise.all(["nameserver", ...BROKERS].map((name) => isDirectoryLocked(join(data, name))));
  const local = async () => {
    const parent = start("cluster", "local", "--data", data, "--listen", "127.0.0.1:0", "--json");
    const { nameServer, brokers } = JSON.parse((await parent.waitFor("stdout", /.*\n/))[0]);
    const run = (words: string, input = "") => runGantry([...words.split(" "), "-s", nameServer.address], { input });
    return { parent, brokers, run };
  };

  const first = await local();
  const status = JSON.parse((await first.run("cluster status --json")).stdout);
  expect(status.brokers).toEqual(
    first.brokers.map(({ name, address }: never) => ({ name, address, live: true, protocol: 2 })),
  );
  expect(status.shards.map(({ inSync }: { inSync: string[] }) => inSync.sort())).toEqual([BROKERS, BROKERS, BROKERS]);
  expect(await first.run("topic create t")).toMatchObject({ code: 0 });
  process.kill(first.brokers[0].pid, "SIGKILL");
  expect(await first.run("send t", "1\n2\n3\n4\n5\n6\n7\n8\n")).toMatchObject({ code: 0 });
  await first.parent.waitFor("stderr", /"a" ended \(SIGKILL\).*\n.*gantry broker --name a/);

  const second = await runGantry(["cluster", "local", "--data", data, "--listen", "127.0.0.1:0"]);
  expect(second).toMatchObject({ code: 1, stderr: expect.stringContaining(join(data, "nameserver")) });

  first.parent.signal("SIGKILL");
  await expect.poll(running, PATIENT).toEqual([false, false, false, false]);

  const again = await local();
  expect((await again.run("consume t")).stdout.split("\n").sort().join("")).toBe("12345678");
  expect(await again.parent.end("SIGINT")).toMatchObject({ code: 0, stderr: "" });
  expect(await running()).toEqual([false, false, false, false]);
});
