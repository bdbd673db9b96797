/** When two sends are the same. */
import type { IdempotencyKeys } from "../../../../gen/gantry/store/v1/records_pb.js";
import { sendDigestIn } from "../../../common/model/encoding/origin.js";
import type { Receipt } from "../../../common/model/encoding/send-results.js";
import { idempotencyKeyOf, orderKeyOf, originOf } from "./message-fields.js";
import type { EventInit } from "./records.js";
import { encodeReceipts } from "../../../common/model/encoding/receipts.js";
import type { MessageBytes, StoredMessage } from "./run.js";

/** A send repeats an earlier one of its topic if both fields are equal. */
export interface SendIdentity {
  readonly key: string;
  /**
   * The order key. The order key picks the shard that remembers the send, so without it the answer would depend on
   * where the queues are placed. For a key that a client library generated, which may not be unique, this is the send's
   * digest.
   */
  readonly scope: string;
  /** A repeat can only be a library's resend, and never another caller's attempt. */
  readonly isDigested: boolean;
}

/** `key` is the message's own, for a caller that has read it already. */
export function identityOf(message: MessageBytes, key: string = idempotencyKeyOf(message)): SendIdentity | undefined {
  if (key === "") return undefined;
  const digest = sendDigestIn(originOf(message));
  return { key, scope: digest ?? orderKeyOf(message), isDigested: digest !== undefined };
}

/** Equal for equal identities, and for no others. */
export function identityText(key: string, scope: string): string {
  return `${key.length}:${key}${scope}`;
}

export interface KeyUse {
  readonly identity: SendIdentity;
  readonly receipt: Receipt;
}

export function keysRecord(topicId: string, timeMs: number, uses: readonly KeyUse[]): EventInit {
  const value: Omit<IdempotencyKeys, "$typeName"> = {
    topicId,
    timeMs: Math.floor(timeMs),
    keys: uses.map(({ identity }: KeyUse): string => identity.key),
    scopes: uses.map(({ identity }: KeyUse): string => identity.scope),
    receipts: encodeReceipts(uses.map(({ receipt }: KeyUse): Receipt => receipt)),
  };
  return { case: "idempotencyKeys", value };
}

/**
 * The key records for delayed or half messages that are being enqueued. They restart the keys' window, and prove that
 * the messages were enqueued even after retention has removed them.
 */
export function enqueuedKeysRecords(
  topicId: string,
  shard: number,
  timeMs: number,
  messages: readonly StoredMessage[],
): EventInit[] {
  const uses = messages.flatMap((message: StoredMessage): KeyUse[] => {
    const { epoch, serial, queue, offset } = message;
    const identity = identityOf(message);
    return identity ? [{ identity, receipt: { shard, epoch, serial, queue, offset, duplicate: false } }] : [];
  });
  return uses.length > 0 ? [keysRecord(topicId, timeMs, uses)] : [];
}
