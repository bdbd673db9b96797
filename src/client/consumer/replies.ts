/** Sends a consumer's replies. A request is acknowledged only once its reply is stored, so a crash cannot lose that. */
import { Consumer } from "../../../gen/gantry/v1/consumer_pb.js";
import type { Message as MessageProto } from "../../../gen/gantry/v1/message_pb.js";
import type { GantryError } from "../../common/model/errors.js";
import { parseMessageId } from "../../common/model/ids.js";
import { checkNotDelayed } from "../../common/model/messages/request-rules.js";
import type { Connection } from "../connection/connection.js";
import { messageToProto } from "../messages/message-proto.js";
import type { CallOptions, Message, OutgoingMessage } from "../messages/types.js";
import { ignore } from "../waiting.js";
import type { LeasedRun, ReplySender, Span } from "./leased-run.js";

/** The request has been removed, so nobody can ask for its reply. */
function unlessGone(error: GantryError): false {
  if (error.code !== "MESSAGE_NOT_FOUND") throw error;
  return false;
}

export function replyToProto(reply: OutgoingMessage): MessageProto {
  const message = messageToProto(reply);
  checkNotDelayed("reply", message);
  return message;
}

export async function sendReply(
  connection: Connection,
  { topic, id }: Pick<Message, "topic" | "id">,
  message: MessageProto,
  options?: CallOptions,
): Promise<{ duplicate: boolean }> {
  const shard = parseMessageId(id)?.shard;
  const { duplicate } = await connection.call(Consumer.method.reply, { topic, id, message }, options, shard);
  return { duplicate };
}

export class Replies implements ReplySender {
  /** By the index of the request. */
  private readonly sent: WeakMap<LeasedRun, Map<number, Promise<boolean>>> = new WeakMap();
  private hasSent: boolean = false;

  constructor(private readonly connection: Connection) {}

  send(run: LeasedRun, index: number, request: Message, reply: OutgoingMessage): Promise<boolean> {
    const message = replyToProto(reply);
    if (!request.replyBy) return Promise.resolve(false);
    const replies = this.sent.get(run) ?? new Map<number, Promise<boolean>>();
    const call = (): Promise<boolean> => sendReply(this.connection, request, message).then(() => true, unlessGone);
    // Only the first reply counts, so another is sent only if that has failed.
    const sending = replies.get(index)?.catch(call) ?? call();
    sending.catch(ignore);
    this.sent.set(run, replies.set(index, sending));
    this.hasSent = true;
    return sending;
  }

  /** Settles once the replies to these messages are stored. Undefined if none was sent since the last call for them. */
  storing(spans: readonly Span[]): Promise<unknown> | undefined {
    if (!this.hasSent) return undefined;
    const replies: Promise<boolean>[] = [];
    for (const { run, from, to } of spans) {
      const sent = this.sent.get(run);
      for (let index = from; sent && index < to; index++) {
        const reply = sent.get(index);
        if (reply) replies.push(reply);
        sent.delete(index);
      }
    }
    return replies.length > 0 ? Promise.all(replies) : undefined;
  }
}
