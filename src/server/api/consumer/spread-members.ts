import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import { Mode } from "../../../../gen/gantry/v1/group_pb.js";
import type { Clock } from "../../../common/util/clock.js";
import { randomId } from "../../../common/model/ids.js";
import type { GroupRef, ShardApi } from "../../../common/model/shard-api.js";
import { encodeDelivery } from "../../../common/model/encoding/pull-responses.js";
import { CreditSink } from "../../../cluster/routing/credit-sink.js";
import { askEach, shardsOf, tellEach } from "../../../cluster/routing/shard-lookup.js";
import type { ApiContext } from "../context.js";

const JOINS_AT_ONCE = 64;

/** Joins with no credit, and leaves. The shard then holds messages under that name. */
async function introduce(shard: ShardApi, ref: GroupRef, name: string, clock: Clock): Promise<void> {
  const ignore = (): void => undefined;
  const sink = new CreditSink({ report: ignore, changed: ignore, end: ignore }, clock, encodeDelivery);
  const membership = await shard.join(ref, { id: randomId(), name, concurrency: 0, keepsSequence: false }, sink);
  membership.leave("stopped");
}

/** Registers a topic's named broadcast members on its new shards. A shard keeps messages only for members it knows. */
export async function spreadMembers(
  { shards, directory, clock }: Pick<ApiContext, "shards" | "directory" | "clock">,
  topic: TopicDefinition,
  gained: readonly number[],
): Promise<void> {
  const former = shardsOf(topic).filter((id) => !gained.includes(id));
  for (const group of gained.length > 0 ? directory.groups(topic.id) : []) {
    if (group.settings!.mode !== Mode.BROADCAST) continue;
    const ref = { topic, group };
    const statuses = await askEach(shards, former, (shard) => shard.describeGroup(ref));
    const names = [...new Set(statuses.flatMap(({ members }) => members.flatMap(({ name }) => name || [])))];
    for (let first = 0; first < names.length; first += JOINS_AT_ONCE) {
      const some = names.slice(first, first + JOINS_AT_ONCE);
      await tellEach(shards, gained, (shard) => Promise.all(some.map((name) => introduce(shard, ref, name, clock))));
    }
  }
}
