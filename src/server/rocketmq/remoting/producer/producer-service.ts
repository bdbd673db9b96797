/** The requests of producers. */
import { Rejection } from "../errors.js";
import { DEAD_LETTER_PREFIX, groupOfRetryTopic } from "../names.js";
import type { Request } from "../request.js";
import type { Answer, FrontContext, Handler, Service } from "../service.js";
import { REQUEST, RESPONSE } from "../wire/codes.js";
import { recall } from "./recall.js";
import { isRequest, Replies } from "./replies.js";
import { SendFlow } from "./send-flow.js";
import { propertiesOf, readSend, type SendRequest } from "./send-request.js";
import { answerWithoutPlace, Sends } from "./sends.js";
import { Transactions } from "./transactions.js";

const NOT_UPGRADED = "The cluster takes sends over Remoting once every node is upgraded. See: gantry cluster status";

function sendHandler(
  { directory }: FrontContext,
  run: (request: Request, send: SendRequest) => Promise<Answer>,
): Handler {
  return (request) => {
    // A node of an earlier release would leave the client's ids out of its Index.
    if (!directory.allowsFormat(2)) throw new Rejection(RESPONSE.unavailable, NOT_UPGRADED);
    return run(request, readSend(request));
  };
}

/** A consumer's way to report a failure when sending back has failed. */
async function sendToRetryTopic(
  services: readonly Service[],
  request: Request,
  group: string,
  send: SendRequest,
): Promise<Answer> {
  const { reconsumeTimes, maxReconsumeTimes } = send;
  for (const entry of send.entries) {
    const properties = propertiesOf(send, entry);
    for (const service of services) {
      await service.sendToRetryTopic?.(request, group, { properties, reconsumeTimes, maxReconsumeTimes });
    }
  }
  return answerWithoutPlace(request);
}

/** `services` are all of the front's, once it is built. */
export function producerService(context: FrontContext, services: readonly Service[]): Service {
  const flow = new SendFlow(context);
  const transactions = new Transactions(context);
  const sends = new Sends(context, flow, transactions);
  const replies = new Replies(context, flow);
  const reply = sendHandler(context, (request, sent) => replies.reply(request, sent));
  const send = sendHandler(context, (request, sent) => {
    const group = groupOfRetryTopic(sent.topic);
    if (group !== undefined) return sendToRetryTopic(services, request, group, sent);
    if (sent.topic.startsWith(DEAD_LETTER_PREFIX)) {
      throw new Rejection(RESPONSE.illegalMessage, "Dead letters are not a topic in Gantry, and cannot be sent to.");
    }
    return isRequest(sent) ? replies.request(request, sent) : sends.send(request, sent);
  });
  return {
    handlers: {
      [REQUEST.send]: send,
      [REQUEST.sendShort]: send,
      [REQUEST.sendBatch]: send,
      [REQUEST.reply]: reply,
      [REQUEST.replyShort]: reply,
      [REQUEST.endTransaction]: (request) => transactions.end(request),
      [REQUEST.recall]: (request) => recall(context, request),
    },
    heartbeat: (request, _, data) => transactions.heartbeat(request, data.producerDataSet),
    unregister: (request) => transactions.unregister(request),
  };
}
