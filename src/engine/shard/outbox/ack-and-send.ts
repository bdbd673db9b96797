/** Acknowledges leases and takes in what their handlers emitted, in one append. A lease that has ended emits nothing. */
import type { OutboxBatch } from "../../../../gen/gantry/store/v1/records_pb.js";
import type { LeaseSpan } from "../../../common/model/ids.js";
import type { EmittedBatch, TopicBatch } from "../../../common/model/shard-api.js";
import { RangeSet } from "../../../common/util/range-set.js";
import type { Space } from "../../log/log-store.js";
import type { Memberships } from "../delivery/memberships.js";
import type { Needs } from "../parts.js";
import type { SpaceHolders } from "../retention/space-holders.js";
import type { Emitter } from "./emitter.js";
import type { OutboxRelay } from "./outbox-relay.js";

type Deps = Needs<"journal" | "counters" | "logger"> & {
  readonly memberships: Pick<Memberships, "settle">;
  readonly emitter: Emitter;
  readonly relay: Pick<OutboxRelay, "waitFor">;
  readonly space: Space;
  readonly holders: SpaceHolders;
};

function emittedBy(
  emitted: readonly EmittedBatch[],
  leases: readonly LeaseSpan[],
  stale: readonly LeaseSpan[],
): TopicBatch[] {
  const acknowledged = new RangeSet();
  for (const { first, count } of leases) acknowledged.add(first, first + count);
  for (const { first, count } of stale) acknowledged.remove(first, first + count);
  return emitted.map(({ topic, messages, sources }) => ({
    topic,
    messages: messages.filter((_, index) => acknowledged.has(sources[index]!)),
  }));
}

/**
 * Returns the stale leases. The answer also waits a short while for other shards to store their messages, so that a
 * caller normally finds them there, and so that the outbox slows its sender down.
 */
export async function ackAndSend(
  deps: Deps,
  leases: readonly LeaseSpan[],
  emitted: readonly EmittedBatch[],
  owner: string | undefined,
): Promise<LeaseSpan[]> {
  const { journal, counters, logger, memberships, emitter, relay, space, holders } = deps;
  if (journal.stopped) throw journal.stopped;
  const shortage = space.spaceShortage;
  if (shortage) throw owner ? holders.conceal(shortage, logger) : holders.explain(shortage);
  emitter.checkRoom(emitted);
  let outgoing: OutboxBatch[] = [];
  const stale = memberships.settle(leases, { kind: "ack" }, owner, (group, records, ended) => {
    const batches = emittedBy(emitted, leases, ended);
    outgoing = emitter.begin(batches, { groupId: group.id }).writeWith(records);
    for (const { messages } of batches) counters.ofGroup(group).emitted += messages.length;
  });
  await journal.committed();
  if (outgoing.length > 0) await relay.waitFor(outgoing);
  return stale;
}
