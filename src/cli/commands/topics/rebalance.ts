import type { Rebalance } from "../../../client/index.js";
import { counted } from "../../../common/util/count-text.js";
import { type ClientOptions, withClient } from "../../client.js";
import { note, printResult, table } from "../../output/output.js";

interface RebalanceOptions extends ClientOptions {
  queues?: number;
  dryRun?: boolean;
}

function describePlace({ queues, shards }: Rebalance): string {
  return `${counted(queues, "queue")} on ${counted(shards.length, "shard")}`;
}

function describeOutcome(name: string, result: Rebalance, dryRun: boolean): string[] {
  const { queuesBefore, queues, stayingKeys, unmovedShards } = result;
  const verb = queues === queuesBefore ? "already use" : dryRun ? "would use" : "now use";
  const lines = [`The order keys of ${name} ${verb} ${describePlace(result)}.`];
  if (stayingKeys > 0) lines.push(`Left in place, for a delayed or half message: ${counted(stayingKeys, "key")}.`);
  for (const shard of unmovedShards)
    lines.push(`Shard ${shard} kept all its keys: its delayed and half messages could not be read in time.`);
  if (dryRun) lines.push("Nothing was changed.");
  else if (queues > queuesBefore)
    lines.push("Each group finishes a key in its old queue before it starts the new one.");
  return lines;
}

export async function rebalance(name: string, options: RebalanceOptions): Promise<void> {
  const { queues, dryRun = false } = options;
  const result = await withClient(options, async ({ admin }): Promise<Rebalance> => {
    const plan = await admin.rebalanceTopic({ name, queues, dryRun: true });
    if (dryRun) return plan;
    if (plan.queues > plan.queuesBefore)
      note(`Moving order keys from ${counted(plan.queuesBefore, "queue")} to ${describePlace(plan)}.`);
    return admin.rebalanceTopic({ name, queues });
  });
  const rows = result.shards.map(({ shard, queuesBefore, queues }) => [shard, queuesBefore, queues]);
  const shards = table(["SHARD", "QUEUES WITH KEYS BEFORE", "AFTER"], rows);
  await printResult(options, result, shards, "", describeOutcome(name, result, dryRun));
}
