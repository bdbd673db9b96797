// `npm run bench -- languages`: times the producers and consumers of examples/, as they are written.
//
// Each language has a load program, which takes TOPIC SENDERS BATCHES BATCH_SIZE BODY_BYTES ROUNDS ORDER_KEYS. In each
// round it prints "start", has each sender send its batches, prints "sent", consumes them with the example's settings and
// a handler that does nothing, and prints "consumed" after the graceful stop. Then it waits to be ended. Unless ORDER_KEYS
// is 0, each message has one of that many order keys, and an idempotency key of its own. Otherwise the example gives it
// a random idempotency key.
import { join, resolve } from "node:path";
import { Argument, Command } from "commander";
import { Broker } from "../broker.js";
import { DEFAULT_CACHE, describeMachine, parseCount, pick } from "../options.js";
import { Child } from "../processes.js";
import { build, type Language, LANGUAGES } from "./programs.js";

const [SENDERS, BATCH_SIZE, BODY_BYTES] = [4, 500, 1024];
const TOPIC = "bench";
const WORKLOADS = [
  { id: "idempotency", orderKeys: 0, scale: 1 },
  { id: "both", orderKeys: 10_000, scale: 0.25 },
];
type Workload = (typeof WORKLOADS)[number];

interface Options {
  only?: string;
  keys?: string;
  rounds: number;
  cache: string;
  cpuProf?: string;
  built?: boolean;
}

interface Phase {
  perSecond: number;
  /** CPU time for each message. */
  brokerMicroseconds: number;
  clientMicroseconds: number;
}

/** A send and a consume for each round. The first round warms up, and is left out. */
async function measure(language: Language, workload: Workload, folder: string, options: Options): Promise<Phase[][]> {
  const { name, run } = language;
  const messages = language.messages * workload.scale;
  const nodeFlags = options.cpuProf ? ["--cpu-prof", `--cpu-prof-dir=${resolve(options.cpuProf)}`] : [];
  return Broker.with({ nodeFlags }, async (broker) => {
    const args = [
      TOPIC,
      SENDERS,
      messages / SENDERS / BATCH_SIZE,
      BATCH_SIZE,
      BODY_BYTES,
      1 + options.rounds,
      workload.orderKeys,
    ];
    const script = `cd "$0" && export GANTRY_SERVER=${broker.address} && exec ${run} ${args.join(" ")}`;
    const client = new Child(["-c", script, folder], "sh");
    const lines = client.lines();
    const mark = async (): Promise<[number, number, number]> => {
      if ((await lines.next()).done) throw new Error(`The ${name} program ended early:\n${client.stderr}`);
      return [performance.now(), broker.process.cpuMs(), client.cpuMs()];
    };
    const between = (from: [number, number, number], to: [number, number, number]): Phase => ({
      perSecond: (messages * 1000) / (to[0] - from[0]),
      brokerMicroseconds: ((to[1] - from[1]) * 1000) / messages,
      clientMicroseconds: ((to[2] - from[2]) * 1000) / messages,
    });
    const rounds: Phase[][] = [];
    while (rounds.length <= options.rounds) {
      const [start, sent, consumed] = [await mark(), await mark(), await mark()];
      rounds.push([between(start, sent), between(sent, consumed)]);
    }
    await client.end("SIGKILL");
    const { queues } = (await broker.client.admin.describeGroup({ topic: TOPIC, name: "bench" })).status;
    const settled = queues.reduce((sum, { offset }) => sum + offset, 0);
    if (settled !== messages * rounds.length) throw new Error(`The ${name} program acknowledged ${settled} messages.`);
    return rounds.slice(1);
  });
}

function formatMedian(phases: Phase[]): string {
  const median = phases.sort((a, b) => a.perSecond - b.perSecond)[phases.length >> 1]!;
  const rate = (Math.round(median.perSecond / 1000) * 1000).toLocaleString("en-US");
  return `${rate} | ${median.brokerMicroseconds.toFixed(1)} + ${median.clientMicroseconds.toFixed(1)}`;
}

async function main(_: string, options: Options): Promise<void> {
  const languages = pick(program, LANGUAGES, options.only, "language");
  const workloads = pick(program, WORKLOADS, options.keys, "choice of keys");
  const work = join(resolve(options.cache), "languages");
  const folders = languages.map((one) => build(options.built ? { ...one, build: "true" } : one, work));
  console.log(`${describeMachine()}\n`);
  console.log(`Messages of ${BODY_BYTES} bytes, in batches of ${BATCH_SIZE} from ${SENDERS} senders. CPU time is the`);
  console.log(`broker's + the client's, in µs for each message. The median of ${options.rounds} rounds.`);
  console.log("Each has an idempotency key. With both keys, it also has one of 10,000 order keys.\n");
  console.log(
    "| language | keys | sent a second | CPU | consumed a second | CPU |\n| --- | --- | --: | --: | --: | --: |",
  );
  for (const [index, language] of languages.entries()) {
    for (const workload of workloads) {
      const rounds = await measure(language, workload, folders[index]!, options);
      const cells = [0, 1].map((phase) => formatMedian(rounds.map((round) => round[phase]!)));
      console.log(`| ${language.name} | ${workload.id} | ${cells.join(" | ")} |`);
    }
  }
}

const program: Command = new Command("npm run bench --")
  .addArgument(new Argument("<suite>").choices(["languages"]))
  .option("--only <names>", `some of ${LANGUAGES.map(({ id }) => id).join(",")}`)
  .option("--keys <names>", "idempotency, both or idempotency,both")
  .option("--rounds <count>", "after one that warms up", parseCount, 3)
  .option("--cache <dir>", "where the programs are built", DEFAULT_CACHE)
  .option("--built", "runs the programs that the last run built")
  .option("--cpu-prof <dir>", "writes the broker's CPU profiles there")
  .action(main);
await program.parseAsync();
