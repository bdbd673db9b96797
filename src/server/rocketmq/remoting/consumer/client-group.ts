/** One client's part in one consumer group. It lasts no longer than the client's connection. */
import { GantryError } from "../../../../common/model/errors.js";
import { randomId } from "../../../../common/model/ids.js";
import { type Timer, within } from "../../../../common/util/clock.js";
import { failureText, logIfUnexpected } from "../../failures.js";
import { nameOfClient } from "../names.js";
import type { Peer } from "../peer.js";
import type { Request } from "../request.js";
import { CLIENT_REQUEST } from "../wire/codes.js";
import type { ConsumerContext } from "./context.js";
import type { StartKind } from "./group-start.js";
import { askRetriesMax } from "./retry-limit.js";
import { RetryQueue } from "./retry-queue.js";
import { type Subscriber, Subscription } from "./subscription.js";

/** How long a client that gives a queue up waits for its last commit, so that the next owner starts after it. */
const LAST_COMMIT_MS = 500;
/** How long the first pops wait for the client to report its limit on retries. */
const REPORT_WAIT_MS = 2000;

/** What a heartbeat says. */
export interface Description {
  readonly clientId: string;
  readonly isPush: boolean;
  readonly isBroadcast: boolean;
  readonly start: StartKind;
}

export class ClientGroup implements Subscriber {
  readonly memberId: string = randomId();
  /** By Gantry's name of the topic. */
  readonly subscriptions: Map<string, Subscription> = new Map();
  readonly retries: RetryQueue;
  /** Undefined before the first heartbeat, which some clients send only 30 s after they reconnect. */
  description: Description | undefined;
  /** A popping client's `maxReconsumeTimes`. Undefined until the client has reported it. */
  retriesMax: number | undefined;
  seenAtMs: number = 0;
  isClosed: boolean = false;
  private readonly commits: Set<Promise<unknown>> = new Set();
  private reminder: Timer | undefined;
  private report: Promise<void> | undefined;

  constructor(
    private readonly context: ConsumerContext,
    private readonly peer: Peer,
    readonly name: string,
    /** As the client names it. */
    readonly clientName: string,
  ) {
    context.members.take();
    this.retries = new RetryQueue(context, this.subscriptions);
  }

  get memberName(): string {
    return nameOfClient(this.description?.clientId ?? this.peer.remote.text);
  }

  subscription(request: Request, clientTopic: string): Subscription {
    const topic = request.topicOf(clientTopic);
    let subscription = this.subscriptions.get(topic);
    if (subscription) return subscription;
    const name = { topic, group: this.name };
    this.context.access.check(request.principal, "consume", name);
    subscription = new Subscription(this.context, this, name, clientTopic);
    subscription.start.kind = this.description?.start;
    if (this.isClosed) subscription.close(false);
    else this.subscriptions.set(topic, subscription);
    return subscription;
  }

  /** For a topic's name that the client has read from a message, and from which it may have removed the namespace. */
  subscriptionOfMessage(request: Request, topic: string): Subscription {
    const full = `${this.clientName.slice(0, this.clientName.indexOf("%") + 1)}${topic}`;
    const isCut = [...this.subscriptions.values()].some(({ clientTopic }) => clientTopic === full);
    return this.subscription(request, isCut ? full : topic);
  }

  /** Sets `retriesMax`. The client is asked only once, and an answer that comes after the wait still counts. */
  learnRetriesMax(): Promise<void> {
    const ask = async (): Promise<void> => {
      this.retriesMax = await askRetriesMax(this.peer, this.clientName, this.description?.clientId ?? this.memberName);
    };
    return (this.report ??= within(this.context.clock, REPORT_WAIT_MS, ask()));
  }

  /** Has the client divide the queues again now, and not in up to 20 s. */
  rebalance(): void {
    if (!this.isClosed)
      this.peer.notify(CLIENT_REQUEST.consumersChanged, { fields: { consumerGroup: this.clientName } });
  }

  rebalanceAfter(delayMs: number): void {
    this.reminder?.cancel();
    if (!this.isClosed) this.reminder = this.context.clock.after(delayMs, () => this.rebalance());
  }

  noteCommit(commit: Promise<unknown>): void {
    const forget = (): void => void this.commits.delete(commit);
    this.commits.add(commit);
    commit.then(forget, forget);
  }

  async commitsDone(): Promise<void> {
    if (this.commits.size > 0) await within(this.context.clock, LAST_COMMIT_MS, Promise.allSettled(this.commits));
  }

  /** A pull or a pop has failed. After a lasting refusal, the next one checks the group and joins it again. */
  receiveFailed(topic: string, subscription: Subscription | undefined, caught: unknown): void {
    if (!(caught instanceof GantryError)) return;
    if (!caught.retryable && caught.code !== "INVALID_ARGUMENT") subscription?.refused(caught);
    this.warn(topic, caught);
  }

  /** Logs a failure that will not pass by itself. Clients try again for ever, without telling their application. */
  warn(topic: string | undefined, caught: unknown): void {
    const { warnings, logger } = this.context;
    const error = GantryError.from(caught);
    logIfUnexpected(caught, logger);
    if (error.retryable) return;
    const fields = { topic: topic?.slice(0, 200), group: this.name, member: this.memberName };
    warnings.warn(this.peer.remote.text, `A RocketMQ consumer of group ${this.name} cannot receive`, {
      ...fields,
      reason: failureText(error),
    });
  }

  close(isLost: boolean): void {
    if (this.isClosed) return;
    this.isClosed = true;
    this.reminder?.cancel();
    this.retries.close();
    for (const subscription of this.subscriptions.values()) subscription.close(isLost);
    this.context.members.add(-1);
  }
}
