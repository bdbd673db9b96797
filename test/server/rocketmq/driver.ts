// Each language has one process that holds its official clients and runs commands, one JSON object a line. So a
// scenario is written once, and run by every client.
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { delimiter, join } from "node:path";
import { createInterface } from "node:readline";
import { vi } from "vitest";
import { RunningProcess } from "../../support/gantry-process.js";
import { install, LIGHT_JVM, sourceOf } from "./clients/install.js";

export type Language = "node" | "python" | "java" | "go";

/** The programs that each takes. */
export const NEEDS: Record<Language, string[]> = {
  node: [],
  python: ["python3"],
  java: ["java", "javac", "mvn"],
  go: ["go"],
};
/** Building the Go client takes a minute, so it runs only when asked for: ROCKETMQ_CLIENTS=node,python,java,go */
export const LANGUAGES = (process.env.ROCKETMQ_CLIENTS ?? "node,python,java").split(",") as Language[];
/** A first run installs the clients. */
export const INSTALL_TIMEOUT_MS = 900_000;

export interface Seen {
  id: string;
  topic: string;
  body: string;
  tag: string;
  keys: string[];
  group: string;
  properties: Record<string, string>;
  attempt: number;
}

export interface Outgoing extends Partial<Pick<Seen, "tag" | "keys" | "group" | "properties">> {
  deliverAtMs?: number;
  transaction?: boolean;
}

export interface ClientOptions {
  endpoints: string;
  topic: string;
  namespace?: string;
  group?: string;
  filter?: string;
  sql?: boolean;
  key?: string;
  secret?: string;
  /** For Node and Python. Java and Go always use TLS, as they do by default. */
  tls?: boolean;
}

export function until<T>(check: () => T | Promise<T>): Promise<T> {
  return vi.waitFor(check, { timeout: 50_000, interval: 50 });
}

/** `folder` holds the classes and the jars. */
export function javaArguments(folder: string, home: string, main: string): string[] {
  return [...LIGHT_JVM, `-Duser.home=${home}`, "-cp", [folder, join(folder, "*")].join(delimiter), main];
}

async function commandOf(language: Language, home: string): Promise<[string, string[]]> {
  if (language === "node") return [process.execPath, [join(sourceOf("node"), "driver.js")]];
  const folder = await install(language);
  if (language === "go") return [join(folder, "driver"), []];
  if (language === "python") return [join(folder, "bin/python"), [join(sourceOf("python"), "driver.py")]];
  return ["java", javaArguments(folder, home, "Driver")];
}

/**
 * A listener fails as many attempts as the message's property "failures" says. A check-back is answered with commit if
 * the property "outcome" is "commit", and otherwise with rollback.
 */
export class RemoteClient {
  /** What its listener or its transaction checker has been given. */
  readonly seen: Seen[] = [];

  constructor(
    private readonly call: (command: string, fields?: object) => Promise<unknown>,
    private readonly topic: string,
  ) {}

  send(body: string, message: Outgoing = {}) {
    const blank = { tag: "", keys: [], group: "", properties: {}, deliverAtMs: 0, transaction: false };
    const sent = this.call("send", { ...blank, ...message, body, topic: this.topic });
    return sent as Promise<{ id: string; recallHandle: string }>;
  }

  commit = ({ id }: { id: string }) => this.call("commit", { id });
  rollback = ({ id }: { id: string }) => this.call("rollback", { id });
  recall = (recallHandle: string) => this.call("recall", { recallHandle, topic: this.topic });
  receive = (max = 16, invisibleS = 600) => this.call("receive", { max, invisibleS }) as Promise<Seen[]>;
  ack = ({ id }: Seen) => this.call("ack", { id });
  changeInvisible = ({ id }: Seen, invisibleS: number) => this.call("change", { id, invisibleS });
  close = () => this.call("close");

  /** Receives and acknowledges until it has that many. */
  async take(count: number): Promise<Seen[]> {
    const taken: Seen[] = [];
    while (taken.length < count) {
      for (const message of await this.receive()) {
        taken.push(message);
        await this.ack(message);
      }
    }
    return taken;
  }

  async next(invisibleS?: number): Promise<Seen> {
    for (;;) {
      const [message] = await this.receive(1, invisibleS);
      if (message) return message;
    }
  }
}

export class Driver {
  private readonly calls = new Map<number, { resolve(result: unknown): void; reject(error: Error): void }>();
  private readonly clients: RemoteClient[] = [];
  private lastCall = 0;

  private constructor(
    private readonly child: RunningProcess,
    private readonly home: string,
  ) {
    createInterface(child.child.stdout).on("line", (line) => line.startsWith("{") && this.hear(JSON.parse(line)));
    void child.exited.then(({ stderr }) => {
      for (const { reject } of this.calls.values()) reject(new Error(`The driver ended: ${stderr}`));
    });
  }

  /** `authority` is a PEM file for the clients that check certificates. */
  static async start(language: Language, authority?: string): Promise<Driver> {
    // Every client writes its log under the home directory.
    const home = await mkdtemp(join(tmpdir(), "gantry-rocketmq-"));
    const trust = authority ? { NODE_EXTRA_CA_CERTS: authority, GRPC_DEFAULT_SSL_ROOTS_FILE_PATH: authority } : {};
    const env = { HOME: home, "rocketmq.client.logRoot": home, ...trust } as Record<string, string>;
    return new Driver(new RunningProcess(...(await commandOf(language, home)), { env, cwd: home }), home);
  }

  async open(kind: "producer" | "simple" | "push", options: ClientOptions): Promise<RemoteClient> {
    const client = String(this.clients.length);
    const call = (command: string, fields: object = {}) =>
      new Promise((resolve, reject) => {
        this.calls.set(++this.lastCall, { resolve, reject });
        this.child.child.stdin.write(`${JSON.stringify({ ...fields, call: this.lastCall, command, client })}\n`);
      });
    const opened = new RemoteClient(call, options.topic);
    this.clients.push(opened);
    // The clients' own 3 s are too few for a loaded machine.
    const defaults = { group: "workers", filter: "*", sql: false, key: "", secret: "", tls: false, timeoutS: 20 };
    await call("open", { ...defaults, namespace: "", ...options, kind });
    return opened;
  }

  /** `kill -9`. */
  async stop(): Promise<void> {
    this.calls.clear();
    await this.child.end("SIGKILL");
    await rm(this.home, { recursive: true, force: true });
  }

  private hear(line: { call: number; result?: unknown; error?: string; client: string; message?: Seen }): void {
    if (line.message) return void this.clients[Number(line.client)]!.seen.push(line.message);
    const call = this.calls.get(line.call);
    this.calls.delete(line.call);
    if (line.error === undefined) call?.resolve(line.result);
    else call?.reject(new Error(line.error));
  }
}
