// `gantry send` and `gantry consume`, through pipes. The clock starts when the command has started to move messages.
import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { once } from "node:events";
import { GANTRY_COMMAND } from "../../broker.js";
import { fail } from "../../peers/node/ledger.js";
import { address, caFile, serve, token, type Work } from "./jobs.js";

/** More than a pipe holds, so that writing it waits for the command. */
const BLANK_LINES = `${" ".repeat(1023)}\n`.repeat(512);
const env = { ...process.env, GANTRY_SERVER: address, ...(caFile && { GANTRY_TLS_CA: caFile, GANTRY_TOKEN: token }) };

async function run(args: string[], use: (child: ChildProcessWithoutNullStreams) => Promise<void>): Promise<void> {
  const child = spawn(process.execPath, [GANTRY_COMMAND, ...args], { env });
  let stderr = "";
  child.stderr.on("data", (chunk: Buffer) => (stderr += chunk.toString()));
  const [[code]] = await Promise.all([once(child, "close"), use(child)]);
  if (code !== 0 && !child.killed) fail(stderr);
}

/** The output is each body and a line end. */
function print(work: Work, args: string[]): Promise<void> {
  const { bodyBytes, count, ms } = work.job;
  return run(["consume", ...args, "--count", String(count)], async (child) => {
    let bytes = 0;
    for await (const chunk of child.stdout as AsyncIterable<Buffer>) {
      if (bytes === 0) work.restartClock();
      bytes += chunk.length;
      if (work.seconds * 1000 > ms && !child.killed) child.kill("SIGINT");
    }
    work.done = Math.floor(bytes / (bodyBytes + 1));
  });
}

await serve({
  send: (work, { topic, field }) =>
    run(["send", topic, "--format", field === "none" ? "lines" : "jsonl"], async ({ stdin }) => {
      const write = (text: string): Promise<unknown> => new Promise((resolve) => stdin.write(text, resolve));
      const body = work.body.toString("base64").slice(0, work.body.length);
      const lineOf = (number: number): string =>
        field === "none" ? body : `{"body":"${body}",${JSON.stringify(work.fieldsOf(number)).slice(1)}`;
      await write(BLANK_LINES);
      work.restartClock();
      await work.repeat((numbers) => write(`${numbers.map(lineOf).join("\n")}\n`));
      stdin.end();
    }),
  consume: (work, { topic, group }) => print(work, [topic, "--group", group]),
  read: (work, { topic }) => print(work, [topic]),
});
