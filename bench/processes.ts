// Child processes and scratch directories, none of which outlives the run.
import { type ChildProcessWithoutNullStreams, execFileSync, spawn } from "node:child_process";
import { existsSync, mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";

const OUTPUT_CHARACTERS_KEPT = 8192;
const OUTPUT_WAIT_MS = 120_000;
/** Only a hang takes this long. */
const WORK_MS_MAX = 300_000;
const HAS_PROC = existsSync("/proc/self/status");
/** The unit of the CPU times in /proc. */
const TICK_MS = 10;

const children = new Set<ChildProcessWithoutNullStreams>();
const directories = new Set<string>();

function remove(directory: string): void {
  rmSync(directory, { recursive: true, force: true, maxRetries: 5 });
  directories.delete(directory);
}

process.on("exit", () => {
  for (const child of children) child.kill("SIGKILL");
  for (const directory of directories) remove(directory);
});

export async function withDirectory<T>(use: (directory: string) => Promise<T>): Promise<T> {
  const directory = mkdtempSync(join(tmpdir(), "gantry-bench-"));
  directories.add(directory);
  try {
    return await use(directory);
  } finally {
    remove(directory);
  }
}

export class Timeout extends Error {}

export function inTime<T>(work: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(new Timeout(`A step took over ${WORK_MS_MAX / 1000} s.`)), WORK_MS_MAX);
    void work.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

/** A process, of Node unless another program is named. The user's own GANTRY_ variables do not reach it. */
export class Child {
  private readonly child: ChildProcessWithoutNullStreams;
  private readonly exited: Promise<void>;
  private stdout: string = "";
  /** The end of what it has written there. */
  stderr: string = "";

  constructor(args: readonly string[], program: string = process.execPath) {
    const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => !name.startsWith("GANTRY_")));
    this.child = spawn(program, args, { env });
    this.child.on("error", (error: Error) => (this.stderr += error.message));
    this.child.stdin.on("error", () => undefined);
    children.add(this.child);
    for (const stream of ["stdout", "stderr"] as const) {
      this.child[stream].on("data", (chunk: Buffer) => {
        this[stream] = (this[stream] + chunk.toString()).slice(-OUTPUT_CHARACTERS_KEPT);
      });
    }
    this.exited = new Promise((resolve) => this.child.once("close", () => resolve(void children.delete(this.child))));
  }

  printed(pattern: RegExp): Promise<RegExpExecArray> {
    return new Promise((resolve, reject) => {
      const fail = (): void => reject(new Error(`A process never printed ${pattern}. Its log ends:\n${this.stderr}`));
      const timer = setTimeout(fail, OUTPUT_WAIT_MS).unref();
      const look = (): void => {
        const match = pattern.exec(this.stdout);
        if (!match) return;
        clearTimeout(timer);
        this.child.stdout.off("data", look);
        resolve(match);
      };
      this.child.stdout.on("data", look);
      void this.exited.then(fail);
      look();
    });
  }

  /** The address that a server says it has. */
  async listening(): Promise<string> {
    return (await this.printed(/listening on (127\.0\.0\.1:\d+)\D/))[1] ?? "";
  }

  get ended(): boolean {
    return !children.has(this.child);
  }

  tell(line: string): void {
    this.child.stdin.write(`${line}\n`);
  }

  /** What it prints from now on. */
  lines(): AsyncIterableIterator<string> {
    return createInterface({ input: this.child.stdout })[Symbol.asyncIterator]();
  }

  signal(signal: NodeJS.Signals): void {
    this.child.kill(signal);
  }

  freeze(): void {
    this.child.kill("SIGSTOP");
  }

  thaw(): void {
    this.child.kill("SIGCONT");
  }

  end(signal: NodeJS.Signals): Promise<void> {
    this.child.kill(signal);
    return this.exited;
  }

  /** For a process that ends by itself once its input does. */
  endInput(): Promise<void> {
    this.child.stdin.end();
    return this.exited;
  }

  residentMiB(): number {
    if (HAS_PROC) return this.statusMiB("VmRSS");
    return Number(execFileSync("ps", ["-o", "rss=", "-p", String(this.child.pid)], { encoding: "utf8" })) / 1024;
  }

  /** NaN where the system does not tell. */
  peakResidentMiB(): number {
    return HAS_PROC ? this.statusMiB("VmHWM") : NaN;
  }

  /** NaN where the system does not tell. */
  openFiles(): number {
    return HAS_PROC ? readdirSync(`/proc/${this.child.pid}/fd`).length : NaN;
  }

  /** Resident memory without mapped files. Only on Linux. */
  anonymousMiB(): number {
    return this.statusMiB("RssAnon");
  }

  /** What it has read from the disk rather than the page cache. NaN where the system does not tell. */
  diskReadBytes(): number {
    return this.ioCounter("read_bytes");
  }

  /** User and system time of all threads. NaN where the system does not tell. */
  cpuMs(): number {
    if (!HAS_PROC) return NaN;
    const stat = readFileSync(`/proc/${this.child.pid}/stat`, "utf8");
    const fields = stat.slice(stat.lastIndexOf(")") + 2).split(" ");
    return (Number(fields[11]) + Number(fields[12])) * TICK_MS;
  }

  private ioCounter(field: string): number {
    const path = `/proc/${this.child.pid}/io`;
    return existsSync(path) ? Number(new RegExp(`^${field}: (\\d+)`, "m").exec(readFileSync(path, "utf8"))?.[1]) : NaN;
  }

  private statusMiB(field: string): number {
    const status = readFileSync(`/proc/${this.child.pid}/status`, "utf8");
    return Number(new RegExp(`^${field}:\\s+(\\d+) kB`, "m").exec(status)?.[1]) / 1024;
  }
}

/** What docs/sdk.md advises for a busy client. Every Node client gets it, and so does the ceiling's server. */
export const BUSY_NODE_FLAGS: readonly string[] = ["--heap-growing-percent=400", "--no-allocation-site-pretenuring"];
