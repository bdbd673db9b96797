// The run itself: node measure.js RESULTS_FILE. It fills in the cells of that file.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import { summarizeLatency } from "../../src/cli/commands/bench/latency.js";
import { Broker, GANTRY_COMMAND } from "../broker.js";
import { Figures, formatNumber } from "../figures.js";
import { Driver, type Outcome } from "../peers/driver.js";
import { Host } from "../peers/entrant.js";
import { kafka, rocketMq } from "../peers/systems.js";
import { BUSY_NODE_FLAGS, Child, inTime } from "../processes.js";
import { ensure } from "../scenario.js";
import type { Cell, Results } from "./results.js";
import { type Row, ROWS, type SystemId } from "./rows.js";

const DRIVER = fileURLToPath(new URL("../peers/node/gantry.js", import.meta.url));
const TURN_PROBE = new URL("turn-probe.js", import.meta.url).href;
/** For a step that should end by its count. */
const STEP_MS_MAX = 180_000;
/** The round that is thrown away may take this share of the others' time. */
const WARM_UP_SHARE = 0.3;
const PEER_WARM_UP_MS = 30_000;

const [file = ""] = process.argv.slice(2);
const results = JSON.parse(readFileSync(file, "utf8")) as Results;
const rows = ROWS.filter(({ id }) => id in results.cells);
const countOf = ({ messages }: Row): number => Math.ceil(messages * results.scale);

function save(row: Row, system: SystemId, cell: Cell): void {
  results.cells[row.id]![system] = cell;
  writeFileSync(file, JSON.stringify(results, undefined, 2));
  const summary = cell.figures.map(({ name, median }) => `${name} ${formatNumber(median)}`).join(", ");
  console.log(`${Math.round(performance.now() / 1000)} s: ${row.id}, ${system}: ${cell.problem ?? summary}`);
}

function failure(error: unknown): Cell {
  return { figures: [], problem: (error instanceof Error ? error.message : String(error)).slice(0, 1000) };
}

/** Runs a step, and adds its rate and what it cost. */
async function measure(
  row: Row,
  broker: Child,
  driver: Driver,
  figures: Figures,
  step: () => Promise<Outcome>,
): Promise<Outcome> {
  const [brokerMs, clientMs, readBytes] = [broker.cpuMs(), driver.process.cpuMs(), broker.readBytes()];
  const outcome = await inTime(step());
  const { messages, seconds, latenciesUs } = outcome;
  ensure(messages > 0 && seconds > 0, "a round moved no message");
  if (row.kind !== "latency") figures.add("rate", messages / seconds, "messages/s");
  else {
    const { p50Ms, p99Ms } = summarizeLatency(latenciesUs.map((micros) => micros / 1000));
    figures.add("p99", p99Ms, "ms");
    figures.add("p50", p50Ms, "ms");
  }
  figures.add("broker CPU", ((broker.cpuMs() - brokerMs) * 1000) / messages, "µs/message");
  figures.add("client CPU", ((driver.process.cpuMs() - clientMs) * 1000) / messages, "µs/message");
  if (row.kind === "backlog")
    figures.add("read", (broker.readBytes() - readBytes) / (messages * row.settings.bodyBytes), "bytes/byte");
  return outcome;
}

/** One system under one row. */
interface Entry {
  readonly system: SystemId;
  readonly cell: Cell;
  setUp(): Promise<void>;
  round(isWarmUp: boolean): Promise<void>;
}

/** One build of Gantry under one row: a fresh broker, and a client process with that build's SDK. */
class Contender implements Entry {
  private readonly figures: Figures = new Figures();
  private problem: Cell | undefined;
  private isCutShort: boolean = false;
  private probes: number = 0;

  constructor(
    readonly system: SystemId,
    private readonly row: Row,
    private readonly broker: Child,
    private readonly driver: Driver,
  ) {}

  get cell(): Cell {
    if (this.problem) return this.problem;
    this.figures.add("peak memory", this.broker.peakResidentMiB(), "MiB");
    return { figures: this.figures.summarize(), isCutShort: this.isCutShort };
  }

  setUp(): Promise<void> {
    const { row, driver } = this;
    return this.attempt(async () => {
      await inTime(driver.setUp("open", { topic: row.id, ...row.settings }));
      if (row.kind === "backlog") await inTime(driver.step("send", STEP_MS_MAX, countOf(row)));
    });
  }

  round(isWarmUp: boolean): Promise<void> {
    const { row, driver, broker } = this;
    const [share, figures] = isWarmUp ? [WARM_UP_SHARE, new Figures()] : [1, this.figures];
    const count = share * countOf(row);
    const step = (): Promise<Outcome> => {
      if (row.kind === "backlog") return driver.step("replay", share * results.roundMs, 0);
      return driver.step("both", row.kind === "latency" ? (1000 * count) / row.settings.rate : STEP_MS_MAX, count);
    };
    return this.attempt(async () => {
      if (row.kind === "backlog") await inTime(driver.prepare());
      await this.longestTurn();
      const { isCutShort = false } = await measure(row, broker, driver, figures, step);
      const { wallMs, cpuMs } = await this.longestTurn();
      figures.add("longest turn", wallMs, "ms");
      figures.add("longest turn, CPU", cpuMs, "ms");
      this.isCutShort ||= isCutShort && !isWarmUp;
    });
  }

  private async longestTurn(): Promise<{ wallMs: number; cpuMs: number }> {
    this.broker.signal("SIGUSR2");
    const [, wall, cpu] = await this.broker.printed(new RegExp(`Longest turn ${++this.probes}: (\\S+) ms, (\\S+) ms`));
    return { wallMs: Number(wall), cpuMs: Number(cpu) };
  }

  /** A failure costs only this contender's cell. */
  private async attempt(work: () => Promise<void>): Promise<void> {
    if (!this.problem) await work().catch((error: unknown) => (this.problem = failure(error)));
  }
}

function withContender(system: SystemId, row: Row, use: (contender: Contender) => Promise<void>): Promise<void> {
  const { releaseRoot, profiles } = results;
  const command = system === "release" ? join(releaseRoot, "dist/src/cli/main.js") : GANTRY_COMMAND;
  const sdk = system === "release" ? [pathToFileURL(join(releaseRoot, "dist/src/client/index.js")).href] : [];
  const profiled = (side: string): string[] =>
    profiles
      ? ["--cpu-prof", `--cpu-prof-dir=${profiles}`, `--cpu-prof-name=${row.id}-${system}-${side}.cpuprofile`]
      : [];
  return Broker.with({ command, nodeFlags: ["--import", TURN_PROBE, ...profiled("broker")] }, async (broker) => {
    const client = new Child([...BUSY_NODE_FLAGS, ...profiled("client"), DRIVER, broker.address, ...sdk]);
    try {
      await use(new Contender(system, row, broker.process, new Driver(client)));
    } finally {
      // Node writes a profile only on a clean exit.
      if (profiles) await inTime(client.endInput());
      await client.end("SIGKILL");
    }
  });
}

/** Another broker, which stays up for all rows. It sends the row's messages anew in each round. */
class Peer {
  private readonly host: Host;
  private session: { broker: Child; driver: Driver } | undefined;
  private warmMs: number = Infinity;

  constructor(readonly system: "rocketmq" | "kafka") {
    const { server } = system === "kafka" ? kafka("every-append") : rocketMq("SYNC_FLUSH");
    this.host = new Host(server!, results.cache, "");
  }

  enter(row: Row): Entry {
    const figures = new Figures();
    let problem: Cell | undefined;
    const attempt = async (work: () => Promise<void>): Promise<void> => {
      if (!problem) await work().catch((error: unknown) => (problem = failure(error)));
    };
    return {
      system: this.system,
      setUp: () => attempt(() => this.open(row)),
      round: (isWarmUp) =>
        attempt(async () => {
          // The first row is repeated until the JVMs have warmed up.
          do await this.round(row, isWarmUp ? new Figures() : figures);
          while (isWarmUp && performance.now() < this.warmMs);
        }),
      get cell(): Cell {
        return problem ?? { figures: figures.summarize() };
      },
    };
  }

  private async open(row: Row): Promise<void> {
    if (this.session) await inTime(this.session.driver.close());
    else {
      const { brokers, startDriver } = await this.host.start();
      this.session = { broker: brokers[0]!, driver: new Driver(startDriver()) };
    }
    await inTime(this.session.driver.setUp("open", { topic: row.id, ...row.settings }));
  }

  private async round(row: Row, figures: Figures): Promise<void> {
    const { broker, driver } = this.session!;
    this.warmMs = Math.min(this.warmMs, performance.now() + PEER_WARM_UP_MS * results.scale);
    await inTime(driver.step("send", STEP_MS_MAX, countOf(row)));
    await measure(row, broker, driver, figures, () => driver.step("consume", 0, 0));
  }
}

/** All take turns round by round, so that the machine's drift hits them alike. */
async function measureRow(row: Row, [build, ...others]: SystemId[], entries: Entry[]): Promise<void> {
  if (build) return withContender(build, row, (one) => measureRow(row, others, [...entries, one]));
  // Nothing is timed yet, so they fill their logs side by side.
  await Promise.all(entries.map((entry) => entry.setUp()));
  for (let round = 0; round <= results.rounds; round++)
    for (const entry of round % 2 ? entries : entries.toReversed()) await entry.round(round === 0);
  for (const entry of entries) save(row, entry.system, entry.cell);
}

process.stdin.on("end", () => process.exit(1)).resume();
process.on("SIGINT", () => process.exit(130));

const builds = results.systems.filter((system) => system === "gantry" || system === "release");
const peers = results.systems.flatMap((system) =>
  system === "rocketmq" || system === "kafka" ? new Peer(system) : [],
);
for (const row of rows) {
  const entered = peers.filter(({ system }) => system in row.targets).map((peer) => peer.enter(row));
  await measureRow(row, builds, entered);
}
process.exit();
