/** The protocol reports a failure in a response's status, under gRPC's OK. */
import { create } from "@bufbuild/protobuf";
import { Code, type Status, StatusSchema } from "../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { type ErrorCode, GantryError } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import { MESSAGE_LIMITS } from "../../../common/model/messages/message-rules.js";
import { BODY_ENCODING_FIELD } from "../bodies.js";
import { failureText, logIfUnexpected } from "../failures.js";

export const OK: Status = create(StatusSchema, { code: Code.OK, message: "OK" });

/** A failure that has a status of its own. */
export class Refusal extends Error {
  constructor(
    readonly code: Code,
    text: string,
  ) {
    super(text);
  }
}

/** MESSAGE_NOT_FOUND is missing on purpose: the Node client takes it for success. */
const CODES: Partial<Record<ErrorCode, Code>> = {
  INVALID_ARGUMENT: Code.BAD_REQUEST,
  LIMIT_EXCEEDED: Code.BAD_REQUEST,
  INVALID_FILTER: Code.ILLEGAL_FILTER_EXPRESSION,
  GROUP_MISMATCH: Code.ILLEGAL_FILTER_EXPRESSION,
  TOPIC_NOT_FOUND: Code.TOPIC_NOT_FOUND,
  GROUP_NOT_FOUND: Code.CONSUMER_GROUP_NOT_FOUND,
  MESSAGE_NOT_FOUND: Code.NOT_FOUND,
  TRANSACTION_NOT_FOUND: Code.INVALID_TRANSACTION_ID,
  TRANSACTION_CONFLICT: Code.BAD_REQUEST,
  EARLIER_SEND_FAILED: Code.BAD_REQUEST,
  UNAUTHENTICATED: Code.UNAUTHORIZED,
  PERMISSION_DENIED: Code.FORBIDDEN,
  BROKER_BUSY: Code.TOO_MANY_REQUESTS,
  NOT_LEADER: Code.HA_NOT_AVAILABLE,
  UNAVAILABLE: Code.HA_NOT_AVAILABLE,
  TIMEOUT: Code.PROXY_TIMEOUT,
};

/** The statuses for bad input, by the error's `field`. */
const INPUT_CODES: ReadonlyMap<string | undefined, Code> = new Map([
  [MESSAGE_LIMITS.body.field, Code.MESSAGE_BODY_TOO_LARGE],
  [MESSAGE_LIMITS.batchBytes.field, Code.PAYLOAD_TOO_LARGE],
  [MESSAGE_LIMITS.tag.field, Code.ILLEGAL_MESSAGE_TAG],
  [MESSAGE_LIMITS.lookupKeys.field, Code.ILLEGAL_MESSAGE_KEY],
  [MESSAGE_LIMITS.orderKey.field, Code.ILLEGAL_MESSAGE_GROUP],
  [MESSAGE_LIMITS.idempotencyKey.field, Code.ILLEGAL_MESSAGE_ID],
  [MESSAGE_LIMITS.propertyName.field, Code.ILLEGAL_MESSAGE_PROPERTY_KEY],
  [MESSAGE_LIMITS.properties.field, Code.MESSAGE_PROPERTIES_TOO_LARGE],
  [MESSAGE_LIMITS.deliverAt.field, Code.ILLEGAL_DELIVERY_TIME],
  [BODY_ENCODING_FIELD, Code.MESSAGE_CORRUPTED],
  ["topic", Code.ILLEGAL_TOPIC],
  ["group", Code.ILLEGAL_CONSUMER_GROUP],
]);

function codeOf({ code, field }: GantryError): Code {
  return INPUT_CODES.get(field) ?? CODES[code] ?? Code.INTERNAL_SERVER_ERROR;
}

export function toStatus(caught: unknown): Status {
  if (caught instanceof Refusal) return create(StatusSchema, { code: caught.code, message: caught.message });
  const error = GantryError.from(caught);
  return create(StatusSchema, { code: codeOf(error), message: failureText(error) });
}

/** The status for whatever was caught. An unexpected failure is also logged. */
export function statusOfCaught(caught: unknown, logger: Logger): Status {
  if (!(caught instanceof Refusal)) logIfUnexpected(caught, logger);
  return toStatus(caught);
}

/** The status of a response with entries. Clients take MULTIPLE_RESULTS for success, so any failure goes on top. */
export function overall(entries: readonly { status: Status }[]): Status {
  return entries.find(({ status }: { status: Status }): boolean => status.code !== Code.OK)?.status ?? OK;
}
