/** A server command in a child process, with its log in a file. */
import { type ChildProcess, fork } from "node:child_process";
import { closeSync, openSync, readFileSync, statSync } from "node:fs";
import { extname } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { CommandError } from "../../errors.js";

const STOP_MS_MAX = 15_000;

export class ChildServer {
  /** Resolves with its address once it takes calls. Rejects if it ends first. */
  readonly listening: Promise<string>;
  /** Resolves with the signal or the exit code that it ended by. */
  readonly ended: Promise<string>;
  /** Its console's URL, once it has printed that. */
  url: string | undefined;
  private readonly child: ChildProcess;
  private readonly logStart: number;

  constructor(
    readonly name: string,
    readonly words: readonly string[],
    private readonly log: string,
  ) {
    const descriptor = openSync(log, "a");
    this.logStart = statSync(log).size;
    const main = fileURLToPath(new URL(`child-main${extname(import.meta.url)}`, import.meta.url));
    // Settings that are meant for one server would make several collide.
    const env = Object.fromEntries(Object.entries(process.env).filter(([key]) => !key.startsWith("GANTRY_")));
    // In its own process group the child does not get Ctrl-C, so the parent can stop the children in the right order.
    this.child = fork(main, [...words, "--log-format", "text"], {
      env,
      detached: true,
      stdio: ["ignore", "pipe", descriptor, "ipc"],
    });
    closeSync(descriptor);
    this.ended = new Promise((resolve) => {
      this.child.on("error", (error) => resolve(error.message));
      this.child.once("exit", (code, signal) => resolve(signal ?? `exit code ${code}`));
    });
    this.listening = new Promise((resolve, reject) => {
      createInterface(this.child.stdout!).on("line", (line) => {
        const address = / is listening on (\S+),/.exec(line)?.[1];
        if (address) resolve(address);
        this.url ??= /^Console: (\S+)$/.exec(line)?.[1];
      });
      void this.ended.then((how) => reject(this.failure(how)));
    });
    this.listening.catch(() => undefined);
  }

  get pid(): number {
    return this.child.pid!;
  }

  /** Why the child ended, with the error from its log if there is one. */
  failure(how: string): CommandError {
    let cause: string | undefined;
    try {
      cause = /^error: (.*)$/m.exec(readFileSync(this.log).toString("utf8", this.logStart))?.[1];
    } catch {
      // Without the log, the exit code or signal is all that is known.
    }
    return new CommandError(`The process "${this.name}" ended (${how}). ${cause ?? `See ${this.log}`}`);
  }

  async stop(): Promise<void> {
    this.child.kill("SIGTERM");
    // The user may have frozen the child to watch a failover.
    this.child.kill("SIGCONT");
    const timer = setTimeout(() => this.child.kill("SIGKILL"), STOP_MS_MAX);
    await this.ended;
    clearTimeout(timer);
  }
}
