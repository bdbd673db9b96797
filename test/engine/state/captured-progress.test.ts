import { create, fromBinary } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { GroupDefinedSchema, QueueChangeSchema } from "../../../gen/gantry/store/v1/records_pb.js";
import { GroupsSectionSchema } from "../../../gen/gantry/store/v1/snapshot_pb.js";
import { finish } from "../../../src/engine/state/groups/groups-section.js";
import { Groups } from "../../../src/engine/state/groups/groups.js";

// A crash may undo the later changes. A message that the snapshot had passed without its failure would then be lost.
test.each([false, true])("a snapshot has nothing that happened after its capture (packed: %s)", (packsPassed) => {
  const groups = new Groups();
  groups.define(
    create(GroupDefinedSchema, { definition: { id: "g", topicId: "t", version: 1, settings: {} } }),
    undefined,
  );
  const progress = groups.byId.get("g")!.subscriptions.get("")!.use(0);
  const change = (offset: number) =>
    create(QueueChangeSchema, {
      packsPassed,
      passed: [offset, offset + 2],
      suspected: [offset, offset + 1],
      failures: [{ offset }],
      parked: [{ key: "k", from: offset + 1, through: offset + 1, count: 1 }],
    });
  progress.apply(change(10));
  const [atOnce, later] = [finish(groups.capture()), groups.capture()];
  progress.apply(change(20));
  expect(fromBinary(GroupsSectionSchema, finish(later))).toEqual(fromBinary(GroupsSectionSchema, atOnce));
});
