/** What a subscription has yet to finish of the messages that were in this shard's queues when their keys moved. */
import { Order } from "../../../../gen/gantry/v1/group_pb.js";
import { hashOfKey } from "../../../common/model/messages/key-hash.js";
import { movedQueue } from "../../../common/model/messages/key-steps.js";
import { type GroupState, UNNAMED_PREFIX } from "../../state/groups/groups.js";
import type { KeyMove, TopicState } from "../../state/topics.js";

const KEYS_LISTED_MAX = 10_000;

export interface UnfinishedKeys {
  readonly any: boolean;
  readonly keyHashes: number[];
}

const ANY: UnfinishedKeys = { any: true, keyHashes: [] };

export function unfinishedKeys(topic: TopicState, group: GroupState, member: string, move: KeyMove): UnfinishedKeys {
  const subscription = group.subscriptions.get(member);
  const hashes = new Set<number>();
  for (const [number, end] of Object.entries(move.ends)) {
    const { number: queue, earliest, jumps } = topic.queue(Number(number));
    if (!subscription) {
      // An unnamed member starts at the latest message when it comes here, and a named one where the group did.
      if (!member.startsWith(UNNAMED_PREFIX) && Math.max(group.starts[queue] ?? 0, earliest) < end) return ANY;
      continue;
    }
    const progress = subscription.queue(queue);
    const earlierJumps = jumps.filter((jump) => jump.end <= end);
    if (earliest < end && progress.unpassedBelow(end, earlierJumps) > 0) return ANY;
    const failures = [...progress.failures.values()].filter(({ offset }) => offset < end);
    if (group.settings.order === Order.QUEUE && failures.length > 0) return ANY;
    const parked = [...progress.parked.values()].filter(({ from }) => from < end);
    for (const key of [...failures.map(({ orderKey }) => orderKey), ...parked.map(({ key }) => key)]) {
      const hash = hashOfKey(key);
      if (key !== "" && movedQueue(hash, move) >= 0) hashes.add(hash);
    }
    if (hashes.size > KEYS_LISTED_MAX) return ANY;
  }
  return { any: false, keyHashes: [...hashes] };
}
