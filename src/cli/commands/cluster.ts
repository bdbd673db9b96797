import type { Command } from "commander";
import { type ClientOptions, addClientOptions, withClient } from "../client.js";
import { addExamples } from "../options.js";
import { printResult, table } from "../output.js";

async function status(options: ClientOptions): Promise<void> {
  const { brokers, shards } = await withClient(options, ({ admin }) => admin.describeCluster());
  await printResult(
    options,
    { brokers, shards: shards.map((shard) => ({ ...shard, leader: shard.leader ?? null })) },
    table(
      ["BROKER", "ADDRESS", "STATE"],
      brokers.map(({ name, address, live }) => [name, address, live ? "live" : "down"]),
    ),
    "",
    table(
      ["SHARD", "LEADER", "EPOCH", "REPLICAS", "IN SYNC"],
      shards.map(({ id, leader, epoch, replicas, inSync }) => [
        id,
        leader,
        epoch,
        replicas.join(","),
        inSync.join(","),
      ]),
    ),
  );
}

export function registerCluster(program: Command): void {
  const cluster = program.command("cluster").description("Show brokers and shards");
  const command = cluster.command("status").description("Show every broker, and who leads each shard").action(status);
  addExamples(addClientOptions(command), "gantry cluster status --json");
}
