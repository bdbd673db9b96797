import { create } from "@bufbuild/protobuf";
import { type LeaseRange, LeaseRangeSchema, type RefusedLeases } from "../../../../gen/gantry/v1/consumer_pb.js";
import { quote } from "../../../common/model/errors.js";
import { formatLease, type LeaseSpan, parseLease, shardOfMemberHandle } from "../../../common/model/ids.js";
import { LIMITS } from "../../../common/model/limits.js";
import { RangeSet } from "../../../common/util/range-set.js";
import { checkCount, checkRange, invalidField } from "../checks.js";

/** Leases that the ranges of one call may cover together: those of many full pulls. */
const COVERED_LEASES_MAX = 16 * LIMITS.pullMessages;
/** Leaves room for the other fields, within the 4 MiB that clients accept. */
const STALE_BYTES_MAX = 4 * 1024 * 1024 - 1024;
const HANDLE_FRAMING_BYTES = 2;
const RANGE_FRAMING_BYTES = 8;

export interface LeaseList {
  readonly leases: readonly string[];
  readonly ranges: readonly LeaseRange[];
}

/** Parses a request's leases and ranges into spans, in the order given. Consecutive leases share a span. */
export function checkLeases({ leases, ranges }: LeaseList): LeaseSpan[] {
  checkCount("leases", leases.length + ranges.length, LIMITS.leasesPerCall, "leases and ranges");
  const spans: { member: string; first: number; count: number }[] = [];
  let covered = 0;
  const add = (field: string, handle: string, count: number): void => {
    const lease = parseLease(handle);
    if (!lease)
      throw invalidField(field, `${quote(handle)} is not a lease`, "Use the lease field of a pulled message.");
    const last = spans.at(-1);
    if (last?.member === lease.member && last.first + last.count === lease.number) last.count += count;
    else spans.push({ member: lease.member, first: lease.number, count });
    covered += count;
  };
  for (const handle of leases) add("leases", handle, 1);
  for (const { first, count } of ranges) {
    checkRange("ranges.count", count, 1, COVERED_LEASES_MAX);
    add("ranges.first", first, count);
  }
  checkCount("ranges", covered, COVERED_LEASES_MAX, "leases");
  return spans;
}

export function checkMemberHandles(handles: readonly string[]): void {
  checkCount("members", handles.length, LIMITS.leasesPerCall, "members");
  for (const handle of handles) {
    if (shardOfMemberHandle(handle) !== undefined) continue;
    throw invalidField("members", `${quote(handle)} is not a member handle`, "Use those in the pull's first response.");
  }
}

/** The answer to a settlement. */
export interface Settled {
  readonly stale: LeaseRange[];
  readonly staleOmitted: number;
  readonly staleLeases: string[];
  /** Only for an acknowledgement that sends. */
  readonly refused?: RefusedLeases[];
}

/** The handles whose leases are in one of the spans. */
function handlesIn(spans: readonly LeaseSpan[], handles: readonly string[]): string[] {
  if (spans.length === 0) return [];
  const byMember = new Map<string, RangeSet>();
  for (const { member, first, count } of spans) {
    if (!byMember.has(member)) byMember.set(member, new RangeSet());
    byMember.get(member)!.add(first, first + count);
  }
  return handles.filter((handle) => {
    const { member, number } = parseLease(handle)!;
    return byMember.get(member)?.has(number);
  });
}

/**
 * Builds the answer for the stale `spans`. The stale handles always fit one response. Ranges fill the room that is left,
 * and the leases of the ranges that do not fit are only counted.
 */
export function listStale(spans: readonly LeaseSpan[], handles: readonly string[]): Settled {
  const staleLeases = handlesIn(spans, handles);
  let roomBytes = staleLeases.reduce((room, handle) => room - handle.length - HANDLE_FRAMING_BYTES, STALE_BYTES_MAX);
  const stale: LeaseRange[] = [];
  for (const { member, first: number, count } of spans.slice(0, LIMITS.leasesPerCall)) {
    const first = formatLease(member, number);
    if ((roomBytes -= first.length + RANGE_FRAMING_BYTES) < 0) break;
    stale.push(create(LeaseRangeSchema, { first, count }));
  }
  const staleOmitted = spans.slice(stale.length).reduce((sum, { count }) => sum + count, 0);
  return { stale, staleOmitted, staleLeases };
}
