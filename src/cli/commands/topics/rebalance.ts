import type { Rebalance } from "../../../client/index.js";
import { describeRebalance, describeSpread } from "../../../common/model/reports/outcomes.js";
import { counted } from "../../../common/util/count-text.js";
import { type ClientOptions, withClient } from "../../client.js";
import { note, printResult, table } from "../../output/output.js";

interface RebalanceOptions extends ClientOptions {
  queues?: number;
  dryRun?: boolean;
}

export async function rebalance(name: string, options: RebalanceOptions): Promise<void> {
  const { queues, dryRun = false } = options;
  const result = await withClient(options, async ({ admin }): Promise<Rebalance> => {
    const plan = await admin.rebalanceTopic({ name, queues, dryRun: true });
    if (dryRun) return plan;
    if (plan.queues > plan.queuesBefore)
      note(`Moving order keys from ${counted(plan.queuesBefore, "queue")} to ${describeSpread(plan)}.`);
    return admin.rebalanceTopic({ name, queues });
  });
  const rows = result.shards.map(({ shard, queuesBefore, queues }) => [shard, queuesBefore, queues]);
  const shards = table(["SHARD", "QUEUES WITH KEYS BEFORE", "AFTER"], rows);
  await printResult(
    options,
    result,
    shards,
    "",
    describeRebalance(name, result, dryRun),
    dryRun ? ["Nothing was changed."] : [],
  );
}
