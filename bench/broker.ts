import { readdirSync, statSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { type Client, connect } from "../src/client/index.js";
import { Child, withDirectory } from "./processes.js";

/** This file runs from dist/bench. */
export const GANTRY_COMMAND: string = fileURLToPath(new URL("../src/cli/gantry.cjs", import.meta.url));

/** For Node's `--import`. */
export const TURN_PROBE: string = new URL("turn-probe.js", import.meta.url).href;

/** For a broker with the probe. Each call gives its longest turn since the last call, in ms. */
export function turnReader(broker: Child): () => Promise<number> {
  let reports = 0;
  return async () => {
    broker.signal("SIGUSR2");
    return Number((await broker.printed(new RegExp(`Longest turn ${++reports}: (\\S+) ms`)))[1]);
  };
}

export interface BrokerOptions {
  /** For Node, such as `--cpu-prof`. */
  nodeFlags: readonly string[];
  /** For `gantry serve`. */
  serveFlags?: readonly string[];
  /** The `gantry` command to run. Default: this checkout's. */
  command?: string;
}

/** A real `gantry serve` on a fresh data directory, and a client of it. A restart replaces all three fields. */
export class Broker {
  process!: Child;
  address!: string;
  client!: Client;
  readonly data: string;
  private options: BrokerOptions;

  private constructor(data: string, options: BrokerOptions) {
    this.data = data;
    this.options = options;
  }

  static with<T>(options: BrokerOptions, use: (broker: Broker) => Promise<T>): Promise<T> {
    return withDirectory(async (data: string) => {
      const broker = new Broker(data, options);
      await broker.start();
      try {
        return await use(broker);
      } catch (error) {
        console.error(`The broker's log ends:\n${broker.process.stderr}`);
        throw error;
      } finally {
        await broker.client.close();
        // Node writes a profile only on a clean exit.
        await broker.process.end("SIGTERM");
      }
    });
  }

  /** After a `kill -9`: the milliseconds from starting the process until a send to `topic` is acknowledged. */
  async crashAndTimeStart(topic: string): Promise<number> {
    await this.process.end("SIGKILL");
    await this.client.close({ timeoutMs: 0 });
    const startedMs = performance.now();
    await this.start();
    await this.client.producer().send(topic, { body: "ready" });
    return performance.now() - startedMs;
  }

  /** Stops it cleanly, does the work of `meanwhile`, and starts it with other flags for Node. */
  async restart(nodeFlags: readonly string[], meanwhile?: () => Promise<void>): Promise<void> {
    await this.client.close();
    await this.process.end("SIGTERM");
    await meanwhile?.();
    this.options = { ...this.options, nodeFlags };
    await this.start();
  }

  /** The blocks that the data directory takes up. */
  diskMiB(): number {
    const paths = readdirSync(this.data, { recursive: true, encoding: "utf8" });
    const blocks = paths.map((path) => statSync(join(this.data, path), { throwIfNoEntry: false })?.blocks ?? 0);
    return (blocks.reduce((sum, count) => sum + count, 0) * 512) / 2 ** 20;
  }

  private async start(): Promise<void> {
    const { nodeFlags, serveFlags = [], command = GANTRY_COMMAND } = this.options;
    const serve = ["serve", "--data", this.data, "--listen", "127.0.0.1:0", ...serveFlags];
    this.process = new Child([...nodeFlags, command, ...serve]);
    this.address = await this.process.listening();
    this.client = connect(this.address);
  }
}
