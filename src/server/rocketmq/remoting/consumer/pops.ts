/** Pop: the broker divides the messages, and the client settles each one. Such a client is a member like any other. */
import { create } from "@bufbuild/protobuf";
import { AckRequestSchema, ExtendRequestSchema } from "../../../../../gen/gantry/v1/consumer_pb.js";
import { LIMITS } from "../../../../common/model/limits.js";
import type { GroupName } from "../../../api/consumer/offset-api.js";
import { Rejection } from "../errors.js";
import { RecordWriter } from "../messages/record-writer.js";
import { BROKER_NAME, groupOfRetryTopic } from "../names.js";
import type { Request } from "../request.js";
import type { Answer } from "../service.js";
import { RESPONSE } from "../wire/codes.js";
import { jsonBody } from "../wire/command.js";
import type { ClientGroup } from "./client-group.js";
import type { Clients } from "./clients.js";
import type { ConsumerContext } from "./context.js";
import { clamped, textIn, whole } from "./input.js";
import type { Popped } from "./popped-messages.js";
import { BATCH_MESSAGES_MAX } from "./pulls.js";
import { DEFAULT_RETRIES, failLease } from "./retry-limit.js";
import type { Subscription } from "./subscription.js";

const ANY_QUEUE = -1;
/** A pop that does not wait at all would miss messages that are still being read from disk. */
const WAIT_MS = { min: 500, max: 20_000 };
/**
 * When a message fails at or past the client's `maxReconsumeTimes`, and was born over 4 hours ago, the Java client
 * acknowledges it as if it had succeeded. That would leave no dead letter. So on such an attempt a message is shown as
 * no older than this, which leaves half an hour for the listener.
 */
const LAST_ATTEMPT_AGE_MS_MAX = 3.5 * 3_600_000;

function leaseLost(): Rejection {
  const causes = "it is settled already, or its invisible time ran out, or its broker or connection changed";
  return new Rejection(RESPONSE.notFound, `The client no longer holds the message: ${causes}.`);
}

export class Pops {
  constructor(
    private readonly context: ConsumerContext,
    private readonly clients: Clients,
  ) {}

  assignment(request: Request): Answer {
    const body = request.json();
    const topic = textIn(body, "topic");
    const group = this.clients.group(request, textIn(body, "consumerGroup"));
    // Retries come with the topic's own messages.
    if (groupOfRetryTopic(topic) !== undefined) return { body: jsonBody({ messageQueueAssignments: [] }) };
    group.subscription(request, topic).setPopping(true);
    const messageQueue = { brokerName: BROKER_NAME, queueId: ANY_QUEUE, topic };
    return { body: jsonBody({ messageQueueAssignments: [{ messageQueue, mode: "POP" }] }) };
  }

  async pop(request: Request): Promise<Answer> {
    if (request.fields.order === "true")
      throw new Rejection(
        RESPONSE.notSupported,
        "Gantry has no ordered pop. Use a push consumer with an orderly listener.",
      );
    const group = this.clients.group(request);
    const topic = request.text("topic");
    let subscription: Subscription | undefined;
    try {
      subscription = group.subscription(request, topic);
      subscription.setPopping(true);
      subscription.setFilter(request.fields.expType ?? "TAG", request.fields.exp ?? "");
      subscription.start.kind = request.fields.initMode === "0" ? "first" : "last";
      return await this.poll(request, group, subscription);
    } catch (caught) {
      group.receiveFailed(topic, subscription, caught);
      throw caught;
    }
  }

  async ack(request: Request): Promise<Answer> {
    const { consumer } = this.context.api;
    await this.settle(request, true, ({ lease }) =>
      consumer.ack(request.principal, create(AckRequestSchema, { leases: [lease] })),
    );
    return {};
  }

  /** From a push consumer this reports a failure. From any other it asks for more time. */
  async changeInvisibleTime(request: Request): Promise<Answer> {
    const { api, clock } = this.context;
    const { principal } = request;
    const { description, retriesMax } = this.clients.group(request);
    // Only a push consumer reports a limit, and it may do so before its first heartbeat.
    const isFailure = description?.isPush ?? retriesMax !== undefined;
    const invisibleTime = clamped(request, "invisibleTime", 1, LIMITS.leaseMs);
    await this.settle(request, isFailure, (popped, name) => {
      if (isFailure)
        return failLease(this.context, principal, name, popped, { giveUp: false, delayMs: invisibleTime, retriesMax });
      popped.endsAtMs = Math.max(popped.endsAtMs, clock.monotonicMs() + invisibleTime);
      const extension = { leases: [popped.lease], durationMs: BigInt(invisibleTime) };
      return api.consumer.extend(principal, create(ExtendRequestSchema, extension));
    });
    return { fields: { popTime: Math.floor(clock.wallMs()), invisibleTime, reviveQid: 0 } };
  }

  private async poll(request: Request, group: ClientGroup, subscription: Subscription): Promise<Answer> {
    const { clock, entries } = this.context;
    const { principal, peer } = request;
    entries.check();
    // `bornTime` is the time of the request by the client's clock, which is the clock that judges a message's age.
    const youngSinceMs = (request.integer("bornTime", 0) || Math.floor(clock.wallMs())) - LAST_ATTEMPT_AGE_MS_MAX;
    await group.learnRetriesMax();
    const poller = await subscription.join(principal);
    const invisibleTime = clamped(request, "invisibleTime", 1, Number(poller.settings().maxLeaseMs), 60_000);
    const messages = await poller.poll(principal, {
      maxMessages: clamped(request, "maxMsgNums", 1, BATCH_MESSAGES_MAX, 32),
      leaseMs: invisibleTime,
      waitMs: clamped(request, "pollTime", WAIT_MS.min, WAIT_MS.max, 0),
      // The member leaves with its connection, which ends its polls.
      onAbandon: (): void => undefined,
    });
    const fields = { popTime: Math.floor(clock.wallMs()), invisibleTime, reviveQid: 0, restNum: 0 };
    if (messages.length === 0 || !peer.hasRoom() || !subscription.isJoined) {
      poller.release(messages.map(({ lease }) => lease));
      return { code: RESPONSE.pollTimedOut, fields };
    }
    const writer = new RecordWriter(peer.storeHost);
    const endsAtMs = clock.monotonicMs() + invisibleTime;
    // The Java client acknowledges a message with more retries than its limit, and never shows it to the listener. Such
    // an attempt follows an invisible time that ran out, or comes from a group that allows more than the default.
    const retriesMax = group.retriesMax ?? DEFAULT_RETRIES;
    for (const message of messages) {
      const { queue, offset, lease, attempt } = message;
      subscription.popped.add(queue, Number(offset), { lease, attempt, endsAtMs });
      // If the client has not reported its limit, any attempt may be its last.
      const bornAtMsMin = attempt > (group.retriesMax ?? 0) ? youngSinceMs : undefined;
      writer.add(message, { topic: subscription.clientTopic, bornAtMsMin, retriesMax });
    }
    return { fields, body: writer.finish() };
  }

  private async settle(
    request: Request,
    endsLease: boolean,
    call: (popped: Popped, name: GroupName) => Promise<{ stale: readonly unknown[] }>,
  ): Promise<void> {
    const group = this.clients.group(request);
    const { popped, name } = group.subscriptionOfMessage(request, request.text("topic"));
    const [queue, offset] = [whole(request, "queueId"), whole(request, "offset")];
    const found = popped.get(queue, offset);
    if (!found) throw leaseLost();
    const { stale } = await call(found, name);
    if (endsLease || stale.length > 0) popped.delete(queue, offset, found);
    if (stale.length > 0) throw leaseLost();
  }
}
