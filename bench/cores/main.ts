// `npm run bench -- cores`: unary sends from Go to a server with one core, two and eight.
import { availableParallelism } from "node:os";
import { resolve } from "node:path";
import { Argument, Command } from "commander";
import { connect } from "../../src/client/index.js";
import { GANTRY_COMMAND } from "../broker.js";
import { GO } from "../features/interfaces.js";
import { Figures, formatFigures, formatNumber, formatTable } from "../figures.js";
import { DEFAULT_CACHE, describeMachine } from "../options.js";
import { Driver } from "../peers/driver.js";
import { Stage } from "../peers/servers/stage.js";
import { inTime, withDirectory } from "../processes.js";
import { ensure } from "../scenario.js";

const METHOD =
  "Unary sends of 1 KiB from Go to one topic with 8 queues. Each client is a process with one connection and 64 callers. " +
  "One core and two have two clients and take turns, after a round that is not counted. Eight workers have eight " +
  "clients. CPU time and memory are from /metrics, and a share is of all the machine's cores.";
const JOB = { operation: "send", field: "none", topic: "orders", bodyBytes: 1024, batch: 1, callers: 64, count: 1e9 };
const ROUNDS = 3;
const [ROUND_MS, QUICK_ROUND_MS] = [4000, 300];

interface Round {
  readonly messages: number;
  readonly seconds: number;
  readonly clientCpuSeconds: number;
  /** By worker. A server with one core has only the name "". */
  readonly cpuSeconds: Map<string, number>;
  readonly residentBytes: Map<string, number>;
}

type Load = (ms: number) => Promise<Round>;

function sum(values: Iterable<number>): number {
  return [...values].reduce((total: number, value: number): number => total + value, 0);
}

function seriesOf(page: string, metric: string): Map<string, number> {
  const lines = page.matchAll(new RegExp(`^${metric}(?:\\{(?:worker|shard)="(\\w+)".*\\})? (\\S+)$`, "gm"));
  return new Map([...lines].map(([, name = "", value]) => [name, Number(value)]));
}

function withLoad(cache: string, cores: number, clients: number, use: (load: Load) => Promise<void>): Promise<void> {
  return withDirectory(async (data: string): Promise<void> => {
    const stage = new Stage(cache, data);
    const server = stage.start([
      GANTRY_COMMAND,
      "serve",
      "--data",
      data,
      "--listen",
      "127.0.0.1:0",
      `--cores=${cores}`,
    ]);
    const [grpc, [, url]] = [await server.listening(), await server.printed(/Console: (\S+)\n/)];
    const client = connect(grpc);
    await client.admin.createTopic({ name: JOB.topic });
    const endpoints = { grpc, http: "", gateway: "", token: [], accessKey: [], client };
    const drivers = Array.from({ length: clients }, () => new Driver(GO.start(stage, endpoints)));
    const scrape = async (): Promise<string> => (await fetch(`${url}/metrics`)).text();
    const clientCpuSeconds = (): number => sum(drivers.map(({ process }) => process.cpuMs() / 1000));
    const load = async (ms: number): Promise<Round> => {
      const [before, clientBefore] = [await scrape(), clientCpuSeconds()];
      const outcomes = await inTime(Promise.all(drivers.map((driver) => driver.run({ ...JOB, ms }))));
      const after = await scrape();
      const growth = (metric: string): Map<string, number> => {
        const earlier = seriesOf(before, metric);
        return new Map([...seriesOf(after, metric)].map(([name, value]) => [name, value - (earlier.get(name) ?? 0)]));
      };
      const messages = sum(outcomes.map(({ messages }) => messages));
      const stored = sum(growth("gantry_messages_in_total").values());
      ensure(stored === messages, `${messages} messages were sent, and ${stored} stored`);
      return {
        messages,
        seconds: Math.max(...outcomes.map(({ seconds }) => seconds)),
        clientCpuSeconds: clientCpuSeconds() - clientBefore,
        cpuSeconds: growth("process_cpu_seconds_total"),
        residentBytes: seriesOf(after, "process_resident_memory_bytes"),
      };
    };
    await use(load).finally(() => client.close().then(() => stage.end()));
  });
}

async function compare(one: Load, two: Load, ms: number): Promise<string> {
  const figures = new Figures();
  for (const load of [one, two]) await load(ms);
  for (let round = 0; round < ROUNDS; round++) {
    const rates: number[] = [];
    for (const [name, load] of Object.entries({ "One core": one, "Two cores": two })) {
      const { messages, seconds, clientCpuSeconds, cpuSeconds } = await load(ms);
      const share = (cpu: number): number => (100 * cpu) / seconds / availableParallelism();
      rates.push(messages / seconds);
      figures.add(name, messages / seconds, "calls/s");
      figures.add(`${name}: the server's CPU time`, (1e6 * sum(cpuSeconds.values())) / messages, "µs/call");
      figures.add(`${name}: the server's share of the machine`, share(sum(cpuSeconds.values())), "%");
      figures.add(`${name}: the clients' share`, share(clientCpuSeconds), "%");
    }
    figures.add("Two cores against one", rates[1]! / rates[0]!, "");
  }
  return formatFigures(figures.summarize());
}

async function divide(load: Load, ms: number): Promise<string> {
  await load(2 * ms);
  const { cpuSeconds, residentBytes } = await load(2 * ms);
  const rows = [...cpuSeconds].map(([worker, seconds]): string[] => [
    worker,
    ((100 * seconds) / sum(cpuSeconds.values())).toFixed(1),
    formatNumber(residentBytes.get(worker)! / 2 ** 20),
  ]);
  return formatTable(["Worker", "Of the server's CPU time, %", "Memory, MiB"], rows, (column) => column > 0);
}

async function main(_: string, options: { quick?: boolean; cache: string }): Promise<void> {
  const [cache, ms] = [resolve(options.cache), options.quick ? QUICK_ROUND_MS : ROUND_MS];
  GO.install!(cache);
  console.log(`${describeMachine()}\n\n${METHOD}\n`);
  await withLoad(cache, 1, 2, (one) =>
    withLoad(cache, 2, 2, async (two) => console.log(`${await compare(one, two, ms)}\n`)),
  );
  await withLoad(cache, 8, 8, async (eight) => console.log(await divide(eight, ms)));
}

process.on("SIGINT", () => process.exit(130)).on("SIGTERM", () => process.exit(143));

await new Command("npm run bench --")
  .description("Compares two cores with one, and shows how eight workers divide the work.")
  .addArgument(new Argument("<suite>").choices(["cores"]))
  .option("--quick", "short rounds, to see that everything runs")
  .option("--cache <dir>", "where the client is built", DEFAULT_CACHE)
  .action(main)
  .parseAsync();
