// Runs the built `gantry` command as real processes. `npm test` builds first; before `npx vitest`, run
// `npm run build:fast`.
import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { randomInt } from "node:crypto";
import { mkdtemp, rm } from "node:fs/promises";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

export const PROJECT_ROOT = fileURLToPath(new URL("../..", import.meta.url));
export const GANTRY_COMMAND = join(PROJECT_ROOT, "dist/src/cli/main.js");

export interface RunOptions {
  /** Another build's main.js, in place of today's. */
  command?: string;
  /** Written to stdin, which is then closed. */
  input?: string | Uint8Array;
  env?: Record<string, string>;
  cwd?: string;
  /** Starts a process group, and signals all of it. For shells and npm, whose children would be left behind. */
  group?: boolean;
}

export interface RunResult {
  code: number | null;
  signal: NodeJS.Signals | null;
  stdout: string;
  stdoutBytes: Buffer;
  stderr: string;
}

const running = new Set<RunningProcess>();
process.on("exit", () => running.forEach((child) => child.signal("SIGKILL")));

/** A child process whose output is collected. The developer's own GANTRY_ variables do not reach it. */
export class RunningProcess {
  readonly child: ChildProcessWithoutNullStreams;
  readonly exited: Promise<RunResult>;
  private readonly output = { stdout: [] as Buffer[], stderr: [] as Buffer[] };

  constructor(
    program: string,
    args: readonly string[],
    private readonly options: RunOptions = {},
  ) {
    const inherited = Object.entries(process.env).filter(([name]) => !name.startsWith("GANTRY_"));
    const env = { ...Object.fromEntries(inherited), ...options.env };
    this.child = spawn(program, args, { cwd: options.cwd, env, detached: options.group });
    running.add(this);
    this.child.stdout.on("data", (chunk: Buffer) => this.output.stdout.push(chunk));
    this.child.stderr.on("data", (chunk: Buffer) => this.output.stderr.push(chunk));
    // A command may exit without reading all of its input.
    this.child.stdin.on("error", () => undefined);
    if (options.input !== undefined) this.child.stdin.end(options.input);
    this.exited = new Promise((resolve, reject) => {
      this.child.once("error", reject).once("close", (code, signal) => {
        running.delete(this);
        const stdoutBytes = Buffer.concat(this.output.stdout);
        resolve({ code, signal, stdout: stdoutBytes.toString(), stdoutBytes, stderr: this.stderr });
      });
    });
  }

  get stdout(): string {
    return Buffer.concat(this.output.stdout).toString();
  }

  get stderr(): string {
    return Buffer.concat(this.output.stderr).toString();
  }

  /** Resolves once the stream's text matches. Rejects if the process ends first. */
  waitFor(stream: "stdout" | "stderr", pattern: RegExp): Promise<RegExpExecArray> {
    return new Promise((resolve, reject) => {
      const check = () => {
        const match = pattern.exec(this[stream]);
        if (!match) return;
        this.child[stream].off("data", check);
        resolve(match);
      };
      this.child[stream].on("data", check);
      check();
      this.exited.then(({ code, signal, stderr }) => {
        reject(new Error(`The process ended (${code ?? signal}) before printing ${pattern}:\n${stderr}`));
      }, reject);
    });
  }

  signal(signal: NodeJS.Signals): void {
    if (!running.has(this)) return;
    if (!this.options.group) return void this.child.kill(signal);
    try {
      process.kill(-this.child.pid!, signal);
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== "ESRCH") throw error;
    }
  }

  end(signal: NodeJS.Signals): Promise<RunResult> {
    this.signal(signal);
    return this.exited;
  }
}

/** Starts the command. Without `input`, its stdin stays open. */
export function spawnGantry(args: readonly string[], options: RunOptions = {}): RunningProcess {
  return new RunningProcess(process.execPath, [options.command ?? GANTRY_COMMAND, ...args], options);
}

/** Runs the command to its end. */
export function runGantry(args: readonly string[], options: RunOptions = {}): Promise<RunResult> {
  return spawnGantry(args, { input: "", ...options }).exited;
}

/** The latest process of each worker, from the log of a server with several cores. */
export function workerPids(log: string): number[] {
  const pids: number[] = [];
  for (const [, index, pid] of log.matchAll(/worker"?[:=](\d+)[, ]"?workerPid"?[:=](\d+)/g))
    pids[Number(index)] = Number(pid);
  return pids;
}

export function makeTemporaryDirectory(): Promise<string> {
  return mkdtemp(join(tmpdir(), "gantry-test-"));
}

/** A free loopback port below the range that the system hands out by itself, so it stays free across a restart. */
export async function freePort(): Promise<number> {
  for (let attempt = 0; attempt < 100; attempt++) {
    const port = randomInt(20_000, 32_000);
    const probe = createServer();
    const free = await new Promise<boolean>((resolve) => {
      probe.once("error", () => resolve(false)).listen(port, "127.0.0.1", () => probe.close(() => resolve(true)));
    });
    if (free) return port;
  }
  throw new Error("Found no free port.");
}

export interface ServeOptions {
  /** Default: a temporary directory, which `dispose` removes. */
  data?: string;
  /** More flags for `gantry serve`. */
  args?: readonly string[];
  env?: Record<string, string>;
}

/** A real `gantry serve` that keeps its address and its data directory across restarts. */
export class ServeProcess {
  /** The latest process. Its stderr is the log. */
  process!: RunningProcess;

  private constructor(
    readonly address: string,
    readonly data: string,
    private readonly options: ServeOptions,
  ) {}

  /** Resolves once the server takes calls. */
  static async start(options: ServeOptions = {}): Promise<ServeProcess> {
    const data = options.data ?? (await makeTemporaryDirectory());
    const server = new ServeProcess(`127.0.0.1:${await freePort()}`, data, options);
    await server.restart();
    return server;
  }

  /** Starts the server again, after a `kill -9` if it still runs. */
  async restart(): Promise<void> {
    await this.process?.end("SIGKILL");
    const args = ["serve", "--data", this.data, "--listen", this.address, ...(this.options.args ?? [])];
    this.process = spawnGantry(args, { env: this.options.env });
    await this.process.waitFor("stdout", /listening on/);
  }

  /** `kill -9`. */
  kill(): Promise<RunResult> {
    return this.process.end("SIGKILL");
  }

  /** A clean stop. */
  stop(): Promise<RunResult> {
    return this.process.end("SIGTERM");
  }

  /** Runs a client command against this server. */
  run(args: readonly string[], options: RunOptions = {}): Promise<RunResult> {
    return runGantry(args, { ...options, env: { GANTRY_SERVER: this.address, ...options.env } });
  }

  /** Starts a client command against this server. */
  spawn(args: readonly string[], options: RunOptions = {}): RunningProcess {
    return spawnGantry(args, { ...options, env: { GANTRY_SERVER: this.address, ...options.env } });
  }

  async dispose(): Promise<void> {
    await this.kill();
    if (!this.options.data) await rm(this.data, { recursive: true, force: true });
  }
}
