/**
 * A nack stores its error with each message, so one call can stand for tens of megabytes of log. It is applied a slice at
 * a time: in one turn of the event loop it would hold up the heartbeats, and the broker would lose its shards.
 * A deferral is stored as a failure is, and takes the same way.
 */
import { GantryError } from "../../../common/model/errors.js";
import type { LeaseSpan } from "../../../common/model/ids.js";
import type { Settlement } from "../../../common/model/shard-api.js";
import type { Memberships } from "../delivery/memberships.js";
import { outcomeUnknown } from "../journal.js";
import type { Needs } from "../parts.js";
import type { DeadLettering } from "./dead-lettering.js";
import { SLICE_FAILURES } from "./failure-walk.js";

type Deps = Needs<"journal"> & { memberships: Pick<Memberships, "settle">; deadLettering: Pick<DeadLettering, "done"> };

/** In the order of delivery, so that a sequence's first failure comes before those behind it. No lease comes twice. */
function* slicesOf(leases: readonly LeaseSpan[]): Generator<LeaseSpan[]> {
  const ends = new Map<string, number>();
  let slice: LeaseSpan[] = [];
  let room = SLICE_FAILURES;
  for (const { member, first, count } of leases.toSorted((a: LeaseSpan, b: LeaseSpan): number => a.first - b.first)) {
    for (let next = Math.max(first, ends.get(member) ?? 0); next < first + count;) {
      if (room === 0) {
        yield slice;
        [slice, room] = [[], SLICE_FAILURES];
      }
      const taken = Math.min(room, first + count - next);
      slice.push({ member, first: next, count: taken });
      room -= taken;
      ends.set(member, (next += taken));
    }
  }
  yield slice;
}

/** The first slice is applied before this returns. Resolves with the stale leases, once all is committed. */
export async function nackInSlices(
  { journal, memberships, deadLettering }: Deps,
  leases: readonly LeaseSpan[],
  nack: Settlement,
  owner: string | undefined,
): Promise<LeaseSpan[]> {
  const stale: LeaseSpan[][] = [];
  try {
    for (const slice of slicesOf(leases)) {
      if (journal.stopped) throw journal.stopped;
      stale.push(memberships.settle(slice, nack, owner));
      await deadLettering.done();
      await journal.committed();
    }
  } catch (caught) {
    throw stale.length > 0 && journal.stopped ? outcomeUnknown(GantryError.from(caught)) : caught;
  }
  return stale.flat();
}
