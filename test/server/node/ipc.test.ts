import { spawn } from "node:child_process";
import { once } from "node:events";
import { expect, it, onTestFinished, vi } from "vitest";
import { silentLogger } from "../../../src/common/util/logger.js";
import { Ipc } from "../../../src/server/node/cores/ipc.js";

const MIB = 1024 * 1024;
const ANSWER = `process.on("message", ({ number, parameters }) => process.send({ answers: number, result: parameters[0].length }))`;

it("carries any amount to a process that reads, and gives up on one that stops reading", async () => {
  const child = spawn(process.execPath, ["-e", ANSWER], {
    serialization: "advanced",
    stdio: ["ignore", "ignore", "inherit", "ipc"],
  });
  onTestFinished(() => void child.kill("SIGKILL"));
  const overflowed = vi.fn(() => void child.kill("SIGKILL"));
  const ipc = new Ipc<{ measure(bytes: Buffer): number }>(child, overflowed, 4 * MIB);
  ipc.serve({}, () => silentLogger);
  for (const size of [MIB, 5 * MIB, MIB, 3 * MIB]) expect(await ipc.ask("measure", Buffer.alloc(size))).toBe(size);
  expect(overflowed).not.toHaveBeenCalled();

  child.kill("SIGSTOP");
  const [exited, send] = [once(child, "exit"), vi.spyOn(child, "send")];
  const answers = await Promise.allSettled(Array.from({ length: 10 }, () => ipc.ask("measure", Buffer.alloc(MIB))));
  expect(answers).toMatchObject(Array(10).fill({ reason: { code: "UNAVAILABLE" } }));
  expect([send.mock.calls.length, overflowed.mock.calls.length]).toEqual([4, 1]);
  await exited;
});
