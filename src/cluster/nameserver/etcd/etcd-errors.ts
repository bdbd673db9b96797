import { status, type StatusObject } from "@grpc/grpc-js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { WORDING } from "../../../common/rpc/grpc-internals.js";

export type EtcdFailure = Pick<StatusObject, "code" | "details">;

/** Whether the call failed only because its token is old, so that a new login would help. */
export function isStaleToken({ code, details }: EtcdFailure): boolean {
  return code === status.UNAUTHENTICATED || /revision of auth store is old|invalid auth token/.test(details);
}

/** The error for a refusal that every member would repeat. Undefined if another try may succeed. */
export function refusalOf({ code, details }: EtcdFailure): GantryError | undefined {
  const reason = `etcd refused the call: ${quote(details)}.`;
  if (/authentication failed|user name is empty/.test(details) || code === status.UNAUTHENTICATED) {
    const hint = "Check --etcd-user, and the password in --etcd-password-file or GANTRY_ETCD_PASSWORD.";
    return new GantryError("UNAUTHENTICATED", reason, { hint });
  }
  if (code === status.PERMISSION_DENIED) {
    const hint = "Give the etcd user a role that may read and write the keys under --etcd-prefix.";
    return new GantryError("PERMISSION_DENIED", reason, { hint });
  }
  if (/database space exceeded/.test(details)) {
    const hint = "Compact and defragment etcd, then run: etcdctl alarm disarm";
    return new GantryError("DISK_FULL", reason, { hint, retryable: true });
  }
  if (/too large|too many operations|larger than max/.test(details)) {
    const hint = "Keep etcd's --max-txn-ops and --max-request-bytes at their defaults, or above.";
    return new GantryError("LIMIT_EXCEEDED", reason, { hint });
  }
  if (code === status.UNIMPLEMENTED) {
    return new GantryError("ADDRESS_UNUSABLE", `The server that --etcd names is not etcd: ${quote(details)}.`, {
      hint: "Give etcd's client port, usually 2379.",
    });
  }
  // A revision that was compacted, or a lease that has expired: the caller starts afresh.
  if (code === status.OUT_OF_RANGE || code === status.NOT_FOUND)
    return new GantryError("UNAVAILABLE", reason, { hint: "Try again.", retryable: true });
  return undefined;
}

export function mayHaveArrived({ details }: EtcdFailure): boolean {
  return !WORDING.neverLeft.test(details);
}

export function unanswered(
  endpoints: readonly string[],
  { details }: EtcdFailure,
  outcomeUnknown: boolean,
): GantryError {
  const cause = WORDING.lastError.exec(details)?.[1] ?? details;
  return new GantryError("UNAVAILABLE", `etcd at ${endpoints.join(",")} is not answering: ${quote(cause)}.`, {
    hint: "Check that most of its members run, and that --etcd-ca and --etcd-cert fit them. Sending and consuming go on.",
    retryable: true,
    outcomeUnknown,
  });
}
