// The tarball in a user's project, loaded in each way that Node projects load packages.
import { cpSync, existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { afterAll, beforeAll, describe, expect, it } from "vitest";
import { readPage } from "../../project/docs/pages.js";
import { makeTemporaryDirectory, PROJECT_ROOT, ServeProcess } from "../../support/gantry-process.js";
import { shell, tool } from "./shell.js";

const INSTALL = "npm install --prefer-offline --no-audit --no-fund";
/** TypeScript 5 is the last with the `node10` resolution that `--module commonjs` implies. */
const PACKAGES = "jest@30 webpack@5 typescript@5 @types/node@20 @opentelemetry/api@1 zod@4";
const MAIN = "useEverything().then(console.log);";

/** A runner's test files: with real timers, and with fakes that come on before the package is loaded, or after. */
function testFiles(name: string, fakes: string, load: string) {
  const file = (before: string, after: string) => `test("uses everything", async () => {
    ${before}; const { useEverything } = ${load}; ${after};
    expect(await useEverything()).toBe("intact");
    ${before || after ? `expect(${fakes}.getTimerCount()).toBe(0);` : ""}
  }, 120_000);`;
  return {
    [`real.${name}`]: file("", ""),
    [`before.${name}`]: file(`${fakes}.useFakeTimers({ now: new Date("2040-01-01") })`, ""),
    [`after.${name}`]: file("", `${fakes}.useFakeTimers({ now: 0 })`),
  };
}

const FILES = {
  "package.json": '{ "private": true }',
  "main.cjs": `const { useEverything } = require("./features.cjs"); ${MAIN}`,
  "main.mjs": `import { useEverything } from "./features.mjs"; ${MAIN}`,
  "both.mjs": `import * as imported from "gantrymq"; import required from "./required.cjs";
    console.log(Object.keys(required).every((name) => imported[name] === required[name]));`,
  "required.cjs": 'module.exports = require("gantrymq");',
  ...testFiles("jest.test.js", "jest", 'require("./features.cjs")'),
  ...testFiles("vitest.test.mjs", "vi", 'await import("./features.mjs")'),
  "webpack.cjs": `require("webpack")(
    { entry: "./main.mjs", target: "node", mode: "none", output: { path: process.argv[2] } },
    (error, stats) => console.log(error ?? stats.toString("errors-warnings")));`,
};

let scratch: string;
let project: string;

beforeAll(async () => {
  scratch = await makeTemporaryDirectory();
  project = join(scratch, "project");
  mkdirSync(project);
  for (const [name, text] of Object.entries(FILES)) writeFileSync(join(project, name), text);
  for (const extension of ["ts", "cts", "mts"])
    cpSync(join(import.meta.dirname, "project/features.ts"), join(project, `features.${extension}`));
  await shell(
    `npm pack --pack-destination "${scratch}"; mv "${scratch}"/*.tgz "${scratch}/gantrymq.tgz"`,
    PROJECT_ROOT,
  );
  await shell(`${INSTALL} ../gantrymq.tgz ${PACKAGES}`, project);
  await shell("npx tsc --strict --module node16 --skipLibCheck --target es2022 features.cts features.mts", project);
});

afterAll(() => rmSync(scratch, { recursive: true, force: true }));

describe.concurrent("the installed package", () => {
  it.each(["main.cjs", "main.mjs"])("runs from %s", async (file) => {
    expect(await shell(`node ${file}`, project)).toBe("intact\n");
  });

  it("is the same module to import and require", async () => {
    expect(await shell("node both.mjs", project)).toBe("true\n");
  });

  it.each([
    "commonjs features.ts",
    "node20 features.cts features.mts",
    "nodenext features.cts features.mts",
    "es2022 --moduleResolution bundler features.ts",
    "preserve features.ts",
  ])("compiles with --module %s", async (settings) => {
    await shell(`npx tsc --strict --skipLibCheck --noEmit --target es2022 --module ${settings}`, project);
  });

  it("runs in Jest, also with fake timers", async () => {
    expect(await shell("npx jest --runInBand jest.test.js 2>&1", project)).toContain("3 passed");
  });

  it("runs in Vitest, also with fake timers", async () => {
    expect(await shell(`"${tool("vitest")}" run --globals vitest.test.mjs`, project)).toContain("3 passed");
  });

  // Each bundle runs in a folder from which no node_modules can be found.
  it.each([
    ["esm", "mjs"],
    ["cjs", "cjs"],
  ])("is bundled by esbuild as %s", async (format, extension) => {
    const output = `--format=${format} --outfile=../main.${extension}`;
    await shell(`"${tool("esbuild")}" main.mjs --bundle --minify --platform=node ${output}`, project);
    expect(await shell(`node main.${extension}`, scratch)).toBe("intact\n");
  });

  it("is bundled by webpack", async () => {
    expect((await shell(`node webpack.cjs "${scratch}"`, project)).trim()).toBe("webpack compiled successfully");
    expect(await shell("node main.js", scratch)).toBe("intact\n");
  });

  it("has the files that its pages link to", () => {
    const folder = join(project, "node_modules/gantrymq");
    const pages = readdirSync(folder, { recursive: true, encoding: "utf8" }).filter((path) =>
      /^(docs\/)?[\w-]+\.md$/.test(path),
    );
    const links = pages.flatMap((page) =>
      [...readFileSync(join(folder, page), "utf8").matchAll(/\]\((?!https?:)([^)#\s]+)/g)].map(([, link]) =>
        join(dirname(page), link!),
      ),
    );
    expect(links.length).toBeGreaterThan(100);
    expect(links.filter((link) => !existsSync(join(folder, link)))).toEqual([]);
  });

  it("follows the recipe for TypeScript from buf, in an empty project", async ({ onTestFinished }) => {
    const page = readPage("docs/typescript.md");
    const [install, run] = page.blocks("sh");
    const empty = join(scratch, "empty");
    const server = await ServeProcess.start();
    onTestFinished(() => server.dispose());
    mkdirSync(empty);
    await shell(install.replace(/\S+\.tgz/, "../gantrymq.tgz"), empty, { npm_config_prefer_offline: "true" });
    writeFileSync(join(empty, "buf.gen.yaml"), page.blocks("yaml")[0]);
    writeFileSync(join(empty, "main.ts"), page.blocks("typescript")[0].replace("127.0.0.1:7440", server.address));
    expect(await shell(run, empty)).toBe("hello\n");
  });

  it("takes descriptors from another copy of protobuf-es, with their types", async ({ onTestFinished }) => {
    const other = join(project, "other");
    const server = await ServeProcess.start();
    onTestFinished(() => server.dispose());
    const page = readPage("docs/typescript.md");
    mkdirSync(other);
    writeFileSync(join(other, "package.json"), '{ "type": "module" }');
    writeFileSync(join(other, "buf.gen.yaml"), page.blocks("yaml")[0].replaceAll("node_modules", "../node_modules"));
    const typed = "// @ts-expect-error A topic is a string.\nvoid (() => producer.send({ topic: 7 }));";
    writeFileSync(
      join(other, "main.ts"),
      page.blocks("typescript")[0].replace("127.0.0.1:7440", server.address) + typed,
    );
    await shell(`${INSTALL} @bufbuild/protobuf@2.2.5 @bufbuild/protoc-gen-es@2.2.5`, other);
    await shell(`PATH="$PWD/node_modules/.bin:$PATH" "${tool("buf")}" generate`, other);
    await shell("../node_modules/.bin/tsc --strict --skipLibCheck --module nodenext main.ts", other);
    expect(await shell("node main.js", other)).toBe("hello\n");
  });
});
