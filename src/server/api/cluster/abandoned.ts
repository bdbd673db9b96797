import { create } from "@bufbuild/protobuf";
import type { Abandoned } from "../../../../gen/gantry/v1/group_pb.js";
import { type Risk, RiskSchema } from "../../../../gen/gantry/v1/name_server_pb.js";
import { describeAbandoned, removalCommand } from "../../../common/model/reports/abandoned.js";
import { LIMITS } from "../../../common/model/limits.js";
import { mergeAbandoned } from "../../../common/model/reports/digests.js";
import type { Principal } from "../access/access.js";
import type { ClusterView } from "./cluster-view.js";
import type { ApiContext } from "../context.js";

/** The abandoned groups and members that the shards' leaders report, as far as the principal may see them. */
export function abandonedRisks(
  { access, directory, clock }: ApiContext,
  principal: Principal,
  view: ClusterView,
): Risk[] {
  const isVisible = ({ topic, group }: Abandoned): boolean => {
    const id = directory.topic(topic)?.id;
    const exists = id !== undefined && directory.group(id, group) !== undefined;
    return exists && access.allows(principal, "inspect", { topic, group });
  };
  const reported = view.shards.flatMap((shard) => view.leaderReport(shard)?.abandoned ?? []);
  return mergeAbandoned(reported.filter(isVisible), LIMITS.abandonedListed).map((one) => {
    const remedy = `Start its consumer, or remove it with: ${removalCommand(one)}`;
    return create(RiskSchema, { kind: "abandoned-group", text: `${describeAbandoned(one, clock.wallMs())} ${remedy}` });
  });
}
