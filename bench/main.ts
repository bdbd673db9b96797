import { mkdirSync, writeFileSync } from "node:fs";
import { Session } from "node:inspector/promises";
import { join, resolve } from "node:path";
import { Argument, Command } from "commander";
import { Broker } from "./broker.js";
import { type Figure, Figures, formatFigures } from "./figures.js";
import { describeMachine, parseCount } from "./options.js";
import type { Scenario } from "./scenario.js";
import { append } from "./scenarios/append.js";
import { ceiling } from "./scenarios/ceiling.js";
import { failover } from "./scenarios/failover.js";
import { lookup } from "./scenarios/lookup.js";
import { memory } from "./scenarios/memory.js";
import { order } from "./scenarios/order.js";
import { queues } from "./scenarios/queues.js";
import { retention } from "./scenarios/retention.js";
import { scale } from "./scenarios/scale.js";
import { segments } from "./scenarios/segments.js";
import { soak } from "./scenarios/soak.js";
import { timers } from "./scenarios/timers.js";

const SCENARIOS = {
  ceiling,
  queues,
  append,
  order,
  lookup,
  retention,
  timers,
  memory,
  failover,
  scale,
  segments,
  soak,
} satisfies Record<string, Scenario>;
type ScenarioName = keyof typeof SCENARIOS;
const USUAL = (Object.keys(SCENARIOS) as ScenarioName[]).filter((name) => name !== "soak" && name !== "scale");

/** Only a hang takes this long. */
const ROUND_MS_MAX = 20 * 60_000;

interface Options {
  quick?: boolean;
  rounds?: number;
  minutes?: number;
  json?: boolean;
  cpuProf?: string;
}

async function runScenario(name: ScenarioName, rounds: number, options: Options): Promise<Figure[]> {
  const { quick = false, minutes = quick ? 2 : 30, cpuProf } = options;
  const figures = new Figures();
  let brokers = 0;
  const watchdog = setTimeout(
    () => {
      console.error(`The scenario ${name} hangs.`);
      process.exit(1);
    },
    rounds * ROUND_MS_MAX + minutes * 60_000,
  ).unref();
  await SCENARIOS[name].run({
    quick,
    minutes,
    record: figures.add.bind(figures),
    async eachRound(measure: () => Promise<void>): Promise<void> {
      for (let round = 1; round <= rounds; round++) {
        console.error(`${name}: round ${round} of ${rounds}`);
        await measure();
      }
    },
    withBroker<T>(use: (broker: Broker) => Promise<T>, serveFlags?: readonly string[]): Promise<T> {
      if (cpuProf === undefined) return Broker.with({ nodeFlags: [], serveFlags }, use);
      const [directory, stem] = [resolve(cpuProf), `${name}-${++brokers}`];
      mkdirSync(directory, { recursive: true });
      const nodeFlags = ["--cpu-prof", `--cpu-prof-dir=${directory}`, `--cpu-prof-name=${stem}-broker.cpuprofile`];
      return Broker.with({ nodeFlags, serveFlags }, (broker: Broker) =>
        profile(join(directory, `${stem}-client.cpuprofile`), () => use(broker)),
      );
    },
  });
  clearTimeout(watchdog);
  return figures.summarize();
}

/** What `--cpu-prof` writes, for one stretch of this process. */
async function profile<T>(file: string, work: () => Promise<T>): Promise<T> {
  const session = new Session();
  session.connect();
  await session.post("Profiler.enable");
  await session.post("Profiler.start");
  try {
    return await work();
  } finally {
    writeFileSync(file, JSON.stringify((await session.post("Profiler.stop")).profile));
    session.disconnect();
  }
}

async function main(chosen: ScenarioName[], options: Options): Promise<void> {
  const rounds = options.rounds ?? (options.quick ? 1 : 3);
  const machine = describeMachine();
  if (!options.json) console.log(`${machine}. Rounds: ${rounds}${options.quick ? ", at the quick scale" : ""}.`);
  const scenarios = [];
  for (const name of chosen.length > 0 ? chosen : USUAL) {
    const { method } = SCENARIOS[name];
    const figures = await runScenario(name, rounds, options);
    if (!options.json) console.log(`\n## ${name}\n\n${method}\n\n${formatFigures(figures)}`);
    scenarios.push({ name, method, figures });
  }
  if (options.json) console.log(JSON.stringify({ machine, rounds, quick: options.quick ?? false, scenarios }));
}

// Exiting ends the children and removes their directories.
process.on("SIGINT", () => process.exit(130)).on("SIGTERM", () => process.exit(143));

await new Command("npm run bench --")
  .description("Measures real Gantry processes. Their data goes to TMPDIR, which needs a real disk with 4 GiB free.")
  .addArgument(new Argument("[scenario...]", "default: all but soak").choices(Object.keys(SCENARIOS)))
  .option("--quick", "a small scale, to see that the scenarios run")
  .option("--rounds <n>", "how often to measure each figure (default: 3, or 1 with --quick)", parseCount)
  .option("--minutes <n>", "how long soak runs (default: 30; with --quick a minute lasts a second)", parseCount)
  .option("--json", "print one JSON object, with every round's values")
  .option("--cpu-prof <dir>", "write a CPU profile of each broker, and of the client beside it, to this directory")
  .addHelpText(
    "after",
    "\nBeside other brokers: npm run bench -- peers --help\nConsuming, beside the release: npm run bench -- delivery --help",
  )
  .action(main)
  .parseAsync();
