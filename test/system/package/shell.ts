import { join } from "node:path";
import { expect } from "vitest";
import { PROJECT_ROOT, RunningProcess } from "../../support/gantry-process.js";

export const tool = (name: string) => join(PROJECT_ROOT, "node_modules/.bin", name);

/** Without what `npm run` adds to the environment, as in a user's own shell. */
export const userEnvironment = {
  ...Object.fromEntries(
    Object.keys(process.env)
      .filter((name) => /^npm_(package|lifecycle|config_local_prefix)/.test(name))
      .map((name) => [name, ""]),
  ),
  PATH: process.env
    .PATH!.split(":")
    .filter((folder) => !folder.includes("node_modules/.bin"))
    .join(":"),
};

export async function shell(command: string, cwd: string, env: Record<string, string> = {}) {
  const result = await new RunningProcess("sh", ["-ec", command], {
    cwd,
    env: { ...userEnvironment, ...env },
    input: "",
  }).exited;
  expect(result.code, `${command}\n${result.stdout}\n${result.stderr}`).toBe(0);
  return result.stdout;
}
