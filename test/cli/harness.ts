import { afterAll, expect } from "vitest";
import { connect } from "../../src/client/index.js";
import { type RunOptions, GANTRY_COMMAND, RunningProcess, ServeProcess } from "../support/gantry-process.js";

export function words(command: string | string[]) {
  return typeof command === "string" ? command.split(" ") : command;
}

export function linesOf(text: string) {
  return text.split("\n").slice(0, -1);
}

export function numbered(count: number, width = 0) {
  return Array.from({ length: count }, (_, index) => String(index).padEnd(width, "."));
}

/** One real server for a test file, the command aimed at it, and the SDK to set scenes and check results. */
export async function startHarness() {
  const server = await ServeProcess.start({ args: ["--shards", "2"] });
  const client = connect(server.address);
  const producer = client.producer();
  afterAll(async () => {
    await client.close();
    await server.dispose();
  });

  const run = (command: string | string[], options?: RunOptions) => server.run(words(command), options);
  const succeed = async (command: string | string[], options?: RunOptions) => {
    const result = await run(command, options);
    expect(result.code, result.stderr).toBe(0);
    return result;
  };
  const env = { GANTRY_SERVER: server.address, NODE: process.execPath, GANTRY: GANTRY_COMMAND, TERM: "xterm" };
  const withCommand = (script: string) => script.replaceAll("gantry ", '"$NODE" "$GANTRY" ');
  return {
    server,
    client,
    admin: client.admin,
    producer,
    run,
    succeed,
    text: async (command: string | string[]) => (await succeed(command)).stdout,
    /** Each line that the command prints with `--json`. */
    json: async (command: string | string[], options?: RunOptions) =>
      linesOf((await succeed([...words(command), "--json"], options)).stdout).map((line) => JSON.parse(line)),
    shell: (script: string) => new RunningProcess("sh", ["-c", withCommand(script)], { env, input: "" }).exited,
    /** Runs on a pseudo-terminal, whose screen is the process's stdout. */
    terminal: (script: string) =>
      new RunningProcess(
        "script",
        process.platform === "linux"
          ? ["-qec", withCommand(script), "/dev/null"]
          : ["-q", "/dev/null", "sh", "-c", withCommand(script)],
        { env },
      ),
    async stored(topic: string) {
      const messages = [];
      for await (const message of client.read({ topic })) messages.push(message);
      return messages;
    },
    async backlog(topic: string, name: string) {
      const { queues } = (await client.admin.describeGroup({ topic, name })).status;
      const sum = (key: "ready" | "inFlight" | "retrying" | "dead") =>
        queues.reduce((total, queue) => total + queue[key], 0);
      return { ready: sum("ready"), inFlight: sum("inFlight"), retrying: sum("retrying"), dead: sum("dead") };
    },
  };
}
