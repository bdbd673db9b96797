import { expect, it, onTestFinished } from "vitest";
import { check } from "../../support/checker.js";
import { runGantry, ServeProcess, workerPids } from "../../support/gantry-process.js";
import { ATOMIC_WORKLOADS } from "./atomic-workloads.js";
import { Load } from "./load.js";
import { PATIENCE_MS, Recording } from "./recording.js";

it("keeps atomic steps whole across workers that are killed", { timeout: 400_000 }, async () => {
  const server = await ServeProcess.start({ args: ["--cores", "2"] });
  const recording = new Recording(server.address);
  onTestFinished(async () => {
    await recording.client.close({ timeoutMs: 0 });
    await server.dispose();
  });
  const workloads = await Promise.all(ATOMIC_WORKLOADS.map((start) => start(recording)));
  const load = new Load(workloads, 5);
  const progress = async () => {
    const before = [...load.finished];
    const slowest = () => Math.min(...load.finished.map((count, index) => count - before[index]!));
    await Promise.race([load.lanes, expect.poll(slowest, { timeout: PATIENCE_MS }).toBeGreaterThanOrEqual(30)]);
  };
  await progress();
  for (const pid of workerPids(server.process.stderr)) {
    process.kill(pid, "SIGKILL");
    await expect.poll(() => workerPids(server.process.stderr), { timeout: PATIENCE_MS }).not.toContain(pid);
    await progress();
  }
  await load.stop();
  for (const workload of workloads) await workload.finish?.();
  await recording.drain();

  expect(check(recording.history)).toEqual([]);
  for (const workload of workloads) await workload.verify();
  expect(recording.errors).toEqual([]);
  await server.stop();
  expect(await runGantry(["verify", "--data", server.data])).toMatchObject({ code: 0 });
});
