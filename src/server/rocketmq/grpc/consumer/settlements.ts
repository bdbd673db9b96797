/** The calls that end a lease or move its deadline. They need no session, so any gateway takes them. */
import { create } from "@bufbuild/protobuf";
import {
  type AckMessageEntry,
  type AckMessageRequest,
  type ChangeInvisibleDurationRequest,
  Code,
  type ForwardMessageToDeadLetterQueueRequest,
  type Status,
} from "../../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { AckRequestSchema, ExtendRequestSchema, NackRequestSchema } from "../../../../../gen/gantry/v1/consumer_pb.js";
import type { Principal } from "../../../api/access/access.js";
import type { Api } from "../../../api/api.js";
import type { Logger } from "../../../../common/util/logger.js";
import type { GatewayCaller } from "../session/caller.js";
import { parseHandle } from "./receipt-handle.js";
import { checkInvisibleMs } from "./invisible-time.js";
import { OK, overall, Refusal, statusOfCaught } from "../status.js";

const ACK_ENTRIES_MAX = 1024;

interface AckResult extends Pick<AckMessageEntry, "messageId" | "receiptHandle"> {
  status: Status;
}

function checkHeld({ stale }: { stale: readonly unknown[] }): void {
  if (stale.length === 0) return;
  const causes = "the message is settled already, or its invisible time ran out, or its broker changed";
  throw new Refusal(Code.INVALID_RECEIPT_HANDLE, `The receipt handle is no longer valid: ${causes}.`);
}

export async function acknowledge(
  { consumer }: Api,
  principal: Principal,
  request: AckMessageRequest,
  logger: Logger,
): Promise<{ status: Status; entries: AckResult[] }> {
  if (request.entries.length > ACK_ENTRIES_MAX) {
    throw new Refusal(Code.BAD_REQUEST, `Acknowledge at most ${ACK_ENTRIES_MAX} messages in one call.`);
  }
  const acknowledgeOne = async ({ messageId, receiptHandle }: AckMessageEntry): Promise<AckResult> => {
    try {
      const leases = [parseHandle(receiptHandle).lease];
      checkHeld(await consumer.ack(principal, create(AckRequestSchema, { leases })));
      return { messageId, receiptHandle, status: OK };
    } catch (caught) {
      return { messageId, receiptHandle, status: statusOfCaught(caught, logger) };
    }
  };
  const entries = await Promise.all(request.entries.map(acknowledgeOne));
  return { status: overall(entries), entries };
}

/** A push consumer makes this call to report a failed attempt. The group's backoff then replaces the time it asks for. */
export async function changeInvisibleTime(
  { consumer, polls }: Api,
  { principal, topicOf }: GatewayCaller,
  { topic, group, receiptHandle, invisibleDuration }: ChangeInvisibleDurationRequest,
): Promise<{ receiptHandle: string }> {
  const { lease, isPush } = parseHandle(receiptHandle);
  const leases = [lease];
  if (isPush) {
    const error = "The push consumer's listener failed.";
    checkHeld(await consumer.nack(principal, create(NackRequestSchema, { leases, error })));
  } else {
    const settings = polls.settings(principal, topicOf(topic), group?.name ?? "");
    const durationMs = BigInt(checkInvisibleMs(invisibleDuration, settings));
    checkHeld(await consumer.extend(principal, create(ExtendRequestSchema, { leases, durationMs })));
  }
  return { receiptHandle };
}

/** Succeeds even for a stale handle, because clients repeat this call for ever on any failure. */
export async function giveUp(
  { consumer }: Api,
  principal: Principal,
  { receiptHandle }: ForwardMessageToDeadLetterQueueRequest,
): Promise<object> {
  const leases = [parseHandle(receiptHandle).lease];
  await consumer.nack(principal, create(NackRequestSchema, { leases, giveUp: true, error: "The consumer gave up." }));
  return {};
}
