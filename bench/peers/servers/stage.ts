// What the systems share to start their processes. The network namespace is theirs alone, so ports are fixed.
import { writeFileSync } from "node:fs";
import { connect } from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { BUSY_NODE_FLAGS, Child } from "../../processes.js";
import type { JavaPart } from "../install.js";
import type { Settings } from "../workloads.js";

export const HOST = "127.0.0.1";
const START_MS_MAX = 120_000;

/** A system that takes calls. */
export interface Running {
  /** The processes that store messages. A name server of its own is left out. */
  brokers: Child[];
  /** `client` picks one of the server's clients. */
  startDriver(this: void, client?: string): Child;
  /** For a client that cannot create a topic. */
  createTopic?(settings: Settings): Promise<void>;
  /** Its client can drain one backlog again and again. */
  canReplay?: boolean;
  /** The broker's longest turn of the event loop since the last call, in ms. */
  longestTurnMs?(): Promise<number>;
}

export type Use = (running: Running) => Promise<void>;
/** Starts a system, and stops it once `use` has resolved. */
export type Server = (stage: Stage, use: Use) => Promise<void>;

/** A scratch directory, and the processes that end with it. */
export class Stage {
  /** When the first server was started. */
  startedMs: number = performance.now();
  private readonly children: Child[] = [];
  private readonly profiled: Child[] = [];

  constructor(
    readonly cache: string,
    readonly directory: string,
    readonly releaseRoot: string = "",
    private readonly profiles: string = "",
  ) {}

  start(args: readonly string[], program?: string): Child {
    const child = new Child(args, program);
    this.children.push(child);
    return child;
  }

  java(part: JavaPart, heap: string, args: readonly string[]): Child {
    const classPath = `${join(this.cache, part, "classes")}:${join(this.cache, part, "jars/*")}`;
    const folders = ["user.home", "java.io.tmpdir", "rocketmq.home.dir"].map((name) => `-D${name}=${this.directory}`);
    const opened = ["java.nio", "sun.nio.ch", "jdk.internal.misc", "jdk.internal.ref"];
    const modules = opened.map((name) => `--add-opens=java.base/${name}=ALL-UNNAMED`);
    const memory = [`-Xms${heap}`, `-Xmx${heap}`, "-XX:-UsePerfData"];
    return this.start([...memory, ...modules, ...folders, "-cp", classPath, ...args], "java");
  }

  /** A client needs throughput more than short pauses, and the parallel collector takes less from the broker's cores. */
  javaDriver(part: JavaPart, args: readonly string[]): Child {
    return this.java(part, "2g", ["-XX:+UseParallelGC", ...args]);
  }

  nodeDriver(args: readonly string[]): Child {
    const driver = this.start([...BUSY_NODE_FLAGS, ...args]);
    if (this.profiles) this.profiled.push(driver);
    return driver;
  }

  /** The flags that make Node write a profile into this folder, if profiles are wanted. */
  profileFlags(folder: string): string[] {
    return this.profiles ? ["--cpu-prof", `--cpu-prof-dir=${join(this.profiles, folder)}`] : [];
  }

  write(name: string, text: string): string {
    const path = join(this.directory, name);
    writeFileSync(path, text);
    return path;
  }

  properties(name: string, values: Record<string, string | number | boolean>): string {
    const lines = Object.entries(values).map(([key, value]) => `${key}=${value}\n`);
    return this.write(`${name}.properties`, lines.join(""));
  }

  async end(): Promise<void> {
    // Node writes a profile only on a clean exit.
    await Promise.all(this.profiled.splice(0).map((driver) => driver.endInput()));
    await Promise.all(this.children.map((child) => child.end("SIGKILL")));
  }
}

export async function accepting(server: Child, port: number): Promise<void> {
  for (const deadlineMs = performance.now() + START_MS_MAX; performance.now() < deadlineMs; await sleep(20)) {
    if (server.ended) break;
    const socket = connect(port, HOST);
    const open = await new Promise((resolve) =>
      socket.on("connect", () => resolve(true)).on("error", () => resolve(0)),
    );
    socket.destroy();
    if (open) return;
  }
  throw new Error(`The server never opened port ${port}. Its log ends:\n${server.stderr}`);
}
