/** A consumer reports a failed message by sending it back, or by sending a copy to its retry topic. Neither is stored. */
import { create } from "@bufbuild/protobuf";
import { NackRequestSchema } from "../../../../../gen/gantry/v1/consumer_pb.js";
import { ROCKETMQ_ATTEMPTS } from "../../groups.js";
import { Rejection } from "../errors.js";
import { placeOfPhysicalOffset } from "../messages/hosts.js";
import { delayOfLevel, PROPERTY } from "../messages/properties.js";
import type { Request } from "../request.js";
import type { Answer, SentMessage } from "../service.js";
import { RESPONSE } from "../wire/codes.js";
import type { ClientGroup } from "./client-group.js";
import type { Clients } from "./clients.js";
import { type ConsumerContext, throughFailover } from "./context.js";
import type { Subscription } from "./subscription.js";

/** Clients do not send their listener's error. */
export const LISTENER_FAILED = "The consumer's listener failed.";
/** No client waits longer than this for its answer. */
const FAILOVER_MS = 5000;

interface Failed {
  readonly queue: number;
  readonly offset: number;
  readonly giveUp: boolean;
  /** 0 takes the group's backoff. */
  readonly delayLevel: number;
  /** The client's limit. */
  readonly retriesMax: number | undefined;
}

export class SendBacks {
  constructor(
    private readonly context: ConsumerContext,
    private readonly clients: Clients,
  ) {}

  /** Go commits past the message whatever the answer says. So the router answers this only if it succeeds. */
  async sendBack(request: Request): Promise<Answer> {
    const group = this.clients.group(request, request.text("group"));
    const level = request.integer("delayLevel", 0);
    await this.fail(request, group, group.subscriptionOfMessage(request, request.text("originTopic")), {
      ...placeOfPhysicalOffset(request.bigint("offset")),
      giveUp: level < 0,
      delayLevel: Math.max(0, level),
      retriesMax: request.integer("maxReconsumeTimes", -1),
    });
    return {};
  }

  async copy(request: Request, clientGroup: string, message: SentMessage): Promise<void> {
    const { properties, reconsumeTimes, maxReconsumeTimes: retriesMax } = message;
    const place = /^(\d{1,5}):(\d{1,15})$/.exec(properties.get(PROPERTY.original) ?? "");
    const topic = properties.get(PROPERTY.retryTopic);
    if (!place || !topic)
      throw new Rejection(RESPONSE.illegalMessage, "A retry topic takes only messages that its group was given.");
    const group = this.clients.group(request, clientGroup);
    const subscription = group.subscriptionOfMessage(request, topic);
    // An orderly consumer retries in memory, and sends a copy only when it has given up.
    const giveUp = subscription.holdsLock || reconsumeTimes > (retriesMax ?? Infinity);
    const [queue, offset] = [Number(place[1]), Number(place[2])];
    await this.fail(request, group, subscription, { queue, offset, giveUp, delayLevel: 0, retriesMax });
  }

  private fail(
    { principal }: Request,
    { retries }: ClientGroup,
    subscription: Subscription,
    failed: Failed,
  ): Promise<void> {
    const { offsets, consumer } = this.context.api;
    const { name } = subscription;
    const { queue, offset, delayLevel, retriesMax = -1 } = failed;
    const retry = retries.find(subscription, queue, offset);
    if (retry) retry.hasFailed = true;
    // A client that names the usual limit has not chosen one, and leaves it to the group.
    const attemptsMax = retriesMax < 0 || retriesMax + 1 === ROCKETMQ_ATTEMPTS ? undefined : retriesMax + 1;
    const giveUp = failed.giveUp || (retry?.attempt ?? 1) >= (attemptsMax ?? Infinity);
    const delayMs = giveUp || delayLevel === 0 ? undefined : delayOfLevel(delayLevel);
    const error = LISTENER_FAILED;
    return throughFailover(this.context, FAILOVER_MS, async (): Promise<void> => {
      if (!retry) return offsets.sendBack(principal, name, { queue, offset, error, delayMs, giveUp });
      if (!giveUp && attemptsMax && retry.attempt >= ROCKETMQ_ATTEMPTS)
        await offsets.raiseAttempts(principal, name, ROCKETMQ_ATTEMPTS, attemptsMax);
      const nack = {
        leases: [retry.lease],
        error,
        giveUp,
        delayMs: delayMs === undefined ? undefined : BigInt(delayMs),
      };
      // If the lease has ended, the failure is still stored, and the message comes again.
      await consumer.nack(principal, create(NackRequestSchema, nack));
      retries.forget(retry);
    });
  }
}
