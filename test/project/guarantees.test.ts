import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { PROJECT_ROOT } from "../support/gantry-process.js";

it("the page of guarantees names only test files that exist", () => {
  const page = readFileSync(join(PROJECT_ROOT, "docs/guarantees.md"), "utf8");
  const tests = [...page.matchAll(/`([\w-]+\/[\w/-]+)`/g)].map(([, name]) => `test/${name}.test.ts`);
  const others = page.match(/test\/[\w/-]+\.ts/g) ?? [];
  expect(tests).not.toEqual([]);
  expect([...tests, ...others].filter((path) => !existsSync(join(PROJECT_ROOT, path)))).toEqual([]);
});
