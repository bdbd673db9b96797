/** Answers ReceiveMessage, for simple and push consumers. */
import type { MessageInitShape } from "@bufbuild/protobuf";
import {
  Code,
  FilterType,
  type ReceiveMessageRequest,
  type ReceiveMessageResponseSchema,
} from "../../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import type { ReceivedMessage } from "../../../../../gen/gantry/v1/message_pb.js";
import type { PollApi } from "../../../api/consumer/poll-api.js";
import type { Clock } from "../../../../common/util/clock.js";
import type { Logger } from "../../../../common/util/logger.js";
import type { ServerStream } from "../../../../common/rpc/server/server-stream.js";
import type { GatewayCaller } from "../session/caller.js";
import { checkInvisibleMs } from "./invisible-time.js";
import { EXPRESSION_CHARACTERS_MAX, toFilter, wantedGroup } from "../../groups.js";
import { toDelivered } from "../messages.js";
import { formatHandle } from "./receipt-handle.js";
import type { Session, GroupMembership } from "../session/session.js";
import type { Sessions } from "../session/sessions.js";
import { OK, Refusal, toStatus } from "../status.js";
import { fromMs, toMs } from "../time.js";

const HOUR_MS = 3_600_000;
const PUSH_LEASE_MS = 3 * HOUR_MS;
const BATCH_MESSAGES_MAX = 1024;
/** A poll that does not wait at all would miss messages that are still being read from disk. */
const WAIT_MS_MIN = 500;
const WAIT_MS_MAX = 60_000;
/** Of the time until a call's deadline, this much is left for the answer to travel. */
const MARGIN = { share: 0.2, msMax: 1000 };
const WARNING_INTERVAL_MS = 60_000;
const ATTEMPT_ID_CHARACTERS_MAX = 255;

const NOTHING_NEW = toStatus(new Refusal(Code.MESSAGE_NOT_FOUND, "There is no new message."));

type Frame = MessageInitShape<typeof ReceiveMessageResponseSchema>;
type Responses = ServerStream<typeof ReceiveMessageResponseSchema>;

/** A subscription keeps the expression and the attempt's id in memory, so both need a bound. */
function checkSizes({ filterExpression, attemptId = "" }: ReceiveMessageRequest): void {
  if ((filterExpression?.expression.length ?? 0) > EXPRESSION_CHARACTERS_MAX) {
    const text = `The filter expression is over the limit of ${EXPRESSION_CHARACTERS_MAX} characters. Shorten it.`;
    throw new Refusal(Code.ILLEGAL_FILTER_EXPRESSION, text);
  }
  if (attemptId.length > ATTEMPT_ID_CHARACTERS_MAX) {
    const text = `The attempt's id is over the limit of ${ATTEMPT_ID_CHARACTERS_MAX} characters. Use a UUID.`;
    throw new Refusal(Code.BAD_REQUEST, text);
  }
}

/** Some clients name no time to wait, and some name their whole deadline. `leftMs` is Infinity without a deadline. */
function waitMsOf({ longPollingTimeout }: ReceiveMessageRequest, leftMs: number): number {
  const usableMs = Math.max(0, Math.floor(leftMs - Math.min(leftMs * MARGIN.share, MARGIN.msMax)));
  const askedMs = longPollingTimeout ? toMs(longPollingTimeout) : usableMs < Infinity ? usableMs : 0;
  return Math.min(Math.max(askedMs, WAIT_MS_MIN), WAIT_MS_MAX, usableMs);
}

export class Receiver {
  constructor(private readonly deps: { polls: PollApi; sessions: Sessions; clock: Clock; logger: Logger }) {}

  /** The frames of one batch. */
  async receive(caller: GatewayCaller, request: ReceiveMessageRequest, stream: Responses): Promise<Frame[]> {
    const session = this.deps.sessions.open(caller);
    const { messageQueue, autoRenew: isPush } = request;
    session.receives.begun++;
    stream.onClose((): void => void session.receives.ended++);
    const messages = await this.poll(caller, session, request, stream).catch((caught: unknown): never => {
      if (isPush) this.warn(session, request, caught);
      throw caught;
    });
    if (messages.length === 0) return [{ content: { case: "status", value: NOTHING_NEW } }];
    // A new object, because the request's own would bring its unknown fields along.
    const { name, resourceNamespace } = messageQueue!.topic!;
    const topic = { name, resourceNamespace };
    const toFrame = (message: ReceivedMessage): Frame => {
      const value = toDelivered(topic, message, formatHandle({ lease: message.lease, isPush }));
      return { content: { case: "message", value } };
    };
    return [
      // The Python push consumer drops a batch that has no such time.
      { content: { case: "deliveryTimestamp", value: fromMs(Math.floor(this.deps.clock.wallMs())) } },
      ...messages.map(toFrame),
      { content: { case: "status", value: OK } },
    ];
  }

  private async poll(
    caller: GatewayCaller,
    session: Session,
    request: ReceiveMessageRequest,
    stream: Responses,
  ): Promise<ReceivedMessage[]> {
    const { batchSize, invisibleDuration, attemptId } = request;
    if (batchSize < 1) throw new Refusal(Code.BAD_REQUEST, "The batch size must be at least 1.");
    checkSizes(request);
    const subscription = await this.subscribe(caller, session, request);
    const { poller, isPush, lastAttempt } = subscription;
    if (attemptId && attemptId === lastAttempt?.id) poller.release(lastAttempt.leases);
    const messages = await poller.poll(caller.principal, {
      maxMessages: Math.min(batchSize, BATCH_MESSAGES_MAX),
      leaseMs: isPush ? PUSH_LEASE_MS : checkInvisibleMs(invisibleDuration, poller.settings()),
      waitMs: waitMsOf(request, stream.deadlineMs - Date.now()),
      onAbandon: (abandon: () => void): void => stream.onClose(abandon),
    });
    const leases = messages.map(({ lease }) => lease);
    if (stream.silent) {
      // The client stopped answering while the poll was open. If it is gone, these would wait out their whole lease.
      poller.release(leases);
      return [];
    }
    if (attemptId) subscription.lastAttempt = { id: attemptId, leases };
    return messages;
  }

  /** The filter is compared when a client first names it, so a running client follows an operator's change. */
  private async subscribe(
    caller: GatewayCaller,
    session: Session,
    request: ReceiveMessageRequest,
  ): Promise<GroupMembership> {
    const { group, messageQueue, filterExpression: filter, autoRenew: isPush } = request;
    const topic = caller.topicOf(messageQueue?.topic);
    const key = JSON.stringify([topic, group?.name, isPush, filter?.type, filter?.expression]);
    const known = session.subscription(key);
    if (known) return known;
    const poller = await this.deps.polls.join(caller.principal, {
      group: wantedGroup(topic, group?.name ?? "", toFilter(filter?.type === FilterType.SQL, filter?.expression ?? "")),
      member: session.name,
    });
    return session.subscribe(key, { poller, isPush });
  }

  /** Logs a failed receive, because a push consumer retries without telling its application. */
  private warn(session: Session, { group, messageQueue }: ReceiveMessageRequest, caught: unknown): void {
    const nowMs = this.deps.clock.monotonicMs();
    if (nowMs - session.warnedAtMs < WARNING_INTERVAL_MS) return;
    session.warnedAtMs = nowMs;
    const reason = toStatus(caught).message;
    const names = { topic: messageQueue?.topic?.name.slice(0, 200), group: group?.name.slice(0, 200) };
    this.deps.logger.warn({ ...names, member: session.name, reason }, "A RocketMQ push consumer cannot receive");
  }
}
