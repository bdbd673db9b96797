import { expect, it } from "vitest";
// @ts-expect-error The scripts are plain JavaScript, so that they run before anything is installed.
import { findProblems } from "../../scripts/check-imports.js";

it.each([
  ["src/shard/a.ts", 'import { a } from "../storage/a.js";', undefined],
  ["src/cli/commands/a.ts", 'import type { A } from "../../client/index.js";', undefined],
  ["src/storage/a.ts", 'import type { A } from "../shard/a.js";', "storage may not import shard"],
  ["src/model/a.ts", 'await import("../app/server.js");', "model may not import app"],
  ["src/http/a.ts", 'export * from "../grpc/a.js";', "http may not import grpc"],
  ["src/client/a.ts", 'import "../storage/a.js";', "client imports only"],
  ["src/cli/a.ts", 'import "../client/producer.js";', "only the public SDK"],
  ["src/messaging/a.ts", 'import "node:fs";', "does no I/O"],
  ["src/messaging/a.ts", "const now = Date.now();", "is pure"],
  ["src/new/a.ts", "", "no place"],
])("judges %s with %s", (file, text, problem) => {
  expect(findProblems(file, text)).toEqual(problem ? [expect.stringContaining(problem)] : []);
});
