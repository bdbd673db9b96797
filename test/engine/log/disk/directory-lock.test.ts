import { spawn } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { afterEach, beforeEach, describe, expect, it, onTestFinished, vi } from "vitest";
import { isDirectoryLocked, lockDirectory } from "../../../../src/engine/log/disk/directory-lock.js";
import { range, realPlace } from "../harness.js";

async function startHolder(directory: string) {
  const script = fileURLToPath(new URL("lock-holder.ts", import.meta.url));
  const child = spawn(process.execPath, ["--import", "tsx", script, directory], { stdio: ["pipe", "pipe", "inherit"] });
  onTestFinished(() => void child.kill("SIGKILL"));
  const [output] = await once(child.stdout, "data");
  return { child, outcome: String(output).trim() };
}

describe.each([
  { means: "flock", path: process.env.PATH },
  { means: "a socket, where there is no flock", path: "/nowhere" },
])("a lock by $means", ({ path }) => {
  beforeEach(() => void vi.stubEnv("PATH", path));
  afterEach(() => void vi.unstubAllEnvs());

  it("keeps out a rival while its process lives, even frozen, and is freed by a kill", async () => {
    const directory = join(realPlace().directory, "long".repeat(30));
    fs.mkdirSync(directory);
    expect([await isDirectoryLocked(directory), fs.readdirSync(directory)]).toEqual([false, []]);
    const { child, outcome } = await startHolder(directory);
    expect(outcome).toBe("locked");
    child.kill("SIGSTOP");
    expect(await isDirectoryLocked(directory)).toBe(true);
    await expect(lockDirectory(directory)).rejects.toMatchObject({
      code: "DIRECTORY_LOCKED",
      hint: expect.stringContaining("--data"),
    });

    child.kill("SIGKILL");
    await once(child, "exit");
    const names = fs.readdirSync(directory);
    expect([await isDirectoryLocked(directory), fs.readdirSync(directory)]).toEqual([false, names]);
    const lock = await lockDirectory(directory);
    await lock.release();
    await lock.release();
    expect([await isDirectoryLocked(directory), fs.readdirSync(directory)]).toEqual([false, ["lock"]]);
  }, 30_000);

  it("never goes to two that start together", async () => {
    const { directory } = realPlace();
    const outcomes = await Promise.allSettled(range(4).map(() => lockDirectory(directory)));
    const won = outcomes.filter((outcome) => outcome.status === "fulfilled");
    expect(won.length).toBeLessThanOrEqual(1);
    for (const outcome of outcomes)
      if (outcome.status === "rejected") expect(outcome.reason.code).toBe("DIRECTORY_LOCKED");
    await won[0]?.value.release();
    await (await lockDirectory(directory)).release();
  });
});

it("keeps a process without flock out of a directory that was locked with it, until that is released", async () => {
  const { directory } = realPlace();
  const lock = await lockDirectory(directory);
  vi.stubEnv("PATH", "/nowhere");
  onTestFinished(() => void vi.unstubAllEnvs());
  for (const use of [lockDirectory, isDirectoryLocked])
    await expect(use(directory)).rejects.toMatchObject({
      code: "DIRECTORY_LOCKED",
      hint: expect.stringMatching(/flock/),
    });
  await lock.release();
  await (await lockDirectory(directory)).release();
  expect(fs.readdirSync(directory)).toEqual(["lock"]);
});

it("refuses a data directory on Windows", async () => {
  const { directory } = realPlace();
  const platform = vi.spyOn(process, "platform", "get").mockReturnValue("win32");
  onTestFinished(() => platform.mockRestore());
  await expect(lockDirectory(directory)).rejects.toThrow(/on Windows.*WSL/);
});

it("says why a directory cannot be locked", async () => {
  await expect(lockDirectory(join(realPlace().directory, "absent"))).rejects.toMatchObject({
    code: "DIRECTORY_UNUSABLE",
  });
});
