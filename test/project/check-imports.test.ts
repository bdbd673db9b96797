import { expect, it } from "vitest";
// @ts-expect-error The scripts are plain JavaScript, so that they run before anything is installed.
import { findCycles, findProblems } from "../../scripts/check-imports.js";

it.each([
  ["src/engine/shard/a.ts", 'import { a } from "../log/a.js";', undefined],
  ["src/cli/commands/a.ts", 'import type { A } from "../../client/index.js";', undefined],
  ["src/engine/log/a.ts", 'import type { A } from "../shard/a.js";', "engine/log imports only"],
  ["src/engine/shard/a.ts", 'import "../../common/rpc/codec.js";', "engine/shard imports only"],
  ["src/common/model/a.ts", 'await import("../../server/server.js");', "common/model imports only"],
  ["src/server/api/a.ts", 'export * from "../grpc/a.js";', "server/api imports only"],
  ["src/client/a.ts", 'import "../engine/log/a.js";', "client imports only"],
  ["src/cli/a.ts", 'import "../client/producer/producer.js";', "cli imports only"],
  ["src/engine/state/a.ts", 'import "node:fs";', "does no I/O"],
  ["src/engine/state/a.ts", "const now = Date.now();", "is pure"],
  ["src/new/a.ts", "", "no place"],
])("judges %s with %s", (file, text, problem) => {
  expect(findProblems(file, text)).toEqual(problem ? [expect.stringContaining(problem)] : []);
});

it("finds a cycle between files, also through an import of types", () => {
  const texts = new Map([
    ["src/a.ts", 'import "./x/b.js"; import "./c.js";'],
    ["src/x/b.ts", 'import "../c.js";'],
    ["src/c.ts", ""],
  ]);
  expect(findCycles(texts)).toEqual([]);
  texts.set("src/c.ts", 'import type { A } from "./a.js";');
  expect(findCycles(texts)).toEqual(["Import cycle: src/a.ts → src/x/b.ts → src/c.ts → src/a.ts"]);
});
