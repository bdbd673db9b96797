import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { PROJECT_ROOT } from "../support/gantry-process.js";

it.each([
  { folder: "dist/lib", packages: ["@grpc/grpc-js", "@connectrpc/connect", "hono", "protobufjs"] },
  { folder: "dist/src/console", packages: ["@bufbuild/protobuf", "@connectrpc/connect-web", "preact", "uplot"] },
])("$folder has the text of each bundled package's licence", ({ folder, packages }) => {
  const text = readFileSync(join(PROJECT_ROOT, folder, "LICENSES.txt"), "utf8");
  const sections = text.split(/^(?=\S+ \d+\.\d+\.\d+$)/m);
  expect(sections.map((section) => section.split(" ")[0])).toEqual(expect.arrayContaining(packages));
  for (const section of sections) expect(section).toMatch(/Permission is hereby granted|Redistribution/);
});
