/** The supervisor's end of one worker, from its start to its exit. */
import { type ChildProcess, fork } from "node:child_process";
import type { Socket } from "node:net";
import { extname } from "node:path";
import type { Stream } from "node:stream";
import { fileURLToPath } from "node:url";
import type { CopyReport } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import { SILENCE_TICKS } from "../../../common/model/cluster/cluster-timing.js";
import type { Logger } from "../../../common/util/logger.js";
import type { DirectoryLock } from "../../../engine/log/disk/directory-lock.js";
import { Ipc } from "./ipc.js";
import type { WorkerCalls } from "./protocol.js";

const MAIN = fileURLToPath(new URL(`worker-main${extname(import.meta.url)}`, import.meta.url));
/** Connections on their way to one worker. Later ones go to another, or wait at their port. */
const PASSING_MAX = 4096;

export class WorkerProcess {
  readonly ipc: Ipc<WorkerCalls>;
  /** With the signal or the exit code. By then it has no file open. */
  readonly ended: Promise<string>;
  hasEnded: boolean = false;
  /** Undefined until it has started its shards. */
  status: { reports: CopyReport[]; serving: boolean } | undefined;
  silentTicks: number = 0;
  private readonly child: ChildProcess;
  private readonly passing: Set<Socket> = new Set();

  /** It inherits the lock, so that nobody opens the directory until the last worker of a killed supervisor is gone. */
  constructor({ handle = "ignore" }: { handle?: DirectoryLock["handle"] | "ignore" }, logger: Logger) {
    this.child = fork(MAIN, [], {
      serialization: "advanced",
      stdio: ["ignore", "ignore", "inherit", "ipc", handle as number | Stream | "ignore"],
    });
    this.ipc = new Ipc(this.child, (): void => {
      logger.error({ workerPid: this.pid }, "A worker does not read the supervisor's calls, and is killed");
      this.kill();
    });
    this.ended = new Promise<string>((resolve): void => {
      this.child.on("error", (error: Error): void => void (this.pid === undefined && resolve(error.message)));
      this.child.once("exit", (code, signal): void => resolve(signal ?? `exit code ${code}`));
    }).finally((): void => {
      this.hasEnded = true;
      this.ipc.close();
      for (const socket of this.passing) socket.destroy();
    });
  }

  get pid(): number | undefined {
    return this.child.pid;
  }

  get isAnswering(): boolean {
    return this.status !== undefined && this.child.connected && !this.hasEnded && this.silentTicks < SILENCE_TICKS;
  }

  /** False if it cannot take a connection now. */
  take(port: string, socket: Socket): boolean {
    if (!this.isAnswering || this.passing.size >= PASSING_MAX) return false;
    this.passing.add(socket);
    this.ipc.pass("connect", port, socket, (): void => {
      this.passing.delete(socket);
      socket.destroy();
    });
    return true;
  }

  kill(): void {
    this.child.kill("SIGKILL");
  }
}
