import { cp, mkdir, readFile, readdir, rm, writeFile } from "node:fs/promises";
import { join, relative } from "node:path";
import { pathToFileURL } from "node:url";
import { afterAll, beforeAll, describe, expect, it, onTestFinished } from "vitest";
import { PROJECT_ROOT, RunningProcess, freePort, makeTemporaryDirectory } from "../../support/gantry-process.js";
import { shell, tool, userEnvironment } from "./shell.js";

let scratch: string;
let repository: string;
let quickStart: string[];

// A repository of the working tree, so that changes are tried before they are committed.
beforeAll(async () => {
  scratch = await makeTemporaryDirectory();
  repository = join(scratch, "repository");
  const ignored = ["node_modules", "dist", ".git", ".nodes", "gantry-data"];
  await cp(PROJECT_ROOT, repository, {
    recursive: true,
    filter: (path) => !ignored.includes(relative(PROJECT_ROOT, path)),
  });
  await shell(
    "git init -q; git add .; git -c user.name=test -c user.email=test@example.com commit -qm test",
    repository,
  );
  const readme = await readFile(join(repository, "README.md"), "utf8");
  quickStart = [...readme.split(/^## /m)[1]!.matchAll(/```\w+\n(.*?)```/gs)].map((match) => match[1]!.trim());
});

afterAll(() => rm(scratch, { recursive: true, force: true }));

it("gets from a fresh clone to a consumed message by the README's commands", async () => {
  const [start, client, program] = quickStart as [string, string, string];
  await shell(`git clone -q "${repository}" clone`, scratch);
  const cwd = join(scratch, "clone");
  const address = `127.0.0.1:${await freePort()}`;
  const env = { ...userEnvironment, GANTRY_LISTEN: address, GANTRY_SERVER: address };
  const server = new RunningProcess("sh", ["-c", `exec ${start}`], { cwd, env, group: true });
  onTestFinished(() => server.signal("SIGKILL"));
  await server.waitFor("stdout", /listening on/);

  expect(await shell(client, cwd, env)).toMatch(/^Sent .*\nhello\n$/);
  await writeFile(join(cwd, "dist/example.js"), program.replace("127.0.0.1:7440", address));
  expect(await shell("node dist/example.js", cwd)).toBe("paid\n");

  // To npm alone, as a supervisor would send it.
  server.child.kill("SIGTERM");
  expect((await server.exited).stderr).toContain("Stopped");
  expect(await readdir(join(cwd, "gantry-data"))).not.toEqual([]);
  expect(await shell("git status --porcelain", cwd)).toBe("");
});

const PROGRAM = `
import { type Message, GantryError, connect } from "gantrymq";
import { startServer } from "gantrymq/server";

const server = await startServer();
const client = connect(server.address);
await client.producer().send("orders", { body: "hello" });
for await (const message of client.read({ topic: "orders" })) console.log((message satisfies Message).text());
// @ts-expect-error A name is a string, so the types are really there.
await client.admin.describeTopic(7).catch((error: unknown) => console.log(error instanceof GantryError));
await client.close();
await server.close();
`;

describe.each(["a tarball", "a git URL"])("installed from %s", (source) => {
  let project: string;

  beforeAll(async () => {
    project = join(scratch, source.replaceAll(" ", "-"));
    await mkdir(project);
    await writeFile(join(project, "package.json"), JSON.stringify({ type: "module", private: true }));
    if (source === "a tarball") await shell(`npm pack --pack-destination "${project}"`, repository);
    const fromGit = `--allow-git=all "git+${pathToFileURL(repository).href}"`;
    const specifier = source === "a tarball" ? "./gantrymq-*.tgz" : fromGit;
    await shell(`npm install --engine-strict --prefer-offline ${specifier}`, project);
  });

  it("has a command that serves, sends and consumes", async () => {
    const gantry = join(project, "node_modules/.bin/gantry");
    const server = new RunningProcess(gantry, ["serve", "--listen", "127.0.0.1:0"], { cwd: project });
    onTestFinished(() => server.signal("SIGKILL"));
    const [, address] = await server.waitFor("stdout", /listening on ([\d.:]+)/);
    const commands = `"${gantry}" --version; "${gantry}" send orders hello; "${gantry}" consume orders`;
    expect(await shell(commands, project, { GANTRY_SERVER: address! })).toMatch(/^\d+\.\d+\.\d+\nSent .*\nhello\n$/);
    expect((await server.end("SIGTERM")).code).toBe(0);
  });

  it("has an SDK and a server that compile strictly and run", async () => {
    await writeFile(join(project, "program.ts"), PROGRAM);
    const types = `--types node --typeRoots "${join(PROJECT_ROOT, "node_modules/@types")}"`;
    await shell(`"${tool("tsc")}" --strict --module nodenext --target es2022 ${types} program.ts`, project);
    expect(await shell("node program.js", project)).toBe("hello\ntrue\n");
  });

  it("can be bundled without the optional OpenTelemetry", async () => {
    await writeFile(join(project, "source.ts"), PROGRAM);
    await shell(`"${tool("esbuild")}" source.ts --bundle --platform=node --format=esm --outfile=bundle.js`, project);
    expect(await shell("node bundle.js", project)).toBe("hello\ntrue\n");
  });

  it("has protos from which buf generates a client", async () => {
    await writeFile(
      join(project, "buf.gen.yaml"),
      JSON.stringify({
        version: "v2",
        plugins: [{ local: tool("protoc-gen-es"), out: "generated", opt: "target=ts" }],
      }),
    );
    await shell(`"${tool("buf")}" generate node_modules/gantrymq`, project);
    expect(await readFile(join(project, "generated/gantry/v1/producer_pb.ts"), "utf8")).toContain(
      "export const Producer",
    );
  });
});
