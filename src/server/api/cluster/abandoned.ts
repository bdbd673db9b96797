import { create } from "@bufbuild/protobuf";
import type { Abandoned } from "../../../../gen/gantry/v1/group_pb.js";
import { type Risk, RiskSchema } from "../../../../gen/gantry/v1/name_server_pb.js";
import { quote } from "../../../common/model/errors.js";
import { counted } from "../../../common/util/count-text.js";
import { LIMITS } from "../../../common/model/limits.js";
import { mergeAbandoned } from "../../../common/model/reports/digests.js";
import type { Principal } from "../access/access.js";
import type { ClusterView } from "./cluster-view.js";
import type { ApiContext } from "../context.js";

const DAY_MS = 24 * 60 * 60 * 1000;

function describeAbandoned({ topic, group, member, sinceMs, messages }: Abandoned, nowMs: number): string {
  const days = counted(Math.max(1, Math.floor((nowMs - Number(sinceMs)) / DAY_MS)), "day");
  const where = `${quote(group)} of topic ${quote(topic)}`;
  const absence =
    member === ""
      ? `Group ${where} has had no consumer for ${days}`
      : `Member ${quote(member)} of group ${where} has been away for ${days}`;
  return `${absence}, and keeps ${counted(Number(messages), "message")} on disk.`;
}

function removalCommand({ topic, group, member }: Pick<Abandoned, "topic" | "group" | "member">): string {
  return member === ""
    ? `gantry group delete ${group} --topic ${topic}`
    : `gantry group delete-member ${group} --topic ${topic} --member ${member}`;
}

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
