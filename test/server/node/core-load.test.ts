import { create } from "@bufbuild/protobuf";
import { expect, it } from "vitest";
import { CopyReportSchema } from "../../../gen/gantry/peer/v1/registry_pb.js";
import { BrokerRecordSchema } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { ClusterView } from "../../../src/server/api/cluster/cluster-view.js";
import { clusterFindings } from "../../../src/server/api/diagnosis/cluster-findings.js";
import { watchCoreLoad } from "../../../src/server/node/core-load.js";
import { ManualClock } from "../../support/manual-clock.js";

it("calls a core busy after 10 s with no time to spare, unless the machine held it back", async () => {
  const clock = new ManualClock();
  const use = { activeMs: 0, cpuMs: 0 };
  const isBusy = watchCoreLoad(clock, () => ({ ...use }));
  const run = async (active: number, cpu: number) => {
    use.activeMs += active * 5000;
    use.cpuMs += cpu * 5000;
    await clock.advance(5000);
    return isBusy();
  };
  expect([await run(1, 1), await run(0.95, 1), await run(0.5, 1)]).toEqual([false, true, false]);
  expect([await run(1, 0.3), await run(1, 0.3)]).toEqual([false, false]);
});

it("names the broker and the shards of a busy core", () => {
  const brokers = ["a", "b"].map((name) => create(BrokerRecordSchema, { name, live: true }));
  const reports = [
    { broker: "a", shard: 0, coreBusy: true },
    { broker: "a", shard: 1 },
    { broker: "b", shard: 0 },
  ].map((report) => create(CopyReportSchema, report));
  expect(clusterFindings(new ClusterView(brokers, [], reports))).toMatchObject([
    {
      kind: "core-limited",
      text: expect.stringMatching(/^Broker a .* shard 0 has/),
      advice: expect.stringContaining("--cores"),
    },
  ]);
});
