/**
 * Request and reply, on Gantry's own. A delivered request's REPLY_TO_CLIENT names the request and not a client, and a
 * responder copies it into its reply. So the two sides may use different brokers, or different APIs.
 */
import { create } from "@bufbuild/protobuf";
import { ReplyRequestSchema } from "../../../../../gen/gantry/v1/consumer_pb.js";
import { type Message, MessageSchema, type ReceivedMessage } from "../../../../../gen/gantry/v1/message_pb.js";
import { RequestRequestSchema } from "../../../../../gen/gantry/v1/producer_pb.js";
import type { SendOutcome } from "../../../../common/model/encoding/send-results.js";
import { quote } from "../../../../common/model/errors.js";
import { LIMITS } from "../../../../common/model/limits.js";
import { decode } from "../../../../common/rpc/codec.js";
import { invalidField } from "../../../api/checks.js";
import { logIfUnexpected } from "../../failures.js";
import { originOf } from "../../origin.js";
import { formatProperties, hasSeparator, parseReplyAddress, PROPERTY } from "../messages/properties.js";
import { REPLY_TOPIC } from "../names.js";
import type { Peer } from "../peer.js";
import type { Request } from "../request.js";
import type { Answer, FrontContext } from "../service.js";
import { CLIENT_REQUEST } from "../wire/codes.js";
import { toIncoming } from "./incoming.js";
import { wholeNumber } from "./own-properties.js";
import { receiptsOf, type SendFlow } from "./send-flow.js";
import { propertiesOf, type SendRequest } from "./send-request.js";
import { answerWithoutPlace, placeOf } from "./sends.js";

/** How long the client may take to confirm a reply. Nothing depends on it. */
const PUSH_WAIT_MS = 10_000;
const REPLY_TO_NAME = Buffer.from(PROPERTY.replyTo);

/** A request that a consumer sends on to another topic still names the first one, and is an ordinary message. */
export function isRequest(send: SendRequest): boolean {
  if (send.isBatch || send.isHalf || !send.text.includes(REPLY_TO_NAME)) return false;
  const properties = propertiesOf(send);
  const replyTo = properties.get(PROPERTY.replyTo);
  return replyTo !== undefined && properties.has(PROPERTY.correlationId) && !parseReplyAddress(replyTo);
}

function toMessage(request: Request, send: SendRequest): Message {
  const { bytes, start, end } = toIncoming(send, request.peer.remote)[0]!;
  const message = decode(MessageSchema, bytes.subarray(start, end));
  delete message.properties[PROPERTY.replyTo];
  return message;
}

function pushReply(peer: Peer, { group }: SendRequest, correlationId: string, reply: ReceivedMessage): void {
  const origin = originOf(reply);
  const storedAtMs = Number(reply.storedAtMs);
  const properties: [string, string][] = [
    ...Object.entries(reply.properties),
    [PROPERTY.id, origin?.messageId || reply.id],
    [PROPERTY.tag, reply.tag],
    [PROPERTY.keys, reply.lookupKeys.join(" ")],
    [PROPERTY.correlationId, correlationId],
  ];
  const fields = {
    ...{ producerGroup: group, topic: REPLY_TOPIC, defaultTopic: REPLY_TOPIC, defaultTopicQueueNums: 1, queueId: 0 },
    ...{ sysFlag: 0, flag: origin?.flag ?? 0, reconsumeTimes: 0, unitMode: false },
    ...{ bornTimestamp: origin?.bornAtMs || storedAtMs, bornHost: peer.storeHost.text },
    ...{ storeTimestamp: storedAtMs, storeHost: peer.storeHost.text },
    properties: formatProperties(properties.filter(([name, value]) => value !== "" && !hasSeparator(name + value))),
  };
  void peer.call(CLIENT_REQUEST.pushReply, { fields, body: Buffer.from(reply.body) }, PUSH_WAIT_MS);
}

export class Replies {
  constructor(
    private readonly context: FrontContext,
    private readonly flow: SendFlow,
  ) {}

  /** Answers once the request is stored. Its reply follows as a request to the client. */
  request(request: Request, send: SendRequest): Promise<Answer> {
    const { api, closed, logger } = this.context;
    const { principal, peer } = request;
    const properties = propertiesOf(send);
    const ttl = wholeNumber(PROPERTY.replyWithinMs, properties.get(PROPERTY.replyWithinMs));
    // Go gives its wait in seconds, rounded down.
    const timeoutMs = BigInt(Math.min(request.isFromGo ? (ttl + 1) * 1000 : ttl, LIMITS.requestTimeoutMs));
    const message = toMessage(request, send);
    const asked = create(RequestRequestSchema, { topic: request.topicOf(send.topic), message, timeoutMs });
    return new Promise((answer, fail) => {
      const admit = async (bytes: number, store: () => Promise<SendOutcome[]>): Promise<SendOutcome[]> => {
        const receipts = receiptsOf(await this.flow.admit(request, 1, bytes, store));
        answer({ fields: placeOf(request, receipts) });
        return receipts;
      };
      // After the answer a failure has nowhere to go, and the client's own timeout reports it.
      api.requests
        .request(principal, asked, { admit, hasGone: () => peer.closed || closed() })
        .then(({ reply }) => reply && pushReply(peer, send, properties.get(PROPERTY.correlationId)!, reply), fail)
        .catch((caught: unknown) => logIfUnexpected(caught, logger));
    });
  }

  async reply(request: Request, send: SendRequest): Promise<Answer> {
    const replyTo = propertiesOf(send).get(PROPERTY.replyTo) ?? "";
    const address = parseReplyAddress(replyTo);
    if (!address) {
      const hint = "Make the reply from the received request, with MessageUtil.createReplyMessage.";
      throw invalidField(PROPERTY.replyTo, `${quote(replyTo)} names no request`, hint);
    }
    const message = { ...toMessage(request, send), queue: undefined };
    const reply = create(ReplyRequestSchema, { topic: request.topicOf(address.topic), id: address.id, message });
    await this.context.api.requests.reply(request.principal, reply, (bytes, store) =>
      this.flow.admit(request, 1, bytes, store),
    );
    return answerWithoutPlace(request);
  }
}
