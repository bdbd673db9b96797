import type { Command } from "commander";
import { formatSize } from "../../../common/model/quantities.js";
import { checkedAddress } from "../../../common/rpc/address.js";
import type { ClusterDescription, Diagnosis, Totals } from "../../../client/index.js";
import { DEFAULTS } from "../../../common/model/limits.js";
import { type ClientOptions, addClientOptions, routeFlags, withClient } from "../../client.js";
import { addExamples, argument, nonEmpty } from "../../options.js";
import { GantryError } from "../../../common/model/errors.js";
import { aimAdvice, withGroupName } from "../../../common/model/reports/commands.js";
import { counted, formatCount } from "../../../common/util/count-text.js";
import { aimFinding, findingLines } from "../../output/findings.js";
import { printResult, table } from "../../output/output.js";
import { formatDrain, registerClusterChanges } from "./cluster-change.js";
import type { LocalOptions } from "../server/cluster-local.js";

type Shard = ClusterDescription["shards"][number];

const FINDINGS_SHOWN_MAX = 20;

function formatLag({ leader, replicas, lagBytes }: Shard): string {
  return replicas
    .filter((name) => name !== leader)
    .map((name) => `${name}=${Object.hasOwn(lagBytes, name) ? formatSize(lagBytes[name]!) : "?"}`)
    .join(",");
}

function brokerState({ live, drain }: ClusterDescription["brokers"][number], stale: boolean): string {
  if (stale) return "unknown";
  if (!drain) return live ? "live" : "down";
  return `${live ? "" : "down, "}${drain.copies > 0 ? "draining" : "drained"}`;
}

function formatVersionLine({ formatVersion, brokers, nameServers }: ClusterDescription): string {
  const nodes = [...brokers, ...nameServers.map(({ address, protocol }) => ({ name: address, protocol }))];
  const line = `Stored format: version ${formatVersion}.`;
  if (nodes.every(({ protocol }) => protocol <= formatVersion)) return line;
  const behind = nodes.filter(({ protocol }) => protocol <= formatVersion).map(({ name }) => name);
  return `${line} It rises once these are upgraded: ${behind.join(", ") || "the name server"}.`;
}

function totalsLine(totals: Totals): string {
  const { topics, groups, messages, backlog, dead, complete } = totals;
  const known = (count: number): string => {
    if (complete) return formatCount(count);
    return count > 0 ? `at least ${formatCount(count)}` : "unknown";
  };
  return `${counted(topics, "topic")} and ${counted(groups, "group")}. Messages: ${known(messages)}. Backlog: ${known(backlog)}. Dead letters: ${known(dead)}.`;
}

function healthLines(health: Diagnosis | GantryError, options: ClientOptions): string[] {
  if (health instanceof GantryError) return [`Health is unknown. ${health.reason}`];
  const shown = health.findings.slice(0, FINDINGS_SHOWN_MAX).map((one) => aimFinding(one, options));
  const more = health.findingCount - shown.length;
  return [
    totalsLine(health.totals),
    health.summary,
    ...shown.flatMap((one) => findingLines({ ...one, text: `- ${withGroupName(one)}` })),
    ...(more > 0
      ? [aimAdvice(`… and ${formatCount(more)} more. See every group with: gantry group list`, routeFlags(options))]
      : []),
  ];
}

function riskLines({ risks, findings, stale }: ClusterDescription, options: ClientOptions): string[] {
  if (stale) return [];
  if (risks.length === 0) return ["", "This cluster survives the loss of any one broker or name server."];
  // What has already happened is among the findings.
  const future = risks.filter(
    (risk) => risk.kind !== "abandoned-group" && !findings.some(({ text }) => text === risk.text),
  );
  const lines = future.map(({ text }) => `- ${aimAdvice(text, routeFlags(options))}`);
  return lines.length > 0 ? ["", "What this cluster would not survive:", ...lines] : [];
}

async function status(options: ClientOptions): Promise<void> {
  const [cluster, health] = await withClient(
    options,
    async ({ admin }) => [await admin.describeCluster(), await admin.diagnose().catch(GantryError.from)] as const,
  );
  const { brokers, shards, nameServers, stale } = cluster;
  const drains = brokers.flatMap(({ name, drain }) =>
    drain?.copies ? [`Draining ${name}: ${formatDrain(drain)}. ${drain.obstacle ?? ""}`.trim()] : [],
  );
  const nameServerRows = nameServers.map(({ address, active, protocol }) => [
    address,
    active ? "active" : "standby",
    protocol,
  ]);
  await printResult(
    options,
    {
      ...cluster,
      health: health instanceof GantryError ? null : health,
      shards: shards.map((shard) => ({ ...shard, leader: shard.leader ?? null })),
    },
    table(
      ["BROKER", "ADDRESS", "STATE", "PROTOCOL", "ZONE"],
      brokers.map((broker) => [broker.name, broker.address, brokerState(broker, stale), broker.protocol, broker.zone]),
    ),
    nameServers.length > 0 ? ["", ...table(["NAME SERVER", "STATE", "PROTOCOL"], nameServerRows)] : [],
    "",
    table(
      ["SHARD", "LEADER", "EPOCH", "REPLICAS", "IN SYNC", "LAG", "STATE"],
      shards.map((shard) => [
        shard.id,
        shard.leader,
        shard.epoch,
        shard.replicas.join(","),
        stale ? "?" : shard.inSync.join(","),
        formatLag(shard),
        shard.condition,
      ]),
    ),
    drains.length > 0 ? ["", ...drains] : [],
    "",
    formatVersionLine(cluster),
    riskLines(cluster, options),
    "",
    healthLines(health, options),
  );
}

async function local(options: LocalOptions): Promise<void> {
  const { runLocalCluster } = await import("../server/cluster-local.js");
  await runLocalCluster(options);
}

export function registerCluster(program: Command): void {
  const cluster = program.command("cluster").description("Show and change the cluster, or try one out");
  const show = cluster
    .command("status")
    .description("Show health, brokers and shards, and what the cluster would not survive");
  addExamples(addClientOptions(show.action(status)), "gantry cluster status --json");
  registerClusterChanges(cluster);
  const run = cluster
    .command("local")
    .description("Run a name server and three brokers on this machine, for trying out")
    .option("--data <dir>", "where their data and logs go", nonEmpty, "./gantry-cluster")
    .option(
      "--listen <host:port>",
      "the name server's address; the brokers take ports 10, 20 and 30 above it",
      argument(checkedAddress),
      DEFAULTS.address,
    )
    .option("--json", "print JSON, for scripts");
  addExamples(run.action(local), "gantry cluster local");
}
