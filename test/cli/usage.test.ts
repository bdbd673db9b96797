import { readdir, readFile, rm } from "node:fs/promises";
import { join } from "node:path";
import type { Command } from "commander";
import { expect, it, onTestFinished } from "vitest";
import { createProgram } from "../../src/cli/program.js";
import { gantryLines, leaves, parseLine } from "../support/command-lines.js";
import { freePort, makeTemporaryDirectory, runGantry } from "../support/gantry-process.js";

const nowhere = `127.0.0.1:${await freePort()}`;
const run = (command: string) => runGantry(command.split(" "), { env: { GANTRY_SERVER: nowhere } });

function examplesOf(command: Command) {
  let help = "";
  command.configureOutput({ writeOut: (text) => (help += text) }).outputHelp();
  return help.split("Examples:")[1] ?? "";
}

it("gives every command examples, and parses each example in the help", async () => {
  const examples = leaves(createProgram()).map(examplesOf);
  expect(examples).not.toContain("");
  for (const example of examples) {
    const lines = gantryLines(example);
    expect(lines, example).not.toEqual([]);
    for (const line of lines) await expect(parseLine(line), line).resolves.toBeUndefined();
  }
});

it("takes an empty variable for an unset one where that can do no harm", async () => {
  const env = { GANTRY_SERVER: nowhere, GANTRY_DIRECT: "", GANTRY_TOKEN: "" };
  expect((await runGantry(["topic", "update", "t"], { env })).stderr).toMatch(/Name a setting/);
});

it.each(["GANTRY_SERVER", "GANTRY_TLS", "GANTRY_TLS_CA", "GANTRY_TLS_CERT"])(
  "refuses an empty %s",
  async (variable) => {
    expect(await runGantry(["topic", "list"], { env: { GANTRY_SERVER: nowhere, [variable]: "" } })).toMatchObject({
      code: 2,
      stderr: expect.stringMatching(new RegExp(`${variable}.* is empty`)),
    });
  },
);

it("prints help and its version", async () => {
  expect(await run("--help")).toMatchObject({ code: 0, stdout: expect.stringContaining("dead-letter") });
  expect(await run("--version")).toMatchObject({ code: 0, stdout: expect.stringMatching(/^\d+\.\d+\.\d+\n$/) });
});

it.each([
  ["topic", /Usage: gantry topic/],
  ["topci list", /Did you mean topic/],
  ["send t a --dely 1s", /Did you mean --delay/],
  ["send t a --delay 30", /--delay "30" has no unit/],
  ["send t a --ttl 0", /--ttl "0" is too small. Give at least 1ms/],
  ["send t a --deliver-at 9000-01-01T00:00Z", /--deliver-at is too far ahead/],
  ["send t caf\ufffd", /--format raw/],
  ["send t a --file b", /not both/],
  ["send t a -H \x1b[2J", /"\\u001b\[2J" is not a property/],
  ["consume t --from 12", /needs --queue/],
  ["consume t --group g --queue 1", /group seek/],
  ["find t --id a --order-key b", /exactly one/],
  ["dead-letter purge g --yes --order-key ", /is empty/],
  ["dead-letter purge g --yes", /Choose the messages.*--all/],
  ["group skip g --yes", /Choose the messages.*--all/],
  ["consume t --group g --tags ", /is empty/],
  ["group create g --topic t --filter ", /is empty/],
  ["send t a --tag ", /is empty/],
  ["topic update t", /Name a setting/],
  ["topic list --server localhost", /HOST:PORT/],
  ["--tls-ca a cluster local", /does not take --tls-ca. See: gantry cluster local --help/],
  ["serve --segment-size 16M", /--segment-size: "16M" is ambiguous/],
])("exits with 2 for %j", async (command, message) => {
  expect(await run(command)).toMatchObject({ code: 2, stdout: "", stderr: expect.stringMatching(message) });
});

// Each waits a second for the server.
it.concurrent.each(["topic list", "send t a", "consume t", "consume t -g g"])(
  "says in one line that %j finds no server",
  async (command) => {
    const { code, stderr } = await runGantry(["--server", nowhere, ...command.split(" ")]);
    expect(code).toBe(1);
    expect(stderr).toMatch(new RegExp(`^error: [^\\n]*${nowhere}[^\\n]*gantry serve[^\\n]*\\n$`));
  },
);

it("loads neither the SDK nor grpc-js before a command needs it", async () => {
  const folder = await makeTemporaryDirectory();
  onTestFinished(() => rm(folder, { recursive: true }));
  await runGantry(["--help"], { env: { NODE_V8_COVERAGE: folder } });
  const { result } = JSON.parse(await readFile(join(folder, (await readdir(folder))[0]!), "utf8"));
  const files: string[] = result.map(({ url }: { url: string }) => url);
  // The bundle names each of its modules in a comment.
  const parts = await Promise.all(
    files.filter((url) => url.includes("/cli/")).map((url) => readFile(new URL(url), "utf8")),
  );
  const loaded = [...files, ...parts.flatMap((text) => text.match(/^\/\/ src\/\S+$/gm) ?? [])];
  expect(loaded.some((url) => url.endsWith("/cli/program.js"))).toBe(true);
  expect(loaded.filter((url) => /\bsrc\/client\/|\/grpc-js\//.test(url))).toEqual([]);
});
