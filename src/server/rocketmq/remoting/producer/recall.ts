/** Clients read the topic and the broker out of a recall handle: URL-safe base64 of "v1 TOPIC BROKER TIME ID". */
import { create } from "@bufbuild/protobuf";
import { CancelDelayedRequestSchema } from "../../../../../gen/gantry/v1/producer_pb.js";
import { quote } from "../../../../common/model/errors.js";
import { formatMessageId, type MessageId, parseMessageId } from "../../../../common/model/ids.js";
import { invalidField } from "../../../api/checks.js";
import { untilLed } from "../../failures.js";
import { Rejection } from "../errors.js";
import { BROKER_NAME } from "../names.js";
import type { Request } from "../request.js";
import type { Answer, FrontContext } from "../service.js";
import { RESPONSE } from "../wire/codes.js";

/** Clients allow the call 3 s. */
const WAIT_MS = 2400;

/** The last word is Gantry's id and the client's own, which the answer to a recall names. */
export function recallHandleOf(clientTopic: string, dueAtMs: number, id: MessageId, senderId: string): string {
  const words = ["v1", clientTopic, BROKER_NAME, dueAtMs, `${formatMessageId(id)}:${senderId}`];
  return Buffer.from(words.join(" ")).toString("base64url");
}

export async function recall({ api, clock, closed }: FrontContext, request: Request): Promise<Answer> {
  const handle = request.text("recallHandle");
  const [, id = "", senderId] = /^v1 \S+ \S+ \d+ (\w+):(.*)$/s.exec(Buffer.from(handle, "base64url").toString()) ?? [];
  if (!parseMessageId(id)) {
    throw invalidField(
      "recallHandle",
      `${quote(handle)} is not one of Gantry's`,
      "Use the one that the send returned.",
    );
  }
  const cancelling = create(CancelDelayedRequestSchema, { topic: request.topicOf(request.text("topic")), id });
  const shouldGiveUp = (waitedMs: number): boolean => waitedMs >= WAIT_MS || closed();
  const { cancelled } = await untilLed(clock, shouldGiveUp, () =>
    api.producer.cancelDelayed(request.principal, cancelling),
  );
  const msgId = senderId || id;
  if (cancelled) return { fields: { msgId } };
  throw new Rejection(
    RESPONSE.illegalOperation,
    `It is too late to recall message ${quote(msgId)}: its time has come.`,
  );
}
