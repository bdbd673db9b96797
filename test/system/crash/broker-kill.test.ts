import { cp, rm } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, it, onTestFinished } from "vitest";
import { check } from "../../support/checker.js";
import { makeTemporaryDirectory, runGantry, ServeProcess } from "../../support/gantry-process.js";
import { ATOMIC_WORKLOADS } from "./atomic-workloads.js";
import { Load } from "./load.js";
import { bodyOf, PATIENCE_MS, Recording, seededRandom } from "./recording.js";
import { isImpatient, type Workload, WORKLOADS } from "./workloads.js";

const TEST_TIMEOUT_MS = 400_000;
/** Bounds the load, and with it the history, on a fast machine. */
const LANE_PAUSE_MS = 10;
/** With this many steps of each workload, every case in it has come up. */
const STEPS_MIN = 60;

async function start() {
  const server = await ServeProcess.start({ args: ["--segment-size", "1MiB"] });
  const recording = new Recording(server.address);
  onTestFinished(async () => {
    await recording.client.close({ timeoutMs: 1000 });
    await server.dispose();
  });
  return { server, recording };
}

/** Resolves once every workload has finished this many more steps. */
async function progress({ finished, lanes }: Load, steps: number): Promise<void> {
  const before = [...finished];
  const slowest = () => Math.min(...finished.map((count, index) => count - before[index]!));
  await Promise.race([lanes, expect.poll(slowest, { timeout: PATIENCE_MS }).toBeGreaterThanOrEqual(steps)]);
}

it.each([
  { faults: "no fault", kills: 0 },
  { faults: "many kills", kills: Number(process.env.CRASH_KILLS ?? 16) },
])("keeps its promises under a mixed load with $faults", { timeout: TEST_TIMEOUT_MS }, async ({ kills }) => {
  const random = seededRandom(Number(process.env.CRASH_SEED ?? 1));
  const { server, recording } = await start();
  const workloads: Workload[] = [];
  for (const startWorkload of [...WORKLOADS, ...ATOMIC_WORKLOADS]) workloads.push(await startWorkload(recording));

  const load = new Load(workloads, LANE_PAUSE_MS);
  for (let kill = 1; kill <= kills; kill++) {
    await progress(load, 15);
    // Every fifth life is long enough for the broker's background work to be under way.
    await sleep(kill % 5 === 0 ? 2000 + random(1000) : random(600));
    await server.kill();
    if (kill % 4 === 0) await killWhileStarting(server, random);
    await server.restart();
  }
  await progress(load, STEPS_MIN);
  await load.stop();
  for (const workload of workloads) await workload.finish?.();
  await recording.drain();

  expect(check(recording.history)).toEqual([]);
  for (const workload of workloads) await workload.verify();
  // The SDK rides through everything but these.
  const unexpected = recording.errors.filter(({ kind, value, code }) => {
    if (kind === "send") return !(isImpatient(value) && ["TIMEOUT", "UNAVAILABLE"].includes(code));
    if (kind === "ack") return !(kills > 0 && code === "LEASE_LOST");
    return !(kind === "commit" && code === "TRANSACTION_CONFLICT");
  });
  expect(unexpected).toEqual([]);

  // What was served from memory must also come back from the disk alone.
  await server.restart();
  await recording.readBack();
  expect(check(recording.history)).toEqual([]);

  await recording.client.close();
  expect(await server.stop()).toMatchObject({ code: 0 });
  const verified = await runGantry(["verify", "--data", server.data]);
  expect(verified.code, verified.stdout + verified.stderr).toBe(0);
});

/** Recovery runs at the end of a start, so the kill is aimed at the second half of the time that one takes. */
async function killWhileStarting(server: ServeProcess, random: (below: number) => number): Promise<void> {
  const startedMs = performance.now();
  await server.restart();
  const startMs = performance.now() - startedMs;
  await server.kill();
  const starting = server.restart().catch(() => undefined);
  await sleep(startMs / 2 + random(startMs / 2));
  expect(await server.kill()).toMatchObject({ signal: "SIGKILL" });
  await starting;
}

it("is caught by the checker when its disk forgets acknowledged messages", async () => {
  const { server, recording } = await start();
  const backup = await makeTemporaryDirectory();
  onTestFinished(() => rm(backup, { recursive: true, force: true }));
  const topic = "orders";
  await recording.createTopic({ name: topic, queues: 1 });
  const send = (value: string) =>
    recording.settle(
      recording.history.send({ topic, value }),
      recording.client.producer().send(topic, { body: bodyOf(value) }),
    );

  await send("kept");
  await server.stop();
  await cp(server.data, backup, { recursive: true });
  await server.restart();
  await send("forgotten");
  await server.stop();
  await rm(server.data, { recursive: true });
  await cp(backup, server.data, { recursive: true });
  await server.restart();
  await send("later");
  await recording.drain();

  expect(check(recording.history)).toEqual([
    { rule: "offset-reused", detail: expect.stringContaining("forgotten and later") },
    { rule: "lost", detail: expect.stringContaining("forgotten") },
  ]);
});
