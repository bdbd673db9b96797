import type { Command } from "commander";
import { formatSize, checkedAddress } from "../../../server/config/config-values.js";
import type { ClusterDescription } from "../../../client/index.js";
import { DEFAULTS } from "../../../common/model/limits.js";
import { type ClientOptions, addClientOptions, withClient } from "../../client.js";
import { addExamples, argument, nonEmpty } from "../../options.js";
import { printResult, table } from "../../output/output.js";
import { formatDrain, registerClusterChanges } from "./cluster-change.js";
import type { LocalOptions } from "../server/cluster-local.js";

type Shard = ClusterDescription["shards"][number];

function formatLag({ leader, replicas, lagBytes }: Shard): string {
  return replicas
    .filter((name) => name !== leader)
    .map((name) => `${name}=${Object.hasOwn(lagBytes, name) ? formatSize(lagBytes[name]!) : "?"}`)
    .join(",");
}

function brokerState({ live, drain }: ClusterDescription["brokers"][number]): string {
  if (!drain) return live ? "live" : "down";
  return `${live ? "" : "down, "}${drain.copies > 0 ? "draining" : "drained"}`;
}

function stateOf(shard: Shard, { brokers, risks }: ClusterDescription): string {
  const { id, leader, replicas, inSync, single } = shard;
  const isLive = (broker?: string): boolean => brokers.some(({ name, live }) => live && name === broker);
  const liveReplicas = inSync.filter(isLive).length;
  if (risks.some(({ kind, shards }) => kind === "shard-down" && shards.includes(id))) return "unavailable";
  if (!isLive(leader) || liveReplicas < Math.min(2, inSync.length)) return "unavailable";
  if (single) return "single";
  return liveReplicas < replicas.length ? "degraded" : "ok";
}

function formatVersionLine({ formatVersion, brokers, nameServers }: ClusterDescription): string {
  const nodes = [...brokers, ...nameServers.map(({ address, protocol }) => ({ name: address, protocol }))];
  const line = `Stored format: version ${formatVersion}.`;
  if (nodes.every(({ protocol }) => protocol <= formatVersion)) return line;
  const behind = nodes.filter(({ protocol }) => protocol <= formatVersion).map(({ name }) => name);
  return `${line} It rises once these are upgraded: ${behind.join(", ") || "the name server"}.`;
}

async function status(options: ClientOptions): Promise<void> {
  const cluster = await withClient(options, ({ admin }) => admin.describeCluster());
  const { brokers, shards, nameServers } = cluster;
  const abandoned = cluster.risks.filter(({ kind }) => kind === "abandoned-group");
  const risks = cluster.risks.filter((risk) => !abandoned.includes(risk));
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
    { ...cluster, shards: shards.map((shard) => ({ ...shard, leader: shard.leader ?? null })) },
    table(
      ["BROKER", "ADDRESS", "STATE", "PROTOCOL", "ZONE"],
      brokers.map((broker) => [broker.name, broker.address, brokerState(broker), broker.protocol, broker.zone]),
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
        shard.inSync.join(","),
        formatLag(shard),
        stateOf(shard, cluster),
      ]),
    ),
    drains.length > 0 ? ["", ...drains] : [],
    "",
    formatVersionLine(cluster),
    "",
    risks.length > 0
      ? ["What this cluster would not survive:", ...risks.map(({ text }) => `- ${text}`)]
      : "This cluster survives the loss of any one broker or name server.",
    abandoned.length > 0 ? ["", "Abandoned:", ...abandoned.map(({ text }) => `- ${text}`)] : [],
  );
}

async function local(options: LocalOptions): Promise<void> {
  const { runLocalCluster } = await import("../server/cluster-local.js");
  await runLocalCluster(options);
}

export function registerCluster(program: Command): void {
  const cluster = program.command("cluster").description("Show and change the cluster, or try one out");
  const show = cluster.command("status").description("Show brokers and shards, and what the cluster would not survive");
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
