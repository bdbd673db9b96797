// Starts the programs in ../clients/classic-java and ../clients/classic-go. Each takes a name server's address, so they
// also run against RocketMQ itself.
import { rm } from "node:fs/promises";
import { join } from "node:path";
import type { Rule } from "../../../../src/client/index.js";
import { makeTemporaryDirectory, RunningProcess } from "../../../support/gantry-process.js";
import type { Clients } from "../../security/harness.js";
import { install } from "../clients/install.js";
import { javaArguments, NEEDS } from "../driver.js";

/** The class that runs each Java client's scenarios. */
const SCENARIOS = { java4: "Scenarios", java5: "Scenarios5", spring: "SpringScenarios" };

export type ClassicClient = keyof typeof SCENARIOS | "go";

export const TITLES: Record<ClassicClient, string> = {
  java4: "the classic Java client 4.9",
  java5: "the classic Java client 5.5",
  spring: "the Spring Boot starter",
  go: "the classic Go client",
};
/** A program gives up a wait after two minutes, and says what it waited for. */
export const PATIENT = { timeout: 300_000 };

export const needsOf = (client: ClassicClient) => NEEDS[client === "go" ? "go" : "java"];

export interface Outcome {
  scenario: string;
  /** Also the name of its group. */
  topic: string;
  saw?: unknown;
  error?: string;
}

export class Program {
  private constructor(
    readonly process: RunningProcess,
    private readonly home: string,
  ) {}

  /** Without `main`, it runs the client's scenarios: those named after the address, or else all. */
  static async start(
    client: ClassicClient,
    args: string[],
    { main, env }: { main?: string; env?: Record<string, string> } = {},
  ): Promise<Program> {
    const folder = await install(client === "go" ? "classic-go" : "classic-java");
    // Clients keep their logs and their broadcast offsets under the home directory.
    const home = await makeTemporaryDirectory();
    const [program, words] =
      client === "go"
        ? [join(folder, "driver"), []]
        : ["java", javaArguments(join(folder, client), home, main ?? SCENARIOS[client])];
    const options = { env: { HOME: home, ...env }, cwd: home };
    return new Program(new RunningProcess(program, [...words, ...args], options), home);
  }

  /** The lines of JSON that it has printed so far. */
  get lines(): Record<string, unknown>[] {
    return (this.process.stdout.match(/^\{.*\n/gm) ?? []).map((line) => JSON.parse(line));
  }

  /** Waits for the scenario's end, and throws its error. */
  async outcome(scenario: string): Promise<Outcome> {
    await this.process.waitFor("stdout", new RegExp(`"scenario":"${scenario}".*\n`));
    const outcome = this.lines.find((line) => line.scenario === scenario) as unknown as Outcome;
    if (outcome.error) throw new Error(`${outcome.error}\n${this.process.stderr.slice(0, 500)}`);
    return outcome;
  }

  write(lines: string[]): void {
    this.process.child.stdin.write(lines.map((line) => `${line}\n`).join(""));
  }

  /** `kill -9`. */
  async stop(): Promise<void> {
    await this.process.end("SIGKILL");
    await rm(this.home, { recursive: true, force: true });
  }
}

/** Makes a principal, and returns the variables with which a program signs as it. */
export async function accessKeyOf({ root }: Clients, name: string, ...rules: Rule[]) {
  await root.access.createPrincipal({ name, rules });
  const { id, secret } = await root.access.createAccessKey({ principal: name });
  return { ACCESS_KEY: id, SECRET_KEY: secret };
}
