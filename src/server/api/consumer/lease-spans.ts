import { create } from "@bufbuild/protobuf";
import { type LeaseRange, LeaseRangeSchema } from "../../../../gen/gantry/v1/consumer_pb.js";
import { quote } from "../../../common/model/errors.js";
import { formatLease, type LeaseSpan, parseLease, shardOfMemberHandle } from "../../../common/model/ids.js";
import { LIMITS } from "../../../common/model/limits.js";
import { checkCount, checkRange, invalidField } from "../checks.js";

/** Leases that the ranges of one call may cover together: those of many full pulls. */
const COVERED_LEASES_MAX = 16 * LIMITS.pullMessages;

export interface LeaseList {
  readonly leases: readonly string[];
  readonly ranges: readonly LeaseRange[];
}

/** In the order given, with neighbours joined. */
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
}

/** A range takes at most 63 bytes, so as many as a call may name fit one response. Those past that are only counted. */
export function listStale(spans: readonly LeaseSpan[]): Settled {
  const stale = spans
    .slice(0, LIMITS.leasesPerCall)
    .map(({ member, first, count }) => create(LeaseRangeSchema, { first: formatLease(member, first), count }));
  const staleOmitted = spans.slice(LIMITS.leasesPerCall).reduce((sum, { count }) => sum + count, 0);
  return { stale, staleOmitted };
}
