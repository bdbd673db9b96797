import { it } from "vitest";
import { SLOW } from "../../cluster/process-cluster.js";
import { rebalanceUnderLoad } from "../../cluster/rebalance-trial.js";
import { releaseSdk } from "../../support/release.js";

it("rebalances a topic that the release's SDK is using", SLOW, async () => {
  await rebalanceUnderLoad((await releaseSdk()).connect);
});
