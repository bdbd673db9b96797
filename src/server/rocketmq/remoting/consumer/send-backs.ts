/** A consumer reports a failed message by sending it back, or by sending a copy to its retry topic. Neither is stored. */
import { Rejection } from "../errors.js";
import { placeOfPhysicalOffset } from "../messages/hosts.js";
import { delayOfLevel, PROPERTY } from "../messages/properties.js";
import type { Request } from "../request.js";
import type { Answer, SentMessage } from "../service.js";
import { RESPONSE } from "../wire/codes.js";
import type { ClientGroup } from "./client-group.js";
import type { Clients } from "./clients.js";
import { type ConsumerContext, throughFailover } from "./context.js";
import { failLease, type Failure, reportOf } from "./retry-limit.js";
import type { Subscription } from "./subscription.js";

/** No client waits longer than this for its answer. */
const FAILOVER_MS = 5000;

interface Failed extends Failure {
  readonly queue: number;
  readonly offset: number;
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
      delayMs: level > 0 ? delayOfLevel(level) : undefined,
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
    await this.fail(request, group, subscription, { queue, offset, giveUp, delayMs: undefined, retriesMax });
  }

  private fail(
    { principal }: Request,
    { retries }: ClientGroup,
    subscription: Subscription,
    failed: Failed,
  ): Promise<void> {
    const { context } = this;
    const { name } = subscription;
    const { queue, offset } = failed;
    const retry = retries.find(subscription, queue, offset);
    if (retry) retry.hasFailed = true;
    return throughFailover(context, FAILOVER_MS, async (): Promise<void> => {
      if (!retry) return context.api.offsets.sendBack(principal, name, { queue, offset, ...reportOf(failed, 1) });
      // If the lease has ended, the earlier failure is still stored, and the message comes again.
      await failLease(context, principal, name, retry, failed);
      retries.forget(retry);
    });
  }
}
