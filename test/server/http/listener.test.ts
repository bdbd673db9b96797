import { rm } from "node:fs/promises";
import { afterEach, expect, it } from "vitest";
import { startServer } from "../../../src/server/server.js";
import { HttpFront } from "../../../src/server/http/http-front.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { Listener } from "../../../src/common/rpc/server/listener.js";
import { freePort, makeTemporaryDirectory, spawnGantry } from "../../support/gantry-process.js";

const cleanups: (() => unknown)[] = [];
afterEach(async () => {
  for (const cleanup of cleanups.splice(0).reverse()) await cleanup();
});

async function open(http: string, listen?: string, logger = silentLogger) {
  const front = (await HttpFront.open({ http, listen }, logger, {
    access: { enforced: false },
    allowPlaintext: false,
    checkListener: () => undefined,
  }))!;
  cleanups.push(() => front.close());
  return front;
}

const statusOf = async (url: string) => (await fetch(url)).status;

it("opens no port for startServer unless asked", async () => {
  const [plain, asked] = [await startServer(), await startServer({ http: "127.0.0.1:0" })];
  cleanups.push(plain.close, asked.close);
  expect(plain.url).toBeUndefined();
  expect(await statusOf(`${asked.url}/readyz`)).toBe(200);
  await asked.close();
  await expect(fetch(`${asked.url}/healthz`)).rejects.toThrow();
});

it("takes the port after the gRPC one, and a free one with a warning if that is taken", async () => {
  const port = await freePort();
  const warnings: unknown[] = [];
  const logger = { ...silentLogger, warn: (fields: unknown) => void warnings.push(fields) };
  expect((await open("auto", `127.0.0.1:${port - 1}`, logger)).url).toBe(`http://127.0.0.1:${port}`);
  expect(warnings).toEqual([]);
  const second = await open("auto", `127.0.0.1:${port - 1}`, logger);
  expect(warnings).toEqual([{ wanted: `127.0.0.1:${port}`, http: new URL(second.url).host }]);
  expect(await statusOf(`${second.url}/healthz`)).toBe(200);
});

it("refuses to start when the port that was asked for is taken", async () => {
  const taken = await Listener.bind("127.0.0.1:0");
  cleanups.push(() => taken.close());
  await expect(startServer({ http: taken.address })).rejects.toThrow(/the port is in use.*--http/);
});

it("is alive from the start, and ready only while it serves", async () => {
  const front = await open("127.0.0.1:0");
  const probes = () => Promise.all(["/healthz", "/readyz"].map((path) => statusOf(front.url + path)));
  expect(await probes()).toEqual([200, 503]);
  const health = { serving: true };
  front.serve({ services: [], metrics: async () => "up 1\n" }, health);
  expect(await probes()).toEqual([200, 200]);
  expect(await (await fetch(`${front.url}/metrics`)).text()).toBe("up 1\n");
  health.serving = false;
  expect(await probes()).toEqual([200, 503]);
});

it.each([
  { flags: [], hasConsole: true },
  { flags: ["--http", "OFF"], hasConsole: false },
])("prints the console's URL with $flags: $hasConsole", async ({ flags, hasConsole }) => {
  const data = await makeTemporaryDirectory();
  const server = spawnGantry(["serve", "--data", data, "--listen", "127.0.0.1:0", ...flags]);
  cleanups.push(() => server.end("SIGKILL").then(() => rm(data, { recursive: true })));
  await server.waitFor("stdout", /Try it/);
  const url = /^Console: (\S+)$/m.exec(server.stdout)?.[1];
  expect(url && (await statusOf(`${url}/readyz`))).toBe(hasConsole ? 200 : undefined);
  expect((await server.end("SIGTERM")).code).toBe(0);
});
