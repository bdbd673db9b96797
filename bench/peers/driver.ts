// A driver is a process that holds one system's client. It reads a command a line, and answers each with a line of JSON.
// If a body is wrong or a key is out of order, it says so on stderr and exits.
//
//   open NAME=VALUE...      creates the topic and its group, and connects the producers
//   create NAME=VALUE...    only creates them (Java)
//   send MS MOST            sends for that long, or that many
//   consume MS MOST         drains the backlog, timed from its first message to the last acknowledgement
//   both MS MOST            sends to a waiting consumer, timed until all is acknowledged; at `rate`, if there is one
//   catch-up MS MOST        drains the backlog while sends go on at `rate`
//   prepare                 creates new groups for the next replay (Gantry)
//   replay MS MOST          has those groups drain all that was ever sent, but for no longer than that (Gantry)
//   close                   closes the producers
import type { Child } from "../processes.js";
import type { Settings } from "./workloads.js";

export type Step = "send" | "consume" | "both" | "catch-up" | "replay";

export interface Outcome {
  messages: number;
  seconds: number;
  redelivered: number;
  /** A replay ran out of time. */
  isCutShort?: boolean;
  /** From when a send was due until its delivery, for each one sent at a fixed rate. */
  latenciesUs: number[];
}

function formatWords(fields: object): string {
  const given = Object.entries(fields).filter(([, value]) => value !== undefined);
  return given.map(([name, value]) => `${name}=${value}`).join(" ");
}

export function parseWords<Fields>(words: string[]): Fields {
  const pairs = words.map((word) => word.split("=") as [string, string]);
  const valueOf = (text: string): unknown => (/^(\d+|true|false)$/.test(text) ? JSON.parse(text) : text);
  return Object.fromEntries(pairs.map(([name, text]) => [name, valueOf(text)])) as Fields;
}

export class Driver {
  readonly process: Child;
  private readonly lines: AsyncIterableIterator<string>;

  constructor(process: Child) {
    this.process = process;
    this.lines = process.lines();
  }

  async setUp(command: "open" | "create", settings: Settings): Promise<void> {
    await this.ask(`${command} ${formatWords(settings)}`);
  }

  /** For a client of bench/features, whose only command is a job. */
  async run(job: object): Promise<Pick<Outcome, "messages" | "seconds">> {
    return (await this.ask(formatWords(job))) as Outcome;
  }

  async step(step: Step, ms: number, messagesMax: number): Promise<Outcome> {
    return (await this.ask(`${step} ${Math.ceil(ms)} ${Math.ceil(messagesMax)}`)) as Outcome;
  }

  async prepare(): Promise<void> {
    await this.ask("prepare");
  }

  async close(): Promise<void> {
    await this.ask("close");
  }

  private async ask(command: string): Promise<unknown> {
    this.process.tell(command);
    for (let line = await this.lines.next(); !line.done; line = await this.lines.next()) {
      if (line.value.startsWith("{")) return JSON.parse(line.value);
    }
    await this.process.end("SIGKILL");
    throw new Error(this.process.stderr.trim().split("\n").at(-1) || "The client ended without a word.");
  }
}
