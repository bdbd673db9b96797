import type { Command } from "commander";
import { formatSize, parseAddress } from "../../app/config-values.js";
import type { ClusterDescription } from "../../client/index.js";
import { DEFAULTS } from "../../model/limits.js";
import { type ClientOptions, addClientOptions, withClient } from "../client.js";
import { addExamples, argument, nonEmpty } from "../options.js";
import { printResult, table } from "../output.js";
import type { LocalOptions } from "./cluster-local.js";

type Shard = ClusterDescription["shards"][number];

function formatLag({ leader, replicas, lagBytes }: Shard): string {
  return replicas
    .filter((name) => name !== leader)
    .map((name) => `${name}=${Object.hasOwn(lagBytes, name) ? formatSize(lagBytes[name]!) : "?"}`)
    .join(",");
}

function stateOf({ leader, replicas, inSync, single }: Shard, isLive: (broker?: string) => boolean): string {
  const liveCopies = inSync.filter(isLive).length;
  if (!isLive(leader) || liveCopies < Math.min(2, inSync.length)) return "unavailable";
  if (single) return "single";
  return liveCopies < replicas.length ? "degraded" : "ok";
}

async function status(options: ClientOptions): Promise<void> {
  const { brokers, shards } = await withClient(options, ({ admin }) => admin.describeCluster());
  const isLive = (broker?: string): boolean => brokers.some(({ name, live }) => live && name === broker);
  await printResult(
    options,
    { brokers, shards: shards.map((shard) => ({ ...shard, leader: shard.leader ?? null })) },
    table(
      ["BROKER", "ADDRESS", "STATE", "ZONE"],
      brokers.map(({ name, address, live, zone }) => [name, address, live ? "live" : "down", zone]),
    ),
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
        stateOf(shard, isLive),
      ]),
    ),
  );
}

async function local(options: LocalOptions): Promise<void> {
  const { runLocalCluster } = await import("./cluster-local.js");
  await runLocalCluster(options);
}

export function registerCluster(program: Command): void {
  const cluster = program.command("cluster").description("Show brokers and shards, or try out a cluster");
  const show = cluster.command("status").description("Show every broker, and each shard's leader and copies");
  addExamples(addClientOptions(show.action(status)), "gantry cluster status --json");
  const run = cluster
    .command("local")
    .description("Run a name server and three brokers on this machine, for trying out")
    .option("--data <dir>", "where their data and logs go", nonEmpty, "./gantry-cluster")
    .option(
      "--listen <host:port>",
      "the name server's address; the brokers take ports 10, 20 and 30 above it",
      argument(parseAddress),
      DEFAULTS.address,
    )
    .option("--json", "print JSON, for scripts");
  addExamples(run.action(local), "gantry cluster local");
}
