/** A client's own limit on retries, `maxReconsumeTimes`, and how a failure is reported under it. */
import { create } from "@bufbuild/protobuf";
import { NackRequestSchema } from "../../../../../gen/gantry/v1/consumer_pb.js";
import type { Principal } from "../../../api/access/access.js";
import type { GroupName } from "../../../api/consumer/offset-api.js";
import { ROCKETMQ_ATTEMPTS } from "../../groups.js";
import type { Peer } from "../peer.js";
import type { FrontContext } from "../service.js";
import { CLIENT_REQUEST } from "../wire/codes.js";

/** Clients do not send their listener's error. */
const LISTENER_FAILED = "The consumer's listener failed.";
export const DEFAULT_RETRIES: number = ROCKETMQ_ATTEMPTS - 1;
const ASK_TIMEOUT_MS = 30_000;
/** The client's report is not standard JSON, so this setting is found in its text. */
const RETRIES_SETTING = /"maxReconsumeTimes":"?(-?\d{1,10})/;

export interface Failure {
  readonly giveUp: boolean;
  /** Undefined takes the group's backoff. */
  readonly delayMs: number | undefined;
  /** The client's limit. Undefined or negative if it has named none. */
  readonly retriesMax: number | undefined;
}

/** A pop does not carry the client's limit, so this asks the client for its settings. Undefined if it reports none. */
export async function askRetriesMax(peer: Peer, consumerGroup: string, clientId: string): Promise<number | undefined> {
  const fields = { consumerGroup, clientId, jstackEnable: false };
  const report = await peer.call(CLIENT_REQUEST.consumerReport, { fields }, ASK_TIMEOUT_MS);
  const setting = RETRIES_SETTING.exec(report?.body.toString("latin1") ?? "");
  if (!setting) return undefined;
  return Number(setting[1]) === -1 ? DEFAULT_RETRIES : Math.max(0, Number(setting[1]));
}

/** A client that names the default limit has not chosen one, and leaves the limit to the group. */
function attemptsMaxOf({ retriesMax = -1 }: Failure): number | undefined {
  return retriesMax < 0 || retriesMax === DEFAULT_RETRIES ? undefined : retriesMax + 1;
}

/** What the shard is told when this attempt has failed. */
export function reportOf(failure: Failure, attempt: number): { error: string; giveUp: boolean; delayMs?: number } {
  const giveUp = failure.giveUp || attempt >= (attemptsMaxOf(failure) ?? Infinity);
  const { delayMs } = failure;
  return { error: LISTENER_FAILED, giveUp, ...(!giveUp && delayMs !== undefined && { delayMs }) };
}

/** Reports the failure of a leased message. A client's higher limit raises that of a group that still has the default. */
export async function failLease(
  { api }: FrontContext,
  principal: Principal,
  name: GroupName,
  { lease, attempt }: { readonly lease: string; readonly attempt: number },
  failure: Failure,
): Promise<{ stale: readonly unknown[] }> {
  const { error, giveUp, delayMs } = reportOf(failure, attempt);
  const attemptsMax = attemptsMaxOf(failure);
  if (!giveUp && attemptsMax && attempt >= ROCKETMQ_ATTEMPTS)
    await api.offsets.raiseAttempts(principal, name, ROCKETMQ_ATTEMPTS, attemptsMax);
  const nack = { leases: [lease], error, giveUp, delayMs: delayMs === undefined ? undefined : BigInt(delayMs) };
  return api.consumer.nack(principal, create(NackRequestSchema, nack));
}
