/** Lists the messages that hold up a group's sequences, and counts the failed messages that are being tried. */
import type { ListBlockersRequest } from "../../../../gen/gantry/v1/admin_pb.js";
import type { Blocker, Selection } from "../../../../gen/gantry/v1/group_pb.js";
import { textMatcher } from "../../../common/util/text-search.js";
import { compileSelection } from "../../state/groups/selection.js";
import type { OpenGroup } from "../definitions.js";
import { describeGroup, type GroupStatusDeps } from "./group-status.js";
import { formatToken, parseToken } from "./page-token.js";

/** One page. Its token is the place of the next blocker, in the order in which a group's status lists them. */
export async function listBlockers(
  deps: GroupStatusDeps,
  open: OpenGroup,
  { search, pageSize, pageToken }: ListBlockersRequest,
): Promise<{ blockers: Blocker[]; nextPageToken: string }> {
  const members = new Map([...open.group.subscriptions.keys()].map((member, index) => [member, index]));
  const placeOf = ({ member, queue, damaged, offset }: Blocker): number[] => [
    members.get(member) ?? members.size,
    queue,
    damaged ? 0 : 1,
    Number(offset),
  ];
  const from = parseToken(pageToken, 4);
  const matches = textMatcher(search);
  const blockers: Blocker[] = [];
  let nextPageToken = "";
  await describeGroup(deps, open, (blocker: Blocker): boolean => {
    const place = placeOf(blocker);
    const differs = place.findIndex((part, index) => part !== from[index]);
    if ((differs >= 0 && place[differs]! < from[differs]!) || !matches(blocker.orderKey, blocker.error)) return true;
    if (blockers.length < pageSize) blockers.push(blocker);
    else nextPageToken ||= formatToken(...place);
    return nextPageToken === "";
  });
  return { blockers, nextPageToken };
}

/** A retry or a skip leaves these alone, since their member may yet acknowledge them. */
export async function countRunning(
  { state, reader, memberships }: GroupStatusDeps,
  { topic, group }: OpenGroup,
  selection: Selection,
): Promise<number> {
  const { mayMatch, matches } = compileSelection(selection, state.shard);
  let count = 0;
  for (const [member, subscription] of [...group.subscriptions]) {
    const leases = memberships.dispatcherOf(subscription)?.view.members.flatMap((one) => one.leases.all()) ?? [];
    for (const { queue, terms } of leases) {
      const { failure } = terms;
      if (!failure || !mayMatch({ ...failure, member, queue })) continue;
      const message = matches && (await reader.failedMessage(topic, group.id, queue, failure));
      if (!matches || (message && matches(message))) count++;
    }
  }
  return count;
}
