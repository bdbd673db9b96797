// Some tests need a program that npm does not install. Without it they are skipped, which `.ci/run` counts as a failure.
import { accessSync, constants } from "node:fs";
import { delimiter, join } from "node:path";
import { describe } from "vitest";

/** The full path of a program on the PATH, or in the folders where Debian puts servers. */
export function findProgram(name) {
  return [...(process.env.PATH ?? "").split(delimiter), "/usr/sbin", "/sbin"]
    .map((folder) => join(folder, name))
    .find((path) => {
      try {
        accessSync(path, constants.X_OK);
        return true;
      } catch {
        return false;
      }
    });
}

/** `describe`, for tests that need programs. The need "root" stands for the right to mount and to make namespaces. */
export function describeWith(needs, title, body) {
  const missing = needs.filter((need) => (need === "root" ? process.getuid?.() !== 0 : !findProgram(need)));
  if (missing.length === 0) return describe(title, body);
  process.stderr.write(`Left out, for want of ${missing.join(" and ")}: ${title}\n`);
  return describe.skip(title, body);
}
