// The run itself, in namespaces of its own: node measure.js PLAN. It prints each setup's table.
import { randomBytes } from "node:crypto";
import { fileURLToPath } from "node:url";
import type { Client } from "../../src/client/index.js";
import { Figures, formatFigures, formatNumber, formatTable } from "../figures.js";
import { Driver } from "../peers/driver.js";
import { Stage } from "../peers/servers/stage.js";
import { inTime, withDirectory } from "../processes.js";
import { ensure, formatBodySize } from "../scenario.js";
import { type Feature, FEATURES, type Job, ORDER_KEYS, OUTPUT_TOPIC } from "./features.js";
import { GO, INTERFACES } from "./interfaces.js";
import { measureManyTopics } from "./many-topics.js";
import { type Endpoints, type Setup, SETUPS, startSetup } from "./setups.js";

export interface Plan {
  setups: string[];
  interfaces: string[];
  features: string[];
  ms: number;
  cache: string;
}

const BARE_SERVER = fileURLToPath(new URL("bare-server.js", import.meta.url));
const SIZES = [100, 64 * 1024];
/** The job that is thrown away takes this share of the time. */
const WARM_UP_SHARE = 0.5;
const BATCH = { messagesMax: 500, bytesMax: 2 ** 20, callers: 4 };
const UNARY = { batch: 1, callers: 64 };
/** For a backlog, and for what one job sends. */
const MOST = { messages: 300_000, bytes: 192 * 2 ** 20 };
const GROUPS = ["warm-up", "timed"];

const plan = JSON.parse(process.argv[2] ?? "") as Plan;
const interfaces = INTERFACES.filter(({ id }) => plan.interfaces.includes(id));
let topics = 0;

function jobOf(
  { operation, field = "none", unary, filtered }: Feature,
  bodyBytes: number,
): Omit<Job, "topic" | "group"> {
  const batch = Math.min(BATCH.messagesMax, BATCH.bytesMax / bodyBytes);
  const count = Math.min(MOST.messages, MOST.bytes / bodyBytes) / (filtered ? 2 : 1);
  return {
    operation,
    field,
    filtered,
    bodyBytes,
    ...(unary ? UNARY : { batch, callers: BATCH.callers }),
    ms: plan.ms,
    count,
  };
}

async function withTopic<T>({ admin }: Client, use: (topic: string) => Promise<T>): Promise<T> {
  const name = `topic-${topics++}`;
  await admin.createTopic({ name });
  return use(name).finally(() => admin.deleteTopic(name));
}

async function writeBacklog(client: Client, topic: string, feature: Feature, bodyBytes: number): Promise<void> {
  const { batch, count } = jobOf({ ...feature, unary: false, filtered: undefined }, bodyBytes);
  const [producer, body] = [client.producer(), randomBytes(bodyBytes)];
  for (let first = 0; first < count; first += batch) {
    const messages = Array.from({ length: batch }, (_, index) => ({
      body,
      ...(feature.field === "orderKey" && { orderKey: `key-${(first + index) % ORDER_KEYS}` }),
      ...feature.backlog?.(first + index),
      ...(feature.operation === "find" && { lookupKeys: [`key-${first + index}`] }),
      ...(feature.filtered && { properties: { half: index % 2 ? "a" : "b" } }),
    }));
    await producer.sendBatch(topic, messages);
  }
  await producer.close();
}

/** Messages a second. The server must agree with the count that the client gives. */
async function measure(
  { admin }: Client,
  driver: Driver,
  topic: string,
  feature: Feature,
  size: number,
): Promise<number> {
  const job = jobOf(feature, size);
  const stores =
    (job.operation === "send" && job.field !== "delay") ||
    ["transaction", "several", "request"].includes(job.operation);
  let [total, perSecond] = [0, 0];
  for (const name of GROUPS) {
    const group = `${name}-${topics++}`;
    await admin.createGroup({
      name: group,
      topic,
      maxAttempts: job.operation === "fail" ? 1 : undefined,
      filter: job.filtered && "half = 'a'",
      ...feature.limits,
    });
    const hasOutput = ["emit", "several"].includes(job.operation);
    if (hasOutput) await admin.createTopic({ name: OUTPUT_TOPIC });
    const ms = name === "timed" ? job.ms : job.ms * WARM_UP_SHARE;
    const { messages, seconds } = await inTime(driver.run({ ...job, topic, group, ms }));
    [total, perSecond] = [total + messages, messages / seconds];
    const { queues } = (await admin.describeGroup({ name: group, topic })).status;
    const stored = queues.reduce((sum, { nextOffset }) => sum + nextOffset, 0);
    const open = queues.reduce(
      (sum, { ready, blocked, inFlight, retrying }) => sum + ready + blocked + inFlight + retrying,
      0,
    );
    ensure(messages > 0, "no message moved");
    ensure(!stores || stored === total, `${total} messages were sent, and ${stored} stored`);
    const settles = ["consume", "fail", "defer", "emit"].includes(job.operation);
    ensure(!settles || stored - open >= messages, `${messages} messages were consumed, and ${stored - open} settled`);
    await admin.deleteGroup({ name: group, topic });
    if (hasOutput) await admin.deleteTopic(OUTPUT_TOPIC);
  }
  return perSecond;
}

async function measureSetup(stage: Stage, server: Endpoints): Promise<string[][]> {
  const { client } = server;
  const drivers = interfaces.map((one) => new Driver(one.start(stage, server)));
  const cell = async (index: number, topic: string, feature: Feature, size: number): Promise<string> => {
    try {
      if (feature.operation === "pattern")
        return formatNumber(await measureManyTopics(client, drivers[index]!, topic, jobOf(feature, size)));
      return formatNumber(await measure(client, drivers[index]!, topic, feature, size));
    } catch (error) {
      console.log(`Failed: ${interfaces[index]!.title}, ${feature.id}: ${String(error)}`);
      await drivers[index]!.process.end("SIGKILL");
      drivers[index] = new Driver(interfaces[index]!.start(stage, server));
      return "failed";
    }
  };
  const rows: string[][] = [];
  for (const feature of FEATURES.filter(({ id }) => plan.features.includes(id))) {
    const hasBacklog = ["consume", "fail", "defer", "read", "find", "emit"].includes(feature.operation);
    for (const size of SIZES) {
      const row = [`${feature.title}, ${formatBodySize(size)}`];
      await withTopic(client, async (backlog) => {
        if (hasBacklog) await writeBacklog(client, backlog, feature, size);
        for (const [index, { id, lacks }] of interfaces.entries()) {
          const on = (topic: string): Promise<string> => cell(index, topic, feature, size);
          const isLeftOut = lacks?.includes(feature.id) || feature.only?.includes(id) === false;
          row.push(isLeftOut ? "" : await (hasBacklog ? on(backlog) : withTopic(client, on)));
        }
      });
      rows.push(row);
    }
  }
  return rows;
}

/** Unary sends from Go, in turns with a grpc-js server that answers at once and stores nothing. */
async function compareUnary(stage: Stage, server: Endpoints): Promise<string> {
  const bare = { ...server, grpc: await stage.nodeDriver([BARE_SERVER]).listening() };
  const drivers = [server, bare].map((each) => new Driver(GO.start(stage, each)));
  const job = {
    ...jobOf(
      FEATURES.find(({ id }) => id === "unary")!,
      1024,
    ),
    group: "none",
    ms: 3 * plan.ms,
  };
  const figures = new Figures();
  await withTopic(server.client, async (topic) => {
    for (let round = 0; round <= 3; round++) {
      const rates: number[] = [];
      for (const driver of drivers) {
        const { messages, seconds } = await inTime(driver.run({ ...job, topic }));
        rates.push(messages / seconds);
      }
      if (round === 0) continue;
      figures.add("Unary `Send` from Go, 1 KiB", rates[0]!, "calls/s");
      figures.add("A bare grpc-js server", rates[1]!, "calls/s");
      figures.add("Share", rates[0]! / rates[1]!, "");
    }
  });
  return formatFigures(figures.summarize());
}

async function run(setup: Setup, stage: Stage): Promise<void> {
  const server = await startSetup(stage, setup);
  const head = ["Messages a second", ...interfaces.map(({ title }) => title)];
  console.log(
    `### ${setup.title}\n\n${formatTable(head, await measureSetup(stage, server), (column) => column > 0)}\n`,
  );
  if (setup.id === "one" && interfaces.includes(GO) && plan.features.includes("unary"))
    console.log(`${await compareUnary(stage, server)}\n`);
  await server.client.close();
}

// This is the first process of its namespace, so all others end with it.
process.stdin.on("end", () => process.exit(1)).resume();
process.on("SIGINT", () => process.exit(130));

for (const setup of SETUPS.filter(({ id }) => plan.setups.includes(id))) {
  await withDirectory(async (directory) => {
    const stage = new Stage(plan.cache, directory);
    await run(setup, stage)
      .catch((error: unknown) => console.log(`Failed: ${setup.title}: ${String(error)}`))
      .finally(() => stage.end());
  });
}
process.exit();
