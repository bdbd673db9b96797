import { readFileSync } from "node:fs";
import { join } from "node:path";
import typescript from "typescript";
import { expect, it } from "vitest";
import { PROJECT_ROOT } from "../support/gantry-process.js";

it("compiles the manual's snippets against the built package", () => {
  const manual = readFileSync(join(PROJECT_ROOT, "docs/sdk.md"), "utf8");
  const snippets = [...manual.matchAll(/```ts\n(.*?)```/gs)].map((match) => match[1]);
  const path = join(PROJECT_ROOT, "docs/snippets.ts");
  const options = {
    strict: true,
    skipLibCheck: true,
    module: typescript.ModuleKind.NodeNext,
    target: typescript.ScriptTarget.ES2023,
    lib: ["lib.es2023.d.ts"],
    types: ["node"],
  };
  const host = typescript.createCompilerHost(options);
  host.readFile = (file) => (file === path ? snippets.join("\n") : typescript.sys.readFile(file));
  const problems = typescript.getPreEmitDiagnostics(typescript.createProgram([path], options, host));
  expect(snippets.length).toBeGreaterThan(0);
  expect(problems.map(({ messageText }) => typescript.flattenDiagnosticMessageText(messageText, "\n"))).toEqual([]);
});
