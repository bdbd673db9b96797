// `npm run bench -- features`: times every feature through every interface that offers it.
import { resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { Argument, Command } from "commander";
import { DEFAULT_CACHE, describeMachine, pick } from "../options.js";
import { runIsolated } from "../peers/namespaces.js";
import { FEATURES } from "./features.js";
import { INTERFACES } from "./interfaces.js";
import type { Plan } from "./measure.js";
import { SETUPS } from "./setups.js";

const MEASURE = fileURLToPath(new URL("measure.js", import.meta.url));
const [JOB_MS, QUICK_JOB_MS] = [400, 40];

interface Options {
  setups?: string;
  interfaces?: string;
  features?: string;
  quick?: boolean;
  cache: string;
}

const ids = (all: { id: string }[]): string[] => all.map(({ id }) => id);

async function main(_: string, options: Options): Promise<void> {
  const interfaces = pick(program, INTERFACES, options.interfaces, "interface");
  const plan: Plan = {
    setups: ids(pick(program, SETUPS, options.setups, "setup")),
    interfaces: ids(interfaces),
    features: ids(pick(program, FEATURES, options.features, "feature")),
    ms: options.quick ? QUICK_JOB_MS : JOB_MS,
    cache: resolve(options.cache),
  };
  for (const one of interfaces) one.install?.(plan.cache);
  console.log(`${describeMachine()}\n`);
  await runIsolated([MEASURE, JSON.stringify(plan)], (line: string): void => {
    if (line.startsWith("Failed: ")) process.exitCode = 1;
    console.log(line);
  });
}

// Exiting ends the namespaces and removes their directory.
process.on("SIGINT", () => process.exit(130)).on("SIGTERM", () => process.exit(143));

const program: Command = new Command("npm run bench --")
  .description("Times every feature through every interface: see docs/benchmarks.md.")
  .addArgument(new Argument("<suite>").choices(["features"]))
  .option("--setups <ids>", `only these, with commas: ${ids(SETUPS).join(", ")}`)
  .option("--interfaces <ids>", `only these: ${ids(INTERFACES).join(", ")}`)
  .option("--features <ids>", `only these: ${ids(FEATURES).join(", ")}`)
  .option("--quick", "a tenth of the time, to see that everything runs")
  .option("--cache <dir>", "where the clients are built", DEFAULT_CACHE)
  .action(main);
await program.parseAsync();
